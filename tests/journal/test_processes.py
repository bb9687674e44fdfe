"""Kills, forks and races between real processes."""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pytest
from journal_support import exported, log
from support import client, policy

from kyvvu_core import JournalError, KyvvuBlockedError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
fork = multiprocessing.get_context("fork")

LIMITS = [
    policy("execution_max_steps", kind="step.model", max_steps=150),
    policy("usage_budget", kind="step.self", property_path="cost", budget=300),
    policy(
        "step_requires_dedicated_predecessor", required_kind="step.gate", target_kinds=["step.exec"]
    ),
]


def leave_trace(text):
    with open("ran.txt", "a") as file:
        file.write(text + "\n")


def traces():
    return Path("ran.txt").read_text().split()


def test_no_action_that_ran_is_missing_after_60_kills():
    def work(life, started):
        kv = client(LIMITS[2], log_location="journal.db")
        kv.resume_task(f"t{life // 10}") if life % 10 else kv.start_task(f"t{life // 10}")
        started.set()
        for number in range(10**6):
            name = f"{life}.{number}"
            kv.step("step.model", step_name=name)(leave_trace)(name)

    rng = random.Random(0)
    for life in range(60):
        child = fork.Process(target=work, args=(life, started := fork.Event()))
        child.start()
        assert started.wait(60)
        time.sleep(rng.random() * 0.004)
        os.kill(child.pid, signal.SIGKILL)
        child.join()
    steps = [each for each in exported("journal.db") if each["kind"] == "step.model"]
    assert set(traces()) <= {each["step_name"] for each in steps}
    assert any("output" not in each for each in steps)
    log("journal.db", "verify")


def race(store, meanwhile=lambda: None):
    """Eight forks of one client, which was in use, each try far more than the limits allow."""
    kv = client(*LIMITS, log_location=store)
    run = kv.step("step.exec", step_name="run")(leave_trace)
    think = kv.step("step.model", step_name="think")(leave_trace)
    spend = kv.step("step.self", "POST", step_name="spend", properties={"cost": 3})(leave_trace)
    kv.start_task()
    kv.gate("review", decision="pass")
    start = fork.Barrier(9)

    def work():
        start.wait(60)
        for _ in range(30):
            for action, name in ((run, "run"), (think, "think"), (spend, "spend")):
                with contextlib.suppress(KyvvuBlockedError, JournalError):
                    action(name)

    workers = [fork.Process(target=work) for _ in range(8)]
    for worker in workers:
        worker.start()
    start.wait(60)
    meanwhile()
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [0] * 8
    kv.end_task()
    log(store, "verify")
    return {name: traces().count(name) for name in ("run", "think", "spend")}


def test_eight_processes_share_every_limit(store):
    assert race(store) == {"run": 1, "think": 150, "spend": 100}
    assert [each["seq"] for each in exported(store)] == list(range(1, 8 * 90 + 4))


def test_no_limit_is_exceeded_while_postgresql_restarts(postgres):
    def crash_twice():
        for so_far in (20, 100):
            deadline = time.monotonic() + 60
            while not (os.path.exists("ran.txt") and len(traces()) >= so_far):
                assert time.monotonic() < deadline
                time.sleep(0.005)
            postgres.stop()
            postgres.start()

    ran = race(postgres.new_database(), crash_twice)
    assert ran["run"] == 1
    assert 100 < ran["think"] <= 150
    assert 50 < ran["spend"] <= 100


def test_a_fork_inherits_neither_a_sinks_lock_nor_its_waiting_lines():
    kv = client(LIMITS[0], log_location="log.jsonl")
    [sink] = kv.agent.journal.sinks
    sink.add({"kind": "the parent's"})
    with sink._lock:
        child = fork.Process(target=kv.start_task)
        child.start()
        child.join(60)
    kv.flush()
    assert [json.loads(line)["kind"] for line in Path("log.jsonl").read_text().splitlines()] == [
        "task.start",
        "the parent's",
    ]
