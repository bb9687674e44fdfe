"""Rules on the agent and the clock."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from pydantic import BeforeValidator, Field, field_validator

from kyvvu_core.rules.base import Kind, PropertyFilter, Rule, TargetedRule, VerbName, step_text
from kyvvu_core.rules.conditions import Condition, ContextTest
from kyvvu_core.rules.matching import step_matching
from kyvvu_core.vocabulary.step import Context, Step
from kyvvu_core.vocabulary.validation import did_you_mean

any_case = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
RiskClass = Annotated[
    Literal["minimal", "limited", "high", "unacceptable", "unclassified"], any_case
]


@dataclass(frozen=True)
class Declared(ContextTest):
    """Holds if the step's name is one of the agent's declared tools."""

    reads_values = False

    def holds(self, step: Step, context: Context) -> bool:
        return step.step_name in context.tools


class StepNameInAllowlist(TargetedRule):
    """A target passes if its `step_name` is exactly one of the agent's declared tools.

    With no declared tools, every target violates.
    """

    rule_type = "step_name_in_allowlist"
    agent_field: Literal["declared_tools"]
    target_kinds: list[Kind] = []

    def requirement(self) -> Condition:
        return Declared()

    def explain(self) -> str:
        return "the step's name is one of the agent's declared tools"


@dataclass(frozen=True)
class ClassifiedAs(ContextTest):
    classes: tuple[str, ...]
    reads_values = False

    def holds(self, step: Step, context: Context) -> bool:
        return context.risk_classification in self.classes


class StepForbiddenForClassification(Rule):
    """A matching step violates if the agent's class is listed, or the agent is unclassified.

    Here a class does not include the higher ones.
    """

    rule_type = "step_forbidden_for_classification"
    forbidden_kind: Kind
    agent_risk_classifications: list[RiskClass] = Field(min_length=1)
    forbidden_verb: VerbName | None = None
    target_property_filter: PropertyFilter = {}

    def passes(self) -> Condition:
        step = step_matching(
            [self.forbidden_kind], self.forbidden_verb, self.target_property_filter
        )
        classes = sorted({*self.agent_risk_classifications, "unclassified"})
        return ~(step & ClassifiedAs(tuple(classes)))

    def explain(self) -> str:
        step = step_text([self.forbidden_kind], self.forbidden_verb, self.target_property_filter)
        classes = ", ".join(self.agent_risk_classifications)
        return f"an agent that is {classes} or unclassified takes no {step}"


@dataclass(frozen=True)
class DuringHours(ContextTest):
    start: int
    end: int
    zone: ZoneInfo
    reads_values = False

    def holds(self, step: Step, context: Context) -> bool:
        hour = datetime.fromtimestamp(step.at, self.zone).hour
        if self.start < self.end:
            return self.start <= hour < self.end
        return hour >= self.start or hour < self.end


class WorkingHoursOnly(Rule):
    """Passes from `start_hour` up to `end_hour` in the IANA `timezone`.

    The range may cross midnight, and equal hours allow the whole day. It judges every step,
    boundaries too.
    """

    rule_type = "working_hours_only"
    at_registration = True
    start_hour: int = Field(ge=0, le=23)
    end_hour: int = Field(ge=0, le=24)
    timezone: str = "UTC"

    @field_validator("timezone")
    @classmethod
    def _exists(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            hint = did_you_mean(name, available_timezones())
            raise ValueError(f"{name!r} is not an IANA time zone.{hint}") from None
        return name

    def passes(self) -> Condition:
        return DuringHours(self.start_hour, self.end_hour, ZoneInfo(self.timezone))

    def explain(self) -> str:
        return f"the time is from {self.start_hour}:00 to {self.end_hour}:00 {self.timezone}"
