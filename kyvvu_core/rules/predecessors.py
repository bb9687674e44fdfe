"""Rules that ask for an earlier step. Only a completed step gives permission."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pydantic import Field, model_validator

from kyvvu_core.rules.base import Kind, PropertyFilter, TargetedRule, VerbName
from kyvvu_core.rules.conditions import NEVER, Answers, Condition, Machine, Move, Overlap
from kyvvu_core.rules.matching import (
    COMPLETED,
    NOT_A_GUARDRAIL,
    PASSED_GATE,
    TURN_END,
    Since,
    kind_in,
    step_matching,
)


class PredecessorRule(TargetedRule):
    """What the four rules with a `required_kind` share."""

    required_kind: Kind
    target_verb: VerbName | None = None
    target_property_filter: PropertyFilter = {}
    count_guardrails: bool = True

    @model_validator(mode="after")
    def _guardrails_are_gates(self) -> PredecessorRule:
        if not self.count_guardrails and not self.needs_gate:
            raise ValueError("count_guardrails has no effect unless required_kind is step.gate")
        return self

    @property
    def needs_gate(self) -> bool:
        return self.required_kind == "step.gate"

    def qualifies(self) -> Condition:
        if not self.needs_gate:
            return kind_in([self.required_kind]) & COMPLETED
        return PASSED_GATE if self.count_guardrails else PASSED_GATE & NOT_A_GUARDRAIL

    def lapses(self) -> Condition:
        return TURN_END if self.needs_gate else NEVER

    def predecessor(self) -> str:
        if not self.needs_gate:
            return f"a completed {self.required_kind}"
        return "a passed gate" if self.count_guardrails else "a passed gate, not a guardrail's,"


class StepRequiresPredecessor(PredecessorRule):
    """A target passes if any earlier step of `required_kind` completed. A gate must have passed."""

    rule_type = "step_requires_predecessor"

    def requirement(self) -> Condition:
        return Since(self.qualifies(), off=self.lapses())

    def explain(self) -> str:
        return f"{self.predecessor()} comes earlier in the task"


@dataclass(frozen=True)
class LatestCompleted(Since):
    """Holds while the latest completed step met `on`, and no later one is running."""

    def needs_latest(self) -> bool:
        return not self.negated


class StepDirectlyPrecededBy(PredecessorRule):
    """A target passes if the latest completed step has `required_kind`. A gate must have passed.

    Blocked and failed steps are skipped, so a failed attempt can be retried. A step that began
    after the predecessor and is still running stands between, so one gate admits one call.
    """

    rule_type = "step_directly_preceded_by"
    target_kinds: list[Kind] = []

    def requirement(self) -> Condition:
        return LatestCompleted(self.qualifies(), off=COMPLETED)

    def explain(self) -> str:
        return f"{self.predecessor()} comes directly before the step"


class StepPrecededByWithoutIntervening(PredecessorRule):
    """A target passes if a step of `required_kind` completed with no forbidden kind since.

    A gate must have passed. Blocked and failed steps intervene too. A step that is both required
    and forbidden counts as forbidden.
    """

    rule_type = "step_preceded_by_without_intervening"
    forbidden_intervening: list[Kind]

    def requirement(self) -> Condition:
        forbidden = kind_in(self.forbidden_intervening)
        return Since(self.qualifies() & ~forbidden, off=forbidden | self.lapses())

    def explain(self) -> str:
        between = " or ".join(self.forbidden_intervening)
        return f"{self.predecessor()} comes earlier" + (
            f", with no {between} since" * bool(between)
        )


class StepRequiresDedicatedPredecessor(PredecessorRule):
    """Each target needs a completed step of `required_kind` of its own. A gate must have passed.

    Any step of a target kind uses the predecessor up, whatever its verb, properties or outcome.
    Predecessors do not add up: gate, gate, exec, exec violates at the second exec.
    """

    rule_type = "step_requires_dedicated_predecessor"

    def requirement(self) -> Condition:
        return Since(self.qualifies(), off=self.lapses(), used_up_by=kind_in(self.target_kinds))

    def explain(self) -> str:
        return f"{self.predecessor()} comes earlier, and no other step has used it"


@dataclass(frozen=True)
class Within(Machine):
    """Holds while a step that meets `on` is among the last `reach`. The state counts down."""

    on: Condition
    off: Condition
    reach: int

    def holds(self, state: int) -> bool:
        return state > 0

    def on_admit(self, step: Answers) -> Move:
        if step.meets(self.off, if_unknown=not self.negated):
            return lambda left, _: 0
        return lambda left, _: left and left - 1

    def on_complete(self, step: Answers) -> Move | None:
        return self.renew if step.meets(self.on, if_unknown=self.negated) else None

    def renew(self, left: int, overlap: Overlap) -> int:
        return max(left, self.reach - overlap.admitted_since)

    def in_doubt(self, step: Answers) -> bool:
        return self.negated and step.may_meet(self.on)


class StepRequiresGate(TargetedRule):
    """A target passes if an earlier gate completed with `gate_decision`.

    `gate_kind` asks for that `properties.kind`. With `count_guardrails: false` the kind must be
    `human`, or not given. With `max_steps_since_gate: N` the gate must be among the last N steps of
    any sort. A gate is not used up, and a later denial does not cancel it.
    """

    rule_type = "step_requires_gate"
    target_verb: VerbName | None = None
    gate_kind: Literal["human", "guardrail"] | None = None
    gate_decision: Literal["pass", "deny"] = "pass"
    max_steps_since_gate: int | None = Field(default=None, ge=1)
    count_guardrails: bool = True

    @model_validator(mode="after")
    def _some_gate_counts(self) -> StepRequiresGate:
        if self.gate_kind == "guardrail" and not self.count_guardrails:
            raise ValueError("gate_kind 'guardrail' can never match with count_guardrails: false")
        return self

    def requirement(self) -> Condition:
        properties = {"kind": self.gate_kind} if self.gate_kind else {}
        decided = step_matching(["step.gate"], None, properties, {"decision": self.gate_decision})
        if not self.count_guardrails:
            decided &= NOT_A_GUARDRAIL
        lapses = TURN_END if self.gate_decision == "pass" else NEVER
        if self.max_steps_since_gate:
            return Within(decided & COMPLETED, lapses, self.max_steps_since_gate)
        return Since(decided & COMPLETED, off=lapses)

    def explain(self) -> str:
        gate = f"{self.gate_kind} gate" if self.gate_kind else "gate"
        gate += "" if self.count_guardrails else ", not a guardrail's,"
        reach = self.max_steps_since_gate
        where = f"is among the last {reach} steps" if reach else "comes earlier in the task"
        return f"a {gate} with decision {self.gate_decision!r} {where}"
