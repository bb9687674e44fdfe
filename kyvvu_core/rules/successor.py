"""The rule on what must come next."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import model_validator

from kyvvu_core.rules.base import FieldName, JsonValue, Kind, Kinds, Rule, field_path
from kyvvu_core.rules.conditions import (
    ALWAYS,
    NEVER,
    Answers,
    Approved,
    Condition,
    Machine,
    Move,
    Overlap,
    ValueTest,
)
from kyvvu_core.rules.matching import BLOCKED, GATE, PASSED_GATE, OneOf, kind_in
from kyvvu_core.vocabulary.validation import StrictModel


@dataclass(frozen=True)
class Contains(ValueTest):
    wanted: Any

    def holds(self, value: Any) -> bool:
        if isinstance(value, (str, dict)):
            return isinstance(self.wanted, str) and self.wanted in value
        return isinstance(value, list) and self.wanted in value


_Arming = tuple[int, int]
_OFF, _BY_BLOCKED, _ARMED = range(3)


@dataclass(frozen=True)
class Armed(Machine):
    """Holds from a trigger until a step that began after it has run.

    The state is how it is armed, and how many steps began since: a step that was already
    running is no successor. A trigger that was itself blocked arms for one step only.
    """

    trigger: Condition
    skipped: Condition
    """Steps that leave it armed, though they were not blocked."""
    successor: Condition
    blocked: Condition = BLOCKED
    start = (_OFF, 0)

    def holds(self, state: _Arming) -> bool:
        return state[0] != _OFF

    def on_admit(self, step: Answers) -> Move:
        return lambda state, _: (state[0], state[1] + 1) if state[0] else state

    def on_complete(self, step: Answers) -> Move | None:
        if step.approval:
            fits = step.meets(self.successor, if_unknown=False)
            return (lambda state, _: self.start) if fits else None
        if step.meets(self.trigger, if_unknown=self.negated):
            level = _BY_BLOCKED if step.meets(self.blocked, if_unknown=not self.negated) else _ARMED
            return lambda state, _: (max(state[0], level), 0)
        if step.meets(self.blocked, if_unknown=self.negated):
            return self.disarming(_BY_BLOCKED)
        return self.disarming(_OFF if step.meets(self.skipped, if_unknown=self.negated) else _ARMED)

    def disarming(self, up_to: int) -> Move:
        def move(state: _Arming, overlap: Overlap) -> _Arming:
            level, began_since = state
            if not level or (level <= up_to and overlap.admitted_since < began_since):
                return self.start
            # With nothing in flight the count starts over, which keeps the states few.
            return state if overlap.others_in_flight else (level, 0)

        return move

    def in_doubt(self, step: Answers) -> bool:
        return self.negated and step.may_meet(self.trigger)

    def needs_latest(self) -> bool:
        return not self.negated


class TriggerCondition(StrictModel):
    field: FieldName
    op: Literal["equals", "contains"]
    value: JsonValue = None


class ConditionalSuccessorRequired(Rule):
    """After a trigger, the next step must have `required_kind`, and none of `forbidden_kinds`.

    A trigger is a step of `trigger_kinds` that meets `trigger_condition`, which is
    `{field, op, value}`. `op` is `equals`, or `contains` for a substring, a list item or an object
    key. A blocked step or one still running does not count as the next step, and where a gate is
    required, neither does a gate that did not pass.
    """

    rule_type = "conditional_successor_required"
    trigger_kinds: Kinds
    trigger_condition: TriggerCondition
    required_kind: Kind | None = None
    forbidden_kinds: list[Kind] = []

    @model_validator(mode="after")
    def _can_fire(self) -> ConditionalSuccessorRequired:
        if not self.required_kind and not self.forbidden_kinds:
            raise ValueError("give required_kind or forbidden_kinds, or the rule can never fire")
        return self

    def passes(self) -> Condition:
        wanted = self.trigger_condition
        path = field_path(wanted.field)
        test = (
            OneOf(path, (wanted.value,)) if wanted.op == "equals" else Contains(path, wanted.value)
        )
        required = kind_in([self.required_kind]) if self.required_kind else ALWAYS
        successor = required & ~kind_in(self.forbidden_kinds)
        denied = GATE & ~PASSED_GATE if self.required_kind == "step.gate" else NEVER
        skipped = denied | (Approved() & ~successor)
        return successor | ~Armed(kind_in(self.trigger_kinds) & test, skipped, successor)

    def explain(self) -> str:
        wanted = self.trigger_condition
        demands = [self.required_kind] if self.required_kind else []
        demands += [f"no {kind}" for kind in self.forbidden_kinds]
        return (
            f"{' and '.join(demands)} follows a {' or '.join(self.trigger_kinds)} "
            f"whose {wanted.field} {wanted.op} the given value"
        )

    def paths(self) -> Iterator[str]:
        yield self.trigger_condition.field
