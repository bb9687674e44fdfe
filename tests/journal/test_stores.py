"""History that outlives its process, on both stores."""

import asyncio
import gc
import gzip
import os
import random
import resource
import signal
import stat
from pathlib import Path

import psycopg
import pytest
from journal_support import change, database, exported, log
from random_cases import OUTPUTS, random_policy, random_step
from support import EXEC_NEEDS_GATE, attempt, client, policy

from kyvvu_core import (
    JournalError,
    Kyvvu,
    KyvvuBlockedError,
    KyvvuConfigError,
    TaskClosedError,
    TaskStateError,
)
from kyvvu_core.engine import State
from kyvvu_core.journal import postgres as postgres_module
from kyvvu_core.tasks import open_tasks
from kyvvu_core.vocabulary.step import Outcome

SECRET = "s3cr3t"
TAINT = policy(
    "tainted_path_block",
    taint_kind="step.model",
    taint_output_filter={"result": SECRET},
    target_kinds=["step.exec"],
)
TWO_CALLS = policy("execution_max_steps", kind="step.model", max_steps=2)


def think(kv, result=None):
    return kv.step("step.model", step_name="think")(lambda prompt: result)(SECRET)


def test_the_default_is_a_private_file_that_is_made_when_first_needed():
    kv, path = Kyvvu(agent_id="a", policies=[TWO_CALLS]), Path.home() / ".kyvvu" / "journal.db"
    assert not path.parent.exists()
    with kv.task():
        think(kv)
    modes = {
        each.name: stat.S_IMODE(each.stat().st_mode)
        for each in (path.parent, *path.parent.iterdir())
    }
    assert modes == {
        ".kyvvu": 0o700,
        "journal.db": 0o600,
        "journal.db-wal": 0o600,
        "journal.db-shm": 0o600,
    }
    assert [each["kind"] for each in exported(str(path))] == [
        "task.start",
        "step.model",
        "task.end",
    ]


def test_another_client_carries_on_with_the_same_taints_and_counts(store):
    first, second = (client(TAINT, TWO_CALLS, log_location=store) for _ in range(2))
    task_id = first.start_task()
    think(first, "fine")
    second.resume_task(task_id)
    second.add_step("step.exec")
    think(second, SECRET)
    with pytest.raises(KyvvuBlockedError, match="because of step 4 'think'"):
        first.add_step("step.exec")
    with pytest.raises(KyvvuBlockedError):
        think(first)
    second.end_task()
    with pytest.raises(TaskClosedError):
        first.add_step("step.self", verb="GET")
    assert exported(store) == sorted(
        [*first.records, *second.records], key=lambda each: each["seq"]
    )
    bodies = b"".join(body for (body,) in database(store).rows("SELECT body FROM kyvvu_records"))
    assert SECRET.encode() not in bodies


def test_ids_and_keys_belong_to_one_agent(store):
    one, same, other = (client(TWO_CALLS, log_location=store, agent_id=name) for name in "aab")

    def thread(kv):
        return kv.runner.resume("chat").task

    one.start_task("t")
    with pytest.raises(TaskStateError, match="already open"):
        same.start_task("t")
    with pytest.raises(TaskStateError, match="not open"):
        other.resume_task("t")
    other.start_task("t")
    same.end_task("t")
    with pytest.raises(TaskClosedError):
        client(log_location=store, agent_id="a").start_task("t")
    first = thread(one)
    assert first.id == thread(same).id != thread(other).id
    same.end_task(first.id)
    assert thread(one).id != first.id


def test_idle_tasks_leave_memory_and_come_back(store, monkeypatch):
    monkeypatch.setattr(open_tasks, "TASKS_IN_MEMORY", 3)
    kv = client(TAINT, log_location=store)
    for number in range(10):
        kv.start_task(f"t{number}")
        think(kv, SECRET)
    gc.collect()
    assert kv.active_task_ids == ["t7", "t8", "t9"]
    with pytest.raises(KyvvuBlockedError):
        kv.add_step("step.exec", task_id="t0")


@pytest.mark.filterwarnings("ignore::kyvvu_core.KyvvuWarning")
@pytest.mark.parametrize("payloads", ["metadata_only", "full"])
@pytest.mark.parametrize("policies_change", [False, True])
def test_a_restart_after_any_step_changes_no_verdict_unless_a_value_was_withheld(
    payloads, policies_change
):
    """Against a client that never restarts, has every payload, and takes the same steps."""
    stricter = 0
    for seed in range(8):
        rng = random.Random(seed)

        def fresh_policies(rng=rng):
            types = [None, None, "tainted_path_block", "history_contains"] * 3
            return [
                {**random_policy(rng, f"p{n}", each), "severity": "high"}
                for n, each in enumerate(types)
            ]

        policies = fresh_policies()
        steady = client(
            policies=lambda policies=policies: policies, log_payloads="full", policy_ttl_seconds=0
        )
        steady.start_task(task_id := f"t{seed}")
        options = {"log_location": "journal.db", "log_payloads": payloads}
        client(*policies, **options).start_task(task_id)
        flying = []
        for index in range(14):
            if policies_change and index == 7:
                policies[:] = fresh_policies()
            clients = steady, client(*policies, **options)
            tasks = [kv.agent.tasks.find(task_id) for kv in clients]
            entry, verdicts = random_step(rng), []
            for kv, task in zip(clients, tasks, strict=True):
                call, result = attempt(kv, task, entry, 1e9)
                verdicts.append({each.name for each in result.violated})
            assert verdicts[0] <= verdicts[1], f"seed {seed}, step {index}"
            stricter += verdicts[0] != verdicts[1]
            flying += [call.step.seq] * (entry.kind != "task.idle")
            while flying and rng.random() < 0.7:
                seq, output = flying.pop(rng.randrange(len(flying))), rng.choice(OUTPUTS)
                for task in tasks:
                    task.complete(task.in_flight[seq], Outcome(output))
    assert bool(stricter) == (policies_change and payloads != "full")


def test_on_a_full_disk_no_step_runs_and_nothing_stored_is_harmed():
    kv, ran = client(TAINT, log_location="journal.db"), []
    kv.start_task()
    before, on_limit = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )

    @kv.step("step.model")
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("journal.db-wal"), before[1]))
        return "result"

    try:
        assert fill_the_disk() == "result"
        with pytest.raises(JournalError, match=r"journal\.db: disk I/O error.*log_location"):
            kv.step("step.model")(ran.append)(1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, on_limit)
    assert not ran
    with pytest.raises(KyvvuBlockedError, match="'fill_the_disk'"):
        kv.add_step("step.exec")
    log("journal.db", "verify")
    assert "output" not in exported("journal.db")[1]


def test_a_home_that_cannot_be_written_stops_the_task_and_names_the_setting(monkeypatch):
    monkeypatch.setenv("HOME", __file__)
    kv = Kyvvu(agent_id="a")
    with pytest.raises(JournalError, match=r"Not a directory.*KV_LOG_LOCATION"):
        kv.start_task()
    assert kv.active_task_ids == []


def test_while_the_server_is_down_no_step_runs_and_then_work_goes_on(postgres, monkeypatch):
    monkeypatch.setattr(postgres_module, "RETRY_SECONDS", 0.1)
    kv = client(TWO_CALLS, log_location=postgres.new_database())
    kv.start_task()
    postgres.stop()
    try:
        with pytest.raises(JournalError, match="log_location") as failed:
            think(kv)
    finally:
        postgres.start()
    assert "pa55word" not in str(failed.value)
    assert [think(kv, 1), think(kv, 2)] == [1, 2]


def test_a_commit_whose_reply_was_lost_is_stored_once(postgres, mocker):
    store = postgres.new_database()
    kv = client(TWO_CALLS, log_location=store)
    connected = kv.agent.journal.store.database
    attempt, lose = connected.attempt, iter([True, False] * 50)

    def lose_every_first_reply(work, atomic):
        result = attempt(work, atomic)
        if next(lose):
            raise psycopg.OperationalError("server closed the connection unexpectedly")
        return result

    mocker.patch.object(connected, "attempt", lose_every_first_reply)
    with kv.task():
        assert [think(kv, 1), think(kv, 2)] == [1, 2]
    assert exported(store) == list(kv.records)


def test_a_task_whose_history_was_damaged_does_not_go_on(store):
    kv = client(TAINT, log_location=store)
    task_id = kv.start_task()
    think(kv, SECRET)
    change(store, "DELETE FROM kyvvu_records WHERE position = 3")
    with pytest.raises(JournalError, match="cut short"):
        kv.add_step("step.self", verb="GET")
    change(store, "UPDATE kyvvu_records SET body = ? WHERE position = 2", b"{}")
    with pytest.raises(JournalError, match="record 2"):
        client(TAINT, log_location=store).resume_task(task_id)


def test_a_newer_schema_is_refused(store):
    client(log_location=store).start_task()
    change(store, "UPDATE kyvvu_schema SET version = 2")
    with pytest.raises((JournalError, KyvvuConfigError), match=r"version is 2.*upgrade Kyvvu"):
        client(log_location=store).start_task()


def test_a_journal_of_version_1_opens_whole():
    """Every later release must pass this with the file as it is."""
    Path("old.db").write_bytes(
        gzip.decompress(Path(__file__).with_name("version-1.db.gz").read_bytes())
    )
    assert "1 more tasks were pruned" in log("old.db", "verify").stdout
    outline = [
        (each["step_name"], each.get("output", {}).get("status"))
        for each in exported("old.db", "ended")
    ]
    assert outline == [
        ("task.start", None),
        ("run", "blocked"),
        ("approval", None),
        ("run", "success"),
        ("task.end", None),
    ]
    kv = client(TAINT, TWO_CALLS, EXEC_NEEDS_GATE, log_location="old.db")
    kv.resume_task(kv.agent.tasks.find_keyed("chat").id)
    kv.add_step("step.exec")
    think(kv)
    with pytest.raises(KyvvuBlockedError):
        think(kv)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("host=h password=pa55word", "not one of"),
        ("a.db, b.db", "more than one store"),
        ("mysql://u:pa55word@h/db", "not one of"),
        ("postgresql://u:pa55word@x@h/db", "percent-encode"),
        ("postgresql://u:pa55word@h/db?nonsense=1", "not a valid"),
        ("postgresql://u:pa55word%ff@h/db", "not a valid"),
        (f"{__file__}/a.db", "Cannot use the journal"),
    ],
)
def test_a_bad_location_fails_in_the_constructor_and_shows_no_password(location, message):
    with pytest.raises(KyvvuConfigError, match=message) as refused:
        Kyvvu(log_location=location)
    assert "pa55word" not in str(refused.value)


@pytest.mark.parametrize("method", ["admit", "complete"])
def test_an_interrupt_between_an_event_and_its_effect_loses_nothing(store, mocker, method):
    first, second = (client(TWO_CALLS, log_location=store) for _ in range(2))
    second.resume_task(first.start_task())
    for kv in (first, second):
        interrupt = mocker.patch.object(State, method, side_effect=KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            think(kv)
        mocker.stop(interrupt)
    think(second)
    for kv in (first, second):
        with pytest.raises(KyvvuBlockedError):
            think(kv)


def test_while_an_async_step_is_being_stored_it_can_be_neither_changed_nor_lost(postgres):
    kv, sent = client(TAINT, log_location=postgres.new_database()), []

    @kv.step("step.model")
    async def send(to):
        sent.append(to)

    async def main():
        kv.start_task()
        changed, cancelled = asyncio.create_task(send(to := ["a"])), asyncio.create_task(send([]))
        await asyncio.sleep(0)
        to.append("b")
        cancelled.cancel()
        with pytest.raises(KyvvuBlockedError, match="arguments_changed"):
            await changed
        return kv.current_task_id

    kv.add_step("step.exec", task_id=asyncio.run(main()))
    assert not sent


def test_clients_with_different_tools_each_put_their_own_on_record(store):
    first, second = (client(TWO_CALLS, log_location=store, declared_tools=[name]) for name in "ab")
    second.resume_task(first.start_task())
    for kv in (second, first, first):
        kv.add_step("step.exec")
    found = [
        each["meta"].get("kyvvu.context", {}).get("declared_tools") for each in exported(store)
    ]
    assert found == [["a"], ["b"], ["a"], None]
