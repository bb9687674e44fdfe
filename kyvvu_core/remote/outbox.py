"""Which tasks of a local journal are to be sent to a server, and how much of each has been."""

from __future__ import annotations

import logging
import secrets
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kyvvu_core.engine import Plan
from kyvvu_core.journal import Event, Journal, Locations, StepHandle
from kyvvu_core.journal.chain import LENGTH, Chain
from kyvvu_core.journal.database import Execute
from kyvvu_core.journal.sql import SqlLog, SqlStore
from kyvvu_core.journal.sqlite import Handles, SQLite

logger = logging.getLogger("kyvvu")

_VERSIONS = [
    [
        """CREATE TABLE kyvvu_outbox (
            server TEXT NOT NULL,
            agent_id TEXT NOT NULL,
            task_id TEXT NOT NULL,
            sent BIGINT NOT NULL,
            PRIMARY KEY (server, agent_id, task_id)){clustered}""",
    ],
    [
        "ALTER TABLE kyvvu_outbox ADD COLUMN done INTEGER NOT NULL DEFAULT 0",
        "CREATE INDEX kyvvu_unsent ON kyvvu_outbox (server, agent_id, done, sent) WHERE done = 0",
        # `sender` is this journal's name on the server, which has counted its `uploads`.
        """CREATE TABLE kyvvu_uploads_sent (
            server TEXT NOT NULL,
            agent_id TEXT NOT NULL,
            sender TEXT NOT NULL,
            uploads BIGINT NOT NULL,
            PRIMARY KEY (server, agent_id))""",
    ],
]
_OF_AGENT = "server = ? AND agent_id = ?"
_OF_TASK = f"{_OF_AGENT} AND task_id = ?"
_ENROL = """INSERT INTO kyvvu_outbox SELECT ?, ?, ?, 0, 0 WHERE NOT EXISTS
    (SELECT 1 FROM kyvvu_tasks WHERE agent_id = ? AND task_id = ?) ON CONFLICT DO NOTHING"""
_WAITING = f"""SELECT number, task_id, sent, {LENGTH}, ended_by IS NOT NULL, pruned_length
    FROM kyvvu_outbox JOIN kyvvu_tasks t USING (agent_id, task_id)
    WHERE {_OF_AGENT} AND done = 0 AND (ended_by IS NOT NULL OR sent < {LENGTH})"""
_UNSEND = f"""UPDATE kyvvu_outbox SET sent = 0, done = 0 WHERE {_OF_AGENT} AND task_id IN
    (SELECT task_id FROM kyvvu_tasks WHERE pruned_length IS NULL AND agent_id = ?)"""


class UnsentTask(NamedTuple):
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
        # What never leaves this process needs no key that lasts.
        memory_key = secrets.token_hex(32) if self._is_in_memory else journal.memory_key
        super().__init__(database, journal.full, memory_key)
        # A connection of its own, so that no step waits while records are read.
        self._reader = database if self._is_in_memory else locations.database(create=True)
        self._server = server
        self._has_tables = False
        self.changed: set[str] = set()
        self.left_behind: set[str] = set()
        """Tasks that began without the server, and that this process has added to."""

    def _ensure_tables(self) -> None:
        if not self._has_tables:
            self.database.ensure_tables("outbox", _VERSIONS)
            self._has_tables = True

    def create(self, agent_id: str, task_id: str, key: str | None) -> SqlLog:
        self._ensure_tables()
        names = (agent_id, task_id)
        self.database.change(_ENROL, self._server, *names, *names)
        return _NotingLog(self, Chain(self.database, *names, None), key, self.changed)

    def find(self, agent_id: str, task_id: str) -> SqlLog | None:
        return self._noting(super().find(agent_id, task_id))

    def find_keyed(self, agent_id: str, key: str) -> SqlLog | None:
        return self._noting(super().find_keyed(agent_id, key))

    def _noting(self, log: SqlLog | None) -> SqlLog | None:
        if log is None:
            return None
        self._ensure_tables()
        chain = log.chain
        enrolled = f"SELECT 1 FROM kyvvu_outbox WHERE {_OF_TASK}"
        if self.database.rows(enrolled, self._server, chain.agent_id, chain.task_id):
            return _NotingLog(self, chain, log.key, self.changed)
        logger.warning(
            "kyvvu: task %r began without this api_url, so its records stay here", chain.task_id
        )
        return _NotingLog(self, chain, log.key, self.left_behind)

    def waiting(self, agent_id: str, everything: bool) -> list[UnsentTask]:
        """The unsent tasks that this process changed, or with `everything` all. Oldest first."""
        changed = [self.changed.pop() for _ in range(len(self.changed))]
        self._ensure_tables()
        names = (self._server, agent_id)
        if everything:
            rows = self._reader.rows(_WAITING, *names)
        else:
            one = f"{_WAITING} AND task_id = ?"
            rows = [row for task_id in changed for row in self._reader.rows(one, *names, task_id)]
        return sorted(map(UnsentTask._make, rows))

    def chain(self, agent_id: str, task: UnsentTask) -> Chain:
        return Chain(self._reader, agent_id, task.task_id, task.number)

    def sender(self, agent_id: str) -> tuple[str, int]:
        """This journal's name on the server, and how many uploads it has been told have arrived."""
        names = (self._server, agent_id)
        found = f"SELECT sender, uploads FROM kyvvu_uploads_sent WHERE {_OF_AGENT}"
        while not (rows := self._reader.rows(found, *names)):
            naming = "INSERT INTO kyvvu_uploads_sent VALUES (?, ?, ?, 0) ON CONFLICT DO NOTHING"
            self.database.change(naming, *names, secrets.token_hex(16))
        return rows[0]

    def mark(self, agent_id: str, arrived: Mapping[UnsentTask, int], uploads: int = 0) -> None:
        """Note how many records of each task the server has, and how many uploads it counted."""
        names = (self._server, agent_id)

        def write(execute: Execute) -> None:
            counting = (
                f"UPDATE kyvvu_uploads_sent SET uploads = ? WHERE {_OF_AGENT} AND uploads < ?"
            )
            execute(counting, (uploads, *names, uploads))
            for task, sent in sorted(arrived.items()):
                row, done = (*names, task.task_id), int(task.ended and sent >= task.length)
                if done and self._is_in_memory:
                    execute(f"DELETE FROM kyvvu_outbox WHERE {_OF_TASK}", row)
                    execute("DELETE FROM kyvvu_records WHERE task = ?", (task.number,))
                    execute("DELETE FROM kyvvu_tasks WHERE number = ?", (task.number,))
                else:
                    marking = f"UPDATE kyvvu_outbox SET sent = ?, done = ? WHERE {_OF_TASK}"
                    execute(marking, (sent, done, *row))

        self.database.run(write, atomic=True)

    def start_over(self, agent_id: str) -> None:
        """Every task that was sent, and is not pruned, waits again."""
        names = (self._server, agent_id)

        def write(execute: Execute) -> None:
            execute(f"DELETE FROM kyvvu_uploads_sent WHERE {_OF_AGENT}", names)
            execute(_UNSEND, (*names, agent_id))

        self.database.run(write, atomic=True)


class _NotingLog(SqlLog):
    """Adds its task's id to a set whenever it gets a record."""

    def __init__(self, store: SqlStore, chain: Chain, key: str | None, noted_in: set[str]) -> None:
        super().__init__(store, chain, key)
        self._noted_in = noted_in

    def append(self, event: Event, handle: StepHandle, plan: Plan, facts: int) -> None:
        SqlLog.append(self, event, handle, plan, facts)
        self._noted_in.add(self.task_id)


class _HandlesKeptAcrossForks(Handles):
    def before_fork(self) -> None:
        # Memory holds no file lock, so each process can go on with its own copy.
        self.lock.acquire()


class _InMemory(SQLite):
    """Where records wait when `log_location` names no store."""

    handles = _HandlesKeptAcrossForks

    def __init__(self) -> None:
        super().__init__(Path("memory"), full_sync=False, create=True)

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self.check_schema(connection.execute)
        self._handles.open.append(connection)
        return connection
