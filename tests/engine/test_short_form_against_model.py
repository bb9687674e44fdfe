"""Random manifests in the short form, on random paths, hold the engine to the plain model."""

import json
import random
from collections import Counter

import model
import pytest
from random_cases import CONDITIONS, random_manifest, random_shop_output, random_shop_step
from support import attempt, client, write_yaml

from kyvvu_core.vocabulary.step import Outcome, blocked_output

pytestmark = pytest.mark.filterwarnings("ignore::kyvvu_core.KyvvuWarning")


@pytest.fixture(autouse=True)
def _an_edit_counts_at_once(monkeypatch):
    monkeypatch.setattr("kyvvu_core.policies.source.SETTLE_SECONDS", 0)


class Pair:
    """The engine and the model, taking the same steps under one manifest."""

    def __init__(self, rng, manifest, store="none"):
        self.rng, self.store, self.world, self.flying = rng, store, model.World(), []
        self.write(manifest)
        self.kv = client(policy_file="shop.yaml", log_location=store)
        self.task = self.kv.agent.tasks.find(self.kv.start_task())

    def write(self, manifest):
        self.manifest, self.policies = manifest, manifest["policies"]
        write_yaml("shop.yaml", json.dumps(manifest))

    def change_manifest(self):
        """Some of what is remembered stays as it was, and the rest is new."""
        manifest = random_manifest(self.rng)
        for name in self.rng.sample(list(manifest["remember"]), 2):
            manifest["remember"][name] = self.manifest["remember"][name]
        self.write(manifest)
        self.kv.agent.refresh()

    def restart(self):
        """Steps in flight are then completed by another client than the one that admitted them."""
        self.kv = client(policy_file="shop.yaml", log_location=self.store)
        self.task = self.kv.agent.tasks.find(self.task.id)
        self.take_up_manifest()

    def take_up_manifest(self):
        """An open task does so at its next step, or when it is read back."""
        self.world.define, self.world.remember = self.manifest["define"], self.manifest["remember"]

    def finish_steps(self, overlap):
        while self.flying and self.rng.random() >= overlap:
            entry, seq = self.flying.pop(self.rng.randrange(len(self.flying)))
            self.world.finish(entry, random_shop_output(self.rng))
            self.task.complete(self.task.in_flight[seq], Outcome(entry.output))

    def take_a_step(self, where):
        """Checks the engine's answer, and returns the model's verdict on each policy."""
        self.take_up_manifest()
        world, entry = self.world, random_shop_step(self.rng)
        verdicts = {each["name"]: model.verdict(each, world, entry) for each in self.policies}
        violated = [each for each in self.policies if verdicts[each["name"]] != "passes"]
        blocking = [each for each in violated if each["then"] != "warn"]

        call, result = attempt(self.kv, self.task, entry)
        assert {each.name for each in result.violated} == {each["name"] for each in violated}, where
        assert result.action == ("block" if blocking else "warn" if violated else "allow"), where
        if blocking and not any("rule_type" in each for each in blocking):
            asks = {(each["then"], verdicts[each["name"]]) for each in blocking}
            assert result.approvable == (asks == {("ask", "violated")}), where

        entry.refused = bool(blocking)
        if entry.kind == "task.idle":
            if not blocking:
                world.admit(entry)
                world.finish(entry, None)
        else:
            world.admit(entry)
            if blocking:
                world.finish(entry, blocked_output(entry.kind, ""))
            else:
                self.flying.append((entry, call.step.seq))
        return verdicts


def assert_all_verdicts_are_common(verdicts):
    assert set(verdicts) == {"passes", "violated", "failed"}
    assert min(verdicts.values()) > verdicts.total() / 25


@pytest.mark.parametrize("overlap", [0, 0.6], ids=["one at a time", "interleaved"])
def test_each_condition_agrees_with_the_model_and_goes_both_ways(overlap):
    policies = [
        {"name": text, "require": model.Expression(text, meaning), "then": "warn"}
        for text, meaning in CONDITIONS.items()
    ]
    seen = set()
    for seed in range(10):
        rng = random.Random(seed)
        pair = Pair(rng, {**random_manifest(rng), "policies": policies})
        for index in range(20):
            pair.finish_steps(overlap)
            seen |= pair.take_a_step(f"seed {seed}, step {index}").items()
    assert seen >= {(text, verdict) for text in CONDITIONS for verdict in ("passes", "violated")}


@pytest.mark.parametrize("changes", [False, True], ids=["one manifest", "it changes"])
@pytest.mark.parametrize("overlap", [0, 0.6], ids=["one at a time", "interleaved"])
def test_engine_agrees_with_the_model(overlap, changes):
    verdicts = Counter()
    for seed in range(15):
        rng = random.Random(f"{overlap} {seed}")
        pair = Pair(rng, random_manifest(rng))
        for index in range(24):
            if changes and index % 8 == 7:
                pair.change_manifest()
            pair.finish_steps(overlap)
            verdicts.update(pair.take_a_step(f"seed {seed}, step {index}").values())
    assert_all_verdicts_are_common(verdicts)


@pytest.mark.parametrize("changes", [False, True], ids=["one manifest", "it changes"])
def test_it_agrees_across_restarts_with_no_payload_in_the_log(store, changes):
    verdicts = Counter()
    for seed in range(4):
        rng = random.Random(f"restarts {changes} {seed}")
        pair = Pair(rng, random_manifest(rng), store)
        for index in range(24):
            if changes and index % 8 == 7:
                pair.change_manifest()
            if rng.random() < 0.25:
                pair.restart()
            pair.finish_steps(overlap=0.4)
            verdicts.update(pair.take_a_step(f"seed {seed}, step {index}").values())
    assert_all_verdicts_are_common(verdicts)
