import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timedelta, timezone

import pytest
from journal_support import change, exported, log
from server_support import eventually, serving
from support import kyvvu

DONE = {"status": "success"}


def violated(verdict):
    return [policy["name"] for policy in verdict["policies"] if policy["violated"]]


def test_the_whole_flow_is_on_record_once(server, bot):
    assert bot.evaluate(bot.step("t", "task.start"))["action"] == "allow"
    run = bot.step(bot.start("t"), "step.exec", "run", input={"command": "SECRET"})
    block = bot.evaluate(run)
    assert (block["blocked"], block["recorded_seq"], block["approvable"]) == (True, 2, True)
    assert (violated(block), len(block["policies"])) == (["exec needs a gate"], 9)
    bot.record(run, 422, action_id=block["action_id"], output=DONE)
    bot.record(bot.step("t", "step.gate"), output={"decision": "pass"})
    allowed = bot.evaluate(run)
    assert (allowed["action"], allowed["recorded_seq"], violated(allowed)) == ("allow", None, [])
    assert bot.record(run, action_id=allowed["action_id"], output=DONE)["seq"] == 4
    bot.record(run, 422, action_id=allowed["action_id"], output=DONE)
    assert bot.evaluate(bot.step("t", "task.end"))["action"] == "allow"
    bot.record(bot.step("t", "task.end"))
    ending = {"task_id": "t", "agent_id": bot.name}
    assert bot.call("/end_task", ending) == {"status": "ok", "task_id": "t"}
    bot.call("/end_task", ending, 409)
    bot.evaluate(run, 409)
    bot.record(bot.step("t", "task.start"), 409)

    records = exported(server.store, "--agent", bot.name)
    statuses = [record.get("output", {}).get("status") for record in records]
    assert statuses == [None, "blocked", None, "success", None]
    assert "SECRET" not in str(records)


def test_what_does_not_fit_is_refused(bot):
    step = bot.step("t", "step.model")
    bot.evaluate(step, 409)
    bot.call("/end_task", {"task_id": "t", "agent_id": bot.name}, 409)
    bot.start("t")
    bot.record(bot.step("t", "task.start"), 409)
    bot.evaluate(bot.step("t", "task.start"), 409)
    [problem] = bot.evaluate({**step, "verb": "GET"}, 422)["detail"]
    assert problem.keys() == {"type", "loc", "msg"}
    assert "takes no verb" in problem["msg"]
    bot.evaluate({**step, "task_id": "a b"}, 422)
    bot.evaluate({**step, "meta": {"kyvvu.eval": 1}}, 422)
    bot.record(step, 422)
    bot.record(bot.step("t", "step.gate"), 422, output={"decision": "maybe"})
    reserved = bot.evaluate(step)["action_id"]
    bot.record(bot.step("t", "step.gate"), 422, action_id=reserved, output={"decision": "pass"})
    for body in (b"{", b"\xff", b"[" * 100_000, b'{"intended": "\\ud800", "\\ud800": NaN}'):
        response = bot.post("/evaluate", content=body, headers={"Content-Type": "application/json"})
        assert response.status_code in (400, 422)


def test_a_large_body_is_a_413_whether_or_not_it_says_so(sqlite_server, name):
    bot = sqlite_server.caller(name)
    chunks = [b" " * 2**20] * 17
    assert bot.post("/evaluate", content=b"".join(chunks)).status_code == 413
    assert bot.post("/evaluate", content=iter(chunks)).status_code == 413
    step = bot.step(bot.start("t"), "step.model", input={"text": "x" * 15 * 2**20})
    assert bot.evaluate(step)["action"] == "allow"


def test_a_key_reaches_only_its_own_agent(server, bot):
    other = server.caller(f"other {bot.name}")
    other.name = other.context["agent_id"] = server.keys.find(other.key).agent_id
    step = bot.step(bot.start("t"), "step.model")
    other.evaluate(step, 409)
    other.evaluate(other.step("t", "step.model"), 409)
    other.record(step, 409, output=DONE)
    other.call("/end_task", {"task_id": "t", "agent_id": bot.name}, 409)
    other.call("/register_agent", {"agent_data": {}, "context": bot.context}, 409)
    other.call("/records", {"agent_id": bot.name, "tasks": []}, 409)
    other.start("t")
    other.record(other.step("t", "step.gate"), output={"decision": "pass"})
    assert bot.evaluate(bot.step("t", "step.exec"))["blocked"]


def test_an_outcome_brings_its_usage_and_needs_no_action_id(server, bot):
    step = bot.step(bot.start("t"), "step.model")
    bot.evaluate(step)
    assert bot.record(step, properties={"usage": {"tokens": 500}}, output=DONE)["seq"] == 2
    assert violated(bot.evaluate(step)) == ["token budget"]


def test_a_step_that_was_never_evaluated_is_judged_and_a_gate_with_no_decision_denies(bot):
    bot.record(bot.step(bot.start("t"), "step.gate"), output=DONE)
    assert bot.record(bot.step("t", "step.exec"), output=DONE)["blocked"]


def test_blocked_boundaries_are_on_record(server, bot):
    assert bot.evaluate(bot.step("a", "task.start", "!"))["blocked"]
    assert bot.record(bot.step("b", "task.start", "!"))["blocked"]
    bot.evaluate(bot.step("b", "step.model"), 409)
    assert bot.evaluate(bot.step(bot.start("c"), "task.end", "!"))["blocked"]
    assert not bot.run(bot.step("c", "step.model"))["blocked"]
    bot.call("/end_task", {"task_id": "c", "agent_id": bot.name})
    listed = log(server.store, "list", "--agent", bot.name, "--verdict", "block").stdout
    assert [line.split()[2] for line in listed.splitlines()[1:]] == ["ended", "failed", "failed"]


def test_the_context_comes_from_the_request_or_else_the_registration(bot):
    record = {"name": "Bot", "declared_tools": ["recall"], "risk_classification": "high"}
    bot.call("/register_agent", {"agent_data": record, "context": bot.context})
    recall = bot.step(bot.start("t"), "step.self", "recall", verb="GET")
    assert bot.run(recall)["action"] == "allow"
    assert bot.run(bot.step("t", "step.unknown"))["blocked"]
    bot.context |= {"agent_allowed_tools": [], "risk_classification": "minimal"}
    assert bot.run(recall)["action"] == "warn"
    assert not bot.run(bot.step("t", "step.unknown"))["blocked"]


def test_the_report_counts_the_policy_that_a_registration_violated(sqlite_server, name):
    bot = sqlite_server.caller(name)
    bot.call("/register_agent", {"agent_data": {}, "context": bot.context})
    assert bot.run(bot.step(bot.start("t"), "step.model"))["blocked"]
    shown = kyvvu("report", "--json", "--agent", name, "--log-location", sqlite_server.store)
    found = json.loads(shown.stdout)
    assert {each["name"]: each["blocked"] for each in found["policies"]}["has a name"] == 1
    assert "has a name" not in [each["name"] for each in found["never_fired"]]


def test_a_tasks_last_context_holds_in_another_process(postgres_pair, name):
    first = postgres_pair[0].caller(name)
    second = postgres_pair[1].caller(name, key=first.key)
    step = first.step(first.start("t"), "step.unknown")
    for risk, is_blocked in (("high", True), ("minimal", False), ("high", True)):
        first.context["risk_classification"] = risk
        assert first.run(step)["blocked"] is is_blocked
        assert second.record(step, output=DONE)["blocked"] is is_blocked


def test_a_caller_cannot_choose_the_hour_and_is_told_so(sqlite_server, name):
    bot = sqlite_server.caller(name)
    step, now = bot.step(bot.start("t"), "step.model"), datetime.now(timezone.utc)
    bot.context["now"] = now.isoformat()
    reserved = bot.evaluate(step)["action_id"]
    for hours in (-1, 1):
        bot.context["now"] = (now + timedelta(hours=hours)).isoformat()
        assert "context.now is not the server's time" in bot.evaluate(step, 422)["detail"]
        bot.call("/register_agent", {"agent_data": {}, "context": bot.context}, 422)
        bot.call("/record", {"step": bot.step("t", "task.end"), "context": bot.context}, 422)
    # The step has run, and its outcome is not judged.
    outcome = {**step, "action_id": reserved, "output": DONE}
    assert bot.call("/record", {"step": outcome, "context": bot.context})["seq"] == 2


def test_provenance_holds_across_requests_with_and_without_a_context(bot):
    bot.context["risk_classification"] = "limited"
    words = bot.step(bot.start("t"), "step.message", verb="GET", input={"text": "Ask a@x.test"})
    bot.record(words, output=DONE)
    bot.run(bot.step("t", "step.resource", "contacts", verb="GET"), [{"email": "b@x.test"}])
    blocked = [
        bot.run(bot.step("t", "step.message", "send_email", verb="POST", input={"to": to}))[
            "blocked"
        ]
        for to in ("a@x.test", "b@x.test", "c@x.test")
    ]
    assert blocked == [False, False, True]


def test_two_processes_share_limits_steps_and_registrations(postgres_pair, name):
    first = postgres_pair[0].caller(name)
    both = [first, postgres_pair[1].caller(name, key=first.key)]
    step = first.step(first.start("t"), "step.model")
    with ThreadPoolExecutor(12) as pool:
        verdicts = list(pool.map(lambda n: both[n % 2].evaluate(step), range(12)))
    allowed = [(n, each["action_id"]) for n, each in enumerate(verdicts) if not each["blocked"]]
    assert len(allowed) == 3
    for n, action_id in allowed:
        both[1 - n % 2].record(step, action_id=action_id, output=DONE)

    read = first.step("t", "step.resource", verb="GET")
    for record, is_blocked in (({}, True), ({"name": "Bot"}, False)):
        verdict = first.call("/register_agent", {"agent_data": record, "context": first.context})
        assert verdict["blocked"] is is_blocked
        assert both[1].run(read)["blocked"] is is_blocked
        assert both[1].get("/health").json()["registration_blocked"] is is_blocked
    log(postgres_pair[0].store, "verify")


def test_with_no_store_no_step_is_allowed_and_the_server_comes_back(postgres, postgres_pair, name):
    bot = postgres_pair[0].caller(name)
    step = bot.step(bot.start("t"), "step.model")
    postgres.stop()
    try:
        assert "pa55word" not in bot.evaluate(step, 503)["detail"]
        assert postgres_pair[0].caller().get("/health").status_code == 200
    finally:
        postgres.start()
    assert bot.evaluate(step)["action"] == "allow"


def test_a_locked_journal_holds_up_no_other_request(sqlite_server, name):
    """More agents wait than the server has threads for, and each gets its own answer."""
    bot, viewer = sqlite_server.caller(name), sqlite_server.caller("v", "viewer")
    steps = [bot.step(bot.start(f"t{n}"), "step.model", action_id=f"a{n}") for n in range(40)]
    lock = sqlite3.connect(sqlite_server.store, isolation_level=None)
    with ThreadPoolExecutor(len(steps)) as pool, closing(lock):
        lock.execute("BEGIN IMMEDIATE")
        waiting = [pool.submit(bot.evaluate, step) for step in steps]
        for path in ("/health", "/tasks", "/metrics"):
            assert viewer.get(path).status_code == 200
        assert not any(each.done() for each in waiting)
        lock.close()
        verdicts = [(each.result()["action"], each.result()["action_id"]) for each in waiting]
    assert verdicts == [("allow", step["action_id"]) for step in steps]


class TestAsking:
    @pytest.fixture
    def person(self, server):
        return server.caller("Zoë", "approver")

    @pytest.fixture
    def pay(self, bot):
        return bot.step(bot.start("t"), "step.resource", "pay", verb="POST", input={"amount": 5})

    def test_an_approval_clears_that_call_once(self, server, bot, person, pay):
        asked = bot.evaluate(pay, ask=True)
        id = asked["approval_id"]
        assert (asked["blocked"], asked["recorded_seq"]) == (True, None)
        bot.evaluate(pay, 409, approval_id=id)
        bot.answer(id, status=403)
        [shown] = [each for each in person.pending() if each["id"] == id]
        assert shown["question"]["arguments"] == {"amount": 5}
        assert not any(each["question"] for each in server.caller("v", "viewer").pending())
        assert server.caller("stranger").get(f"/approvals/{id}").status_code == 404
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(bot.get, f"/approvals/{id}?wait=60")
            person.answer(id, reason="invoice 7")
            assert waiting.result().json()["state"] == "approved"
            person.answer(id, False, 409)
            bot.evaluate({**pay, "input": {"amount": 5000}}, 409, approval_id=id)
            body = {"intended": pay, "context": bot.context, "approval_id": id}
            replies = list(pool.map(lambda _: bot.post("/evaluate", json=body), range(4)))
        assert sorted(reply.status_code for reply in replies) == [200, 409, 409, 409]
        assert [reply.json().get("action") for reply in replies].count("allow") == 1
        assert bot.evaluate(pay, ask=True)["approval_id"] not in (None, id)
        records = exported(server.store, "--agent", bot.name)
        assert [each["meta"].get("kyvvu.approved_by") for each in records].count("Zoë") == 1

    def test_a_no_a_time_out_and_the_end_of_a_turn_leave_the_block(self, bot, person, pay):
        denied, lapsed = (bot.evaluate(pay, ask=True)["approval_id"] for _ in range(2))
        expired = bot.evaluate(pay, ask=True, timeout_seconds=0)["approval_id"]
        person.answer(denied, False)
        person.answer(lapsed)
        person.answer(expired, status=409)
        for id in (denied, expired):
            assert bot.evaluate(pay, approval_id=id)["recorded_seq"]
        bot.record(bot.step("t", "task.idle"), properties={"task": {"reason": "turn_end"}})
        bot.evaluate(pay, 409, approval_id=lapsed)

    @pytest.mark.parametrize("ending", ["task.end", "task.error", "task.idle", "/end_task"])
    def test_a_request_ends_with_its_task_or_turn(self, server, bot, person, pay, ending):
        other = server.caller(f"other-{bot.name}")
        other.start("t")
        asked = [
            bot.evaluate(pay, ask=True),
            bot.evaluate({**pay, "task_id": bot.start("u")}, ask=True),
            other.evaluate({**pay, "agent_id": other.name}, ask=True),
        ]
        if ending == "/end_task":
            bot.call(ending, {"task_id": "t", "agent_id": bot.name})
        else:
            bot.record(bot.step("t", ending), properties={"task": {"reason": "turn_end"}})
        ids = [each["approval_id"] for each in asked]
        states = [person.get(f"/approvals/{id}").json()["state"] for id in ids]
        assert states == ["expired", "pending", "pending"]
        for id, status in zip(ids, (409, 200, 200), strict=True):
            person.answer(id, False, status)

    def test_a_block_that_a_full_inbox_cannot_take_is_on_record(self, server, bot, pay):
        filling = """INSERT INTO kyvvu_approvals (id, agent_id, task_id, step_name, asked, expires,
            state) WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 999)
            SELECT 'filler-' || i, ?, 't', 'pay', 4e9, 4e9, 'pending' FROM n"""
        change(server.store, filling, bot.name)
        try:
            assert bot.evaluate(pay, ask=True)["approval_id"]
            bot.evaluate(pay, 429, ask=True)
        finally:
            change(server.store, "DELETE FROM kyvvu_approvals WHERE agent_id = ?", bot.name)
        _, asked, *_, blocked = exported(server.store, "--agent", bot.name)
        assert (asked["step_name"], blocked["output"]["status"]) == ("approval_request", "blocked")

    def test_an_approval_lapses_and_is_later_removed(self, server, bot, person, pay):
        id = bot.evaluate(pay, ask=True)["approval_id"]
        person.answer(id)
        aging = "UPDATE kyvvu_approvals SET {0} = {0} - ? WHERE id = ?"
        change(server.store, aging.format("expires"), 600 + 61, id)
        bot.evaluate(pay, 409, approval_id=id)
        change(server.store, aging.format("asked"), 30 * 86400, id)
        eventually(lambda: bot.get(f"/approvals/{id}").status_code == 404)

    def test_nobody_is_asked_about_what_an_approval_cannot_clear(self, bot):
        bot.run(bot.step(bot.start("t"), "step.credential", verb="GET"))
        verdict = bot.evaluate(bot.step("t", "step.resource", verb="DELETE"), ask=True)
        assert (verdict["blocked"], verdict["approval_id"]) == (True, None)
        [cause] = [each["caused_by"] for each in verdict["policies"] if each["violated"]]
        assert cause == {"seq": 2, "step_name": "step.credential"}


def test_arguments_leave_the_disk_when_answered_or_expired(manifest, tmp_path):
    def on_disk(text):
        return any(text in path.read_bytes() for path in tmp_path.glob("journal.db*"))

    with serving(tmp_path / "journal.db", "-m", manifest) as server:
        bot, person = server.caller("bot"), server.caller("ann", "approver")
        # Closing a file drops this process's locks on it, so it must hold no connection.
        del server.keys
        pay = bot.step(bot.start("t"), "step.resource", "pay", verb="POST")
        asked = bot.evaluate({**pay, "input": {"to": "IBAN-ONE " * 2000}}, ask=True)
        bot.evaluate({**pay, "input": {"to": "IBAN-TWO"}}, ask=True, timeout_seconds=0)
        assert on_disk(b"IBAN-ONE")
        person.answer(asked["approval_id"])
        eventually(lambda: not on_disk(b"IBAN-"))


def test_arguments_leave_the_disk_though_the_server_dies_after_the_answer(manifest, tmp_path):
    with serving(tmp_path / "journal.db", "-m", manifest) as server:
        bot, person = server.caller("bot"), server.caller("ann", "approver")
        pay = bot.step(bot.start("t"), "step.resource", "pay", verb="POST", input={"to": "IBAN-1"})
        id = bot.evaluate(pay, ask=True)["approval_id"]
        # A reader keeps the log from being emptied, and from being removed by the next start.
        with closing(sqlite3.connect(server.store, isolation_level=None)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM kyvvu_approvals").fetchall()
            person.answer(id)
            server.kill()
            reader.execute("COMMIT")
            log_file = tmp_path / "journal.db-wal"
            assert b"IBAN-1" in log_file.read_bytes()
            server.start()
            eventually(lambda: b"IBAN-1" not in log_file.read_bytes())
