"""Line sinks: one JSON line for each finished or blocked step, written at once."""

from __future__ import annotations

import json
import os
import sys
from abc import ABC, abstractmethod
from collections import deque
from pathlib import Path

import orjson

from kyvvu_core.journal.disk import OpenFile
from kyvvu_core.loading.settings import absolute_path
from kyvvu_core.process import Lock, forks
from kyvvu_core.vocabulary.errors import JournalError, KyvvuConfigError
from kyvvu_core.vocabulary.values import JsonObject


def ascii_line(value: JsonObject) -> bytes:
    """JSON that no terminal obeys and no console encoding refuses."""
    line = orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)
    return line if line.isascii() else f"{json.dumps(value, separators=(',', ':'))}\n".encode()


class Sink(ABC):
    """A line that cannot be written waits in `backlog`, and no step runs until it is."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.backlog: deque[bytes] = deque()
        self._lock, self._is_draining = Lock(reentrant=True), False
        forks.watch(self)

    def after_fork(self) -> None:
        """What was waiting is the parent's to write."""
        self.backlog, self._is_draining = deque(), False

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
    def add(self, record: JsonObject) -> None:
        """Put its line in the `backlog`."""

    @abstractmethod
    def write(self, line: bytes) -> int:
        """Gives the number of bytes that were written."""


class StdoutSink(Sink):
    def add(self, record: JsonObject) -> None:
        self.backlog.append(ascii_line(record))

    def write(self, line: bytes) -> int:
        sys.stdout.write(line.decode())
        sys.stdout.flush()
        return len(line)


class FileSink(Sink):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        path = Path(absolute_path(location))
        try:
            self._file = _appending_to(path)
            if path.is_file() and path.stat().st_size and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    file.seek(-1, os.SEEK_END)
                    if file.read(1) != b"\n":
                        self.backlog.append(b"\n")  # A full disk tore the last line.
        except OSError as error:
            raise KyvvuConfigError(f"Cannot open log_location {location!r}: {error}") from error

    def add(self, record: JsonObject) -> None:
        self.backlog.append(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))

    def write(self, line: bytes) -> int:
        if self._file.has_moved():
            self._file = _appending_to(self._file.path)
        written = os.write(self._file.descriptor, line)
        self._file.sync_soon()
        return written


def _appending_to(path: Path) -> OpenFile:
    path.parent.mkdir(parents=True, exist_ok=True)
    return OpenFile(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
