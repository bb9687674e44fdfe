"""History in memory, for as long as its task is open."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from kyvvu_core.engine import Plan
from kyvvu_core.journal.handle import StepHandle
from kyvvu_core.journal.privacy import output_summary
from kyvvu_core.journal.store import Event, Events
from kyvvu_core.vocabulary.errors import TaskClosedError
from kyvvu_core.vocabulary.step import Outcome, Step

_ENDED_IDS_REMEMBERED = 1000
_INPUT = (("input",),)
_NO_OUTCOME = Outcome()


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
    """It keeps no input and no result, only what tests answered and rules kept of them."""

    def __init__(self, store: MemoryStore, task_id: str, key: str | None) -> None:
        self.task_id, self.key = task_id, key
        self._store, self._full = store, store.full
        self._rows: list[tuple[Any, ...]] = []

    def append(self, event: Event, handle: StepHandle, plan: Plan, facts: int) -> None:
        step = handle.step
        if self._full:
            self._rows.append((event, plan, facts, step))
            return
        # Flat rows, since an open task keeps two for each of its steps.
        withheld = step.withheld if step.input is None else step.withheld + _INPUT
        output, late, _, _ = step.outcome or _NO_OUTCOME
        if output is not None:
            output = {"status": output.get("status"), "decision": output.get("decision")}
        self._rows.append((
            event, plan, facts, step.kind, step.verb, step.step_name, step.properties,
            step.at, step.seq, step.approved, withheld, output, late, step.kept,
            step.user, step.lacks_user,
        ))  # fmt: skip

    def read(self, in_flight: Mapping[int, StepHandle], with_memory: bool) -> Events:
        for event, plan, facts, *row in self._rows:
            step = row[0] if self._full else _without_payloads(row)
            kept = tuple(step.output or ()) if event.completes else None
            answers = plan.answers(facts, step.withheld, kept)
            yield event, StepHandle(step._replace(answers=answers))

    def read_new(self, in_flight: Mapping[int, StepHandle], with_memory: bool) -> Events:
        return iter(())

    def release(self) -> None:
        self._rows = []
        ended = self._store.ended
        ended[self.task_id] = None
        if len(ended) > _ENDED_IDS_REMEMBERED:
            ended.popitem(last=False)


def _without_payloads(row: list[Any]) -> Step:
    *row, user, lacks_user = row
    kind, verb, name, properties, at, seq, approved, withheld, output, late, kept = row
    step = Step(
        kind,
        verb,
        name,
        properties,
        None,
        at,
        user=user,
        lacks_user=lacks_user,
        withheld=withheld,
        kept=kept,
    )
    step = step.placed(seq, approved)
    if output is None:
        return step
    return step.ended(Outcome(output_summary(kind, output), late, 0, (("output",),)))
