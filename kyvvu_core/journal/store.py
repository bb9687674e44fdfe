"""What a task needs of a store."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Protocol

from kyvvu_core.engine import Plan
from kyvvu_core.journal.handle import StepHandle
from kyvvu_core.journal.memory_ledger import MemoryLedger
from kyvvu_core.journal.sql_ledger import SqlLedger

CLOSING_KINDS = ("task.end", "task.error")


class Event(Enum):
    """A step is an admission and an outcome, which may be stored together."""

    ADMISSION = (True, False)
    OUTCOME = (False, True)
    WHOLE = (True, True)
    NOTE = (False, False)
    """On record, and seen by no rule: a blocked boundary, or an approval."""

    def __init__(self, admits: bool, completes: bool) -> None:
        self.admits = admits
        self.completes = completes

    def track(self, handle: StepHandle, in_flight: dict[int, StepHandle]) -> None:
        """Keep `in_flight` to the steps that have no outcome yet."""
        if self is Event.ADMISSION:
            in_flight[handle.step.seq] = handle
        elif self is Event.OUTCOME:
            del in_flight[handle.step.seq]


Events = Iterator[tuple[Event, StepHandle]]


class Behind(Exception):
    """Another writer appended first. Read what it wrote, and judge again."""


class TaskLog(Protocol):
    """One task's events. The readers find the step of an outcome in `in_flight`, by its `seq`.

    Without `with_memory`, they need not fill in `step.kept`, and so need no key.
    """

    task_id: str
    key: str | None

    def append(self, event: Event, handle: StepHandle, plan: Plan, facts: int) -> None:
        """Raises `Behind` or `JudgeAgain`, or `JournalError` if it may not have been stored."""

    def read(self, in_flight: Mapping[int, StepHandle], with_memory: bool) -> Events:
        """All that this log has appended or read so far."""

    def read_new(self, in_flight: Mapping[int, StepHandle], with_memory: bool) -> Events:
        """What other writers have appended since."""

    def release(self) -> None:
        """The task has ended."""


class Store(Protocol):
    is_durable: bool
    """Whether a task that leaves memory can come back."""
    is_remote: bool
    """Whether an append waits for the network."""

    @property
    def ledger(self) -> MemoryLedger | SqlLedger: ...

    def create(self, agent_id: str, task_id: str, key: str | None) -> TaskLog:
        """The log of a new task. Its first append raises if the id or key is taken by then."""

    def find(self, agent_id: str, task_id: str) -> TaskLog | None:
        """Raises `TaskClosedError` if the task has ended."""

    def find_keyed(self, agent_id: str, key: str) -> TaskLog | None: ...
