"""Rules made of other rules, and `{rule_type, params}` itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from kyvvu_core.rules.base import Compared, ParamsContext, Rule
from kyvvu_core.rules.conditions import AllOf, AnyOf, Condition
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.validation import StrictModel, did_you_mean

MAX_COMPOUND_DEPTH = 128


class RuleUse(StrictModel):
    """A rule type with its params, which validation turns into a `Rule`."""

    rule_type: str
    params: Any = Field(default={}, validate_default=True)

    @property
    def rule(self) -> Rule:
        rule: Rule = self.params
        return rule

    @field_validator("rule_type")
    @classmethod
    def _is_known(cls, name: str, info: ValidationInfo) -> str:
        loading: ParamsContext = info.context  # type: ignore[assignment]
        if name not in loading.rule_types:
            raise ValueError(f"unknown rule_type {name!r}.{did_you_mean(name, loading.rule_types)}")
        if loading.at_registration and not loading.rule_types[name].at_registration:
            raise ValueError(f"rule_type {name!r} judges steps, so not at agent_registration")
        if loading.depth > MAX_COMPOUND_DEPTH:
            raise ValueError(f"rules are nested deeper than the limit of {MAX_COMPOUND_DEPTH}")
        return name

    @field_validator("params")
    @classmethod
    def _build_rule(cls, params: Any, info: ValidationInfo) -> Rule | None:
        if not info.data.get("rule_type"):
            return None
        loading: ParamsContext = info.context  # type: ignore[assignment]
        deeper = loading._replace(depth=loading.depth + 1)
        return loading.rule_types[info.data["rule_type"]].model_validate(params, context=deeper)


class Child(RuleUse):
    label: Any = None
    name: Any = None
    description: Any = None


class Junction(Rule):
    """What `all_of` and `any_of` share."""

    at_registration = True
    conditions: list[Child] = Field(min_length=1)

    def children(self) -> Sequence[tuple[Rule, bool]]:
        return [(child.rule, False) for child in self.conditions]

    def parts(self) -> tuple[Condition, ...]:
        return tuple([child.rule.passes() for child in self.conditions])


class AllOfRule(Junction):
    """Passes if every one of `conditions` passes. Each is a `{rule_type, params}`."""

    rule_type = "all_of"

    def passes(self) -> Condition:
        return AllOf(self.parts())

    def explain(self) -> str:
        return "all of its conditions hold"


class AnyOfRule(Junction):
    """Passes if at least one of `conditions` passes. Each is a `{rule_type, params}`."""

    rule_type = "any_of"

    def passes(self) -> Condition:
        return AnyOf(self.parts())

    def explain(self) -> str:
        return "one of its conditions holds"


class NotRule(Rule):
    """Passes if `condition`, a `{rule_type, params}`, is violated.

    A rule passes the steps that are not its targets, so `not` around it is violated by them.
    "Stop when A and B both hold" is `not` around `all_of` A and B.
    """

    rule_type = "not"
    at_registration = True
    condition: Child

    def children(self) -> Sequence[tuple[Rule, bool]]:
        return [(self.condition.rule, True)]

    def passes(self) -> Condition:
        return ~self.condition.rule.passes()

    def explain(self) -> str:
        return "its condition does not hold"

    def compared(self, step: Step) -> Compared | None:
        return self.condition.rule.compared(step)
