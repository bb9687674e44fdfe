"""History in memory, for as long as its task is open."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from kyvvu_core.engine import Plan
from kyvvu_core.journal.handle import StepHandle
from kyvvu_core.journal.memory_ledger import MemoryLedger
from kyvvu_core.journal.privacy import output_summary
from kyvvu_core.journal.store import Event, Events
from kyvvu_core.vocabulary.errors import TaskClosedError
from kyvvu_core.vocabulary.step import Outcome, Step

_ENDED_IDS_REMEMBERED = 1000
_INPUT = (("input",),)
_OUTCOME = Event.OUTCOME
_CHANGING = ("seq", "withheld", "kept")
_FIXED = ("kind", "verb", "step_name", "properties", "at", "approved", "user", "lacks_user")
_OF_EVERY_EVENT = itemgetter(*map(Step._fields.index, _CHANGING))
_OF_ADMISSION = itemgetter(*map(Step._fields.index, _CHANGING + _FIXED))


class MemoryStore:
    is_durable = is_remote = False

    def __init__(self, full: bool) -> None:
        self.full = full
        self.ledger = MemoryLedger()
        self.ended: OrderedDict[str, None] = OrderedDict()

    def create(self, agent_id: str, task_id: str, key: str | None) -> MemoryLog:
        self.find(agent_id, task_id)
        return MemoryLog(self, agent_id, task_id, key)

    def find(self, agent_id: str, task_id: str) -> None:
        if task_id in self.ended:
            raise TaskClosedError(f"Task {task_id!r} has ended")

    def find_keyed(self, agent_id: str, key: str) -> None:
        return None


class MemoryLog:
    """It keeps no input and no result, only what tests answered and rules kept of them."""

    def __init__(self, store: MemoryStore, agent_id: str, task_id: str, key: str | None) -> None:
        self._agent_id, self.task_id, self.key = agent_id, task_id, key
        self._store, self._full = store, store.full
        self._rows: list[tuple[Any, ...]] = []

    def append(self, event: Event, handle: StepHandle, plan: Plan, facts: int) -> None:
        step = handle.step
        if self._full:
            self._rows.append((event, plan, facts, step))
            return
        fields = _OF_EVERY_EVENT(step) if event is _OUTCOME else _OF_ADMISSION(step)
        if (outcome := step.outcome) is None or (output := outcome.output) is None:
            self._rows.append((event, plan, facts, fields, step.input is not None))
        else:
            ending = (output.get("status"), output.get("decision"), outcome.properties)
            self._rows.append((event, plan, facts, fields, step.input is not None, ending))

    def read(self, in_flight: Mapping[int, StepHandle], with_memory: bool) -> Events:
        for event, plan, facts, *row in self._rows:
            step = row[0] if self._full else _without_payloads(row, in_flight)
            kept = tuple(step.output or ()) if event.completes else None
            answers = plan.answers(facts, step.withheld, kept)
            yield event, StepHandle(step._replace(answers=answers))

    def read_new(self, in_flight: Mapping[int, StepHandle], with_memory: bool) -> Events:
        return iter(())

    def release(self) -> None:
        self._rows = []
        self._store.ledger.forget_task(self._agent_id, self.task_id)
        ended = self._store.ended
        ended[self.task_id] = None
        if len(ended) > _ENDED_IDS_REMEMBERED:
            ended.popitem(last=False)


def _without_payloads(row: list[Any], in_flight: Mapping[int, StepHandle]) -> Step:
    (seq, withheld, kept, *fixed), had_input, *ending = row
    if fixed:
        fields = dict(zip(_FIXED, fixed, strict=True))
        step = Step(**fields, input=None, seq=seq, withheld=_INPUT if had_input else ())
    else:
        step = in_flight[seq].step
    step = step._replace(withheld=step.withheld + withheld, kept=kept)
    if not ending:
        return step
    [(status, decision, late)] = ending
    output = output_summary(step.kind, {"status": status, "decision": decision})
    return step.ended(Outcome(output, late, 0, (("output",),)))
