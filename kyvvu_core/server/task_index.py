"""Which policies fired in each task, when, and for which users. A search need read no record."""

from __future__ import annotations

from hashlib import sha256
from typing import Any

from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.server.actions import policies_mentioned
from kyvvu_core.vocabulary.values import JsonObject, lookup

_ROWS_A_STATEMENT = 100
_ADD_EFFECTS = """INSERT INTO kyvvu_task_effects AS old VALUES {}
    ON CONFLICT (task, policy, action, hour) DO UPDATE SET count = old.count + excluded.count,
    first_at = CASE WHEN old.first_at < excluded.first_at
        THEN old.first_at ELSE excluded.first_at END,
    last_at = CASE WHEN old.last_at > excluded.last_at THEN old.last_at ELSE excluded.last_at END"""
_ADD_USERS = "INSERT INTO kyvvu_task_users VALUES {} ON CONFLICT DO NOTHING"


def user_digest(user_id: str) -> str:
    """It has one length, and any database can hold it."""
    return sha256(user_id.encode(errors="replace")).hexdigest()[:32]


class TaskIndex:
    """What some new records of one task add to the index."""

    def __init__(self, task: int) -> None:
        self._task = task
        self._times: dict[tuple[str, str, int], list[float]] = {}
        self._users: set[str] = set()

    def add(self, at: float, policy: str, action: str) -> None:
        self._times.setdefault((policy, action, int(at // 3600)), []).append(at)

    def add_names(self, at: float, entry: JsonObject) -> None:
        """Its user, and the policies that it names without having violated them."""
        if isinstance(user_id := lookup(entry, ("user", "id")), (str, int)):
            self._users.add(str(user_id))
        if "meta" in entry or not entry.get("seq"):
            for policy in policies_mentioned(entry):
                self.add(at, policy, "mentioned")

    def store(self, execute: Execute) -> None:
        effects = [
            (self._task, *key, len(times), min(times), max(times))
            for key, times in self._times.items()
        ]
        _insert(execute, _ADD_EFFECTS, effects)
        _insert(execute, _ADD_USERS, [(self._task, user_digest(user)) for user in self._users])


def _insert(execute: Execute, statement: str, rows: list[tuple[Any, ...]]) -> None:
    for start in range(0, len(rows), _ROWS_A_STATEMENT):
        part = rows[start : start + _ROWS_A_STATEMENT]
        places = ", ".join([f"({', '.join('?' * len(part[0]))})"] * len(part))
        execute(statement.format(places), [value for row in part for value in row])


def forget_pruned(database: Database) -> None:
    """In parts, so that it holds up no step."""
    for table in ("kyvvu_task_users", "kyvvu_task_effects"):
        pruned = f"""SELECT number FROM kyvvu_tasks WHERE pruned_head IS NOT NULL
            AND EXISTS (SELECT 1 FROM {table} WHERE task = number) AND number > ? ORDER BY number"""
        for (task,) in database.stream(pruned, after=0):
            database.change(f"DELETE FROM {table} WHERE task = ?", task)
