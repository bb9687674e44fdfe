"""History in memory, for as long as its task is open."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kyvvu_core.engine import Plan
from kyvvu_core.journal.events import Event, outline
from kyvvu_core.step import Step

_WITHHELD: dict[str, Any] = {}


class MemoryLog:
    """One task's events. It keeps no input and no result, only what tests answered on them."""

    def __init__(self, full: bool) -> None:
        self._full = full
        self._rows: list[tuple[Any, ...]] = []

    def append(self, event: Event, step: Step, plan: Plan, facts: int) -> None:
        if event is Event.NOTE:
            return
        input, output = step.input, step.output
        if not self._full:
            input = None if input is None else _WITHHELD
            if output is not None:
                output = {"status": output.get("status"), "decision": output.get("decision")}
        self._rows.append(
            (
                event,
                step.pair,
                step.step_name,
                step.properties,
                input,
                step.at,
                step.seq,
                output,
                step.late_properties,
                step.approved,
                step.withheld,
                plan,
                facts,
            )
        )

    def read(self) -> Iterator[tuple[Event, Step]]:
        for event, *described, seq, output, late, approved, withheld, plan, facts in self._rows:
            step = Step(*described)
            step.seq, step.output, step.withheld = seq, output, withheld
            step.late_properties, step.approved = late, approved
            if step.input is _WITHHELD:
                step.withheld += (("input",),)
            if output is not None and not self._full:
                step.output = outline(step.kind, output)
                step.withheld += (("output",),)
            step.answers = plan.answers(step, facts, event.completes)
            yield event, step
