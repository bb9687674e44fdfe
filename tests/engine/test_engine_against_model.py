"""Random paths hold the engine to the plain model."""

import random
from dataclasses import replace
from datetime import datetime, timezone

import model
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_cases import AMOUNTS, RULE_TYPES, random_output, random_policy, random_step
from support import attempt, client

from kyvvu_core.parsers.urls import host_of
from kyvvu_core.vocabulary.step import Outcome, blocked_output

pytestmark = pytest.mark.filterwarnings("ignore::kyvvu_core.KyvvuWarning")


class Pair:
    """The engine and the model, taking the same steps."""

    def __init__(self, rng, policies, **options):
        self.rng, self.policies = rng, policies
        self.world = model.World(
            rng.choice(["minimal", "high", "unclassified"]), ("read", "run"), "/srv"
        )
        self.kv = client(
            policies=lambda: self.policies,
            policy_ttl_seconds=1e9,
            risk_classification=self.world.risk,
            declared_tools=self.world.tools,
            **options,
        )
        agent = self.kv.agent
        agent.context = replace(agent.context, project_root="/srv", resolve_links=None)
        self.task = agent.tasks.new()
        self.flying = []

    def use(self, policies):
        self.policies = policies
        self.kv.agent.refresh()

    def take_a_step(self, overlap):
        """Returns the names that the engine and the model find violated."""
        rng, world = self.rng, self.world
        while self.flying and rng.random() >= overlap:
            entry, call = self.flying.pop(rng.randrange(len(self.flying)))
            if rng.random() < 0.3:
                entry.late_properties = {"cost": rng.choice(AMOUNTS)}
            world.finish(entry, random_output(rng))
            call.end(Outcome(entry.output, entry.late_properties))

        entry = random_step(rng)
        world.now = datetime(2026, 1, 5, rng.randrange(24), tzinfo=timezone.utc)
        expected = model.violated(self.policies, world, entry)
        call, result = attempt(self.kv, self.task, entry, world.now.timestamp())
        if result.action == "block":
            entry.refused = True
            if entry.kind != "task.idle":
                world.admit(entry)
                world.finish(entry, blocked_output(entry.kind, result.block_text(entry.step_name)))
        else:
            world.admit(entry)
            if entry.kind == "task.idle":
                world.finish(entry, None)
            else:
                self.flying.append((entry, call))
        weights = [model.WEIGHTS[each.severity] for each in result.violated]
        assert result.risk_score == max(weights, default=0)
        assert all(each.violation_details for each in result.violated)
        return [each.name for each in result.violated], expected


@pytest.mark.parametrize("overlap", [0, 0.6], ids=["one at a time", "interleaved"])
@pytest.mark.parametrize("rule_type", RULE_TYPES)
def test_engine_agrees_with_the_model(rule_type, overlap):
    verdicts = set()
    for seed in range(25):
        rng = random.Random(f"{rule_type} {seed}")
        policies = [random_policy(rng, f"p{index}", rule_type) for index in range(5)]
        pair = Pair(rng, [*policies, random_policy(rng, "other")])
        for index in range(25):
            found, expected = pair.take_a_step(overlap)
            assert found == expected, f"seed {seed}, step {index}"
            verdicts.add("p0" in found)
    assert verdicts == {True, False}


@pytest.mark.parametrize("payloads", ["full", "metadata_only"])
def test_policies_added_in_mid_task_judge_the_whole_path(payloads):
    """Exactly if payloads are kept. If not, never more leniently, and old policies exactly."""
    stricter = 0
    for seed in range(60):
        rng = random.Random(seed)
        kept = [random_policy(rng, f"kept{index}") for index in range(6)]
        pair = Pair(rng, kept, log_payloads=payloads)
        for index in range(24):
            if index % 8 == 7:
                pair.use([*kept, *(random_policy(rng, f"new{n}") for n in range(8))])
            found, expected = pair.take_a_step(0.4)
            assert set(found) >= set(expected), f"seed {seed}, step {index}"
            extra = set(found) - set(expected)
            assert all(name.startswith("new") for name in extra), f"seed {seed}, step {index}"
            stricter += bool(extra)
    assert bool(stricter) == (payloads != "full")


@pytest.mark.parametrize("loss", ["withheld", "capped", None])
def test_provenance_that_has_lost_something_is_never_more_lenient(loss, monkeypatch):
    if loss == "capped":
        monkeypatch.setattr("kyvvu_core.rules.origins.MAX_REMEMBERED", 600)
    # With nothing lost, secrets are looked up by their index, as when there are many.
    monkeypatch.setattr("kyvvu_core.rules.origins._FEW_SECRETS", 0)
    stricter = set()
    for seed in range(60):
        rng = random.Random(seed)
        pair = Pair(rng, [], log_payloads="metadata_only" if loss == "withheld" else "full")
        for index in range(40):
            if index % 20 == 10:
                fresh = [random_policy(rng, f"p{n}", "argument_provenance") for n in range(8)]
                pair.use([{**policy, "severity": "low"} for policy in fresh])
            found, expected = pair.take_a_step(0.3)
            assert set(found) >= set(expected), f"seed {seed}, step {index}"
            extra = set(found) - set(expected)
            stricter |= {each["rule_type"] for each in pair.policies if each["name"] in extra}
    assert stricter == ({"not", "argument_provenance"} if loss else set())


PIECES = [
    "a.test",
    "https://",
    "file://",
    "/",
    ":",
    "@",
    ".",
    "-",
    "80",
    "?",
    "#",
    "\\",
    " ",
    "[::1]",
    "K",
    "\u212a",
    "_",
]


@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
@settings(max_examples=1500)
def test_hosts_are_parsed_as_the_model_does(address):
    assert host_of(address) == model.host_of(address)
