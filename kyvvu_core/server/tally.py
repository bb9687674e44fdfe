"""Counts decisions by the hour, and indexes tasks. It follows the journal, whoever writes there."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

from kyvvu_core.journal.chain import LENGTH
from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.journal.operator import ACT_PREFIX
from kyvvu_core.server.actions import WARNED_TOO, effects, parsed
from kyvvu_core.server.task_index import TaskIndex, forget_pruned
from kyvvu_core.vocabulary.errors import JournalError

_RECORDS_A_ROUND = 5000
_TASKS_A_ROUND = 200
_LATE_COMMITS = 1000
"""In PostgreSQL a task can appear after some that have higher numbers."""
_FULL_LOOK_EVERY = 100
"""Every so many looks cover all numbers, for a task that came later still."""
_UNSEEN = """FROM kyvvu_tasks t WHERE number > ?
    AND NOT EXISTS (SELECT 1 FROM kyvvu_tallied WHERE task = t.number)"""
_START = f"""INSERT INTO kyvvu_tallied SELECT number, 0, 0, 0, 0 {_UNSEEN} AND number <= ?
    ON CONFLICT DO NOTHING"""
_WITH_NEW_RECORDS = f"""SELECT c.task, c.position, c.steps, t.agent_id, t.task_id,
        t.ended_by IS NOT NULL, c.counted_before
    FROM kyvvu_tallied c JOIN kyvvu_tasks t ON t.number = c.task
    WHERE c.done = 0 AND c.task > ? AND (t.ended_by IS NOT NULL OR c.position < {LENGTH})
    ORDER BY c.task LIMIT {_TASKS_A_ROUND}"""
_WORTH_READING = (b'{"user":{', b'{"seq":0,')
"""How the entry of a step with a user begins, and that of a note."""
_RECORDS = f"""SELECT position, at, steps, action,
        CASE WHEN action IS NOT NULL OR position = 1 OR substr(body, 1, 9) IN (?, ?) THEN body END
    FROM kyvvu_records WHERE task = ? AND position > ? ORDER BY position LIMIT {_RECORDS_A_ROUND}"""
_MOVE = "UPDATE kyvvu_tallied SET position = ?, steps = ?, done = ? WHERE task = ? AND position = ?"
_ADD = """INSERT INTO kyvvu_tally VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (hour, agent_id, policy, action)
    DO UPDATE SET count = kyvvu_tally.count + excluded.count"""
Counts = Counter[tuple[int, str, str, str]]


class _Task(NamedTuple):
    """One with new records. It has been read up to `position`, where it had so many `steps`."""

    number: int
    position: int
    steps: int
    agent_id: str
    task_id: str
    ended: bool
    counted_before: int


class Tally:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._for_pages = futures.ThreadPoolExecutor(1, "kyvvu-tally")
        self._seen, self._looks = 0, itertools.count()
        self.before_counting: Callable[[int, str, str, range, bool], None] | None = None
        """Told at least once of all new records: their task's number, agent and id, their
        positions, and whether any is a block."""

    def refresh(self) -> bool:
        """`catch_up` for a page, which must not wait for a locked journal, or fail with it."""
        counting = self._for_pages.submit(self.catch_up, 0.3)
        try:
            return counting.result(timeout=1)
        except (futures.TimeoutError, JournalError):
            counting.cancel()
            return False

    def catch_up(self, seconds: float) -> bool:
        """Count new records for about that long at most. True if none is left."""
        deadline = time.monotonic() + seconds
        if not self._lock.acquire(timeout=seconds):
            return False
        try:
            self._find_new_tasks()
            after = 0
            while tasks := self._database.rows(_WITH_NEW_RECORDS, after):
                after = self._count(tasks)
                if time.monotonic() > deadline:
                    return not self._database.rows(_WITH_NEW_RECORDS, after)
            return True
        finally:
            self._lock.release()

    def _find_new_tasks(self) -> None:
        is_full = next(self._looks) % _FULL_LOOK_EVERY == 0
        after = 0 if is_full else self._seen - _LATE_COMMITS
        database = self._database
        if is_full:
            forget_pruned(database)
        [(newest,)] = database.rows("SELECT coalesce(max(number), 0) FROM kyvvu_tasks")
        # In parts, so that the first count of a large journal holds up no step.
        while numbers := database.rows(f"SELECT number {_UNSEEN} ORDER BY 1 LIMIT 5000", after):
            after = numbers[-1][0]
            database.change(_START, numbers[0][0] - 1, after)
        self._seen = newest

    def _count(self, tasks: list[tuple[Any, ...]]) -> int:
        """Count one batch of records. Gives the task number after which the next batch starts."""
        counted: dict[tuple[int, ...], tuple[Counts, TaskIndex]] = {}
        room, after = _RECORDS_A_ROUND, 0
        for task in map(_Task._make, tasks):
            number, began_at = task.number, task.position
            rows = self._database.rows(_RECORDS, *_WORTH_READING, number, began_at)
            position, steps = (rows[-1][0], rows[-1][2]) if rows else (began_at, task.steps)
            read = _read(task, [] if _is_act(task.task_id, task.ended, rows) else rows)
            if self.before_counting:
                positions = range(began_at + 1, position + 1)
                has_blocks = any(action == "block" for _, _, _, action, _ in rows)
                self.before_counting(number, task.agent_id, task.task_id, positions, has_blocks)
            is_all = len(rows) < _RECORDS_A_ROUND
            counted[position, steps, int(task.ended and is_all), number, began_at] = read
            after = number if is_all else number - 1
            if (room := room - len(rows)) <= 0:
                break

        def write(execute: Execute) -> None:
            total: Counts = Counter()
            for move, (counts, index) in counted.items():
                # Another server process may have counted the same records.
                if execute(_MOVE, move).rowcount:
                    total.update(counts)
                    index.store(execute)
            for row, count in sorted(total.items()):
                execute(_ADD, (*row, count))

        self._database.run(write, atomic=True)
        return after


def _is_act(task_id: str, ended: bool, rows: list[tuple[Any, ...]]) -> bool:
    """An operator's stop, resume or reset is stored as a task, but is no decision."""
    return task_id.startswith(ACT_PREFIX) and ended and [row[0] for row in rows] == [1]


def _read(task: _Task, rows: list[tuple[Any, ...]]) -> tuple[Counts, TaskIndex]:
    counts: Counts = Counter()
    index, steps = TaskIndex(task.number), task.steps
    for position, at, steps_now, verdict, body in rows:
        entry = parsed(body) if body else {}
        if verdict or steps_now > steps:
            steps = steps_now
            for policy, action in effects(verdict, entry):
                index.add(at, policy, action)
                # The version that counted up to there did not know of `WARNED_TOO`.
                if position > task.counted_before or action == WARNED_TOO:
                    counts[int(at // 3600), task.agent_id, policy, action] += 1
        if entry:
            index.add_names(at, entry)
    return counts, index
