"""SQLite: one machine, any number of processes."""

from __future__ import annotations

import os
import sqlite3
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kyvvu_core.journal import sqlite_files
from kyvvu_core.journal.database import LOCK_SECONDS, Database, Execute, ResultT
from kyvvu_core.process import Lock, forks
from kyvvu_core.process.waiting import WouldWait, must_not_wait
from kyvvu_core.vocabulary.errors import NoJournal


class Handles:
    """A connection, and what is closed with it. They outlive their database until they are
    closed, so a fork also waits for a finaliser."""

    def __init__(self) -> None:
        self.open: list[Any] = []
        # Reentrant, since a finaliser that ends a task can run in the middle of any call.
        self.lock = Lock(reentrant=True)
        forks.pause(self)

    def close(self) -> None:
        # A finaliser must not wait for a fork, which may be waiting for its thread.
        if self.lock.acquire(blocking=False):
            try:
                while self.open:
                    self.open.pop().close()
            finally:
                self.lock.release()

    def before_fork(self) -> None:
        # SQLite tracks its locks per process, so a child that inherits a connection corrupts it.
        self.lock.acquire()
        self.close()

    def resume(self) -> None:
        self.lock.release()


class SQLite(Database):
    types = {"serial": "INTEGER", "bytes": "BLOB", "clustered": " WITHOUT ROWID"}
    has_table = "SELECT 1 FROM sqlite_master WHERE name = ?"
    body_contains = "instr(body, ?) > 0"
    errors = (sqlite3.Error, OSError, UnicodeError)
    retry_pause = 0.005
    handles = Handles

    def __init__(self, path: Path, full_sync: bool, create: bool) -> None:
        super().__init__(str(path), create)
        # SQLite puts its other files beside the target of a link.
        self._path, self._full_sync = Path(os.path.realpath(path)), full_sync
        self._handles = self.handles()
        self._wal: sqlite_files.WriteAheadLog | None = None
        weakref.finalize(self, self._handles.close)

    def attempt(self, work: Callable[[Execute], ResultT], atomic: bool) -> ResultT:
        handles = self._handles
        if must_not_wait.get():
            if not handles.lock.acquire(blocking=False):
                raise WouldWait
            handles.lock.release()
        with handles.lock:
            connection = handles.open[0] if handles.open else self._connect()
            if connection.in_transaction:
                return work(connection.execute)  # A finaliser joins the call that it interrupted.
            wal, changes = self._wal, connection.total_changes
            if wal and wal.has_moved():
                raise OSError("it was deleted or replaced while in use, so restart this process")
            if atomic:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    result = work(connection.execute)
            else:
                result = work(connection.execute)
            if wal and connection.total_changes != changes and wal.sync_soon():
                wal.checkpoint_if_full(connection)
            return result

    def retry_seconds(self, error: Exception) -> float:
        return LOCK_SECONDS if "database is locked" in str(error) else 0

    def _connect(self) -> sqlite3.Connection:
        path = self._path
        if self.creates:
            sqlite_files.create_private_file(path)
        elif not path.exists():
            raise self.failure("there is no such file", NoJournal)
        # An archive in a read-only folder has no writer, and no room for WAL's shared memory.
        is_live = self.creates or os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists()
        connection = sqlite3.connect(
            path.as_uri() + ("" if is_live else "?immutable=1"),
            uri=True,
            # `run` does the long wait, during which other threads and Ctrl-C get their turn.
            timeout=0.05,
            isolation_level=None,
            check_same_thread=False,
        )
        self._handles.open.append(connection)
        try:
            # Before the log is opened, if it is in WAL already.
            sqlite_files.hold_shared_lock(path, self._handles.open)
            if self._prepare(connection) == "wal":
                self._wal = sqlite_files.WriteAheadLog(path)
                sqlite_files.hold_shared_lock(path, self._handles.open)
        except BaseException:
            self._handles.close()
            raise
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> str:
        """Gives the journal mode. A copy restored from a dump is not in WAL until it is written."""
        execute = connection.execute
        for setting in (
            f"synchronous = {'FULL' if self._full_sync else 'NORMAL'}",
            "fullfsync = ON",
            "secure_delete = ON",
            "wal_autocheckpoint = 0",
            f"journal_size_limit = {sqlite_files.WAL_BYTES}",
        ):
            execute(f"PRAGMA {setting}")
        [(mode,)] = execute("PRAGMA journal_mode = WAL" if self.creates else "PRAGMA journal_mode")
        with connection:
            if self.creates and not list(execute(self.has_table, ("kyvvu_schema",))):
                execute("BEGIN IMMEDIATE")
            self.check_schema(execute)
        return str(mode)
