"""Rules that count. Every attempt counts from the moment that it is admitted."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from kyvvu_core.rules.base import Kind, PropertyPath, Rule, VerbName, step_text
from kyvvu_core.rules.conditions import Answers, Condition, Machine, Meter, Move, Overlap
from kyvvu_core.rules.matching import kind_in, step_matching
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import Path, lookup


@dataclass(frozen=True)
class Reached(Machine):
    """Holds once `limit` steps have met `counted`."""

    counted: Condition
    limit: int

    def holds(self, state: int) -> bool:
        return state >= self.limit

    def on_admit(self, step: Answers) -> Move | None:
        return self.add_one if step.meets(self.counted, if_unknown=self.negated) else None

    def add_one(self, count: int, overlap: Overlap) -> int:
        return count + (count < self.limit)


class ExecutionMaxSteps(Rule):
    """A step of `kind`, and of `verb` and `step_name` if given, violates after `max_steps` such."""

    rule_type = "execution_max_steps"
    kind: Kind
    max_steps: int
    verb: VerbName | None = None
    step_name: str | None = None

    def passes(self) -> Condition:
        counted = step_matching([self.kind], self.verb, name=self.step_name)
        return ~(counted & Reached(counted, self.max_steps))

    def explain(self) -> str:
        named = f" named {self.step_name!r}" if self.step_name else ""
        return (
            f"the task has at most {self.max_steps} of {step_text([self.kind], self.verb)}{named}"
        )


@dataclass(frozen=True)
class Run(Reached):
    """Holds while the last `limit` steps met `counted`, or with `lasting`, once they have."""

    lasting: bool

    def on_admit(self, step: Answers) -> Move:
        kept = self.limit if self.lasting else None
        return super().on_admit(step) or (lambda count, _: count if count == kept else 0)


class MaxConsecutiveSameType(Rule):
    """Violated if the path, this step included, has a run of `kind` longer than the limit.

    Once such a run is on record, every later step violates, `task.end` included.
    """

    rule_type = "max_consecutive_same_type"
    kind: Kind
    max_consecutive: int

    def passes(self) -> Condition:
        counted, limit = kind_in([self.kind]), max(self.max_consecutive, 0)
        return ~(Run(counted, limit + 1, True) | (counted & Run(counted, limit, False)))

    def explain(self) -> str:
        return f"at most {self.max_consecutive} of {self.kind} come in a row"


def amount(value: Any) -> float:
    try:
        number = 0.0 if value is True else float(value)
    except (TypeError, ValueError):
        return 0.0
    return number if 0 < number < math.inf else 0.0


class _Total(float):
    """A sum that remembers the most that one step's outcome has added to it."""

    largest: float


def _total(value: float, largest: float) -> float:
    total = _Total(value)
    total.largest = largest
    return total


@dataclass(frozen=True)
class WithinBudget(Meter):
    """The state is the sum so far: a `_Total` once an amount was known only afterwards."""

    path: Path
    budget: float
    reads_results = False

    def holds(self, state: float, step: Step) -> bool:
        return self.admit(state, step) <= self.budget

    def expecting(self, state: float, running: int) -> float:
        if type(state) is _Total and not self.negated:
            return state + running * state.largest
        return state

    def admit(self, state: float, step: Step) -> float:
        if step.withheld and not step.knows(("properties", *self.path)):
            return state if self.negated else math.inf
        if (value := lookup(step.properties, self.path)) is None:
            return state
        total = state + amount(value)
        return _total(total, state.largest) if type(state) is _Total else total

    def complete(self, state: float, step: Step) -> float:
        declared = amount(lookup(step.properties, self.path))
        late = amount(lookup(step.late_properties, self.path)) - declared
        return _total(state + late, max(late, getattr(state, "largest", 0))) if late > 0 else state


class UsageBudget(Rule):
    """A step of `kind` violates if its amount and those before it total more than `budget`.

    The amount is at `property_path` in `properties`: a number, or text that reads as one. Anything
    else, and a negative amount, counts as 0. A blocked step's amount counts.

    An amount known only afterwards, such as token usage, counts from the next step on. While a step
    runs, it is taken to add as much as the largest such amount in the task so far. So steps that
    overlap can pass the budget together only if they cost more than that, or begin before any has
    ended. For a hard limit, give each step its highest possible amount beforehand.
    """

    rule_type = "usage_budget"
    kind: Kind
    property_path: PropertyPath
    budget: float = Field(allow_inf_nan=False)

    def passes(self) -> Condition:
        spends = kind_in([self.kind])
        return ~spends | WithinBudget(spends, tuple(self.property_path.split(".")), self.budget)

    def explain(self) -> str:
        steps = f"all {self.kind}, with an estimate for any still running,"
        return f"{self.property_path} over {steps} totals at most {self.budget:.15g}"
