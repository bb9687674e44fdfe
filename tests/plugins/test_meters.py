"""A plugin's rule with state: what it keeps survives, and what is withheld permits nothing."""

import json
from dataclasses import dataclass

import orjson
import pytest
from journal_support import change
from support import client, policy, rule

from kyvvu_core import KyvvuBlockedError
from kyvvu_core.rules.base import Rule
from kyvvu_core.rules.conditions import Meter
from kyvvu_core.rules.matching import step_matching
from kyvvu_core.rules.memory import Remembers
from kyvvu_core.vocabulary.step import Outcome

READS = {
    "input": lambda step: step.input.get("card"),
    "input by path": lambda step: step.value(("input", "card")),
    "input's keys": lambda step: "card" in (step.input or {}),
    "input compared": lambda step: step.input != {},
    "input as text": lambda step: "card" in f"{step.input}",
    "input as JSON": lambda step: "card" in json.dumps(step.input),
    "input as JSON bytes": lambda step: b"card" in orjson.dumps(step.input),
    "input copied": lambda step: {**step.input}.get("card"),
    "output": lambda step: step.output.get("result"),
    "output by path": lambda step: step.value(("output", "result", "card")),
    "property": lambda step: step.properties.get("command"),
    "nested property": lambda step: step.value(("properties", "message", "recipient")),
    "final property": lambda step: step.final_properties.get("command"),
    "every property": lambda step: "4111" in step.properties.values(),
}
STORED = {
    "status": lambda step: step.output["status"] == "error",
    "plain property": lambda step: step.properties["team"] != "sales",
    "absent property": lambda step: step.value(("properties", "message", "other")),
}


@dataclass(frozen=True)
class SawNoCard(Meter):
    reads: str

    def complete(self, state, step):
        return state or bool((READS | STORED)[self.reads](step))

    def holds(self, state, step):
        return not state


@dataclass(frozen=True)
class RemembersNoCard(Remembers):
    def worth_keeping(self, step):
        return step.output["result"].get("card")

    def add(self, state, kept):
        return state or bool(kept)

    def holds(self, state, step):
        return not state


@dataclass(frozen=True)
class RemembersNoCardGiven(RemembersNoCard):
    keeps_input = True

    def worth_keeping(self, step):
        return step.input["card"]


class NoCard(Rule):
    rule_type = "no_card"
    reads: str = ""
    given: bool = False

    def passes(self):
        if self.reads:
            return SawNoCard(step_matching(["step.exec"]), self.reads)
        return (RemembersNoCardGiven if self.given else RemembersNoCard)(step_matching(name="read"))

    def explain(self):
        return "no card was read"


class Plugin:
    def rule_types(self):
        return [NoCard]


def worker(store, negated=False, **params):
    written = rule("no_card", **params)
    guard = policy("not", condition=written) if negated else policy("no_card", **params)
    return client({**guard, "tool": "send"}, log_location=store, plugins=[Plugin()])


def read_a_card(kv, card="4111"):
    kv.start_task("t")
    kv.add_step(
        "step.exec",
        "read",
        input={"card": card},
        output={"status": "success", "result": {"card": card}},
        properties={"command": card, "message": {"recipient": card}, "team": "sales"},
    )


def block_after_restart(store, negated=False, **params):
    kv = worker(store, negated, **params)
    kv.resume_task("t")
    try:
        kv.add_step("step.exec", "send")
    except KyvvuBlockedError as error:
        return error
    return None


@pytest.mark.parametrize("negated", [False, True])
@pytest.mark.parametrize("reads", READS)
def test_a_meter_that_reads_a_withheld_value_gets_no_permission(reads, negated):
    read_a_card(worker("j.db", negated, reads=reads))
    error = block_after_restart("j.db", negated, reads=reads)
    assert error and ("was not stored" in str(error) or reads == "input as JSON bytes")


@pytest.mark.parametrize("reads", STORED)
def test_a_meter_can_read_what_was_stored(reads):
    read_a_card(worker("j.db", reads=reads))
    assert not block_after_restart("j.db", reads=reads)


@pytest.mark.parametrize("negated", [False, True])
@pytest.mark.parametrize("card", ["4111", None])
def test_what_a_meter_remembers_survives_a_restart_or_is_unknown(store, card, negated):
    read_a_card(worker(store, negated), card)
    assert bool(block_after_restart(store, negated)) == (bool(card) != negated)
    change(store, "DELETE FROM kyvvu_memory")
    assert "its memory is missing" in str(block_after_restart(store, negated))


@pytest.mark.parametrize("card", ["4111", None])
def test_a_meter_keeps_the_input_of_a_step_that_another_worker_completes(card):
    first, second = worker("j.db", given=True), worker("j.db", given=True)
    first.start_task("t")
    first.runner.turn().open().tool("read", {"card": card}).admit()
    task = second.agent.tasks.find("t")
    [running] = task.in_flight.values()
    task.complete(running, Outcome({"status": "success"}))
    assert bool(block_after_restart("j.db", given=True)) == bool(card)


def test_lost_memory_stops_only_the_steps_that_its_policy_selects():
    read_a_card(worker("j.db"))
    change("j.db", "DELETE FROM kyvvu_memory")
    kv = worker("j.db")
    kv.resume_task("t")
    kv.add_step("step.exec", "other")
    with pytest.raises(KyvvuBlockedError):
        kv.add_step("step.exec", "send")
