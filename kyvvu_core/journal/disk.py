"""Files that reach the disk shortly after each write, with no step waiting for it."""

from __future__ import annotations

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
unsynced: set[OpenFile] = set()
"""A writer looks after its file only when it is not in here, so a burst of steps pays once."""


class OpenFile:
    def __init__(self, path: Path, flags: int) -> None:
        self.path = path
        self.descriptor = os.open(path, flags | getattr(os, "O_BINARY", 0), 0o600)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.opened = os.fstat(self.descriptor)
        self._failure: OSError | None = None

    def sync_soon(self) -> None:
        unsynced.add(self)
        _syncer.wake()

    def sync(self) -> None:
        try:
            if stat.S_ISREG(self.opened.st_mode):
                os.fsync(self.descriptor)
        except OSError as error:
            self._failure = error

    def check_synced(self) -> None:
        """Raises the error of the last sync, once."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure


def has_moved(path: Path, opened: os.stat_result) -> bool:
    """Writes to a file that was deleted or replaced succeed, and nobody ever reads them."""
    try:
        return not os.path.samestat(os.stat(path), opened)
    except FileNotFoundError:
        return True


class _Syncer:
    def __init__(self) -> None:
        self.after_fork()
        forks.watch(self)
        atexit.register(self._at_exit)

    def after_fork(self) -> None:
        unsynced.clear()
        self._due: threading.Lock | None = None
        self._syncing, self._is_exiting = threading.RLock(), False

    def wake(self) -> None:
        if not self._due:
            # Made with its thread, so that both are gevent's or neither is. An Event would
            # deadlock if a finaliser ended a task in the middle of setting it.
            due = threading.Lock()
            with suppress(RuntimeError):  # Python starts no thread while it shuts down.
                threading.Thread(None, self._run, "kyvvu-sync", (due,), daemon=True).start()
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
            for file in list(unsynced):
                # Before the sync, so that a write during it asks for another.
                unsynced.discard(file)
                file.sync()

    def _at_exit(self) -> None:
        self._is_exiting = True
        self._sync()


_syncer = _Syncer()
