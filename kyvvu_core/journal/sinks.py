"""Line sinks: one JSON line for each finished or blocked step, written at once."""

from __future__ import annotations

import json
import os
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from pathlib import Path

import orjson

from kyvvu_core.journal.disk import OpenFile, has_moved, unsynced
from kyvvu_core.loading.settings import absolute_path
from kyvvu_core.process import Lock, forks
from kyvvu_core.vocabulary.errors import JournalError, KyvvuConfigError
from kyvvu_core.vocabulary.values import JsonObject

LOOK_SECONDS = 0.001
"""How often a file is checked for rotation, after which the old one may be compressed at once."""


def ascii_line(value: JsonObject) -> bytes:
    """JSON that no terminal obeys and no console encoding refuses."""
    line = orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)
    return line if line.isascii() else f"{json.dumps(value, separators=(',', ':'))}\n".encode()


class Sink(ABC):
    """A line that cannot be written waits in `backlog`, and no step runs until it is."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        """What was waiting is the parent's to write."""
        self.backlog: deque[bytes] = deque()
        self._lock, self._is_draining = Lock(reentrant=True), False

    def add(self, record: JsonObject) -> None:
        self.backlog.append(self.encode(record))

    def drain(self) -> None:
        with self._lock:
            if self._is_draining:
                return  # A finaliser ended a task in the middle of the loop, which writes its line.
            try:
                self._is_draining = True
                while self.backlog:
                    line = self.backlog[0]
                    written = self.write(line)
                    if written == len(line):
                        self.backlog.popleft()
                    else:
                        self.backlog[0] = line[written:]
            except (OSError, ValueError) as error:
                raise JournalError(
                    f"Cannot write to log_location {self.location!r}: {error}. "
                    "No step runs until the record is written."
                ) from error
            finally:
                self._is_draining = False

    @abstractmethod
    def encode(self, record: JsonObject) -> bytes: ...

    @abstractmethod
    def write(self, line: bytes) -> int: ...


class StdoutSink(Sink):
    def encode(self, record: JsonObject) -> bytes:
        return ascii_line(record)

    def write(self, line: bytes) -> int:
        sys.stdout.write(line.decode())
        sys.stdout.flush()
        return len(line)


class FileSink(Sink):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        path, self._next_look = Path(absolute_path(location)), 0.0
        try:
            self._file = _appending_to(path)
            if path.is_file() and self._file.opened.st_size and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    file.seek(-1, os.SEEK_END)
                    if file.read(1) != b"\n":
                        self.backlog.append(b"\n")  # A full disk tore the last line.
        except OSError as error:
            raise KyvvuConfigError(f"Cannot open log_location {location!r}: {error}") from error

    def encode(self, record: JsonObject) -> bytes:
        return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)

    def write(self, line: bytes) -> int:
        file = self._file
        if (now := time.monotonic()) >= self._next_look:
            file.check_synced()
            if has_moved(file.path, file.opened):
                file = self._file = _appending_to(file.path)
            self._next_look = now + LOOK_SECONDS
        written = os.write(file.descriptor, line)
        if file not in unsynced:
            file.sync_soon()
        return written


def _appending_to(path: Path) -> OpenFile:
    path.parent.mkdir(parents=True, exist_ok=True)
    return OpenFile(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
