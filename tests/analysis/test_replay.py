"""`kyvvu replay`, on real journals."""

import json
import random
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass

import pytest
from random_cases import OUTPUTS, ROUNDS, random_policy, random_step
from support import (
    EXEC_NEEDS_GATE,
    attempt,
    client,
    deny_text,
    kyvvu,
    policy,
    write_manifest,
    yes_once,
)

from kyvvu_core import KyvvuBlockedError, Step
from kyvvu_core.analysis.in_force import PoliciesInForce
from kyvvu_core.analysis.replay import Replay
from kyvvu_core.cli.options import open_reader
from kyvvu_core.engine import Program, State
from kyvvu_core.policies.manifest import load_policies
from kyvvu_core.rules.base import Rule
from kyvvu_core.rules.conditions import Condition, Machine
from kyvvu_core.rules.matching import step_matching
from kyvvu_core.trial.loaded_policies import LoadedPolicies
from kyvvu_core.vocabulary.step import Outcome, blocked_output

pytestmark = pytest.mark.filterwarnings("ignore::kyvvu_core.KyvvuWarning")

NO_RM = deny_text("input.command", "rm", name="no rm")
ONE_MODEL = policy("execution_max_steps", "one model", "low", kind="step.model", max_steps=1)


def recorder(*policies, **settings):
    old = write_manifest(*policies, file="old.yaml")
    return client(policy_file=old, log_location="j.db", **settings)


def record(kv, task_id, *steps):
    with kv.task(task_id):
        for kind, details in steps:
            with suppress(KyvvuBlockedError):
                kv.add_step(kind, **{"step_name": kind[5:], **details})


def replay(*policies, options=()):
    arguments = ["-m", write_manifest(*policies), "--log-location", "j.db", "--json", *options]
    result = kyvvu("replay", *arguments)
    report = json.loads(result.stdout)
    assert result.exit_code == {"same": 0, "different": 1, "unknown": 3}[report["result"]]
    return [
        (each["policy"], each["old"], each["new"], each["steps"]) for each in report["policies"]
    ]


def forget_policy_sets():
    """Make it a journal of a version that did not describe them."""
    with closing(sqlite3.connect("j.db")) as database, database:
        database.execute("DROP TABLE kyvvu_policy_sets")


def test_flips_are_grouped_by_policy_with_example_tasks():
    kv = recorder(EXEC_NEEDS_GATE)
    for number in range(5):
        record(kv, f"t{number}", *[("step.model", {})] * 3, ("step.exec", {}))
    assert replay(EXEC_NEEDS_GATE) == []
    assert replay(ONE_MODEL) == [
        ("one model", "allow", "warn", 10),
        ("exec needs a gate", "block", "allow", 5),
    ]
    lines = kyvvu("replay", "-m", "manifest.yaml", "--log-location", "j.db").stdout.splitlines()
    assert lines[:3] == [
        "STRICTER  allow becomes warn: one model",
        "    Steps: 10. Tasks: 5, such as",
        "      t0 of tester, step 3 model",
    ]
    assert lines[-1] == "Tasks: 5. Steps: 30. Would flip: 15. Unknown: 0."


@pytest.mark.parametrize(("payloads", "new"), [("metadata_only", "unknown"), ("full", "block")])
def test_a_withheld_value_is_unknown(payloads, new):
    kv = recorder(ONE_MODEL, log_payloads=payloads)
    record(kv, "t", ("step.exec", {"input": {"command": "rm x"}}), ("step.model", {}))
    assert replay(NO_RM) == [("no rm", "allow", new, 1)]
    assert replay(NO_RM, EXEC_NEEDS_GATE)[0][2] == "block"


def test_an_unknown_taint_lasts_unless_its_answer_was_recorded():
    def taint(label):
        wanted = {"taint_kind": "step.model", "taint_output_filter": {"label": label}}
        return policy("tainted_path_block", "taint", target_kinds=["step.exec"], **wanted)

    steps = [("step.model", {"output": {"label": "pii"}}), ("step.exec", {}), ("step.exec", {})]
    record(recorder({**taint("pii"), "severity": "low"}), "t", ("step.exec", {}), *steps)
    assert replay(taint("pii")) == [("taint", "warn", "block", 2)]
    assert replay(taint("secret")) == [("taint", "warn", "unknown", 2)]


def test_a_known_taint_settles_an_unknown_one():
    wanted = {"taint_kind": "step.model", "taint_output_filter": {"label": "pii"}}
    taint = policy("tainted_path_block", "taint", target_kinds=["step.exec"], **wanted)
    for payloads in ("metadata_only", "full"):
        kv = recorder(NO_RM, log_payloads=payloads)
        kv.resume_task("t") if payloads == "full" else kv.start_task("t")
        kv.add_step("step.model", "read", output={"label": "pii"})
        kv.add_step("step.exec", "run")
    assert replay(taint) == [("taint", "allow", "block", 1), ("taint", "allow", "unknown", 1)]


@dataclass(frozen=True)
class SawNone(Machine):
    """A plugin's machine that takes an unknown answer the same way in either polarity."""

    unwanted: Condition

    def holds(self, state):
        return not state

    def on_complete(self, step):
        return (lambda *_: 1) if step.meets(self.unwanted, if_unknown=True) else None


class NoBadLabel(Rule):
    rule_type = "no_bad_label"

    def passes(self):
        return SawNone(step_matching(["step.model"], output={"label": "bad"}))

    def explain(self):
        return "no label was bad"


def test_a_plugins_machine_is_unknown_once_it_has_watched_a_withheld_value():
    record(recorder(NO_RM), "t", ("step.model", {"output": {"label": "good"}}))
    new = load_policies((), [policy("no_bad_label")], {"no_bad_label": NoBadLabel})
    reader = open_reader("j.db")
    run = Replay(LoadedPolicies(new), PoliciesInForce(reader.database))
    run.add_task("tester", "t", reader.events(reader.task("t")))
    assert (run.steps, run.flipped, run.unknown) == (3, 0, 1)


def test_an_unchanged_policy_keeps_its_recorded_answer():
    commands = [("step.exec", {"input": {"command": each}}) for each in ("ls", "rm")]
    record(recorder(NO_RM), "t", *commands)
    assert replay(NO_RM) == replay(NO_RM, ONE_MODEL) == []
    forget_policy_sets()
    assert replay(NO_RM) == []
    assert [each[2] for each in replay(NO_RM, ONE_MODEL)] == ["unknown", "unknown"]
    assert replay(NO_RM, ONE_MODEL, options=["--old", "old.yaml"]) == []
    wrong = ["--old", write_manifest(NO_RM, EXEC_NEEDS_GATE, file="wrong.yaml")]
    result = kyvvu("replay", "-m", "manifest.yaml", "--log-location", "j.db", *wrong)
    assert (result.exit_code, "settled nothing" in result.stderr) == (3, True)


@pytest.mark.parametrize(
    ("before", "after", "flip"),
    [
        ({"severity": "high"}, {"severity": "critical"}, ("warn", "block")),
        ({"severity": "high"}, {"severity": "low"}, None),
        ({"then": "block"}, {"then": "warn"}, ("block", "warn")),
        ({"then": "block"}, {"then": "ask"}, ("block", "ask")),
        ({"then": "ask"}, {"then": "stop"}, ("ask", "stop")),
        ({"then": "block", "mode": "shadow"}, {"then": "block"}, ("allow", "block")),
        ({"then": "ask", "mode": "shadow"}, {"then": "ask"}, ("allow", "ask")),
        ({"then": "block"}, {"then": "block", "mode": "shadow"}, ("block", "allow")),
        ({"then": "warn", "mode": "shadow"}, {"then": "block", "mode": "shadow"}, None),
    ],
)
def test_a_change_of_effect_is_told_from_the_violations_on_record(before, after, flip):
    rule = {key: value for key, value in NO_RM.items() if key != "severity"}
    commands = [("step.exec", {"input": {"command": each}}) for each in ("ls", "rm", "rm -r")]
    record(recorder(rule | before), "t", *commands)
    expected = [("no rm", *flip, 2)] if flip else []
    assert replay(rule | after) == expected
    forget_policy_sets()
    assert replay(rule | after, options=["--old", "old.yaml"]) == expected


def test_what_a_client_in_shadow_mode_recorded_previews_enforcing():
    record(recorder(NO_RM, mode="shadow"), "t", ("step.exec", {"input": {"command": "rm"}}))
    assert replay(NO_RM) == [("no rm", "allow", "block", 1)]


def test_an_approved_call_under_a_policy_that_no_longer_asks():
    big = {"name": "big", "when": "input.amount > 5", "then": "ask"}
    record(recorder(big, approver=yes_once()), "t", ("step.exec", {"input": {"amount": 9}}))
    assert replay(big) == []
    for then in ("block", "warn"):
        assert replay(big | {"then": then}) == [("big", "ask", then, 1)]


def test_the_tools_and_the_root_are_those_on_record_at_each_step():
    listed = policy(
        "step_name_in_allowlist", "p", agent_field="declared_tools", target_kinds=["step.exec"]
    )
    inside = policy("path_within_root", "p", field="properties.file")
    run = ("step.exec", {"properties": {"file": "/srv/a"}})
    kv = recorder(ONE_MODEL, declared_tools=["exec"], project_root="/srv")
    record(kv, "a", run)
    assert replay(listed) == replay(inside) == []
    with kv.task("b"):
        kv.add_step("step.exec", "exec")
        kv.set_declared_tools(["other"])
        kv.add_step("step.exec", "exec")
        kv.add_step("step.exec", "exec")
    assert replay(listed) == [("p", "allow", "block", 2)]
    record(recorder(ONE_MODEL, project_root="/app"), "c", run)
    record(recorder(ONE_MODEL), "d", run)
    assert replay(inside) == [("p", "allow", "block", 2)]


def test_a_block_for_a_link_on_disk_does_not_flip(tmp_path):
    inside = policy("path_within_root", "p", field="properties.file")
    (tmp_path / "out").symlink_to(tmp_path.parent)
    kv = recorder(inside, project_root=str(tmp_path))
    record(kv, "t", ("step.exec", {"properties": {"file": "out/a"}}))
    assert replay(inside) == []
    assert replay(ONE_MODEL) == [("p", "block", "allow", 1)]
    narrower = policy("path_within_root", "p", field="properties.file", target_kinds=["step.exec"])
    assert replay(inside, ONE_MODEL) == []
    forget_policy_sets()
    assert replay(narrower) == replay(inside, ONE_MODEL) == [("p", "block", "unknown", 1)]
    assert replay(inside, ONE_MODEL, options=["--old", "old.yaml"]) == []


def test_the_class_and_environment_are_the_tasks_own():
    record(recorder(ONE_MODEL, risk_classification="high"), "a", ("step.exec", {}))
    record(recorder(ONE_MODEL), "b", ("step.exec", {}))
    assert replay({**EXEC_NEEDS_GATE, "risk_classification": "high"})[0][3] == 1
    assert replay({**EXEC_NEEDS_GATE, "environment": "staging"}) == []


def test_an_approved_call_is_judged_as_approved():
    kv = recorder(EXEC_NEEDS_GATE, approver=yes_once())
    with kv.task():
        kv.add_step("step.exec", "run")
    assert replay(EXEC_NEEDS_GATE, ONE_MODEL) == []


@pytest.mark.parametrize(("payloads", "new"), [("metadata_only", "unknown"), ("full", "block")])
def test_provenance_needs_the_values(payloads, new):
    origin = policy("argument_provenance", "p", sinks={"send": {"args": {"to": "email"}}})
    said = ("step.message", {"verb": "GET", "input": {"text": "Write to a@b.test"}})
    sent = ("step.exec", {"step_name": "send", "input": {"to": "c@b.test"}})
    record(recorder(ONE_MODEL, log_payloads=payloads), "t", said, sent)
    assert replay(origin) == [("p", "allow", new, 1)]


def test_what_cannot_run_exits_with_2():
    def run(*options):
        result = kyvvu("replay", "-m", write_manifest(NO_RM), "--log-location", "j.db", *options)
        assert (result.exit_code, result.stdout) == (2, "")
        return result.stderr

    assert "j.db" in run()
    record(recorder(NO_RM), "t", ("step.model", {}))
    assert "nothing was replayed" in run("--agent", "another")
    with closing(sqlite3.connect("j.db")) as database, database:
        database.execute("DELETE FROM kyvvu_records WHERE position = 2")
    assert "damaged" in run()


def _live_actions(rng, kv, new):
    """Runs a task whose steps overlap, and judges each whole step under `new` on the side."""
    state = State(Program(new.policies, kv.agent.context))
    task_id = kv.start_task()
    task, flying, actions = kv.agent.tasks.find(task_id), [], {}
    start = Step("task.start", None, "task.start", {"agent": kv.about_agent}, None, 0.0, seq=1)
    state.replay(start)
    for _ in range(12):
        while flying and rng.random() < 0.7:
            call = flying.pop(rng.randrange(len(flying)))
            call.end(Outcome(rng.choice(OUTPUTS)))
            state.replay(call.step, admits=False)
        call, result = attempt(kv, task, random_step(rng))
        step = call.step
        plan = state.program.plans[step.pair]
        action = state.judge(plan, step, plan.read(step, kv.agent.context)).effect.action
        if result.recorded_seq:
            actions[result.recorded_seq] = (result.action, action)
            if not call.handle:
                blocked = Outcome(blocked_output(step.kind, result.block_text(step.step_name)))
                step = step.placed(result.recorded_seq, False).ended(blocked)
            state.replay(step, completes=not call.is_running)
            flying += [call] * call.is_running
    return task_id, actions


@pytest.mark.parametrize("payloads", ["metadata_only", "full"])
def test_a_verdict_is_the_live_engines_or_unknown(payloads, monkeypatch):
    told = {}
    monkeypatch.setattr(Replay, "_count", lambda _, key, at: told.update({at.seq: key[2]}))
    tally = dict.fromkeys(["same", "flipped", "unknown"], 0)
    for seed in range(ROUNDS * 7):
        rng = random.Random(seed)
        old = [{**random_policy(rng, "old"), "severity": rng.choice(["low", "critical"])}]
        # With full payloads, only provenance can be unknown: while one of its sources is running.
        rule_type = None if seed % 3 else "argument_provenance"
        added = [random_policy(rng, "p0"), random_policy(rng, "p1", rule_type)]
        new = LoadedPolicies(load_policies((), old[: seed % 2] + added))
        kv = client(*old, log_location="j.db", log_payloads=payloads, declared_tools=["run"])
        try:
            task_id, actions = _live_actions(rng, kv, new)
        except KyvvuBlockedError:
            continue
        told.clear()
        reader = open_reader("j.db")
        run = Replay(new, PoliciesInForce(reader.database))
        run.add_task("tester", task_id, reader.events(reader.task(task_id)))
        for seq, (before, after) in actions.items():
            assert told.get(seq, before) in (after, "unknown"), (seed, seq)
            tally[
                "unknown" if told.get(seq) == "unknown" else "flipped" if seq in told else "same"
            ] += 1
    assert min(tally["same"], tally["flipped"]) > ROUNDS * 9
    assert 0 < tally["unknown"] < tally["flipped"] / (10 if payloads == "full" else 2)
