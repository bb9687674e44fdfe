"""Guards SQLite's files against what would lose records without an error."""

from __future__ import annotations

import os
import sqlite3
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from kyvvu_core.journal.disk import OpenFile

WAL_BYTES = 16 * 2**20
_MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "fuse.sshfs")
_SHARED_LOCK_BYTES = (2**30 + 2, 510)
_WAL_FORMAT = b"\2"
"""The 19th byte of the file."""
_never_closed: list[BinaryIO] = []


class WriteAheadLog(OpenFile):
    check_seconds = 0.02

    def __init__(self, database: Path) -> None:
        path = Path(f"{database}-wal")
        super().__init__(path, os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY)
        self.watched[database] = database.stat()
        self._checkpoint_past = WAL_BYTES

    def checkpoint_if_full(self, connection: sqlite3.Connection) -> None:
        """SQLite's own checkpoints let writers go on. The log then grows for as long as they
        overlap, and before SQLite 3.51.3 a race between the two can lose a commit."""
        size = os.fstat(self.descriptor).st_size
        # Another process may have emptied it meanwhile.
        self._checkpoint_past = min(self._checkpoint_past, size + WAL_BYTES)
        if size > self._checkpoint_past:
            # If a long reader is in the way, writers must not wait for it again and again.
            self._checkpoint_past = size + WAL_BYTES
            with suppress(sqlite3.Error):  # The write before it is stored all the same.
                [(was_busy, *_)] = connection.execute("PRAGMA wal_checkpoint(RESTART)")
                if not was_busy:
                    self._checkpoint_past = WAL_BYTES


def hold_shared_lock(path: Path, handles: list[Any]) -> None:
    """SQLite's own lock goes when any code in this process closes the file, as a tool that
    searches its folder does, or another client. The next process to leave would then delete the
    log in use. A database that is not in WAL yet is left alone, as the lock would bar the change.

    `handles` has the connection, and gets the file that holds our lock.
    """
    if sys.platform not in ("linux", "darwin") or _never_closed:
        return
    if len(handles) == 1:
        handles.append(path.open("rb", buffering=0))
    if os.pread(handles[1].fileno(), 1, 18) == _WAL_FORMAT:
        try:
            _lock_until_closed(handles[1])
        except BlockingIOError:
            pass  # Another process is removing the log. We come back once it is open again.
        except OSError:
            # Some sandboxes lack such locks. Closing the file would drop another client's.
            _never_closed.append(handles.pop())


def _lock_until_closed(file: BinaryIO) -> None:
    import fcntl

    if sys.platform == "darwin":  # Python may have no name for F_OFD_SETLK there.
        fcntl.fcntl(file, 90, struct.pack("qqihh", *_SHARED_LOCK_BYTES, 0, fcntl.F_RDLCK, 0))
    else:
        lock = struct.pack("hhqqi", fcntl.F_RDLCK, os.SEEK_SET, *_SHARED_LOCK_BYTES, 0)
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, lock)


def create_private_file(path: Path) -> None:
    """Make the database's file if there is none. A network file system is refused."""
    if (system := _file_system(path)) in _NETWORK_FILE_SYSTEMS:
        raise OSError(
            f"it is on a network file system ({system}), where SQLite can lose records. "
            "Name a .db path on a local disk, or a postgresql:// URL"
        )
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Only a new file is opened here: closing any descriptor drops this process's locks.
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)


def _file_system(path: Path) -> str | None:
    """The type of the innermost mount that holds `path`, where Linux lists them."""
    mounts = _MOUNTS.read_text(errors="replace").splitlines() if _MOUNTS.exists() else []
    systems = {place: system for _, place, system, *_ in (each.split(" ") for each in mounts)}
    places = (str(each).replace(" ", r"\040") for each in path.parents)
    return next((systems[place] for place in places if place in systems), None)
