"""History in memory, for as long as its task is open."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from kyvvu_core.engine import Plan
from kyvvu_core.journal.privacy import kept_output
from kyvvu_core.journal.store import Event, Events
from kyvvu_core.vocabulary.errors import TaskClosedError
from kyvvu_core.vocabulary.step import Step

_ENDED_IDS_REMEMBERED = 1000
_INPUT = (("input",),)


class MemoryStore:
    is_durable = is_remote = False

    def __init__(self, full: bool) -> None:
        self.full = full
        self.ended: OrderedDict[str, None] = OrderedDict()

    def create(self, agent_id: str, task_id: str, key: str | None) -> MemoryLog:
        self.find(agent_id, task_id)
        return MemoryLog(self, task_id, key)

    def find(self, agent_id: str, task_id: str) -> None:
        if task_id in self.ended:
            raise TaskClosedError(f"Task {task_id!r} has ended")

    def find_keyed(self, agent_id: str, key: str) -> None:
        return None


class MemoryLog:
    """It keeps no input and no result, only what tests answered on them."""

    def __init__(self, store: MemoryStore, task_id: str, key: str | None) -> None:
        self.task_id, self.key = task_id, key
        self._store, self._full = store, store.full
        self._rows: list[tuple[Any, ...]] = []

    def append(self, event: Event, step: Step, plan: Plan, facts: int) -> None:
        input, output, withheld = step.input, step.output, step.withheld
        if not self._full:
            if input is not None:
                input, withheld = None, withheld + _INPUT
            if output is not None:
                output = {"status": output.get("status"), "decision": output.get("decision")}
        self._rows.append((
            event, step.pair, step.step_name, step.properties, input, step.at,
            step.seq, output, step.late_properties, step.approved, withheld, plan, facts,
        ))  # fmt: skip

    def read(self, flying: Mapping[int, Step]) -> Events:
        for event, *described, seq, output, late, approved, withheld, plan, facts in self._rows:
            step = Step(*described)
            step.seq, step.output, step.withheld = seq, output, withheld
            step.late_properties, step.approved = late, approved
            if output is not None:
                step.output, lacking = kept_output(step.kind, output, self._full)
                step.withheld += tuple(lacking)
            kept = tuple(step.output or ())
            step.answers = plan.answers(facts, step.withheld, kept if event.completes else None)
            yield event, step

    def read_new(self, flying: Mapping[int, Step]) -> Events:
        return iter(())

    def release(self) -> None:
        self._rows = []
        ended = self._store.ended
        ended[self.task_id] = None
        if len(ended) > _ENDED_IDS_REMEMBERED:
            ended.popitem(last=False)
