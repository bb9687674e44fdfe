import json
import time
from pathlib import Path

import pytest
from journal_support import change, database, exported, log
from support import client, kyvvu, policy

from kyvvu_core import KyvvuBlockedError, TaskClosedError
from kyvvu_core.journal import record

NO_EXEC = policy(
    "step_not_after",
    "No code after \x1b[2J",
    forbidden_predecessor_kinds=["step.model"],
    target_kinds=["step.exec"],
)
RECORD = "task = 1 AND position = {}".format


@pytest.fixture
def filled(store):
    """`stopped` has 5 records and has ended. `idle` has 3 and is open."""
    for agent, task_id in (("a", "stopped"), ("b", "idle")):
        kv = client(NO_EXEC, log_location=store, agent_id=agent)
        kv.start_task(task_id)
        kv.step("step.model", step_name="thínk")(lambda: None)()
        if task_id == "stopped":
            with pytest.raises(KyvvuBlockedError):
                kv.add_step("step.exec", "run")
            kv.end_task()
    return store


def listed(store, *arguments):
    return [task["task_id"] for task in json.loads(log(store, "list", "--json", *arguments).stdout)]


def sealed(store, encoding="utf-8"):
    Path("seal.jsonl").write_text(log(store, "seal").stdout, encoding=encoding, newline="\r\n")
    return ["verify", "--seal", "seal.jsonl"]


def test_list_filters_by_agent_verdict_and_time(filled):
    assert listed(filled) == listed(filled, "--since", "1h") == ["idle", "stopped"]
    assert listed(filled, "--agent", "a") == listed(filled, "--verdict", "block") == ["stopped"]
    assert listed(filled, "--verdict", "allow") == listed(filled, "--limit", "1") == ["idle"]
    assert listed(filled, "--until", "2020-01-01") == listed(filled, "--agent", "' OR 1=1 --") == []
    assert log(filled, "list").stdout.splitlines()[2].split()[2:] == [
        "ended",
        "4",
        "0",
        "1",
        "stopped",
        "a",
    ]
    log(filled, "list", "--since", "7", code=2)


def test_show_says_why_a_step_was_stopped(filled):
    shown = log(filled, "show", "stopped").stdout
    assert "BLOCK  step.exec run (blocked)" in shown
    assert "No code after \\x1b[2J (critical): requires that no step.model comes earlier" in shown
    assert "Caused by step 2 thínk." in shown
    assert json.loads(log(filled, "show", "stopped", "--json").stdout) == exported(
        filled, "stopped"
    )
    assert "has no task" in log(filled, "show", "absent", code=1).stderr


@pytest.mark.parametrize("held_back", [1, 100])
def test_export_has_each_step_once_with_its_outcome(monkeypatch, held_back):
    monkeypatch.setattr(record, "_HELD_BACK_FOR_ORDER", held_back)
    kv = client(NO_EXEC, log_location="journal.db")
    inner = kv.step("step.model", step_name="inner")(
        lambda: [kv.add_step("step.model") for _ in range(3)]
    )
    kv.start_task()
    kv.step("step.model", step_name="outer")(lambda: (inner(), kv.end_task()))()
    found = {each["seq"]: each.get("output", {}).get("status") for each in exported("journal.db")}
    assert found == {1: None, 2: "abandoned", **dict.fromkeys(range(3, 7), "success"), 7: None}
    assert (list(found) == sorted(found)) == (held_back == 100)


def test_changing_any_column_of_any_record_shows(filled):
    columns = {
        "at": 1.0,
        "steps": 9,
        "action": "warn",
        "hash": b"x" * 32,
        "body": b'{"seq":1,"at":1}',
        "position": 0,
        "task": 7,
    }
    for position in range(1, 6):
        for column, value in columns.items():
            [(old,)] = database(filled).rows(
                f"SELECT {column} FROM kyvvu_records WHERE {RECORD(position)}"
            )
            change(filled, f"UPDATE kyvvu_records SET {column} = ? WHERE {RECORD(position)}", value)
            found = json.loads(log(filled, "verify", "--json", code=1).stdout)
            assert (found["task_id"], found["record"]) == ("stopped", position), column
            where = f"{column} = {value}" if column in ("task", "position") else RECORD(position)
            change(filled, f"UPDATE kyvvu_records SET {column} = ? WHERE {where}", old)
    assert "8 records in 2 tasks" in log(filled, "verify").stdout


@pytest.mark.parametrize(
    ("statements", "needs_seal"),
    [
        ([f"DELETE FROM kyvvu_records WHERE {RECORD(3)}"], False),
        ([f"DELETE FROM kyvvu_records WHERE {RECORD(5)}"], False),
        (
            [
                f"UPDATE kyvvu_records SET position = {to} WHERE {RECORD(at)}"
                for at, to in ((2, 9), (4, 2), (9, 4))
            ],
            False,
        ),
        (["DELETE FROM kyvvu_records WHERE task = 2"], False),
        (["DELETE FROM kyvvu_tasks WHERE number = 2"], False),
        (["UPDATE kyvvu_tasks SET agent_id = 'c'"], False),
        (["UPDATE kyvvu_tasks SET ended_by = NULL"], False),
        (["UPDATE kyvvu_tasks SET open_key = 'k' WHERE number = 2"], False),
        (["DELETE FROM kyvvu_records WHERE task = 2 AND position = 3"], True),
        (
            [
                "DELETE FROM kyvvu_records WHERE task = 1",
                "DELETE FROM kyvvu_tasks WHERE number = 1",
            ],
            True,
        ),
    ],
)
def test_removing_or_reordering_shows(filled, statements, needs_seal):
    with_seal = sealed(filled)
    for statement in statements:
        change(filled, statement)
    log(filled, "verify", code=0 if needs_seal else 1)
    assert "damaged" in log(filled, *with_seal, code=1).stderr


def test_a_task_written_anew_does_not_match_its_seal(filled):
    with_seal = sealed(filled)
    change(filled, "DELETE FROM kyvvu_records WHERE task = 2")
    change(filled, "DELETE FROM kyvvu_tasks WHERE number = 2")
    kv = client(NO_EXEC, log_location=filled, agent_id="b")
    kv.start_task("idle")
    kv.step("step.model")(lambda: None)()
    assert "does not match the seal" in log(filled, *with_seal, code=1).stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_seal_holds_as_tasks_grow_and_one_with_lines_missing_is_refused(filled, encoding):
    with_seal = sealed(filled, encoding)
    client(NO_EXEC, log_location=filled, agent_id="b").end_task("idle")
    assert "All 2 tasks" in log(filled, *with_seal).stdout
    for text in ("", "".join(log(filled, "seal").stdout.splitlines(True)[1:]), "[]"):
        Path("seal.jsonl").write_text(text)
        assert "seal.jsonl:" in log(filled, *with_seal, code=1).stderr


def test_prune_keeps_the_rest_verifiable_and_open_tasks_unless_asked(filled, monkeypatch):
    with_seal = sealed(filled)
    running = client(NO_EXEC, log_location=filled, agent_id="b")
    running.resume_task("idle")
    assert "Pruned 0 tasks" in log(filled, "prune", "--older-than", "1d").stdout
    later = time.time() + 2 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    assert "Would prune 1 tasks" in log(filled, "prune", "--older-than", "1d", "--dry-run").stdout
    assert "Kept 1 old tasks" in log(filled, "prune", "--older-than", "1d").stdout
    assert listed(filled) == ["idle"]
    log(filled, "prune", "--older-than", "1d", "--include-open")
    assert database(filled).rows("SELECT count(*) FROM kyvvu_records") == [(0,)]
    assert json.loads(log(filled, *with_seal, "--json").stdout)["pruned"] == 2
    with pytest.raises(TaskClosedError):
        running.add_step("step.model")


def test_an_id_that_is_not_text_gets_a_message(filled):
    assert "surrogates" in log(filled, "show", "\udcff", code=1).stderr
    assert log(filled, "show", "a\0", code=1).stderr.startswith("Error: ")


def test_reading_creates_nothing():
    result = kyvvu("log", "verify")
    assert (result.exit_code, list(Path.home().iterdir())) == (1, [])
    assert "no such file" in result.stderr
    Path("notes.db").write_text("not a database, " * 100)
    assert "not a database" in log("notes.db", "list", code=1).stderr


@pytest.mark.parametrize(
    "damage", ["SET at = 'x'", "SET hash = 'x'", "SET position = 0 WHERE position = 2"]
)
def test_no_command_passes_over_damage(damage):
    with client(NO_EXEC, log_location="journal.db").task("t"):
        pass
    change("journal.db", f"UPDATE kyvvu_records {damage}")
    for command in (["export"], ["show", "t"], ["verify"], ["prune", "--older-than", "0s"]):
        assert "damaged" in log("journal.db", *command, code=1).stderr
