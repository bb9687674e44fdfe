"""Which task holds a thread's history.

A thread is the key of one open task. That is the thread's own task, or a link if its turns ran
inside some other task. A link has no history: its id names the task that has.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any
from uuid import uuid4

from kyvvu_core import (
    KyvvuBlockedError,
    KyvvuConfigError,
    KyvvuRunner,
    Task,
    TaskClosedError,
    TaskStateError,
)

START = {"event": "on_chain_start", "name": "chain"}
END = {"event": "on_chain_end", "name": "chain"}
_LINK = "thread-link:"


def thread_key(thread: str) -> str:
    return f"langgraph:{thread}"


def is_fresh(node: Any) -> bool:
    """Whether this metadata is of the first node in a thread that has no checkpoints."""
    # An entry point, or a branch from the start, runs one step before any other node.
    first = 0 if "__start__" in node.get("langgraph_triggers", ()) else 1
    return bool(node.get("langgraph_step") == first)


def holder_id(keyed: Task) -> str:
    return keyed.id.split(":", 2)[2] if keyed.id.startswith(_LINK) else keyed.id


def holder(runner: KyvvuRunner, thread: str, keyed: Task) -> Task:
    """The task in which the thread's turns go on."""
    if holder_id(keyed) == keyed.id:
        return keyed
    try:
        with runner.kyvvu.resume_task(holder_id(keyed)):
            return runner.require_task()
    except (TaskClosedError, TaskStateError):
        raise _out_of_reach(thread, keyed) from None


def bind(runner: KyvvuRunner, thread: str, task: Task, is_fresh: bool) -> None:
    """A turn of the thread is about to run in `task`, which must have seen all the earlier ones."""
    key = thread_key(thread)

    def link() -> Task:
        return runner.open_task(START, f"{_LINK}{uuid4().hex[:16]}:{task.id}", key=key)

    keyed = runner.task_for(key, link)
    if is_fresh and holder_id(keyed) != task.id:
        with suppress(KyvvuBlockedError):
            runner.close_task(keyed, END)
        keyed = runner.task_for(key, link)
    if holder_id(keyed) != task.id:
        raise _out_of_reach(thread, keyed)


def _out_of_reach(thread: str, keyed: Task) -> KyvvuConfigError:
    return KyvvuConfigError(
        f"Thread {thread!r} had its earlier turns in task {holder_id(keyed)!r}, and this turn "
        "would be judged without them. Give thread_id to the outermost call, and put "
        "handler.turn(thread_id) around each turn in the place of kv.task()."
    )
