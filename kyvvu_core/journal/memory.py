"""History in memory, for as long as its task is open."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kyvvu_core.engine import Plan
from kyvvu_core.journal.events import Event, outline
from kyvvu_core.step import Step


class MemoryLog:
    """One task's events. It keeps no input and no result, only what tests answered on them."""

    def __init__(self, full: bool) -> None:
        self._full = full
        self._rows: list[tuple[Any, ...]] = []

    def append(self, event: Event, step: Step, plan: Plan, facts: int) -> None:
        if event is Event.NOTE:
            return
        input, output, withheld = step.input, step.output, step.withheld
        if not self._full:
            if input is not None:
                input, withheld = None, (*withheld, ("input",))
            if output is not None:
                output, withheld = outline(step.kind, output), (*withheld, ("output",))
        described = (step.pair, step.step_name, step.properties, input, step.at)
        outcome = (output, step.late_properties, step.approved)
        self._rows.append((event, described, step.seq, outcome, withheld, plan, facts))

    def read(self) -> Iterator[tuple[Event, Step]]:
        for event, described, seq, outcome, withheld, plan, facts in self._rows:
            step = Step(*described)
            step.seq, step.withheld = seq, withheld
            step.output, step.late_properties, step.approved = outcome
            step.answers = plan.answers(step, facts, event.completes)
            yield event, step
