"""A client whose requests are answered with 429 before they reach a real server."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml
from journal_support import exported
from server_support import eventually, serving

from kyvvu_core import Kyvvu, KyvvuBlockedError

POLICIES = [
    {"name": "refunds", "tool": "refund", "limit": {"max": 5, "window": "1h"}},
    {"name": "payments", "tool": "pay", "then": "ask"},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    manifest = tmp_path_factory.mktemp("busy") / "busy.yaml"
    manifest.write_text(yaml.safe_dump({"name": "busy", "policies": POLICIES}))
    with serving(manifest.with_name("server.db"), "-m", manifest) as server:
        yield server


def refuse_once(kv, monkeypatch, path, retry_after):
    """Gives the times of the requests to `path`."""
    transport, times = kv._link._connection._transport, []
    send = transport.handle_request

    def handle(request):
        if request.url.path == path:
            times.append(time.monotonic())
            if len(times) == 1:
                headers = {"Retry-After": retry_after} if retry_after else {}
                return httpx.Response(429, headers=headers, stream=httpx.ByteStream(b"{}"))
        return send(request)

    monkeypatch.setattr(transport, "handle_request", handle)
    return times


def run(kv, tool, ran):
    with kv.task():
        kv.step("step.resource", "POST", step_name=tool)(lambda: ran.append(tool))()


@pytest.mark.parametrize(
    ("path", "retry_after"),
    [("/records", "2"), ("/claims", None), ("/claims/read", "Fri, 31 Dec 1999 23:59:59 GMT")],
)
def test_it_waits_as_told_and_loses_nothing(server, name, monkeypatch, path, retry_after):
    kv, ran = Kyvvu(server.url, server.key(name), agent_id=name), []
    times = refuse_once(kv, monkeypatch, path, retry_after)
    run(kv, "refund", ran)
    assert ran == ["refund"] and kv.flush(30)
    assert times[1] - times[0] >= (2 if retry_after == "2" else 1)
    kinds = [record["kind"] for record in exported(server.store, "--agent", name)]
    assert kinds == ["task.start", "step.resource", "task.end"]


def test_a_step_that_needs_the_server_does_not_run_during_a_long_wait(server, name, monkeypatch):
    kv, ran = Kyvvu(server.url, server.key(name), agent_id=name), []
    times = refuse_once(kv, monkeypatch, "/claims/read", "60")
    for _ in range(2):
        with pytest.raises(KyvvuBlockedError, match="cannot be reached"):
            run(kv, "refund", ran)
    run(kv, "look", ran)
    assert (ran, len(times), kv.flush()) == (["look"], 1, False)
    server.caller("dana", "approver").call("/stop", {"agent_id": name})
    kv._link.feed.fetch()
    with pytest.raises(KyvvuBlockedError, match="stopped"):
        run(kv, "look", ran)


def test_a_question_is_asked_again_and_not_taken_for_a_denial(server, name, monkeypatch):
    kv, ran = Kyvvu(server.url, server.key(name), agent_id=name, approver="inbox"), []
    refuse_once(kv, monkeypatch, "/approvals", "1")
    dana = server.caller("dana", "approver")
    with ThreadPoolExecutor(1) as pool:
        answering = pool.submit(lambda: dana.answer(eventually(dana.pending)[0]["id"]))
        run(kv, "pay", ran)
    assert (ran, answering.result()["state"]) == (["pay"], "approved")
