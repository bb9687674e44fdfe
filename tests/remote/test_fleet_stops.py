"""The stop switch of a server: for REST agents, and for clients with journals of their own."""

import json

import pytest
from journal_support import exported, log
from server_support import MEMORY_KEY, eventually, serving
from stop_support import STOP_ON_WIPE, acts, block_of
from support import kyvvu

from kyvvu_core import KyvvuBlockedError, KyvvuConfigError


def operate(server, key, *arguments, code=0):
    result = kyvvu(*arguments, env={"KV_API_URL": server.url, "KV_API_KEY": key})
    assert result.exit_code == code, result.output
    return result


def test_one_command_stops_rest_agents_and_clients(server, name, bot, connect):
    kv, dana = connect(server, name, policy_ttl_seconds=0.1), server.key("dana", "approver")
    task, step = kv.start_task(), bot.step(bot.start("t"), "step.message", verb="GET")
    operate(server, dana, "stop", "--agent", name, "--reason", "it loops")
    [refusal] = bot.evaluate(step)["policies"]
    assert refusal["violation_details"] == "the agent was stopped by dana: it loops"
    assert "by dana: it loops" in eventually(lambda: block_of(kv, task))
    listed = operate(server, dana, "stop", "--list", "--agent", name, "--json")
    assert [each["by"] for each in json.loads(listed.stdout)] == ["dana"]

    assert "role approver" in operate(server, bot.key, "resume", "--agent", name, code=1).stderr
    with pytest.raises(KyvvuConfigError, match="approver's api_key"):
        kv.resume()
    assert block_of(kv, task)
    operate(server, dana, "resume", "--agent", name)
    assert not bot.evaluate(step)["blocked"]
    eventually(lambda: not block_of(kv, task))
    assert kv.flush(30)
    assert [(what, said["by"]) for what, said in acts(exported(server.store, "--agent", name))] == [
        ("stop", "dana"),
        ("resume", "dana"),
    ]


def test_a_stop_reaches_the_other_server_of_a_database(postgres_pair, name):
    one, two = postgres_pair
    bot = two.caller(name)
    step, other = (bot.step(bot.start(task), "step.message", verb="GET") for task in "ab")
    assert not bot.run(step)["blocked"]
    one.caller("dana", "approver").call("/stop", {"agent_id": name, "task_id": "a"})
    eventually(lambda: bot.run(step)["blocked"])
    assert not bot.run(other)["blocked"]


def test_an_agent_cannot_stop_another(sqlite_server, name):
    bot = sqlite_server.caller(name)
    bot.call("/stop", {"agent_id": "another"}, 409)
    made = bot.call("/stop", {"agent_id": name})
    bot.call("/stops", {**made, "agent_id": "another"}, 409)


def test_a_conversation_is_stopped_before_its_records_arrive(sqlite_server, name, connect):
    dana, order = sqlite_server.caller("dana", "approver"), {"agent_id": name, "task_id": "chat"}
    assert not dana.call("/stop", order)["is_known"]
    kv = connect(sqlite_server, name)
    with pytest.raises(KyvvuBlockedError), kv.runner.turn("framework:chat", "hello"):
        pass
    assert kv.resume("chat", api_key=dana.key)
    with kv.runner.turn("framework:chat", "hello"):
        pass


@pytest.mark.parametrize("journal", ["none", "own.db", "the server's"])
def test_a_clients_stop_is_the_fleets_and_the_server_lifts_it(
    sqlite_server, name, connect, journal
):
    server, dana = sqlite_server, sqlite_server.caller("dana", "approver")
    journal = server.store if " " in journal else journal
    settings = {"policies": [STOP_ON_WIPE], "policy_ttl_seconds": 0.1, "memory_key": MEMORY_KEY}
    kv = connect(server, name, log_location=journal, **settings)
    other = connect(server, name, log_location="other.db", **settings)
    task, others = (each.runner.resume("framework:chat").task.id for each in (kv, other))
    assert block_of(kv, task, "wipe") and block_of(kv, task)
    assert kv.flush(30)
    assert "No wiping" in eventually(lambda: block_of(other, others))
    assert len(dana.call("/resume", {"agent_id": name, "task_id": "chat"})["lifted"]) == 1
    eventually(lambda: kv.flush(30) and not block_of(kv, task) and not block_of(other, others))

    kv.stop(by="ann")
    [stop] = dana.get("/stops", params={"agent_id": name}).json()["stops"]
    assert stop["by"].startswith("ann") and block_of(kv, task)
    assert kv.resume(api_key=dana.key) and not block_of(kv, task)
    # As after a lost reply.
    assert not server.caller(name).call("/stops", stop)["in_force"]


def test_a_stop_that_was_lifted_in_a_shared_journal_does_not_come_back_when_it_is_sent(
    sqlite_server, name, connect, monkeypatch
):
    monkeypatch.setattr("kyvvu_core.remote.stops.StopSender.send", lambda *_: None)
    server, dana = sqlite_server, sqlite_server.caller("dana", "approver")
    settings = {"policies": [STOP_ON_WIPE], "memory_key": MEMORY_KEY}
    kv = connect(server, name, log_location=server.store, **settings)
    task = kv.start_task()
    assert block_of(kv, task, "wipe")
    [stop] = dana.call("/resume", {"agent_id": name, "task_id": task})["lifted"]
    assert not server.caller(name).call("/stops", stop)["in_force"]


def test_stops_hold_through_an_outage_and_restarts(manifest, tmp_path, connect):
    with serving(tmp_path / "server.db", "-m", manifest) as server:
        key, dana = server.key("bot"), server.caller("dana", "approver")
        dana.call("/stop", {"agent_id": "bot", "task_id": "by-hand"})
        kv = connect(server, "bot", key, policies=[STOP_ON_WIPE])
        tasks = [kv.start_task(each) for each in ("by-hand", "by-policy", "free")]
        server.kill()
        block_of(kv, "by-policy", "wipe")
        kv._link._stop()
        restarted = connect(server, "bot", key)
        assert [bool(block_of(restarted, task)) for task in tasks] == [True, True, False]
        server.start()
        assert restarted.flush(30)
        assert [each["task_id"] for each in dana.get("/stops").json()["stops"]] == tasks[:2]
        log(server.store, "verify")


def test_doctor_shows_the_servers_stop(sqlite_server, name, connect):
    connect(sqlite_server, name, key := sqlite_server.key(name)).stop()
    said = kyvvu("doctor", env={"KV_API_URL": sqlite_server.url, "KV_API_KEY": key}).stdout
    assert f"stopped: {name}" in said
