"""The conditions that many rules share: kinds, verbs, filters, and `Since`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kyvvu_core.rules.conditions import (
    NEVER,
    AllOf,
    Answers,
    Condition,
    Machine,
    Move,
    Overlap,
    ValueTest,
)
from kyvvu_core.vocabulary.step import UNFINISHED_STATUSES
from kyvvu_core.vocabulary.values import JsonObject


@dataclass(frozen=True)
class OneOf(ValueTest):
    """Filter equality: on the whole value, with `1`, `1.0` and `true` equal."""

    values: tuple[Any, ...]

    def holds(self, value: Any) -> bool:
        return value in self.values


@dataclass(frozen=True)
class IsOrLists(ValueTest):
    """Holds if the value is `wanted`, or is a list that has it."""

    wanted: Any

    def holds(self, value: Any) -> bool:
        return bool(value == self.wanted or (isinstance(value, list) and self.wanted in value))


def kind_in(kinds: Sequence[str]) -> Condition:
    return OneOf(("kind",), tuple(sorted(set(kinds)))) if kinds else NEVER


def step_matching(
    kinds: Sequence[str] = (),
    verb: str | None = None,
    properties: JsonObject | None = None,
    output: JsonObject | None = None,
    *,
    name: str | None = None,
    into_lists: bool = False,
) -> Condition:
    """A step that meets all that is given."""
    parts = [kind_in(kinds)] if kinds else []
    if verb is not None:
        parts.append(OneOf(("verb",), (verb,)))
    if name is not None:
        parts.append(OneOf(("step_name",), (name,)))
    for root, wanted in (("properties", properties), ("output", output)):
        for key, value in (wanted or {}).items():
            path = (root, *key.split("."))
            parts.append(IsOrLists(path, value) if into_lists else OneOf(path, (value,)))
    return parts[0] if len(parts) == 1 else AllOf(tuple(parts))


UNFINISHED = OneOf(("output", "status"), UNFINISHED_STATUSES)
COMPLETED = ~UNFINISHED
BLOCKED = OneOf(("output", "status"), ("blocked",))
GATE = kind_in(["step.gate"])
PASSED_GATE = GATE & COMPLETED & step_matching(output={"decision": "pass"})
NOT_A_GUARDRAIL = OneOf(("properties", "kind"), ("human", None))
TURN_END = step_matching(["task.idle"], properties={"task.reason": "turn_end"})


def turn_on(state: bool, overlap: Overlap) -> bool:
    return True


def turn_off(state: bool, overlap: Overlap) -> bool:
    return False


@dataclass(frozen=True)
class Since(Machine):
    """Holds from a step that meets `on`, until one that meets `off` or `used_up_by`.

    `off` acts when a step is admitted and again when it completes; `used_up_by` only at admission.
    """

    on: Condition
    off: Condition = NEVER
    used_up_by: Condition = NEVER
    start = False

    def holds(self, state: bool) -> bool:
        return state

    def on_admit(self, step: Answers) -> Move | None:
        if step.meets(self.used_up_by, if_unknown=not self.negated):
            return turn_off
        return self.on_complete(step)

    def on_complete(self, step: Answers) -> Move | None:
        if step.meets(self.on, if_unknown=self.negated):
            return turn_on
        return turn_off if step.meets(self.off, if_unknown=not self.negated) else None

    def in_doubt(self, step: Answers) -> bool:
        undecided = step.may_meet(self.on) and not step.meets(self.on, if_unknown=True)
        return self.negated and undecided
