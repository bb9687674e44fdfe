"""Finds events in the database, so it finds them whoever wrote there, and after any crash."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress

import orjson

from kyvvu_core.journal.database import Database
from kyvvu_core.journal.operator import ACT_PREFIX
from kyvvu_core.journal.stops import StoredStops
from kyvvu_core.server.actions import DAMAGE
from kyvvu_core.server.webhook.events import Event, Events, Request
from kyvvu_core.server.webhook.queue import DAY, Queue

_LATE_COMMIT_SECONDS = 60
"""A request can appear this long after the time that it bears, and machines' clocks differ."""
_REQUEST = "SELECT id, agent_id, task_id, step_name, asked, expires, state, answered_by"
_ASKED = f"{_REQUEST} FROM kyvvu_approvals WHERE asked > ? ORDER BY asked"
_SETTLED = f"""{_REQUEST} FROM kyvvu_approvals WHERE state <> 'pending'
    AND id IN (SELECT awaits FROM kyvvu_webhooks WHERE awaits IS NOT NULL)"""
_BLOCKS = """SELECT position, body FROM kyvvu_records
    WHERE task = ? AND position <= ? AND action = 'block' AND position > ? ORDER BY position"""
_FIRST = "SELECT body FROM kyvvu_records WHERE task = ? AND position = 1"


class Watcher:
    def __init__(self, database: Database, queue: Queue, events: Events) -> None:
        self._database, self._queue, self._events = database, queue, events
        self._stops = StoredStops(database)
        self._looked_at = 0.0
        self._last_found: set[str] = set()

    def look(self) -> float:
        """Queue what is new in the inbox and among the stops. Gives the pause until next."""
        now = time.time()
        found = [*self._requests(), *self._stops_in_force()]
        self._queue.add(event for event in found if event.id not in self._last_found)
        self._looked_at, self._last_found = now, {event.id for event in found}
        for request in map(Request._make, self._database.rows(_SETTLED)):
            self._queue.add([self._events.settled(request, now)])
            self._queue.stop_awaiting(request.id)
        return 0.5

    def _horizon(self) -> float:
        """What is older is history, or was announced so long ago that the queue has forgotten."""
        return max(float(self._queue.started), time.time() - DAY)

    def _requests(self) -> Iterator[Event]:
        since = max(self._looked_at - _LATE_COMMIT_SECONDS, self._horizon())
        for row in self._database.rows(_ASKED, since):
            yield self._events.requested(Request._make(row))

    def _stops_in_force(self) -> Iterator[Event]:
        horizon = self._horizon()
        for target, act, _ in self._stops.listed(None, with_lapsed=True):
            if act.at > horizon:
                yield self._events.stopped(act.id, act.at, target.agent_id, target.task_id, act.by)

    def read_records(
        self, number: int, agent_id: str, task_id: str, positions: range, has_blocks: bool
    ) -> None:
        """Queue the events among a task's records, which the tally is about to count."""
        if has_blocks:
            self._queue.add(self._blocks(number, agent_id, task_id, positions))
        if task_id.startswith(ACT_PREFIX) and 1 in positions:
            self._queue.add(self._stop_on_record(number, agent_id, task_id))

    def _blocks(
        self, number: int, agent_id: str, task_id: str, positions: range
    ) -> Iterator[Event]:
        rows = self._database.stream(_BLOCKS, number, positions[-1], after=positions[0] - 1)
        for position, body in rows:
            with suppress(*DAMAGE):
                entry = orjson.loads(body)
                # A new task's blocks count whatever their time, as a client may have been offline.
                if number > self._queue.last_old_task or entry["at"] > self._queue.started:
                    yield self._events.blocked(agent_id, task_id, position, entry)

    def _stop_on_record(self, number: int, agent_id: str, task_id: str) -> Iterator[Event]:
        """A stop that was lifted before `look` saw it is found here."""
        for (body,) in self._database.rows(_FIRST, number):
            with suppress(*DAMAGE):
                entry = orjson.loads(body)
                if entry["name"] == "stop" and entry["at"] > self._horizon():
                    id, said = task_id.removeprefix(ACT_PREFIX), entry["properties"]["operator"]
                    stopped = (agent_id, said.get("task_id"), said["by"])
                    yield self._events.stopped(id, entry["at"], *stopped)
