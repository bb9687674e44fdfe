"""Finds the task that holds a conversation's history.

A conversation's key belongs to one open task. That is its own task, or a link if its turns ran
inside some other task. A link has no history: its id names the task that has.
"""

from __future__ import annotations

from collections.abc import Callable
from uuid import uuid4

from kyvvu_core.journal.conversations import LINK, holder_id
from kyvvu_core.tasks.open_tasks import OpenTasks
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.errors import KyvvuConfigError, TaskStateError

Start = Callable[[str | None], Task]
"""Starts a task that has the key, with the given id or a new one."""


class HistoryOutOfReach(KyvvuConfigError):
    """A conversation's earlier turns are in a task that this turn cannot join."""

    def __init__(self, key: str, task_id: str) -> None:
        super().__init__(key, task_id)
        self.key, self.task_id = key, task_id

    def __str__(self) -> str:
        return (
            f"Conversation {self.key!r} had its earlier turns in task {self.task_id!r}, and this "
            "turn would be judged without them. Run all its turns in one task, or outside any."
        )


def find_keyed(tasks: OpenTasks, key: str) -> Task | None:
    """The task that has the key, which may be a link."""
    with tasks.starting(key):
        return tasks.find_keyed(key)


def history_of(tasks: OpenTasks, key: str, start: Start) -> Task:
    """The task in which the conversation goes on. A new conversation gets a new one."""
    keyed = _find_or_start(tasks, key, lambda: start(None))
    try:
        return tasks.find(holder_id(keyed.id)) if is_link(keyed) else keyed
    except TaskStateError:
        raise HistoryOutOfReach(key, holder_id(keyed.id)) from None


def bind(tasks: OpenTasks, key: str, task: Task, start: Start) -> None:
    """A turn is about to run in `task`, which must have seen all the earlier ones."""
    keyed = _find_or_start(tasks, key, lambda: start(f"{LINK}{uuid4().hex[:16]}:{task.id}"))
    if holder_id(keyed.id) != task.id:
        raise HistoryOutOfReach(key, holder_id(keyed.id))


def is_link(keyed: Task) -> bool:
    return keyed.id.startswith(LINK)


def _find_or_start(tasks: OpenTasks, key: str, start: Callable[[], Task]) -> Task:
    with tasks.starting(key):
        try:
            return tasks.find_keyed(key) or start()
        except TaskStateError:
            # Another process started it first.
            if task := tasks.find_keyed(key):
                return task
            raise
