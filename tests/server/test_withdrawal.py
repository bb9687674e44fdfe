"""A request that nobody waits for cannot be approved, and an approved call is followed up."""

import socket
import time
from contextlib import contextmanager

import pytest
from journal_support import change, database, exported
from server_support import eventually, serving

GONE = "its agent stopped waiting"


@pytest.fixture
def person(server):
    return server.caller("ann", "approver")


def payment(bot, task="t"):
    return bot.step(bot.start(task), "step.resource", "pay", verb="POST", input={"to": "IBAN"})


def ask(bot, task="t"):
    pay = payment(bot, task)
    return pay, bot.evaluate(pay, ask=True)["approval_id"]


def standing(caller, id):
    found = caller.get(f"/approvals/{id}").json()
    return found["state"], found["reason"]


def seconds_to_return(server, id):
    found = "SELECT gone_at FROM kyvvu_approvals WHERE id = ?"
    [(gone_at,)] = database(server.store).rows(found, id)
    return gone_at - time.time() if gone_at else float("nan")


def let_pass(server, id, seconds):
    aging = "UPDATE kyvvu_approvals SET gone_at = gone_at - ? WHERE id = ?"
    change(server.store, aging, seconds, id)


@contextmanager
def waiting(server, bot, id):
    """A wait whose connection is then cut, as when its process is killed."""
    with socket.create_connection(("127.0.0.1", server.port)) as line:
        head = f"GET /approvals/{id}?wait=30 HTTP/1.1\r\nAuthorization: Bearer {bot.key}"
        line.sendall(f"{head}\r\n\r\n".encode())
        eventually(lambda: seconds_to_return(server, id) > 80)
        yield


def answers_on_record(server, bot):
    return [
        (record["output"]["decision"], record["properties"]["approval"].get("reason"))
        for record in exported(server.store, "--agent", bot.name)
        if record["step_name"] == "approval"
    ]


def withdrawal(cause):
    return [("deny", f"the request was withdrawn: {cause}")]


def test_an_agent_withdraws_its_own_request(server, bot, person):
    pay, id = ask(bot)
    server.caller("stranger").call(f"/approvals/{id}/withdraw", {}, 404)
    for _ in range(2):
        assert bot.post(f"/approvals/{id}/withdraw").json()["state"] == "withdrawn"
    assert answers_on_record(server, bot) == withdrawal("its agent cancelled the call")
    assert "withdrawn" in person.answer(id, status=409)["detail"]
    assert id not in str(person.pending())
    question = "SELECT question FROM kyvvu_approvals WHERE id = ?"
    assert database(server.store).rows(question, id) == [(None,)]
    assert bot.evaluate(pay, approval_id=id)["blocked"]
    assert len(answers_on_record(server, bot)) == 1


def test_an_approval_that_is_given_back_clears_nothing(bot, person):
    pay, id = ask(bot)
    person.answer(id)
    bot.post(f"/approvals/{id}/withdraw")
    bot.evaluate(pay, 409, approval_id=id)
    assert bot.get(f"/approvals/{id}").json()["outcome"] == "not_run"


def test_a_killed_agents_request_is_withdrawn_by_any_process(postgres_pair, name):
    one, two = postgres_pair
    bot, person = one.caller(name), two.caller("ann", "approver")
    _, id = ask(bot)
    with waiting(one, bot, id):
        pass
    eventually(lambda: seconds_to_return(one, id) < 5)
    let_pass(one, id, 5)
    person.answer(id, status=409)
    assert standing(person, id) == ("withdrawn", GONE)
    assert eventually(lambda: answers_on_record(one, bot)) == withdrawal(GONE)
    assert GONE in person.get("/inbox").text


def test_an_agent_that_is_cut_off_and_still_waits_keeps_its_request(server, bot, person):
    _, id = ask(bot)
    with waiting(server, bot, id):
        with waiting(server, bot, id), waiting(server, person, id):
            time.sleep(0.1)
        time.sleep(0.5)
        eventually(lambda: seconds_to_return(server, id) > 80)
        let_pass(server, id, 10)
        person.answer(id)


def test_only_an_agent_that_has_begun_to_wait_must_come_back(server, bot, person):
    (_, patient), (_, silent) = ask(bot, "a"), ask(bot, "b")
    bot.get(f"/approvals/{patient}")
    person.get(f"/approvals/{patient}?wait=0.01")
    bot.get(f"/approvals/{silent}?wait=0.01")
    let_pass(server, silent, 50)
    bot.get(f"/approvals/{silent}")
    assert seconds_to_return(server, silent) > 50
    for id in (patient, silent):
        let_pass(server, id, 61)
    person.answer(patient)
    person.answer(silent, status=409)


def test_a_revoked_key_takes_its_requests_with_it(server, bot, person):
    successor = server.caller(bot.name)
    (_, lost), (_, taken_over) = ask(bot, "a"), ask(bot, "b")
    successor.get(f"/approvals/{taken_over}?wait=0.01")
    server.keys.revoke(bot.key)
    person.answer(lost, status=409)
    person.answer(taken_over)
    cause = "its agent's key was revoked"
    assert eventually(lambda: answers_on_record(server, bot)) == withdrawal(cause)


def test_a_request_that_expires_with_nobody_there_is_on_record_once(server, bot):
    pay = payment(bot)
    id = bot.evaluate(pay, ask=True, timeout_seconds=0)["approval_id"]
    answers = eventually(lambda: answers_on_record(server, bot))
    assert answers == [("deny", "nobody answered in the inbox in time")]
    assert bot.evaluate(pay, approval_id=id)["recorded_seq"]
    assert answers_on_record(server, bot) == answers


def test_the_servers_own_downtime_is_not_held_against_an_agent(manifest, tmp_path):
    with serving(tmp_path / "journal.db", "-m", manifest) as server:
        bot = server.caller("bot")
        _, id = ask(bot)
        with waiting(server, bot, id):
            server.kill()
        let_pass(server, id, 300)
        server.start()
        server.caller("ann", "approver").answer(id)


def test_what_became_of_a_dead_agents_request_is_kept_while_its_task_is(server, bot, person):
    (_, kept), (_, removed) = ask(bot, "open"), ask(bot, "ended")
    bot.post(f"/approvals/{kept}/withdraw")
    bot.call("/end_task", {"task_id": "ended", "agent_id": bot.name})
    change(server.store, "UPDATE kyvvu_approvals SET asked = 1 WHERE agent_id = ?", bot.name)
    eventually(lambda: person.get(f"/approvals/{removed}").status_code == 404)
    assert standing(person, kept)[0] == "withdrawn"


def test_the_inbox_says_what_came_of_each_approved_call(server, bot, person):
    """The calls are all alike, and finish in another order than they were approved in."""
    pay = payment(bot)
    unused, running, failing, fine, late = ids = [
        bot.evaluate(pay, ask=True)["approval_id"] for _ in range(5)
    ]

    def outcomes():
        return [person.get(f"/approvals/{id}").json()["outcome"] for id in ids]

    for id in ids:
        person.answer(id)
    assert bot.get(f"/approvals/{unused}").json()["state"] == "approved"
    actions = {
        id: bot.evaluate(pay, approval_id=id)["action_id"] for id in (fine, running, failing)
    }
    eventually(lambda: outcomes() == ["not_run", "started", "started", "started", "not_run"])
    bot.record(pay, action_id=actions[failing], output={"status": "failed"})
    bot.record(pay, action_id=actions[fine], output={"status": "success"})
    bot.call("/register_agent", {"agent_data": {}, "context": bot.context})
    assert bot.evaluate(pay, approval_id=late)["blocked"]
    eventually(lambda: outcomes() == ["not_run", "started", "failed", "ran", "blocked"])
    for path in ("/inbox", f"/task?agent={bot.name}&id=t"):
        page = person.get(path).text
        for text in ("Has not run", "Started", "Ran and failed", "Ran", "Blocked all the same"):
            assert f"<b>{text}</b>" in page
