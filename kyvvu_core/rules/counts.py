"""Rules that count. Every attempt counts from the moment that it is admitted."""

from __future__ import annotations

import decimal
import math
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from pydantic import Field

from kyvvu_core.rules.base import Kind, PropertyPath, Rule, VerbName, step_text
from kyvvu_core.rules.conditions import Answers, Condition, Machine, Meter, Move, Overlap
from kyvvu_core.rules.matching import kind_in, step_matching
from kyvvu_core.vocabulary.conversions import NumberText
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject, Path, lookup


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


# Our own context, since a program may change the global one. A sum too long for it rounds up.
_EXACT = decimal.Context(prec=100, rounding=decimal.ROUND_CEILING, traps=[])
_UNREADABLE = Decimal("Infinity")


def amount(value: Any) -> Decimal | int | None:
    """The number as it was written, so 0.1 is one tenth. None if it is unreadable or negative."""
    if value is None:
        return 0
    try:
        is_number = type(value) in (int, float, str, NumberText) and math.isfinite(float(value))
    except (ValueError, OverflowError):
        return None
    number = Decimal(str(value), _EXACT) if is_number else _UNREADABLE
    return number if number.is_finite() and number >= 0 else None


Spending = tuple[Decimal | int, Decimal | int]
"""The total so far, and the most that one step's outcome has added to it."""


@dataclass(frozen=True)
class WithinBudget(Meter):
    """An amount that cannot be read is infinite, or 0 where the rule stands negated."""

    path: Path
    budget: float
    start = (0, 0)
    knows_withheld = True
    reads_results = False

    @cached_property
    def limit(self) -> Decimal | int:
        return int(self.budget) if float(self.budget).is_integer() else Decimal(str(self.budget))

    def holds(self, state: Spending, step: Step) -> bool:
        return self.admit(state, step)[0] <= self.limit

    def expecting(self, state: Spending, running: int) -> Spending:
        total, largest = state
        return state if self.negated else (_EXACT.fma(running, largest, total), largest)

    def admit(self, state: Spending, step: Step) -> Spending:
        if not step.withheld:
            # Every budget asks twice a step, and most amounts are absent or whole.
            if (value := lookup(step.properties, self.path)) is None:
                return state
            if type(value) is int and value >= 0 and type(total := state[0]) is int:
                return total + value, state[1]
        return _EXACT.add(state[0], self._amount(step, step.properties)), state[1]

    def complete(self, state: Spending, step: Step) -> Spending:
        declared = self._amount(step, step.properties)
        final = self._amount(step, step.late_properties)
        if final <= declared:
            return state
        added = _EXACT.subtract(final, declared)
        return _EXACT.add(state[0], added), max(state[1], added)

    def _amount(self, step: Step, properties: JsonObject | None) -> Decimal | int:
        is_known = not step.withheld or step.knows(("properties", *self.path))
        if is_known and (number := amount(lookup(properties, self.path))) is not None:
            return number
        return 0 if self.negated else _UNREADABLE


class UsageBudget(Rule):
    """A step of `kind` violates if its amount and those before it total more than `budget`.

    The amount is at `property_path` in `properties`: a number, or text that reads as one. Decimals
    add up exactly, and a step with no amount costs 0. Anything else, such as `"$900"`, `"1,000"` or
    a negative number, is more than any budget. A blocked step's amount counts.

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
        total = f"{self.property_path} over {steps} totals at most {self.budget:.15g}"
        return f"{total}, and each amount is a plain number that is not negative"
