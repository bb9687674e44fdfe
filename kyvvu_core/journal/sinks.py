"""Line sinks: one JSON line for each finished or blocked step, written at once."""

from __future__ import annotations

import json
import os
import sys
import threading
import weakref
from collections import deque
from pathlib import Path

import orjson

import kyvvu_core.forks as forks
from kyvvu_core.errors import JournalError, KyvvuConfigError
from kyvvu_core.values import JsonObject


def ascii_line(value: JsonObject) -> bytes:
    """JSON that no terminal obeys and no console encoding refuses."""
    line = orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE)
    return line if line.isascii() else f"{json.dumps(value, separators=(',', ':'))}\n".encode()


class Sink:
    """A line that cannot be written waits in `backlog`, and no step runs until it is."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.backlog: deque[bytes] = deque()
        self._lock = threading.Lock()
        forks.watch(self)

    def after_fork(self) -> None:
        """What was waiting is the parent's to write."""
        self.backlog, self._lock = deque(), threading.Lock()

    def add(self, record: JsonObject) -> None:
        self.backlog.append(self.encode(record))

    def drain(self) -> None:
        with self._lock:
            try:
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

    def encode(self, record: JsonObject) -> bytes:
        raise NotImplementedError

    def write(self, line: bytes) -> int:
        raise NotImplementedError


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
        path = Path(os.path.expanduser(location))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
            self._descriptor = os.open(path, flags, 0o600)
            if path.is_file() and path.stat().st_size and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    file.seek(-1, os.SEEK_END)
                    if file.read(1) != b"\n":
                        self.backlog.append(b"\n")  # A full disk tore the last line.
        except OSError as error:
            raise KyvvuConfigError(f"Cannot open log_location {location!r}: {error}") from error
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def encode(self, record: JsonObject) -> bytes:
        return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)

    def write(self, line: bytes) -> int:
        return os.write(self._descriptor, line)
