"""The events that wait for delivery, in tables that every server process shares."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.server.webhook.events import BLOCKED, Event

logger = logging.getLogger("kyvvu")

MAX_AN_HOUR = 1000
"""Events of one type, for one agent."""
DAY = 86400
LEASE_SECONDS = 30
"""An event that a process took is tried again after this long, in case that process died."""
_VERSIONS = [
    [
        # A row outlives its delivery, so that the event is not added again. `due` is then NULL.
        """CREATE TABLE kyvvu_webhooks (
            id TEXT PRIMARY KEY,
            type TEXT NOT NULL,
            agent_id TEXT NOT NULL,
            body {bytes},
            awaits TEXT,
            added DOUBLE PRECISION NOT NULL,
            due DOUBLE PRECISION,
            tries INTEGER NOT NULL)""",
        "CREATE INDEX kyvvu_webhooks_due ON kyvvu_webhooks (due) WHERE due IS NOT NULL",
        "CREATE INDEX kyvvu_webhooks_awaiting ON kyvvu_webhooks (awaits) WHERE awaits IS NOT NULL",
        "CREATE INDEX kyvvu_webhooks_added ON kyvvu_webhooks (agent_id, type, added)",
        # One row: when a webhook was first set, and the newest task by then.
        """CREATE TABLE kyvvu_webhooks_start (
            id INTEGER PRIMARY KEY,
            at DOUBLE PRECISION NOT NULL,
            last_task BIGINT NOT NULL)""",
    ]
]
_START = """INSERT INTO kyvvu_webhooks_start
    VALUES (1, ?, (SELECT coalesce(max(number), 0) FROM kyvvu_tasks)) ON CONFLICT DO NOTHING"""
_ADD = "INSERT INTO kyvvu_webhooks VALUES (?, ?, ?, ?, ?, ?, ?, 0) ON CONFLICT DO NOTHING"
_RECENT = "SELECT count(*) FROM kyvvu_webhooks WHERE agent_id = ? AND type = ? AND added > ?"
# Blocks go last, so that a flood of them keeps no call waiting.
_NEXT = f"""SELECT id, body, tries FROM kyvvu_webhooks WHERE due <= ?
    ORDER BY type = '{BLOCKED}', due LIMIT 1"""
_TAKE = "UPDATE kyvvu_webhooks SET due = ?, tries = tries + 1 WHERE id = ? AND due <= ?"
_CLOSE = "UPDATE kyvvu_webhooks SET due = NULL, body = NULL"


class Delivery(NamedTuple):
    id: str
    body: bytes
    earlier_tries: int


class Queue:
    def __init__(self, database: Database) -> None:
        self._database = database
        database.ensure_tables("webhook", _VERSIONS)
        database.change(_START, time.time())
        [(self.started, self.last_old_task)] = database.rows(
            "SELECT at, last_task FROM kyvvu_webhooks_start"
        )
        self._reported_full: set[tuple[str, str]] = set()

    def add(self, events: Iterable[Event]) -> None:
        """Each is added once, however often and by whichever process it is found."""
        groups: dict[tuple[str, str], list[Event]] = defaultdict(list)
        for event in events:
            groups[event.agent_id, event.type].append(event)
        for group, alike in groups.items():
            [(recent,)] = self._database.rows(_RECENT, *group, time.time() - 3600)
            if fitting := alike[: max(MAX_AN_HOUR - recent, 0)]:
                self._database.run(partial(_insert, fitting), atomic=True)
            if len(fitting) < len(alike) and group not in self._reported_full:
                self._reported_full.add(group)
                message = "kyvvu: %r has over %d %s events in an hour. The webhook gets no more"
                logger.warning(message, group[0], MAX_AN_HOUR, group[1])

    def take(self) -> Delivery | None:
        """The next event that is due. No other process gets it meanwhile."""
        while rows := self._database.rows(_NEXT, now := time.time()):
            if self._database.change(_TAKE, now + LEASE_SECONDS, rows[0][0], now):
                return Delivery(*rows[0])
        return None

    def mark_delivered(self, id: str) -> None:
        self._database.change(f"{_CLOSE} WHERE id = ?", id)

    def retry(self, id: str, seconds: float) -> None:
        retrying = "UPDATE kyvvu_webhooks SET due = ? WHERE id = ? AND due IS NOT NULL"
        self._database.change(retrying, time.time() + seconds, id)

    def stop_awaiting(self, request_id: str) -> None:
        self._database.change(
            "UPDATE kyvvu_webhooks SET awaits = NULL WHERE awaits = ?", request_id
        )

    def count_waiting(self) -> int:
        counting = "SELECT count(*) FROM kyvvu_webhooks WHERE due IS NOT NULL"
        return int(self._database.rows(counting)[0][0])

    def tidy(self) -> float:
        """Give up on events after a day, and forget them after two. Gives the pause until next."""
        now, change = time.time(), self._database.change
        if lost := change(f"{_CLOSE} WHERE due IS NOT NULL AND added < ?", now - DAY):
            logger.error(
                "kyvvu: %d events did not reach the webhook in a day, and are dropped", lost
            )
        change("DELETE FROM kyvvu_webhooks WHERE awaits IS NULL AND added < ?", now - 2 * DAY)
        self._reported_full.clear()
        return 600.0


def _insert(events: list[Event], execute: Execute) -> None:
    for event in events:
        now = time.time()
        execute(_ADD, (*event, now, now))
