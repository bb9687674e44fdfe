"""Files that reach the disk shortly after each write, with no step waiting for it."""

from __future__ import annotations

import _thread
import atexit
import os
import stat
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from kyvvu_core.process import forks

SYNC_SECONDS = 0.1
_unsynced: set[OpenFile] = set()


class OpenFile:
    check_seconds = 0.001
    """How often a busy file's path is checked. A rotated file may be compressed at once."""

    def __init__(self, path: Path, flags: int) -> None:
        self.path = path
        self.descriptor = os.open(path, flags | getattr(os, "O_BINARY", 0), 0o600)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.watched = {path: os.fstat(self.descriptor)}
        """The file that each of these paths must still lead to."""
        self._next_check = 0.0
        self._sync_error: OSError | None = None

    def has_moved(self) -> bool:
        """Writes to a file that was deleted or replaced succeed, and nobody ever reads them.

        If the last sync failed, this raises its error, once.
        """
        if error := self._sync_error:
            self._sync_error = None
            raise error
        if (now := time.monotonic()) >= self._next_check:
            for path, opened in self.watched.items():
                try:
                    if not os.path.samestat(os.stat(path), opened):
                        return True
                except FileNotFoundError:
                    return True
            self._next_check = now + self.check_seconds
        return False

    def sync_soon(self) -> bool:
        """False if it is waiting for a sync already, as in a burst of steps."""
        if self in _unsynced:
            return False
        _unsynced.add(self)
        _syncer.wake()
        return True

    def sync(self) -> None:
        try:
            if stat.S_ISREG(self.watched[self.path].st_mode):
                os.fsync(self.descriptor)
        except OSError as error:
            self._sync_error = error


class _Syncer:
    """Syncs the files in a thread, and once more at exit."""

    def __init__(self) -> None:
        self.after_fork()
        forks.watch(self)
        atexit.register(self._at_exit)

    def after_fork(self) -> None:
        _unsynced.clear()
        self._due: threading.Lock | None = None
        self._syncing, self._is_exiting = threading.RLock(), False

    def wake(self) -> None:
        if not self._due:
            # Made with its thread, so that both are gevent's or neither is. An Event would
            # deadlock if a finaliser ended a task in the middle of setting it.
            due = threading.Lock()
            with suppress(RuntimeError):  # Python starts no thread while it shuts down.
                # From Python 3.13, gevent's fork trips over a `Thread` from before its patch.
                _thread.start_new_thread(self._run, (due,))
                self._due = due
        if self._is_exiting or not self._due:
            return self._sync()
        with suppress(RuntimeError):  # It is due already.
            self._due.release()

    def _run(self, due: threading.Lock) -> None:
        while due.acquire():
            time.sleep(SYNC_SECONDS)
            self._sync()

    def _sync(self) -> None:
        with self._syncing:
            for file in list(_unsynced):
                # Before the sync, so that a write during it asks for another.
                _unsynced.discard(file)
                file.sync()

    def _at_exit(self) -> None:
        self._is_exiting = True
        self._sync()


_syncer = _Syncer()
