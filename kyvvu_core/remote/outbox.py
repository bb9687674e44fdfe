"""Which tasks of a local journal travel to a server, and how far each has come."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from kyvvu_core.engine import Plan
from kyvvu_core.journal import Event, Journal, Locations
from kyvvu_core.journal.chain import Chain
from kyvvu_core.journal.database import Execute
from kyvvu_core.journal.sql import SqlLog, SqlStore
from kyvvu_core.journal.sqlite import SQLite
from kyvvu_core.remote.tables import LENGTH, ensure_tables
from kyvvu_core.step import Step

logger = logging.getLogger("kyvvu")

VERSION = 1
_SCHEMA = (
    """CREATE TABLE kyvvu_outbox (
        server TEXT NOT NULL,
        agent_id TEXT NOT NULL,
        task_id TEXT NOT NULL,
        sent BIGINT NOT NULL,
        PRIMARY KEY (server, agent_id, task_id)){clustered}""",
)
_ROW = "server = ? AND agent_id = ? AND task_id = ?"
_ENROL = """INSERT INTO kyvvu_outbox SELECT ?, ?, ?, 0 WHERE NOT EXISTS
    (SELECT 1 FROM kyvvu_tasks WHERE agent_id = ? AND task_id = ?) ON CONFLICT DO NOTHING"""
_WAITING = f"""SELECT t.number, t.task_id, o.sent, {LENGTH}, t.ended_by IS NOT NULL, t.pruned_length
    FROM kyvvu_outbox o JOIN kyvvu_tasks t ON t.agent_id = o.agent_id AND t.task_id = o.task_id
    WHERE o.server = ? AND o.agent_id = ? AND (t.ended_by IS NOT NULL OR o.sent < {LENGTH})"""


class Waiting(NamedTuple):
    number: int
    task_id: str
    sent: int
    length: int
    ended: bool
    pruned_length: int | None


class Outbox(SqlStore):
    """The store of a client with an `api_url`.

    A task is enrolled before its first record, so whoever next runs as this agent can send what
    a killed process left, and no task that began without this server is ever sent.
    """

    def __init__(self, journal: Journal, locations: Locations, server: str) -> None:
        self._is_in_memory = not isinstance(journal.store, SqlStore)
        database = journal.store.database if isinstance(journal.store, SqlStore) else _InMemory()
        super().__init__(database, journal.full)
        # A connection of its own, so that no step waits while records are read.
        self._reader = database if self._is_in_memory else locations.database(create=True)
        self._server = server
        self._has_tables = False
        self.changed: set[str] = set()
        self.left_behind: set[str] = set()
        """Tasks that began without the server, and that this process has added to."""

    def _ensure_tables(self) -> None:
        if not self._has_tables:
            ensure_tables(self.database, "outbox", VERSION, _SCHEMA)
            self._has_tables = True

    def create(self, agent_id: str, task_id: str, key: str | None) -> SqlLog:
        self._ensure_tables()
        names = (agent_id, task_id)
        self.database.run(lambda execute: execute(_ENROL, (self._server, *names, *names)).rowcount)
        return _WatchedLog(self, Chain(self.database, *names, None), key, self.changed)

    def find(self, agent_id: str, task_id: str) -> SqlLog | None:
        return self._watched(super().find(agent_id, task_id))

    def find_keyed(self, agent_id: str, key: str) -> SqlLog | None:
        return self._watched(super().find_keyed(agent_id, key))

    def _watched(self, log: SqlLog | None) -> SqlLog | None:
        if log is None:
            return None
        self._ensure_tables()
        chain = log._chain
        enrolled = f"SELECT 1 FROM kyvvu_outbox WHERE {_ROW}"
        if self.database.rows(enrolled, self._server, chain.agent_id, chain.task_id):
            return _WatchedLog(self, chain, log.key, self.changed)
        logger.warning(
            "kyvvu: task %r began without this api_url, so its records stay here", chain.task_id
        )
        return _WatchedLog(self, chain, log.key, self.left_behind)

    def waiting(self, agent_id: str, everything: bool) -> list[Waiting]:
        """Oldest first: the tasks that this process changed, or those of any process."""
        changed = [self.changed.pop() for _ in range(len(self.changed))]
        self._ensure_tables()
        names = (self._server, agent_id)
        rows = self._reader.rows(_WAITING, *names) if everything else []
        for some in () if everything else _in_parts(changed, 500):
            among = f"{_WAITING} AND o.task_id IN ({', '.join('?' * len(some))})"
            rows += self._reader.rows(among, *names, *some)
        return sorted(map(Waiting._make, rows))

    def chain(self, agent_id: str, task: Waiting) -> Chain:
        return Chain(self._reader, agent_id, task.task_id, task.number)

    def mark(self, agent_id: str, arrived: Mapping[Waiting, int]) -> None:
        """The server has that many records of each task."""

        def write(execute: Execute) -> None:
            for task, sent in sorted(arrived.items()):
                row = (self._server, agent_id, task.task_id)
                if not task.ended or sent < task.length:
                    execute(f"UPDATE kyvvu_outbox SET sent = ? WHERE {_ROW}", (sent, *row))
                    continue
                execute(f"DELETE FROM kyvvu_outbox WHERE {_ROW}", row)
                if self._is_in_memory:
                    execute("DELETE FROM kyvvu_records WHERE task = ?", (task.number,))
                    execute("DELETE FROM kyvvu_tasks WHERE number = ?", (task.number,))

        self.database.run(write, atomic=True)


def _in_parts(items: list[str], size: int) -> Iterator[list[str]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class _WatchedLog(SqlLog):
    def __init__(self, store: SqlStore, chain: Chain, key: str | None, noted_in: set[str]) -> None:
        super().__init__(store, chain, key)
        self._noted_in = noted_in

    def append(self, event: Event, step: Step, plan: Plan, facts: int) -> None:
        SqlLog.append(self, event, step, plan, facts)
        self._noted_in.add(self.task_id)


class _InMemory(SQLite):
    """Where records wait when `log_location` names no store."""

    def __init__(self) -> None:
        super().__init__(Path("memory"), full_sync=False, create=True)

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self.check_schema(connection.execute, exists=False)
        self._connections.append(connection)
        return connection

    def before_fork(self) -> None:
        # It holds no file lock, so each process can go on with its own copy.
        self._lock.acquire()
