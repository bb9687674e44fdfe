import pytest
from support import EXEC_NEEDS_GATE, policy

from kyvvu_core import Behavior, EvalContext, PolicyEngine, PolicyLoadError, TaskClosedError

CONTEXT = EvalContext(agent_id="a", risk_classification="minimal")


def step(kind, task_id="t", **fields):
    return Behavior(agent_id="a", task_id=task_id, kind=kind, step_name="x", **fields)


@pytest.fixture
def engine():
    engine = PolicyEngine()
    engine.load_policies([EXEC_NEEDS_GATE])
    return engine


def test_it_judges_each_task_on_what_was_recorded(engine):
    assert engine.evaluate(step("step.exec"), CONTEXT).approvable
    assert engine.record(step("step.gate", output={"decision": "pass"})).seq == 1
    assert engine.evaluate(step("step.exec"), CONTEXT).action == "allow"
    assert engine.evaluate(step("step.exec", "other"), CONTEXT).action == "block"
    engine.end_task("t")
    assert engine.evaluate(step("step.exec"), CONTEXT).risk_score == 1.0


def test_a_blocked_step_joins_the_history_and_new_policies_see_it(engine):
    assert engine.evaluate_and_record(step("step.exec"), CONTEXT).recorded_seq == 1
    assert engine.get_history("t")[0].output["status"] == "blocked"
    once = policy("execution_max_steps", kind="step.exec", max_steps=1, severity="medium")
    engine.load_policies([{**once, "risk_classification": "high"}])
    assert engine.evaluate(step("step.exec"), CONTEXT).action == "allow"
    assert engine.evaluate(step("step.exec"), EvalContext(agent_id="a")).risk_score == 0.5


def test_a_refused_set_leaves_the_old_one(engine):
    with pytest.raises(PolicyLoadError):
        engine.load_policies([EXEC_NEEDS_GATE, {"name": "half"}])
    assert engine.policy_count() == 1


def test_it_judges_a_registration(engine):
    engine.load_manifests("eu-ai-act-minimal")
    record = {"name": "n", "purpose": "p" * 20, "owner_id": "o", "risk_classification": "high"}
    assert engine.evaluate_registration(record, CONTEXT).action == "allow"
    assert (
        engine.evaluate_registration({**record, "risk_classification": None}, CONTEXT).action
        == "block"
    )


@pytest.mark.parametrize(
    ("environment", "action"), [("Production", "block"), ("prod", "block"), ("staging", "allow")]
)
def test_only_another_known_environment_skips_a_policy(engine, environment, action):
    engine.load_policies([{**EXEC_NEEDS_GATE, "environment": "production"}])
    assert (
        engine.evaluate(
            step("step.exec"), EvalContext(agent_id="a", environment=environment)
        ).action
        == action
    )


def test_it_has_the_clients_lifecycle():
    engine, context = PolicyEngine(), EvalContext(agent_id="a")
    engine.load_policies(
        [policy("step_requires_gate", target_kinds=["step.exec"], gate_kind="human")]
    )

    def step(kind, **fields):
        return Behavior(agent_id="a", task_id="t", kind=kind, step_name="s", **fields)

    engine.record(step("step.gate", output={"decision": "pass"}))
    assert engine.evaluate_and_record(step("step.exec"), context).action == "allow"
    engine.record(step("task.end"))
    for take in (engine.evaluate, engine.evaluate_and_record, lambda each, _: engine.record(each)):
        with pytest.raises(TaskClosedError):
            take(step("step.exec"), context)
    assert len(engine.get_history("t")) == 3
