"""SQLite: one machine, any number of processes."""

from __future__ import annotations

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kyvvu_core.errors import NoJournal
from kyvvu_core.journal.database import Database, Execute, ResultT

BUSY_SECONDS = 10.0
_HAS_SCHEMA = "SELECT 1 FROM sqlite_master WHERE name = 'kyvvu_schema'"


class SQLite(Database):
    types = {"serial": "INTEGER", "bytes": "BLOB", "clustered": " WITHOUT ROWID"}
    errors = (sqlite3.Error, OSError)

    def __init__(self, path: Path, full_sync: bool, create: bool) -> None:
        self._path, self._full_sync = path, full_sync
        # Reentrant, since a finaliser that ends a task can run in the middle of any call.
        self._lock = threading.RLock()
        self._connections: list[sqlite3.Connection] = []
        weakref.finalize(self, _close, self._connections, self._lock)
        super().__init__(str(path), create)

    def attempt(self, work: Callable[[Execute], ResultT], atomic: bool) -> ResultT:
        with self._lock:
            connection = self._connections[0] if self._connections else self._connect()
            if not atomic:
                return work(connection.execute)
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                return work(connection.execute)

    def may_pass(self, error: Exception) -> bool:
        # Switching a new file to WAL reports a lock at once, without waiting for it.
        return not self._connections and "locked" in str(error)

    def _connect(self) -> sqlite3.Connection:
        if self.creates:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Only a new file is opened here: closing any descriptor drops this process's locks.
            with suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        elif not self._path.exists():
            raise self.failure("there is no such file", NoJournal)
        # An archive in a read-only folder has no writer, and no room for WAL's shared memory.
        is_archive = not (
            self.creates
            or os.access(self._path.parent, os.W_OK)
            or os.path.exists(f"{self._path}-wal")
        )
        connection = sqlite3.connect(
            self._path.as_uri() + "?immutable=1" * is_archive,
            uri=True,
            timeout=BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        self._connections.append(connection)
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        execute = connection.execute
        execute(f"PRAGMA synchronous = {'FULL' if self._full_sync else 'NORMAL'}")
        execute("PRAGMA wal_autocheckpoint = 4000")
        with connection:
            if self.creates and not execute(_HAS_SCHEMA).fetchone():
                execute("PRAGMA journal_mode = WAL")
                execute("BEGIN IMMEDIATE")
            self.check_schema(execute, bool(execute(_HAS_SCHEMA).fetchone()))

    def before_fork(self) -> None:
        # SQLite tracks its locks per process, so a child that inherits a connection corrupts it.
        self._lock.acquire()
        _close(self._connections, self._lock)

    def after_fork(self, in_child: bool) -> None:
        self._lock.release()


def _close(connections: list[sqlite3.Connection], lock: threading.RLock) -> None:
    with lock:
        while connections:
            connections.pop().close()
