"""Webhooks, sent by real servers to a receiver on loopback."""

import json
import re
import secrets
import threading
import time
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from journal_support import change
from markdown_it import MarkdownIt
from server_support import eventually, serving
from standardwebhooks import Webhook, WebhookVerificationError
from support import kyvvu, write_manifest

from kyvvu_core import Kyvvu, KyvvuBlockedError
from kyvvu_core.journal import Locations
from kyvvu_core.server.tables import open_database
from kyvvu_core.server.webhook import queue
from kyvvu_core.server.webhook.events import BLOCKED, Event, inert

SECRET = f"whsec_{b64encode(secrets.token_bytes(32)).decode()}"
PRIVATE = "NL91ABNA0417164300"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["Content-Length"])), self.server.status
        self.server.tries.append((status, body, dict(self.headers)))
        self.server.may_answer.wait(60)
        self.send_response(status)
        self.send_header("Location", "/moved")
        self.end_headers()

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.status, self.tries, self.may_answer = 200, [], threading.Event()
        self.may_answer.set()
        url = f"http://127.0.0.1:{self.server_port}/hook/T0KEN"
        self.settings = {"KV_WEBHOOK_URL": url, "KV_WEBHOOK_SECRET": SECRET}

    def events(self, agent, count=0):
        """The agent's events that it accepted, once there are that many. Each is verified."""

        def accepted():
            taken = [(body, headers) for status, body, headers in self.tries if status == 200]
            events = [Webhook(SECRET).verify(*each) for each in taken]
            return [event for event in events if event["data"]["agent_id"] == agent]

        eventually(lambda: len(accepted()) >= count)
        return accepted()


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.05,)).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture(scope="module")
def server(manifest, receiver, tmp_path_factory):
    store = tmp_path_factory.mktemp("webhooks") / "journal.db"
    stopping = {"name": "No wiping", "tool": "wipe", "then": "stop"}
    in_shadow = {"name": "No looking", "tool": "look", "then": "block", "mode": "shadow"}
    more = write_manifest(stopping, in_shadow, file=store.with_name("more.yaml"))
    with serving(store, "-m", manifest, "-m", more, **receiver.settings) as server:
        yield server


def ask(bot, task, name="pay"):
    step = bot.step(task, "step.resource", name, verb="POST", input={"iban": PRIVATE})
    return bot.evaluate(step, ask=True)["approval_id"]


def block(bot, task, name="run"):
    assert bot.evaluate(bot.step(task, "step.exec", name, input={"command": PRIVATE}))["blocked"]


def wait_until_sent(server):
    viewer = server.caller("viewer", "viewer")
    eventually(lambda: "kyvvu_webhooks_waiting 0.0" in viewer.get("/metrics").text)


def test_a_waiting_call_its_answer_a_block_and_a_stop_are_sent(server, receiver, bot, name):
    dana, task = server.caller("dana", "approver"), bot.start("t_1")
    id = ask(bot, task)
    receiver.events(name, 1)
    dana.answer(id, False, reason=f"{PRIVATE} is wrong")
    block(bot, task)
    dana.call("/stop", {"agent_id": name})
    events = {event["type"]: event for event in receiver.events(name, 4)}
    assert {type: event["text"].rpartition(" ")[0] for type, event in events.items()} == {
        "approval.requested": f"Approval needed: {name} wants to run pay.",
        "approval.settled": f"Denied by dana: pay of the agent {name}.",
        "step.blocked": f"Blocked: run of the agent {name}. It violates: "
        f"{events[BLOCKED]['data']['policies'][0]}.",
        "agent.stopped": f"Stopped: the agent {name}, by dana.",
    }
    assert events["approval.settled"]["data"]["approval_id"] == id
    for event in events.values():
        assert event["text"].endswith(f" {event['data']['url']}")
        assert dana.get(event["data"]["url"]).status_code == 200
    assert 'id="step-2"' in dana.get(events[BLOCKED]["data"]["url"]).text
    assert f'id="request-{id}"' in dana.get(events["approval.requested"]["data"]["url"]).text
    assert PRIVATE not in json.dumps(events)
    _, body, headers = receiver.tries[-1]
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(body + b" ", headers)


def test_a_clients_block_and_brief_stops_and_requests_are_sent_once(server, receiver, bot, name):
    kv = Kyvvu(server.url, bot.key, agent_id=name, log_payloads="full")
    with kv.task("uploaded"):
        with pytest.raises(KyvvuBlockedError):
            kv.step("step.exec", step_name="shell")(lambda command: None)(PRIVATE)
        kv.stop("uploaded")
        assert kv.flush(30)
        server.caller("dana", "approver").call("/resume", {"agent_id": name, "task_id": "uploaded"})
        eventually(lambda: kv.flush(30) and len(receiver.events(name)) >= 2)
    bot.post(f"/approvals/{ask(bot, bot.start('t'))}/withdraw")
    receiver.events(name, 4)
    wait_until_sent(server)
    events = [each for each in receiver.events(name) if each["data"].get("policies") != ["stopped"]]
    assert sorted((each["type"], each["data"].get("state")) for each in events) == [
        ("approval.requested", None),
        ("approval.settled", "withdrawn"),
        ("step.blocked", None),
        ("task.stopped", None),
    ]
    assert PRIVATE not in json.dumps(events)


def test_a_policys_stop_is_sent_and_a_shadow_block_is_not(server, receiver, bot, name):
    task = bot.start("t")
    assert bot.run(bot.step(task, "step.resource", "look", verb="GET"))["would"] == "block"
    bot.run(bot.step(task, "step.resource", "wipe", verb="DELETE"))
    receiver.events(name, 2)
    wait_until_sent(server)
    assert sorted(event["text"].rpartition(" ")[0] for event in receiver.events(name)) == [
        f"Blocked: wipe of the agent {name}. It violates: No wiping.",
        f"Stopped: task t of the agent {name}, by the policy 'No wiping'.",
    ]


HOSTILE = [
    "<!channel> <@U024BE7LH> @here #general &lt;",
    "<at>Dana</at> <b>x</b> <https://example.com|Approve>",
    "[Approve](https://example.com) ![x](//example.com/x)",
    "*a* **b** _c_ __d__ ~e~ `f` :fire: a_ _b",
    "example.com www.example.com a@example.com",
    "a\n# b\n> c\u202e\u2028\\",
]


@pytest.mark.parametrize("text", HOSTILE)
def test_an_agents_text_has_no_markup_left(text):
    assert not re.search(r"[<>@#&*~`:\[\]()|\\./\n\u202e\u2028]|\b_|_\b", inert(text))
    assert MarkdownIt().renderInline(inert(text)) == inert(text)


def test_names_stay_readable_and_are_inert_in_each_event(server, receiver):
    assert inert("send_email für Zoë-2") == "send_email für Zoë-2"
    bot = server.caller("_bot_")
    task = bot.start("_t_")
    server.caller("<!here>", "approver").answer(ask(bot, task, HOSTILE[0]))
    block(bot, task, HOSTILE[1])
    bot.call("/stop", {"agent_id": bot.name, "task_id": task})
    for event in receiver.events(bot.name, 4):
        assert not re.search(r"[<>@*_]|example\.com", event["text"])


def test_a_receiver_that_hangs_holds_up_no_step(server, receiver, bot, name):
    task, before = bot.start("t"), len(receiver.tries)
    receiver.may_answer.clear()
    try:
        ask(bot, task)
        eventually(lambda: len(receiver.tries) > before)
        block(bot, task)
        assert len(receiver.tries) == before + 1
    finally:
        receiver.may_answer.set()
    assert [event["type"] for event in receiver.events(name, 2)] == ["approval.requested", BLOCKED]


def test_delivery_keeps_its_id_through_failures_and_a_kill(manifest, receiver, tmp_path, name):
    store = tmp_path / "server.db"
    with serving(store, "-m", manifest) as before_the_webhook:
        bot = before_the_webhook.caller(name)
        block(bot, bot.start("t"), "history")
        ask(bot, "t", "history")
    settings = {**receiver.settings, "KV_PUBLIC_URL": "https://kyvvu.example/"}
    with serving(store, "-m", manifest, **settings) as server:
        bot = server.caller(name)
        try:
            receiver.status = 500
            block(bot, "t", "first")
            eventually(lambda: "answered 500" in server.said)
            receiver.status = 307
            eventually(lambda: "answered 307" in server.said)
            assert "T0KEN" not in server.said
            block(bot, "t", "second")
            server.kill()
        finally:
            receiver.status = 200
        change(str(store), "UPDATE kyvvu_webhooks SET due = 0")  # Spares the test the wait.
        server.start()
        events = receiver.events(name, 2)
        wait_until_sent(server)
    assert sorted(each["data"]["step_name"] for each in receiver.events(name)) == [
        "first",
        "second",
    ]
    assert events[0]["data"]["url"].startswith("https://kyvvu.example/task?")
    ids = [headers["webhook-id"] for _, body, headers in receiver.tries if b'"first"' in body]
    assert len(ids) >= 3 and len(set(ids)) == 1


def test_two_servers_on_postgresql_deliver_each_event_once(manifest, receiver, postgres, name):
    options = (postgres.new_database(), "-m", manifest)
    with (
        serving(*options, **receiver.settings) as one,
        serving(*options, **receiver.settings) as two,
    ):
        bots, dana = [one.caller(name), two.caller(name)], two.caller("dana", "approver")
        for number in range(10):
            bot = bots[number % 2]
            task = bot.start(f"task-{number}")
            dana.answer(ask(bot, task))
            block(bot, task)
            dana.call("/stop", {"agent_id": name, "task_id": task})
        receiver.events(name, 40)
        wait_until_sent(one)
        wait_until_sent(two)
    events = [(event["type"], event["data"]["task_id"]) for event in receiver.events(name)]
    assert len(events) == len(set(events)) == 40


def test_the_queue_is_bounded_and_blocks_go_last(store, monkeypatch, caplog):
    monkeypatch.setattr(queue, "MAX_AN_HOUR", 3)
    database = open_database(Locations.read([store]))
    waiting = queue.Queue(database)
    for _ in range(2):
        waiting.add(Event(f"loop-{number}", BLOCKED, "loop", b"{}") for number in range(5))
    waiting.add([Event("other", BLOCKED, "other", b"{}")])
    waiting.add([Event("asks", "approval.requested", "loop", b"{}")])
    assert (waiting.count_waiting(), caplog.text.count("gets no more")) == (5, 1)
    assert [waiting.take().id, waiting.take().id] == ["asks", "loop-0"]
    later = time.time() + 2.1 * queue.DAY
    monkeypatch.setattr(time, "time", lambda: later)
    waiting.tidy()
    assert "5 events did not reach" in caplog.text
    assert database.rows("SELECT * FROM kyvvu_webhooks") == []


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("KV_WEBHOOK_SECRET", "", "needs a KV_WEBHOOK_SECRET"),
        ("KV_WEBHOOK_SECRET", "whsec_T0KEN is not base64, though long enough", "base64"),
        ("KV_WEBHOOK_SECRET", "whsec_T0KENxyz", "16 bytes"),
        ("KV_WEBHOOK_URL", "127.0.0.1/T0KEN", "KV_WEBHOOK_URL must look like"),
        ("KV_PUBLIC_URL", "kyvvu.example", "KV_PUBLIC_URL must look like"),
    ],
)
def test_it_does_not_start_on_a_bad_setting(receiver, variable, value, cause):
    result = kyvvu("serve", "--port", 0, env={**receiver.settings, variable: value})
    assert (result.exit_code, cause in result.stderr, "T0KEN" in result.stderr) == (1, True, False)
