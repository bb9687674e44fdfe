"""`kyvvu log end-idle`."""

import json
import time

import pytest
from journal_support import database, exported, log
from server_support import serving
from support import client, kyvvu, policy, write_manifest

from kyvvu_core import Kyvvu, KyvvuBlockedError
from kyvvu_core.journal import idle
from kyvvu_core.journal.reading import JournalReader

POLICIES = [
    policy("tainted_path_block", taint_kind="step.credential", target_kinds=["step.exec"]),
    policy("argument_provenance", sinks={"send": {"args": {"to": "email"}}}),
]


def end_idle(store, *options, age="0s"):
    return json.loads(log(store, "end-idle", "--older-than", age, "--json", *options).stdout)


def states(store):
    return {
        each["task_id"]: each["state"] for each in json.loads(log(store, "list", "--json").stdout)
    }


def chat(kv, key, kind="step.credential", verb="GET"):
    with kv.runner.turn(f"framework:{key}", "write to ann@example.com") as turn:
        kv.step(kind, verb)(lambda: None)()
    return turn.task.id


def days_pass(monkeypatch, days):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + days * 86400)


def test_an_idle_conversation_ends_on_record_and_is_then_pruned(store, monkeypatch):
    kv = client(*POLICIES, log_location=store)
    old, active = chat(kv, "old"), chat(kv, "active")
    days_pass(monkeypatch, 31)
    chat(kv, "active")
    assert end_idle(store, "--agent", "another", age="30d")["ended"] == 0
    assert [end_idle(store, *more, age="30d")["ended"] for more in (["--dry-run"], [], [])] == [
        1,
        1,
        0,
    ]
    assert states(store) == {old: "ended", active: "open"}
    assert database(store).rows("SELECT DISTINCT task FROM kyvvu_memory") == [(2,)]
    last = [record for record in exported(store) if record["task_id"] == old][-1]
    assert (last["kind"], last["step_name"]) == ("task.end", "end_idle")
    log(store, "verify")
    replayed = kyvvu("replay", "-m", write_manifest(*POLICIES), "--log-location", store)
    assert replayed.exit_code == 0, replayed.output

    with pytest.raises(KyvvuBlockedError):
        chat(kv, "active", "step.exec", None)
    assert chat(kv, "old", "step.exec", None) != old
    days_pass(monkeypatch, 91)
    assert "Pruned 1 tasks" in log(store, "prune", "--older-than", "90d").stdout


def test_a_conversation_inside_a_task_that_is_in_use_is_kept(store, monkeypatch):
    kv = client(*POLICIES, log_location=store)
    kv.start_task("outer")
    chat(kv, "inner")
    days_pass(monkeypatch, 31)
    chat(kv, "inner")
    assert end_idle(store, age="30d")["ended"] == 0
    assert end_idle(store)["ended"] == 2


def test_a_task_that_grows_meanwhile_stays_open(store):
    kv, reader = client(*POLICIES, log_location=store), JournalReader(database(store))
    task = reader.task(chat(kv, "busy"))
    chat(kv, "busy")
    assert not idle.end(reader, task)
    assert states(store) == {task.task_id: "open"}


def test_a_clients_task_is_ended_in_its_own_journal_and_the_server_follows(tmp_path):
    with serving(
        tmp_path / "server.db", "-m", write_manifest(*POLICIES, file=tmp_path / "m.yaml")
    ) as server:
        kv = Kyvvu(server.url, server.key("bot"), agent_id="bot", log_location="own.db")
        task, rest = chat(kv, "old"), server.caller("rest")
        rest.start("rest-task")
        assert kv.flush(30)
        assert end_idle(server.store) == {"ended": 1, "kept_uploaded": 1, "dry_run": False}
        rest.evaluate(rest.step("rest-task", "step.model"), 409)
        assert end_idle("own.db")["ended"] == 1 and kv.flush(30)
        assert states(server.store) == {task: "ended", "rest-task": "ended"}
        assert server.caller("v", "viewer").get(f"/task?agent=bot&id={task}").status_code == 200
