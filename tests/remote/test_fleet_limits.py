"""A server's ledger: one count for clients with journals of their own, and for REST agents."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml
from journal_support import exported, log
from limit_race import POLICIES, TOTAL, race
from server_support import serving
from stop_support import acts
from support import kyvvu

from kyvvu_core import Kyvvu, KyvvuBlockedError, KyvvuWarning
from kyvvu_core.remote import ledger

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
LIMITS = [
    *POLICIES,
    {"name": "once", "tool": "refund", "limit": {"max": 1, "per": "input.order"}},
    {"name": "twice", "tool": "send", "limit": {"max": 2, "window": "1h"}, "then": "stop"},
    {"name": "shared", "tool": "search", "limit": {"max": 1, "window": "1h", "scope": "all"}},
    {"name": "tokens", "tool": "think", "limit": {"max": 100, "sum_after": "result"}},
    {"name": "in a task", "tool": "look", "limit": {"max": 1, "scope": "task"}},
    {"name": "warns", "tool": "print", "limit": {"max": 5}, "then": "warn"},
    {"name": "hers", "tool": "sign", "agent_id": "her", "limit": {"max": 1, "scope": "all"}},
]


@pytest.fixture(scope="module")
def limits(tmp_path_factory):
    path = tmp_path_factory.mktemp("limits") / "limits.yaml"
    path.write_text(yaml.safe_dump({"name": "limits", "policies": LIMITS}))
    return path


@pytest.fixture(scope="module")
def server(limits):
    with serving(limits.with_name("server.db"), "-m", limits) as server:
        yield server


def block_of(kv, tool, body=lambda: None, **arguments):
    """The text of the call's block, or None if it ran. It has a task of its own."""
    try:
        with kv.task(nested="join"):
            kv.step("step.resource", "POST", step_name=tool)(lambda **_: body())(**arguments)
    except KyvvuBlockedError as block:
        return str(block)
    return None


def counts(server, **wanted):
    return server.caller("v", "viewer").get("/limits", params=wanted).json()["counts"]


def intercept(kv, monkeypatch, path, instead):
    """`instead(request, send)` stands for the network, for the client's requests to `path`."""
    transport = kv._link._connection._transport
    send = transport.handle_request

    def handle(request):
        return instead(request, send) if request.url.path == path else send(request)

    monkeypatch.setattr(transport, "handle_request", handle)


def test_clients_that_race_and_are_killed_use_the_fleets_limit_exactly(server, name):
    key = server.key(name)
    ran = race(lambda number: Kyvvu(server.url, key, name, name, log_location=f"{number}.db"))
    for policy in ("each", "all"):
        used = sum(int(each["used"]) for each in counts(server, agent_id=name, policy=policy))
        assert ran <= used == TOTAL


@pytest.mark.parametrize("shares_the_journal", [False, True])
def test_an_agent_that_moves_to_a_server_takes_its_counts_along(
    server, name, limits, connect, shares_the_journal
):
    journal = server.store if shares_the_journal else "own.db"
    alone = Kyvvu(agent_id=name, policy_file=limits, log_location=journal)
    assert not block_of(alone, "refund", order=1) and not block_of(alone, "send")
    key = server.key(name)
    one, two = (connect(server, name, key, log_location=journal) for _ in range(2))
    assert block_of(one, "refund", order=1) and not block_of(one, "refund", order=2)
    assert not block_of(one, "send") and block_of(two, "send")
    assert [each["used"] for each in counts(server, agent_id=name, policy="twice")] == ["2"]

    count = {"agent_id": name, "policy": "once", "key": "1"}
    server.caller("a", "approver").post("/limits/reset", json=count).raise_for_status()
    assert not block_of(two, "refund", order=1) and block_of(one, "refund", order=1)


def test_workers_that_hand_a_count_over_at_once_add_it_once(server, name, limits, connect):
    block_of(Kyvvu(agent_id=name, policy_file=limits, log_location="own.db"), "print")
    key = server.key(name)
    workers = [connect(server, name, key, log_location="own.db") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(block_of, workers, ["print"] * 4))
    assert [each["used"] for each in counts(server, agent_id=name, policy="warns")] == ["5"]


def test_clients_and_rest_agents_share_a_count_that_an_approver_can_reset(
    server, name, bot, connect, monkeypatch
):
    one, two = (connect(server, name, log_location=each) for each in ("one.db", "none"))
    sent = []
    intercept(one, monkeypatch, "/claims/read", lambda it, send: sent.append(it.read()) or send(it))
    refund = bot.step(bot.start("t"), "step.resource", "refund", verb="POST")
    assert not block_of(one, "refund", order="SECRET-1")
    assert "would pass the limit" in block_of(two, "refund", order="SECRET-1")
    assert bot.run({**refund, "input": {"order": "SECRET-1"}})["blocked"]
    assert not bot.run({**refund, "input": {"order": 7}})["blocked"]
    assert block_of(one, "refund", order=7.0)
    assert not block_of(connect(server, f"{name}-other"), "refund", order=7)
    assert sent and b"SECRET" not in b"".join(sent)

    def operate(role, *arguments):
        settings = {"KV_API_URL": server.url, "KV_API_KEY": server.key("dana", role)}
        return kyvvu("limits", *arguments, "--agent", name, "--policy", "once", env=settings)

    assert [each["used"] for each in json.loads(operate("viewer", "--json").stdout)] == ["1", "1"]
    assert "More than one" in operate("approver", "reset").stderr
    for role in ("viewer", "agent"):
        assert "role approver" in operate(role, "reset", "--key", "7").stderr
    assert operate("approver", "reset", "--key", "7", "--reason", "timed out").exit_code == 0
    assert not block_of(two, "refund", order=7) and block_of(two, "refund", order="SECRET-1")
    assert one.flush(30) and two.flush(30)
    [(what, said)] = acts(exported(server.store, "--agent", name))
    assert (what, said["by"], said["reason"]) == ("reset_limit", "dana", "timed out")
    log(server.store, "verify")


def test_a_client_whose_reply_was_lost_claims_once(server, name, connect, monkeypatch):
    kv, replies = connect(server, name), []

    def lose_two_replies(request, send):
        replies.append(send(request))
        if len(replies) > 2:
            return replies[-1]
        replies[-1].close()
        raise httpx.ReadError("cut")

    intercept(kv, monkeypatch, "/claims", lose_two_replies)
    assert not block_of(kv, "send") and not block_of(kv, "send")
    assert "room again at" in block_of(kv, "send")
    assert [each["used"] for each in counts(server, agent_id=name, policy="twice")] == ["2"]


def test_in_an_outage_only_steps_that_claim_are_blocked(limits, connect, monkeypatch):
    monkeypatch.setattr(ledger, "RETRY_SECONDS", 0)
    with serving(Path("server.db").absolute(), "-m", limits) as server:
        kv = connect(server, "bot")
        assert not block_of(kv, "send")
        assert not block_of(kv, "think", lambda: server.kill() or 100)
        with kv.task():
            assert "cannot be reached" in block_of(kv, "send", pytest.fail)
            assert not block_of(kv, "anything else") and not block_of(kv, "look")
            assert block_of(kv, "look")
            with pytest.warns(KyvvuWarning):
                assert not block_of(kv, "print")
        kv._link.before_patch()  # Its threads end, as in a kill.
        server.start()
        # What was used meanwhile counts, as does what was claimed before both restarted.
        kv = connect(server, "bot")
        assert "would pass the limit" in block_of(kv, "think")
        assert not block_of(kv, "send") and block_of(kv, "send")
        assert kv.flush(30)
        assert [each["used"] for each in counts(server, policy="tokens")] == ["100"]


def test_steps_do_not_each_wait_for_a_server_that_hangs(server, name, connect, monkeypatch):
    kv, requests = connect(server, name), []
    monkeypatch.setattr(ledger, "REPLY_SECONDS", 0.5)

    def hang(request, send):
        requests.append(time.sleep(0.5))
        raise httpx.ReadTimeout("no reply")

    intercept(kv, monkeypatch, "/claims/read", hang)
    assert block_of(kv, "send")
    monkeypatch.setattr(ledger, "REPLY_SECONDS", 60)
    assert block_of(kv, "send") and len(requests) == 1


def test_a_coroutine_waits_for_the_ledger_in_a_thread(server, name, connect, monkeypatch):
    kv, threads = connect(server, name), []

    def note_thread(request, send):
        threads.append(threading.get_ident())
        return send(request)

    for path in ("/claims/read", "/claims"):
        intercept(kv, monkeypatch, path, note_thread)

    @kv.step("step.resource", "POST")
    async def think():
        return 60

    async def run():
        async with kv.task():
            return await asyncio.gather(think(), return_exceptions=True)

    assert [asyncio.run(run()) for _ in range(2)] == [[60], [60]]
    assert isinstance(asyncio.run(run())[0], KyvvuBlockedError)
    assert len(threads) == 5 and threading.get_ident() not in threads


def test_a_clients_own_limit_is_the_fleets_too(server, name, connect):
    own = [{"name": "own", "tool": "mail", "limit": {"max": 1, "scope": "all", "window": "1d"}}]
    one, two = (connect(server, each, policies=own, log_location="none") for each in (name, "two"))
    assert not block_of(one, "mail") and block_of(two, "mail")


def test_an_agent_can_neither_use_nor_free_what_is_anothers(server, name, connect, monkeypatch):
    kv, sent, other = connect(server, name), [], server.caller(f"{name}-other")
    intercept(kv, monkeypatch, "/claims", lambda it, send: sent.append(it.read()) or send(it))
    assert not block_of(kv, "send") and not block_of(kv, "search")
    own, shared = map(json.loads, sent)
    other.call("/claims", own, 409)
    [claim] = shared["claims"]
    other.call("/claims", {**shared, "claims": [{**claim, "amount": "-1"}]}, 422)

    time.sleep(1)
    short = {**claim["terms"], "window": 1, "max": "1000"}
    assert not other.call("/claims", {**shared, "claims": [{**claim, "terms": short}]})["is_made"]
    assert block_of(kv, "search")
    hers = {"terms": {**short, "name": '["limits", "hers"]'}, "amount": "1", "key": "#" + "0" * 64}
    other.call("/claims/read", {"task_id": "t", "claims": [hers]}, 409)
    used = {each["policy"]: each["used"] for each in counts(server, agent_id=name)}
    assert (used["twice"], used["shared"]) == ("1", "1")


@pytest.mark.parametrize(("path", "tool"), [("/claims/read", "send"), ("/claims", "think")])
def test_a_tasks_other_steps_do_not_wait_for_the_server(
    server, name, connect, monkeypatch, path, tool
):
    kv, went_on = connect(server, name), []
    task = kv.start_task()

    def meanwhile(request, send):
        other = threading.Thread(
            target=lambda: went_on.append(kv.add_step("step.model", "plan", task_id=task))
        )
        other.start()
        other.join(5)
        assert went_on
        return send(request)

    intercept(kv, monkeypatch, path, meanwhile)
    assert not block_of(kv, tool, lambda: 7) and len(went_on) == 1
    assert len(counts(server, task_id=task)) == 1


def test_a_server_takes_a_record_of_two_policies_with_one_name(server, name, connect):
    kv = connect(server, name, policies=[{"name": "once", "tool": "wipe"}])
    assert block_of(kv, "wipe") and kv.flush(30)
    assert any(each["step_name"] == "wipe" for each in exported(server.store, "--agent", name))
