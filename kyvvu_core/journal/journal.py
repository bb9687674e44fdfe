"""One store and any number of sinks, chosen by `log_location`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from kyvvu_core.errors import JournalError, KyvvuConfigError
from kyvvu_core.journal.memory import MemoryLog
from kyvvu_core.journal.record import log_record
from kyvvu_core.journal.sinks import FileSink, Sink, StdoutSink
from kyvvu_core.step import Step
from kyvvu_core.values import JsonObject


class Journal:
    def __init__(self, locations: Sequence[str], full: bool) -> None:
        self.full = full
        self.sinks: list[Sink] = [
            StdoutSink(location) if location == "stdout" else FileSink(location)
            for location in _sink_locations(locations)
        ]

    @staticmethod
    def inspect(locations: Sequence[str] | None) -> str:
        """Say where records would go, creating nothing. Raises if they could not."""
        sinks = _sink_locations(locations or ())
        for location in sinks:
            path = Path(location).expanduser().absolute()
            nearest = next(each for each in (path, *path.parents) if each.exists())
            usable = nearest.is_dir() != (nearest == path) and os.access(nearest, os.W_OK)
            if location != "stdout" and not usable:
                raise KyvvuConfigError(f"Cannot write to log_location {location!r}")
        return ", ".join(["memory", *sinks])

    def open(self) -> MemoryLog:
        return MemoryLog(self.full)

    def record(self, agent_id: str, task_id: str, step: Step) -> JsonObject:
        return log_record(agent_id, task_id, step, self.full)

    def publish(self, record: JsonObject) -> None:
        """Queue a record on every sink. `flush` writes it."""
        for sink in self.sinks:
            sink.add(record)

    def flush(self) -> None:
        """Raises `JournalError` if a sink still holds a line that it cannot write."""
        failure = None
        for sink in self.sinks:
            try:
                if sink.backlog:
                    sink.drain()
            except JournalError as error:
                failure = error
        if failure:
            raise failure


def _sink_locations(locations: Sequence[str]) -> list[str]:
    sinks = [location for location in dict.fromkeys(locations) if location != "none"]
    for location in sinks:
        if location != "stdout" and ("://" in location or not location.endswith(".jsonl")):
            shown = location.partition("://")[0] + "://..." * ("://" in location)
            raise KyvvuConfigError(
                f"log_location {shown!r} is not one of: none, stdout, a path ending in .jsonl"
            )
    return sinks
