"""However calls overlap, none runs that would not have run one at a time."""

import asyncio
import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import client, forbid, policy, rule

from kyvvu_core import KyvvuBlockedError

RACERS = 32
EXEC = {"target_kinds": ["step.exec"]}
IS_EXEC = rule("current_is", kind="step.exec")
AFTER_GATE = {"required_kind": "step.gate", **EXEC}


def follows(kind, **params):
    trigger = {"field": "kind", "op": "equals", "value": kind}
    return rule(
        "conditional_successor_required", trigger_kinds=[kind], trigger_condition=trigger, **params
    )


LIMITS = [
    (policy("execution_max_steps", kind="step.exec", max_steps=5), 5),
    (policy("max_consecutive_same_type", kind="step.exec", max_consecutive=3), 3),
    (policy("usage_budget", kind="step.exec", property_path="cost", budget=45), 4),
    (policy("sequence_forbidden", forbidden_sequence=["step.exec"] * 3), 2),
    (policy("step_requires_gate", max_steps_since_gate=4, **EXEC), 4),
    (policy("step_directly_preceded_by", **AFTER_GATE), 1),
    (policy("step_requires_dedicated_predecessor", **AFTER_GATE), 1),
    (
        policy(
            "step_preceded_by_without_intervening",
            forbidden_intervening=["step.exec"],
            **AFTER_GATE,
        ),
        1,
    ),
    (policy("step_not_after", forbidden_predecessor_kinds=["step.exec"], **EXEC), 1),
    (policy("tainted_path_block", taint_kind="step.exec", **EXEC), 1),
    (
        policy(
            "tainted_path_block", taint_kind="step.exec", taint_output_filter={"result": 1}, **EXEC
        ),
        1,
    ),
    (forbid(IS_EXEC, rule("history_contains", kind="step.exec", count_attempts=False)), 1),
    (forbid(IS_EXEC, rule("step_requires_predecessor", required_kind="step.exec", **EXEC)), 1),
    (forbid(IS_EXEC, rule("step_directly_preceded_by", required_kind="step.exec")), 1),
    (policy("all_of", conditions=[follows("step.exec", forbidden_kinds=["step.exec"])]), 1),
    (forbid(IS_EXEC, follows("step.gate", forbidden_kinds=["step.exec"])), 1),
]
each_limit = pytest.mark.parametrize(
    ("limit", "allowed"), LIMITS, ids=[each["name"] for each, _ in LIMITS]
)


@pytest.fixture(autouse=True)
def _switch_threads_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def race(limit, hold):
    kv, ran = client(limit), []
    start, all_judged = threading.Barrier(RACERS), threading.Barrier(RACERS if hold else 1)

    @kv.step("step.exec", properties={"cost": 10})
    def run():
        ran.append(1)
        all_judged.wait(30)
        return 1

    def racer(task_id):
        kv.resume_task(task_id)
        start.wait(30)
        try:
            run()
        except KyvvuBlockedError:
            all_judged.wait(30)

    task_id = kv.start_task()
    kv.gate("review", decision="pass")
    with ThreadPoolExecutor(RACERS) as pool:
        list(pool.map(racer, [task_id] * RACERS))
    assert sorted(record["seq"] for record in kv.records) == list(range(1, RACERS + 3))
    return len(ran)


@each_limit
def test_threads(limit, allowed):
    assert [race(limit, hold) for hold in (True, False, False, False)] == [allowed] * 4


@each_limit
def test_coroutines(limit, allowed):
    kv = client(limit)

    @kv.step("step.exec", properties={"cost": 10})
    async def run():
        return await asyncio.sleep(0, 1)

    async def main():
        kv.start_task()
        kv.gate("review", decision="pass")
        return await asyncio.gather(*(run() for _ in range(RACERS)), return_exceptions=True)

    assert asyncio.run(main()).count(1) == allowed


def model_calls(task, kv, count, tokens, overlap, declared=None):
    """How many of these calls run. Each learns its usage when it ends."""
    ran = []
    for _ in range(count):
        with contextlib.suppress(KyvvuBlockedError):
            turn = kv.runner.turn().open(task)
            call = turn.call("step.model", None, "model", properties={"tokens": declared})
            call.admit()
            ran.append(call)
            if not overlap:
                call.complete(properties={"tokens": tokens})
    for call in ran if overlap else ():
        call.complete(properties={"tokens": tokens})
    return len(ran)


TOKENS = policy("usage_budget", kind="step.model", property_path="tokens", budget=1000)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("tokens", "allowed"), [(600, 1), (300, 3), (100, 10), (5, RACERS)])
def test_amounts_known_only_afterwards_are_expected_of_running_steps(tokens, allowed, overlap):
    kv = client(TOKENS)
    task = kv.agent.tasks.new()
    assert model_calls(task, kv, 1, tokens, overlap) == 1
    assert model_calls(task, kv, RACERS, tokens, overlap) == allowed


@pytest.mark.parametrize(("declared", "allowed"), [(None, RACERS), (300, 3)])
def test_the_first_steps_of_a_task_are_held_only_to_what_they_declare(declared, allowed):
    kv = client(TOKENS)
    assert model_calls(kv.agent.tasks.new(), kv, RACERS, 300, True, declared) == allowed


def test_a_tool_still_running_around_a_gate_does_not_make_it_stale():
    kv, ran = client(policy("step_directly_preceded_by", **AFTER_GATE)), []
    run = kv.step("step.exec", step_name="run")(ran.append)

    @kv.step("step.resource", "POST")
    def outer():
        kv.gate("review", decision="pass")
        for attempt in (1, 2):
            with contextlib.suppress(KyvvuBlockedError):
                run(attempt)

    with kv.task():
        outer()
    assert ran == [1]


def test_a_block_names_the_step_in_flight_that_caused_it():
    kv = client(LIMITS[10][0])
    with kv.task(), pytest.raises(KyvvuBlockedError, match="because of step 2 'outer'"):
        kv.step("step.exec", step_name="outer")(lambda: kv.add_step("step.exec"))()
