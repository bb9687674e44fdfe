"""The hash chain of one task, and how it lies in the tables."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import NamedTuple

import orjson

from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.journal.store import CLOSING_KINDS
from kyvvu_core.vocabulary.errors import JournalError
from kyvvu_core.vocabulary.values import JsonObject

LENGTH = "coalesce((SELECT max(position) FROM kyvvu_records WHERE task = t.number), 0)"
"""How many records the task `t` has."""
_INSERT = "INSERT INTO kyvvu_records (task, position, at, steps, action, hash, body)"
_HAS_RECORD = "SELECT 1 FROM kyvvu_records WHERE task = ? AND position = ? AND hash = ?"
_INSERT_FIRST = f"{_INSERT} VALUES (?, ?, ?, ?, ?, ?, ?)"
_INSERT_NEXT = f"""{_INSERT} SELECT ?, ?, ?, ?, ?, ?, ? WHERE EXISTS ({_HAS_RECORD})
    ON CONFLICT DO NOTHING"""
_START = """INSERT INTO kyvvu_tasks (agent_id, task_id, open_key, started) VALUES (?, ?, ?, ?)
    ON CONFLICT DO NOTHING"""
_NUMBER = "SELECT max(number) FROM kyvvu_tasks WHERE agent_id = ? AND task_id = ?"
_END = "UPDATE kyvvu_tasks SET ended_by = ?, open_key = NULL WHERE number = ?"
_HEAD = "SELECT position, hash, steps, at FROM kyvvu_records WHERE task = ? AND position = ?"
_AFTER = """SELECT position, at, steps, action, hash, body FROM kyvvu_records
    WHERE task = ? AND position > ? ORDER BY position"""


class Head(NamedTuple):
    """The end of a chain."""

    length: int
    hash: bytes
    steps: int = 0
    at: float = 0.0


class BrokenChain(JournalError):
    def __init__(self, task_id: str, position: int, cause: str) -> None:
        super().__init__(f"The journal is damaged: record {position} of task {task_id!r} {cause}")
        self.position, self.cause = position, cause


def closing_kind(entry: JsonObject) -> str | None:
    kind: str | None = entry.get("kind")
    return kind if kind in CLOSING_KINDS and entry["seq"] else None


class Chain:
    """A task's entries, each hashed with the hash before it. The first hash names the task."""

    def __init__(self, database: Database, agent_id: str, task_id: str, number: int | None) -> None:
        self.database = database
        self.agent_id, self.task_id, self.number = agent_id, task_id, number
        self.origin = Head(0, sha256(orjson.dumps(["kyvvu", agent_id, task_id])).digest())

    def entries(self, head: Head | None = None) -> Iterator[tuple[Head, JsonObject, bytes]]:
        """Each entry after `head`, checked, with its stored bytes."""
        head = head or self.origin
        rows = self.database.stream(_AFTER, self.number, after=head.length)
        for position, at, steps, action, stored_hash, body in rows:
            if position != head.length + 1:
                raise BrokenChain(self.task_id, head.length + 1, "is missing")
            if type(body) is not bytes or sha256(head.hash + body).digest() != stored_hash:
                raise BrokenChain(self.task_id, position, "does not match its hash")
            try:
                entry = orjson.loads(body)
                head = _after(head, entry, stored_hash)
            except (ValueError, TypeError, KeyError):
                raise BrokenChain(self.task_id, position, "is not an entry") from None
            if at != head.at or steps != head.steps or action != entry.get("action"):
                raise BrokenChain(self.task_id, position, "does not match its own columns")
            yield head, entry, body

    def head_at(self, position: int) -> Head:
        """The chain as it ended after that many records. Its origin, if it has no such record."""
        rows = self.database.rows(_HEAD, self.number, position) if position else []
        return Head(*rows[0]) if rows else self.origin

    def head_before(self, seq: int, length: int) -> Head:
        """The chain as it ended just before step `seq` began."""
        later = range(1, length + 1)
        return self.head_at(bisect_left(later, seq, key=lambda at: self.head_at(at).steps))

    def append(
        self,
        head: Head,
        entry: JsonObject,
        body: bytes,
        inside: Execute | None = None,
        also: Callable[[Execute, int], None] | None = None,
    ) -> Head | None:
        """Store `body`, which is `entry` as JSON, right after `head`. None if the place is taken.

        Finding the very record there means that an earlier try was stored, and its reply lost.
        With `inside`, it is part of that transaction. `also` is given the task's number, and what
        it writes is committed with the record.
        """
        new = _after(head, entry, sha256(head.hash + body).digest())
        row = (new.length, new.at, new.steps, entry.get("action"), new.hash, body)
        ended_by = closing_kind(entry)

        def write(execute: Execute) -> int | None:
            number = self.number
            if number is None:
                names = (self.agent_id, self.task_id)
                stored = execute(_START, (*names, entry.get("key"), new.at)).rowcount
                [(number,)] = execute(_NUMBER, names)
                if stored:
                    execute(_INSERT_FIRST, (number, *row))
            else:
                previous = (number, head.length, head.hash)
                stored = execute(_INSERT_NEXT, (number, *row, *previous)).rowcount
            if not stored:
                found = list(execute(_HAS_RECORD, (number, new.length, new.hash)))
                return number if found else None
            if ended_by:
                execute(_END, (ended_by, number))
            if also:
                also(execute, number)
            return number

        atomic = bool(ended_by or also) or self.number is None
        number = write(inside) if inside else self.database.run(write, atomic)
        if number is None:
            return None
        self.number = number
        return new


def _after(head: Head, entry: JsonObject, hash: bytes) -> Head:
    seq = entry["seq"]
    return Head(head.length + 1, hash, seq if seq > head.steps else head.steps, entry["at"])
