"""SQLite: one machine, any number of processes."""

from __future__ import annotations

import os
import sqlite3
import struct
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kyvvu_core.journal.database import LOCK_SECONDS, Database, Execute, ResultT
from kyvvu_core.journal.disk import OpenFile, has_moved, unsynced
from kyvvu_core.process import Lock, forks
from kyvvu_core.process.waiting import WouldWait, must_not_wait
from kyvvu_core.vocabulary.errors import NoJournal

WAL_BYTES = 16 * 2**20
_READER_CHECK_SECONDS = 0.005
"""A connection that only reads, as for a key on each request, would otherwise check every time."""
_MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "fuse.sshfs")
_SHARED_LOCK_BYTES = (2**30 + 2, 510)
_WAL_FORMAT = b"\2"
"""The 19th byte of the file."""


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
    errors = (sqlite3.Error, OSError, UnicodeError)
    pause = 0.005
    handles = Handles

    def __init__(self, path: Path, full_sync: bool, create: bool) -> None:
        super().__init__(str(path), create)
        # SQLite puts its other files beside the target of a link.
        self._path, self._full_sync = Path(os.path.realpath(path)), full_sync
        self._handles = self.handles()
        self._wal: OpenFile | None = None
        self._checkpoint_past, self._check_from = WAL_BYTES, 0.0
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
            if wal and wal not in unsynced and time.monotonic() >= self._check_from:
                self._check_files(wal)
            if atomic:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    result = work(connection.execute)
            else:
                result = work(connection.execute)
            if wal and wal not in unsynced and connection.total_changes != changes:
                wal.sync_soon()
                self._check_from = 0.0
                self._checkpoint(connection, os.fstat(wal.descriptor).st_size)
            return result

    def patience(self, error: Exception) -> float:
        return LOCK_SECONDS if "database is locked" in str(error) else 0

    def _check_files(self, wal: OpenFile) -> None:
        wal.check_synced()
        if has_moved(self._path, self._opened) or has_moved(wal.path, wal.opened):
            raise OSError("it was deleted or replaced while in use, so restart this process")
        self._check_from = time.monotonic() + _READER_CHECK_SECONDS

    def _checkpoint(self, connection: sqlite3.Connection, size: int) -> None:
        """SQLite's own checkpoints let writers go on. The log then grows for as long as they
        overlap, and before SQLite 3.51.3 a race between the two can lose a commit."""
        # Another process may have emptied it meanwhile.
        self._checkpoint_past = min(self._checkpoint_past, size + WAL_BYTES)
        if size > self._checkpoint_past:
            # If a long reader is in the way, writers must not wait for it again and again.
            self._checkpoint_past = size + WAL_BYTES
            with suppress(sqlite3.Error):  # The write before it is stored all the same.
                [(was_busy, *_)] = connection.execute("PRAGMA wal_checkpoint(RESTART)")
                if not was_busy:
                    self._checkpoint_past = WAL_BYTES

    def _connect(self) -> sqlite3.Connection:
        if self.creates:
            if (system := _file_system(self._path)) in _NETWORK_FILE_SYSTEMS:
                raise self.failure(
                    f"it is on a network file system ({system}), where SQLite can lose records. "
                    "Name a .db path on a local disk, or a postgresql:// URL"
                )
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Only a new file is opened here: closing any descriptor drops this process's locks.
            with suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)
        elif not self._path.exists():
            raise self.failure("there is no such file", NoJournal)
        wal = Path(f"{self._path}-wal")
        # An archive in a read-only folder has no writer, and no room for WAL's shared memory.
        is_archive = not (self.creates or os.access(self._path.parent, os.W_OK) or wal.exists())
        connection = sqlite3.connect(
            self._path.as_uri() + "?immutable=1" * is_archive,
            uri=True,
            # `run` does the long wait, during which other threads and Ctrl-C get their turn.
            timeout=0.05,
            isolation_level=None,
            check_same_thread=False,
        )
        self._handles.open.append(connection)
        try:
            self._hold_shared_lock()
            if self._prepare(connection) == "wal":
                self._opened = self._path.stat()
                self._wal = OpenFile(wal, os.O_RDWR if os.access(wal, os.W_OK) else os.O_RDONLY)
                self._hold_shared_lock()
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
            f"journal_size_limit = {WAL_BYTES}",
        ):
            execute(f"PRAGMA {setting}")
        [(mode,)] = execute("PRAGMA journal_mode" + " = WAL" * self.creates)
        with connection:
            if self.creates and not list(execute(self.has_table, ("kyvvu_schema",))):
                execute("BEGIN IMMEDIATE")
            self.check_schema(execute)
        return str(mode)

    def _hold_shared_lock(self) -> None:
        """SQLite's own lock goes when any code in this process closes the file, as a tool that
        searches its folder does, or another client. The next process to leave would then delete
        the log in use. It is taken before the log is opened, but would bar a change to WAL."""
        if sys.platform == "linux":
            import fcntl

            if len(opened := self._handles.open) == 1:
                opened.append(self._path.open("rb", buffering=0))
            lock = struct.pack("hhqqi", fcntl.F_RDLCK, os.SEEK_SET, *_SHARED_LOCK_BYTES, 0)
            if os.pread(opened[1].fileno(), 1, 18) == _WAL_FORMAT:
                with suppress(OSError):  # Some sandboxes lack such locks.
                    fcntl.fcntl(opened[1], fcntl.F_OFD_SETLK, lock)


def _file_system(path: Path) -> str | None:
    """The type of the innermost mount that holds `path`, where Linux lists them."""
    mounts = _MOUNTS.read_text(errors="replace").splitlines() if _MOUNTS.exists() else []
    systems = {place: system for _, place, system, *_ in (each.split(" ") for each in mounts)}
    places = (str(each).replace(" ", r"\040") for each in path.parents)
    return next((systems[place] for place in places if place in systems), None)
