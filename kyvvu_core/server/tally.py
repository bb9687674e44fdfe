"""Decisions counted by the hour. It follows the journal, so it counts whoever wrote there."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import orjson

from kyvvu_core.journal.chain import LENGTH
from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.policies.effects import effect_of
from kyvvu_core.vocabulary.values import printable, shorten

_RECORDS_A_ROUND = 5000
_TASKS_A_ROUND = 200
_LATE_COMMITS = 1000
"""In PostgreSQL a task can appear after some that have higher numbers."""
_FULL_LOOK_EVERY = 100
"""Every so many looks cover all numbers, for a task that came later still."""
_UNSEEN = """FROM kyvvu_tasks t WHERE number > ?
    AND NOT EXISTS (SELECT 1 FROM kyvvu_tallied WHERE task = t.number)"""
_WITH_NEW_RECORDS = f"""SELECT c.task, c.position, c.steps, t.agent_id, t.task_id,
        t.ended_by IS NOT NULL
    FROM kyvvu_tallied c JOIN kyvvu_tasks t ON t.number = c.task
    WHERE c.done = 0 AND c.task > ? AND (t.ended_by IS NOT NULL OR c.position < {LENGTH})
    ORDER BY c.task LIMIT {_TASKS_A_ROUND}"""
_RECORDS = f"""SELECT position, at, steps, action, CASE WHEN action IS NOT NULL THEN body END
    FROM kyvvu_records WHERE task = ? AND position > ? ORDER BY position LIMIT {_RECORDS_A_ROUND}"""
_MOVE = "UPDATE kyvvu_tallied SET position = ?, steps = ?, done = ? WHERE task = ? AND position = ?"
_ADD = """INSERT INTO kyvvu_tally VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (hour, agent_id, policy, action)
    DO UPDATE SET count = kyvvu_tally.count + excluded.count"""
Counts = Counter[tuple[int, str, str, str]]


class Tally:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._seen, self._looks = 0, itertools.count()
        self.before_counting: Callable[[int, str, str, range, bool], None] | None = None
        """Told at least once of all new records: their task's number, agent and id, their
        positions, and whether any is a block."""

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
        after = self._seen - _LATE_COMMITS if next(self._looks) % _FULL_LOOK_EVERY else 0
        database = self._database
        [(newest,)] = database.rows("SELECT coalesce(max(number), 0) FROM kyvvu_tasks")
        # In parts, so that the first count of a large journal holds up no step.
        while numbers := database.rows(f"SELECT number {_UNSEEN} ORDER BY 1 LIMIT 5000", after):
            adding = f"INSERT INTO kyvvu_tallied SELECT number, 0, 0, 0 {_UNSEEN} AND number <= ?"
            after = numbers[-1][0]
            database.change(f"{adding} ON CONFLICT DO NOTHING", numbers[0][0] - 1, after)
        self._seen = newest

    def _count(self, tasks: list[tuple[Any, ...]]) -> int:
        """Count one batch of records. Gives the task number after which the next batch starts."""
        counted: dict[tuple[int, ...], Counts] = {}
        room, after = _RECORDS_A_ROUND, 0
        for number, began_at, steps, agent_id, task_id, ended in tasks:
            counts: Counts = Counter()
            position, rows = began_at, self._database.rows(_RECORDS, number, began_at)
            for position, at, steps_now, action, body in rows:  # noqa: B007
                if action or steps_now > steps:
                    hour, steps = int(at // 3600), steps_now
                    counts[hour, agent_id, "", action or "allow"] += 1
                    for policy, effect in _violated(body) if body else ():
                        counts[hour, agent_id, policy, effect] += 1
            if self.before_counting:
                positions = range(began_at + 1, position + 1)
                has_blocks = any(action == "block" for _, _, _, action, _ in rows)
                self.before_counting(number, agent_id, task_id, positions, has_blocks)
            is_all = len(rows) < _RECORDS_A_ROUND
            counted[position, steps, int(ended and is_all), number, began_at] = counts
            after = number if is_all else number - 1
            if (room := room - len(rows)) <= 0:
                break

        def write(execute: Execute) -> None:
            total: Counts = Counter()
            for move, counts in counted.items():
                # Another server process may have counted the same records.
                if execute(_MOVE, move).rowcount:
                    total.update(counts)
            for row, count in sorted(total.items()):
                execute(_ADD, (*row, count))

        self._database.run(write, atomic=True)
        return after


def _violated(body: bytes) -> set[tuple[str, str]]:
    """Each policy's name, and its action or else `shadow`."""
    try:
        return {
            (
                shorten(printable(each["name"]), 300) or "?",
                each.get("mode") or effect_of(each["severity"]).action.value,
            )
            for each in orjson.loads(body)["violated"]
        }
    except (ValueError, TypeError, KeyError, AttributeError):
        return set()  # A damaged record, which its task's page and `kyvvu log verify` report.
