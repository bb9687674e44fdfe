"""Verifying, sealing and pruning a stored journal."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from functools import partial

from kyvvu_core.journal.chain import BrokenChain
from kyvvu_core.journal.database import Execute
from kyvvu_core.journal.reading import JournalReader, StoredTask, TaskFilter
from kyvvu_core.journal.record import timestamp
from kyvvu_core.journal.sealed_memory import erase_task
from kyvvu_core.journal.sql_ledger import forget_task
from kyvvu_core.vocabulary.errors import JournalError, LoadError
from kyvvu_core.vocabulary.validation import StrictModel
from kyvvu_core.vocabulary.values import JsonObject

EVERY_TASK = TaskFilter(with_pruned=True)
_LONGEST_SEAL_LINE = 2000
_STARTS_BEFORE = """SELECT number, pruned_length, body FROM kyvvu_tasks
    LEFT JOIN kyvvu_records ON task = number AND position = 1
    WHERE agent_id = ? AND number < ? ORDER BY number DESC"""


def verify_task(reader: JournalReader, task: StoredTask) -> None:
    """Raises `BrokenChain` at the first record that is wrong."""
    try:
        _verify(reader, task)
    except BrokenChain:
        # The task may have ended, or been pruned, while it was read.
        now = reader.task(task.task_id, task.agent_id)
        if now == task:
            raise
        _verify(reader, now)


def _verify(reader: JournalReader, task: StoredTask) -> None:
    for _ in verified_entries(reader, task):
        pass


def verified_entries(reader: JournalReader, task: StoredTask) -> Iterator[JsonObject]:
    for position, entry in enumerate(reader.entries(task), 1):
        if position == 1 and not _has_key(reader, task, entry):
            raise BrokenChain(task.task_id, 1, "does not match the task's row")
        yield entry


def _has_key(reader: JournalReader, task: StoredTask, first: JsonObject) -> bool:
    """On a server, only the first of two machines' tasks for one conversation holds its key."""
    key = None if task.ended_by else first.get("key")
    if task.open_key is not None or key is None:
        return task.open_key == key
    starts = reader.database.stream(_STARTS_BEFORE, task.agent_id, after=task.number)
    # A pruned task no longer says which key it held.
    return any(pruned or str(key) in str(start) for _, pruned, start in starts)


def verify_no_strays(reader: JournalReader) -> None:
    """No record lies outside a chain, as it would after its task's row was removed."""
    strays = """SELECT task, position FROM kyvvu_records r WHERE position < 1
        OR NOT EXISTS (SELECT 1 FROM kyvvu_tasks WHERE number = r.task) LIMIT 1"""
    for number, position in reader.database.rows(strays):
        raise JournalError(
            f"The journal is damaged: record {position} of task number {number} belongs to no task"
        )


class SealLine(StrictModel):
    agent_id: str
    task_id: str
    length: int
    head: str


def seal(tasks: Iterator[StoredTask]) -> Iterator[JsonObject]:
    """Each task's length and head, then a line that shows the seal to be complete."""
    count = 0
    for task in tasks:
        count += 1
        yield {
            "agent_id": task.agent_id,
            "task_id": task.task_id,
            "length": task.length,
            "head": (task.head or b"").hex(),
        }
    yield {"seal": 1, "tasks": count, "sealed_at": timestamp(time.time())}


def read_seal(path: str) -> Iterator[SealLine]:
    def refuse(cause: str) -> LoadError:
        return LoadError(f"Seal is invalid: {path}", [f"{cause}. [{path}:{number}]"])

    with open(path, "rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    count, number, sealed = 0, 1, None
    with open(path, encoding=encoding, errors="replace") as file:
        for number, text in enumerate(iter(partial(file.readline, _LONGEST_SEAL_LINE), ""), 1):  # noqa: B007
            if not text.strip():
                continue
            try:
                line = json.loads(text)
                if isinstance(line, dict) and line.get("seal") == 1:
                    sealed = (sealed or 0) + line["tasks"]
                    continue
                checked = SealLine.model_validate(line)
            except (ValueError, KeyError, TypeError, RecursionError):
                raise refuse("this is not a line that `kyvvu log seal` wrote") from None
            count += 1
            yield checked
    if sealed != count:
        raise refuse("lines are missing from it")


def verify_sealed(reader: JournalReader, line: SealLine) -> None:
    """The task still holds all that it held when it was sealed, or was pruned."""
    found = reader.database.rows(
        """SELECT pruned_length, pruned_head,
            (SELECT hash FROM kyvvu_records WHERE task = number AND position = ?)
        FROM kyvvu_tasks WHERE agent_id = ? AND task_id = ?""",
        line.length,
        line.agent_id,
        line.task_id,
    )
    if not found:
        raise BrokenChain(line.task_id, 1, "is missing: the whole task was removed")
    pruned_length, pruned_head, head = found[0]
    if pruned_head is not None and pruned_length > line.length:
        return
    head = pruned_head if pruned_length == line.length else head
    if head is None:
        raise BrokenChain(line.task_id, line.length, "is missing: the task was cut short")
    if head.hex() != line.head:
        raise BrokenChain(line.task_id, line.length, "does not match the seal")


def prune(reader: JournalReader, task: StoredTask) -> bool:
    """Remove a task's records, and leave its length and head. False if it has grown meanwhile."""
    # A tombstone must not hide damage.
    verify_task(reader, task)

    def remove(execute: Execute) -> bool:
        is_marked = execute(
            """UPDATE kyvvu_tasks SET pruned_length = ?, pruned_head = ?, open_key = NULL,
                ended_by = coalesce(ended_by, 'pruning')
            WHERE number = ? AND NOT EXISTS
                (SELECT 1 FROM kyvvu_records WHERE task = number AND position > ?)""",
            (task.length, task.head, task.number, task.length),
        ).rowcount
        if is_marked:
            execute("DELETE FROM kyvvu_records WHERE task = ?", (task.number,))
            erase_task(reader.database, execute, task.number)
            forget_task(reader.database, execute, task.agent_id, task.task_id)
        return bool(is_marked)

    return reader.database.run(remove, atomic=True)
