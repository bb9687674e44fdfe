""" "Never" and "same" are held to brute force on the plain model, and to the conformance cases."""

import copy
import json
import random
from dataclasses import replace
from datetime import datetime, timezone

import model
import pytest
from random_cases import KINDS, OUTPUTS, ROUNDS, random_policy, random_step
from support import ROOT

from kyvvu_core import PolicyLoadError, TaskStateError
from kyvvu_core.analysis import graph
from kyvvu_core.analysis.check import Checker, breaches
from kyvvu_core.analysis.diff import compare
from kyvvu_core.policies.manifest import load_policies
from kyvvu_core.trial.loaded_policies import LoadedPolicies
from kyvvu_core.trial.run import Trial
from kyvvu_core.trial.steps_file import StepsFile

SECONDS = 2
pytestmark = pytest.mark.usefixtures("small_heap")
CASES = ROOT.parent / "shared" / "conformance" / "cases.jsonl"
END = model.Entry("task.end")


def loaded(policies):
    return LoadedPolicies(load_policies((), policies))


def random_manifest(rng, prefix="p", most=3):
    policies = [random_policy(rng, f"{prefix}{n}") for n in range(rng.randint(1, most))]
    return [{**each, "severity": rng.choice(["critical", "high"])} for each in policies]


def action(policies, violated):
    severities = {each["severity"] for each in policies if each["name"] in violated}
    return "block" if "critical" in severities else "warn" if severities else "allow"


def every_path(rng, enforced, depth=3, letters=7):
    """Each `(world, step, violated, was_anything_blocked)` over a few steps, for two agents."""
    for _ in range(2):
        world = model.World(
            rng.choice(["minimal", "high", "unclassified"]),
            tuple(rng.sample(["read", "write", "run", "step"], 2)),
            rng.choice(["/srv", None]),
        )
        start = model.Entry("task.start", None, "task.start")
        world.admit(start)
        world.finish(start, None)
        alphabet = [
            (random_step(rng), rng.choice(OUTPUTS), rng.randrange(24)) for _ in range(letters)
        ]
        yield from _grow(world, [*alphabet, (END, None, 12)], enforced, depth, False)


def _grow(world, alphabet, enforced, depth, blocked_before):
    for step, output, hour in alphabet:
        world.now = datetime(2026, 1, 5, hour, tzinfo=timezone.utc)
        violated = model.violated(enforced, world, step)
        yield world, step, violated, blocked_before
        blocked = action(enforced, violated) == "block"
        if depth > 1 and step is not END and not (blocked and step.kind == "task.idle"):
            later, entry = replace(world, history=[*world.history]), replace(step)
            later.admit(entry)
            denial = {"decision": "deny"} if step.kind == "step.gate" else {}
            ending = {"status": "blocked", **denial} if blocked else output
            later.finish(entry, None if step.kind == "task.idle" else ending)
            yield from _grow(later, alphabet, enforced, depth - 1, blocked_before or blocked)


def test_what_check_proves_holds_on_every_short_path():
    seen = set()
    for seed in range(ROUNDS * 2):
        rng = random.Random(seed)
        policies = random_manifest(rng, most=4)
        findings = list(Checker(loaded(policies), SECONDS).assessments())
        for each in findings:
            seen |= {
                each.fires.result,
                each.covered_by and "covered",
                (each.stops_every and "stops") or None,
            }
        for world, step, violated, _ in every_path(rng, policies):
            for written, finding in zip(policies, findings, strict=True):
                if finding.policy.name not in violated:
                    is_bound = model.applies(written, world)
                    assert not (is_bound and step.kind in finding.stops_every), seed
                    continue
                assert finding.fires.result != "never", seed
                assert not finding.covered_by or finding.covered_by.name in violated, seed
                if (example := finding.fires.example) and example.is_shortest:
                    assert len(example) <= len(world.history), seed
    assert seen >= {"found", "never", "covered", "stops"}


def test_no_task_ends_after_a_dead_end():
    dead_ends = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        policies = [{**each, "severity": "critical"} for each in random_manifest(rng)]
        manifest = loaded(policies)
        for finding in Checker(manifest, SECONDS).assessments():
            if not finding.dead_end:
                continue
            dead_ends += 1
            *before, end = finding.dead_end.steps_file["steps"]
            for _ in range(10):
                more = [_written(random_step(rng), rng) for _ in range(rng.randrange(4))]
                path = {**finding.dead_end.steps_file, "steps": [*before, *more, end]}
                assert actions(manifest, path)[-1] == "block", seed
    assert dead_ends > ROUNDS / 10


def _written(entry, rng):
    output = None if entry.kind == "task.idle" else rng.choice(OUTPUTS)
    keys = ("kind", "verb", "step_name", "properties", "input")
    return {**{key: getattr(entry, key) for key in keys}, "output": output}


def test_same_holds_on_every_short_path(monkeypatch):
    """Each edit is searched breadth-first, and again guided from the first state on."""
    results = {graph.BREADTH_FIRST_STATES: [], 0: []}
    for seed in range(ROUNDS * 2):
        rng = random.Random(seed)
        old = random_manifest(rng, most=4)
        new = edited(rng, old)
        same_below = 0
        for states, found in results.items():
            monkeypatch.setattr(graph, "BREADTH_FIRST_STATES", states)
            comparison = compare(loaded(old), loaded(new), SECONDS)
            found.append(comparison.result)
            examples = [each.example for each in comparison.differences]
            if not comparison.unknown and all(each.is_shortest for each in examples):
                same_below = max(same_below, min(map(len, examples), default=99))
        for world, step, violated, _ in every_path(rng, old, depth=min(same_below - 1, 3)):
            if len(world.history) < same_below:
                assert action(old, violated) == action(new, model.violated(new, world, step)), seed
    for found in results.values():
        assert found.count("same") > ROUNDS / 10 < found.count("different")
        assert found.count("unknown") < ROUNDS / 10


def test_nothing_gets_through_where_none_is_proved_to():
    results = []
    for seed in range(ROUNDS * 2):
        rng = random.Random(seed)
        checked = [{**each, "severity": "critical"} for each in random_manifest(rng)]
        near = edited(rng, checked[:1]) or checked[:1]
        never = near if seed % 4 else [{**random_policy(rng, "other"), "severity": "critical"}]
        (breach,) = breaches(loaded(checked), loaded(never).at_steps, SECONDS)
        results.append(breach.answer.result)
        is_proved = breach.answer.result == "never"
        if breach.answer.example:
            assert "block" not in actions(loaded(checked), breach.answer.example.steps_file), seed
        for world, step, is_stopped, blocked in every_path(rng, checked) if is_proved else ():
            if not blocked or breach.after_a_block.result == "never":
                assert is_stopped or not model.violated(never, world, step), seed
    assert results.count("never") > ROUNDS / 10 < results.count("found")


def actions(manifest, path, environment="production"):
    trial = Trial(manifest, StepsFile.model_validate(path), environment)
    return [decision.result.action for decision in trial.run()]


def edited(rng, policies):
    """One policy dropped, or one thing in it altered."""
    while True:
        changed = copy.deepcopy(policies)
        index = rng.randrange(len(changed))
        how = rng.random()
        if how < 0.25:
            del changed[index]
        elif how < 0.35:
            was = changed[index]["severity"].lower()
            changed[index]["severity"] = "high" if was == "critical" else "critical"
        elif places := list(_places(changed[index].get("params"))):
            holder, key = rng.choice(places)
            if key != "params" and rng.random() < 0.3:
                del holder[key]
            else:
                holder[key] = _altered(rng, holder[key])
        try:
            loaded(changed)
            return changed
        except PolicyLoadError:
            continue


def _places(value):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _altered(rng, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, (int, float)):
        return abs(value + rng.choice([-1, 1]))
    if isinstance(value, str):
        return rng.choice([value + "x", value[1:], value[:-1], rng.choice(KINDS), "GET", "POST"])
    return value


@pytest.mark.skipif(not CASES.is_file(), reason="no conformance cases beside the project")
def test_diff_finds_the_changes_that_the_conformance_paths_show():
    results = []
    for number, line in enumerate(CASES.read_bytes().splitlines()):
        case, rng = json.loads(line), random.Random(number)
        if isinstance(case["manifest"], str) or not case["manifest"]["policies"]:
            continue
        policies = case["manifest"]["policies"]
        old, path = loaded(policies), {"agent": case["agent"], "steps": case["steps"]}
        shuffled = loaded(rng.sample(policies, len(policies)))
        assert compare(old, shuffled, SECONDS).result == "same", case["id"]
        for _ in range(max(ROUNDS // 60, 1)):
            new = loaded(edited(rng, policies))
            try:
                after = actions(new, path, case["environment"])
            except TaskStateError:
                after = "a task.end that was blocked now ends the task"
            if actions(old, path, case["environment"]) != after:
                results.append(compare(old, new, SECONDS).result)
                assert results[-1] != "same", case["id"]
    print(f"{results.count('different')} of {len(results)} changes were found")
    assert results.count("different") >= 0.95 * len(results) > 100
