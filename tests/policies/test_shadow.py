"""Shadow mode: the step runs, the record says what would have happened, and nothing else moves."""

import asyncio
import json
import pickle
import random
from contextlib import suppress

import pytest
from journal_support import exported, log
from random_cases import OUTPUTS, ROUNDS, random_policy, random_step
from support import (
    EXEC_NEEDS_GATE,
    attempt,
    client,
    deny_text,
    kyvvu,
    policy,
    try_json,
    write_manifest,
    write_yaml,
    yes_once,
)

from kyvvu_core import (
    Behavior,
    Decision,
    EvalContext,
    KyvvuBlockedError,
    KyvvuConfigError,
    KyvvuWarning,
    PolicyEngine,
)
from kyvvu_core.vocabulary.conversions import MAX_VALUES
from kyvvu_core.vocabulary.step import Outcome

BIG = {"name": "big", "tool": "refund", "when": "input.amount > 200"}
SHADOW = {"mode": "shadow"}
REMEMBERS = """
name: orders
mode: shadow
remember: {order: {tool: look_up, key: result.id}}
policies: [{name: known, tool: refund, require: order(input.amount) != null}]
"""
pytestmark = pytest.mark.filterwarnings("error::kyvvu_core.KyvvuWarning")


def refund(kv, amount=500):
    """Gives the verdict on record of a refund that ran."""
    with kv.task():
        assert kv.step(step_name="refund")(lambda amount: "paid")(amount) == "paid"
        return kv.records[-1]["meta"]["kyvvu.eval"]


def never_asked(request):
    pytest.fail("Somebody was asked")


@pytest.mark.parametrize("then", ["warn", "ask", "block", "stop"])
@pytest.mark.parametrize("where", ["policy", "manifest", "client", "variable"])
def test_the_step_runs_and_the_record_says_what_would_have_happened(
    where, then, monkeypatch, capsys
):
    written = {"name": "m", "policies": [BIG | {"then": then}]}
    settings = {}
    {"policy": written["policies"][0], "manifest": written}.get(where, settings).update(SHADOW)
    if where == "variable":
        monkeypatch.setenv("KV_MODE", settings.pop("mode"))
    kv = client(policy_file=write_yaml("m.yaml", written), approver=never_asked, **settings)
    with kv.task():
        pay = kv.step(step_name="refund")(lambda amount: "paid")
        assert [pay(500), pay(5)] == ["paid", "paid"]
    large, small = (each["meta"]["kyvvu.eval"] for each in kv.records[1:3])
    assert (large["action"], large["risk_score"], large["would"]) == ("allow", 0, then)
    assert [(p["name"], p["mode"], p["then"]) for p in large["policies"]] == [
        ("big", "shadow", then)
    ]
    assert "would" not in small
    status = kv.policy_status()
    assert (status.load_state, status.mode) == ("shadow", "shadow")
    assert status.shadow_policies == ("big",)
    assert capsys.readouterr().err.count("shadow mode is on") == 1


def test_a_policy_overrides_its_manifest_and_a_client_in_shadow_mode_overrides_both(capsys):
    both = [BIG | {"mode": "enforce"}, BIG | {"name": "other"}]
    manifest = write_yaml("m.yaml", {"name": "m", **SHADOW, "policies": both})
    kv = client(policy_file=manifest, mode="enforce")
    assert "for 1 of 2 policies" in capsys.readouterr().err
    assert kv.policy_status().load_state == "enforcing"
    with pytest.raises(KyvvuBlockedError):
        refund(kv)
    kv = client(policy_file=manifest, mode="shadow")
    assert refund(kv)["would"] == "block"
    assert kv.records[0]["meta"]["kyvvu.mode"] == "shadow"
    with pytest.raises(KyvvuConfigError, match=r"mode.*shadow"):
        client(mode="dry-run")


def test_an_ask_whose_expression_fails_would_have_blocked():
    assert refund(client(BIG | SHADOW | {"then": "ask"}), "many")["would"] == "block"


@pytest.mark.parametrize("other", [{}, {"then": "ask", "approvers": "owners"}, {"then": "stop"}])
def test_a_block_and_its_approval_are_what_they_are_without_the_shadow_policy(other):
    asks = BIG | {"then": "ask", "approvers": "managers"}
    shadow = BIG | SHADOW | {"name": "also", "description": "Unsaid."} | other

    def block_of(*policies):
        with pytest.raises(KyvvuBlockedError) as caught:
            refund(client(*policies))
        return pickle.loads(pickle.dumps(caught.value))

    alone, beside = block_of(asks), block_of(asks, shadow)
    assert (str(beside), beside.approvable) == (str(alone), True)
    assert beside.call.policies == alone.call.policies
    assert beside.result.violated == alone.result.violated
    assert [each.name for each in beside.result.shadow_violated] == ["also"]

    shown = []

    def manager(request):
        shown.extend(each.name for each in request.policies)
        return Decision(True, "dana", groups="managers")

    verdict = refund(client(asks, shadow, approver=manager))
    assert shown == ["big"]
    assert [each["name"] for each in verdict["policies"]] == ["also"]
    assert (verdict["action"], verdict["would"]) == ("allow", other.get("then", "block"))


def test_a_gate_may_still_clear_what_a_shadow_policy_would_not_let_through():
    kv = client(EXEC_NEEDS_GATE, {"name": "no", "kind": "step.exec", "then": "ask", **SHADOW})
    with kv.task():
        with pytest.raises(KyvvuBlockedError) as caught:
            kv.add_step("step.exec")
        assert caught.value.result.gate_may_clear
        kv.gate("ok", decision="pass")
        kv.add_step("step.exec")


def test_a_warning_keeps_its_score_and_its_words():
    kv = client(BIG | {"severity": "low"}, BIG | SHADOW | {"name": "also", "description": "No."})
    with pytest.warns(KyvvuWarning, match=r"risk_score=0.25 \(big\)$"):
        verdict = refund(kv)
    assert (verdict["action"], verdict["risk_score"], verdict["would"]) == ("warn", 0.25, "block")


def test_a_registration_that_would_be_blocked_goes_on_and_is_on_record():
    needs_owner = policy("field_not_empty", "owned", point="agent_registration", field="owner_id")
    kv = client(needs_owner | SHADOW)
    kv.register_agent("bot")
    assert (kv.registration_result.action, kv.registration_result.would) == ("allow", "block")
    refund(kv)
    assert kv.records[0]["meta"]["kyvvu.registration"] == {
        "action": "allow",
        "violated": [],
        "would": "block",
        "shadow_violated": ["owned"],
    }


def test_a_client_in_shadow_mode_only_records_what_kyvvu_itself_would_refuse():
    def unreachable():
        raise OSError

    def refusals(verdict):
        return verdict["would"], [each["name"] for each in verdict["policies"]]

    kv = client(policies=unreachable, mode="shadow")
    assert refusals(refund(kv)) == ("block", ["no_policies_available"])
    with kv.runner.turn() as turn:
        assert "".join(turn.stream(["a", "b"])) == "ab"
    too_large = [0] * (MAX_VALUES + 1)
    assert refusals(refund(client(BIG, mode="shadow"), too_large)) == ("block", ["input_too_large"])
    with pytest.raises(KyvvuBlockedError, match="input_too_large"):
        refund(client(BIG | SHADOW), too_large)


@pytest.mark.parametrize(
    "denies",
    [
        deny_text("input.text", "(?s).*evil"),
        {"name": "p", "kind": "step.message", "when": "input.text.contains('evil')"},
        policy("argument_provenance", sinks={"agent_response": {"links_in": ["text"]}}),
    ],
)
def test_no_piece_of_a_stream_is_held_back(denies):
    kv, pieces = client(denies | SHADOW), ["See https://ev", "il.test/a", " now"]
    with kv.runner.turn() as turn:
        assert list(turn.stream(pieces)) == pieces
    assert kv.records[-2]["meta"]["kyvvu.eval"]["would"] == "block"


def test_a_shadow_manifest_cannot_reclassify_a_tool_for_policies_that_enforce(capsys):
    tools = {"tools": {"refund": {"verb": "GET"}}}
    reads = {"name": "reads", "verb": "GET"}
    shadow = write_yaml("s.yaml", {"name": "s", **SHADOW, **tools, "policies": [reads]})
    assert refund(client(policy_file=shadow))["would"] == "block"
    kv = client(policy_file=[shadow, write_manifest({"name": "no writes", "verb": "POST"})])
    assert "`tools` (refund) are not applied" in capsys.readouterr().err
    with pytest.raises(KyvvuBlockedError, match="no writes"):
        refund(kv)


def test_a_missing_memory_key_stops_no_step_for_a_shadow_policy(tmp_path, caplog):
    settings = {"policy_file": write_yaml("m.yaml", REMEMBERS), "log_location": tmp_path / "j.db"}
    client(memory_key="a" * 44, **settings)
    kv = client(memory_key="b" * 44, **settings)
    assert "KV_MEMORY_KEY" in caplog.text
    with kv.task():
        kv.step(step_name="look_up")(lambda: {"id": 7})()
        kv.step(step_name="refund")(lambda amount: "paid")(7)
    assert [each["output"]["status"] for each in kv.records[1:3]] == ["success"] * 2
    write_yaml("m.yaml", REMEMBERS.replace("shadow", "enforce"))
    with pytest.raises(KyvvuConfigError, match="KV_MEMORY_KEY"):
        client(memory_key="b" * 44, **settings)


def test_the_journal_has_it_and_counts_no_block(store):
    kv = client(BIG | SHADOW, log_location=store)

    @kv.step(step_name="refund")
    async def pay(amount): ...

    with kv.task("t"):
        asyncio.run(pay(500))
    assert exported(store)[1]["meta"]["kyvvu.eval"]["would"] == "block"
    assert "big (shadow, would block)" in log(store, "show", "t").stdout
    [task] = json.loads(log(store, "list", "--verdict", "allow", "--json").stdout)
    assert (task["warned"], task["blocked"]) == (0, 0)
    log(store, "verify")


def test_policy_engine(capsys):
    engine = PolicyEngine(mode="shadow")
    engine.load_policies([BIG])
    assert "shadow mode is on" in capsys.readouterr().err
    step = {
        "kind": "step.resource",
        "verb": "POST",
        "step_name": "refund",
        "input": {"amount": 500},
    }
    behavior = Behavior(agent_id="a", task_id="t", **step)
    result = engine.evaluate_and_record(behavior, EvalContext(agent_id="a"), {"status": "success"})
    assert (result.action, result.would, result.violated) == ("allow", "block", [])
    assert [(each.violated, each.mode) for each in result.policies] == [(True, "shadow")]
    assert engine.get_history("t")[0].output["status"] == "success"


def test_try_test_and_doctor(monkeypatch):
    step = {"step_name": "refund", "input": {"amount": 500}}
    manifest, steps = write_manifest(BIG | SHADOW), write_yaml("steps.yaml", {"steps": [step]})
    tried = try_json("-m", manifest, "--steps", steps)
    assert (tried["blocked"], tried["decisions"][0]["would"]) == (False, "block")
    assert "big (shadow, would block)" in kyvvu("try", "-m", manifest, "--steps", steps).stdout

    for wanted, code in [({"would": "block"}, 0), ({"would": "ask"}, 1), ({"expect": "block"}, 1)]:
        suite = write_yaml("t.yaml", {"steps": [{**step, "violates": ["big"], **wanted}]})
        assert kyvvu("test", suite, "-m", manifest).exit_code == code

    monkeypatch.setenv("KV_MODE", "shadow")
    monkeypatch.setenv("KV_POLICY_FILE", write_manifest(BIG))
    assert try_json("-m", manifest, "--steps", steps)["load_state"] == "shadow"
    checks = {each["name"]: each for each in json.loads(kyvvu("doctor", "--json").stdout)["checks"]}
    assert checks["Policies"]["status"] == "warn"
    assert "0 enforcing, 1 in shadow mode" in checks["Policies"]["detail"]


def test_random_shadow_policies_change_no_verdict_of_those_that_enforce():
    would = blocked = 0
    for seed in range(ROUNDS * 2):
        rng = random.Random(seed)
        enforcing = [{**random_policy(rng, f"e{n}"), "severity": "critical"} for n in range(2)]
        # A copy shares all the machines of its original.
        shadow = [{**random_policy(rng, "s"), **SHADOW}, {**enforcing[0], "name": "copy", **SHADOW}]
        steps = [(random_step(rng), Outcome(rng.choice(OUTPUTS))) for _ in range(12)]
        runs = []
        for policies in (enforcing, enforcing + shadow):
            kv, verdicts = client(*policies, approver=yes_once(), declared_tools=["run"]), []
            with suppress(KyvvuBlockedError):
                task = kv.runner.start_task("t")
                for step, outcome in steps:
                    call, result = attempt(kv, task, step)
                    call.end(outcome)
                    verdicts.append((result.action, result.approvable, result.violated))
                    would += bool(result.would)
            runs.append(verdicts)
        assert runs[0] == runs[1], seed
        blocked += sum(action == "block" for action, _, _ in runs[0])
    assert would > blocked > ROUNDS
