"""Ends tasks that nobody has come back to. A conversation's task has no last turn to end it."""

from __future__ import annotations

from functools import partial

import orjson

from kyvvu_core.journal.chain import Head
from kyvvu_core.journal.conversations import holder_id
from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.journal.operator import Act
from kyvvu_core.journal.reading import JournalReader, StoredTask, TaskFilter
from kyvvu_core.journal.sealed_memory import erase_task
from kyvvu_core.journal.sql_ledger import forget_task


def is_idle(reader: JournalReader, task: StoredTask, since: float) -> bool:
    """Open, with no record since then. A link is in use for as long as the task that it names."""
    if task.ended_by or task.last_at >= since:
        return False
    active_holder = TaskFilter(task.agent_id, since=since, task_id=holder_id(task.task_id))
    return not any(reader.tasks(active_holder))


def uploading_agents(database: Database) -> set[str]:
    """Those whose tasks are copies of a client's. An end here would shut out its later records."""
    if not database.rows(database.has_table, "kyvvu_uploads_taken"):
        return set()
    return {agent_id for (agent_id,) in database.rows("SELECT agent_id FROM kyvvu_uploads_taken")}


def end(reader: JournalReader, task: StoredTask) -> bool:
    """Record a `task.end`, and erase the task's memory. False if it has grown meanwhile."""
    entry = {**Act.now(reason="it was idle").entry("end_idle"), "seq": task.steps + 1}
    head = Head(task.length, task.head or b"", task.steps)
    forgetting = partial(_forget, reader.database, task)
    return bool(reader.chain(task).append(head, entry, orjson.dumps(entry), also=forgetting))


def _forget(database: Database, task: StoredTask, execute: Execute, number: int) -> None:
    erase_task(database, execute, number)
    forget_task(database, execute, task.agent_id, task.task_id)
