"""One store and any number of sinks."""

from __future__ import annotations

import logging
from contextlib import suppress

from kyvvu_core.journal.entry import decision_entry, outcome_part
from kyvvu_core.journal.handle import StepHandle
from kyvvu_core.journal.ledger import Ledger
from kyvvu_core.journal.locations import Locations
from kyvvu_core.journal.memory import MemoryStore
from kyvvu_core.journal.record import log_record
from kyvvu_core.journal.sinks import FileSink, Sink, StdoutSink
from kyvvu_core.journal.sql import SqlStore
from kyvvu_core.journal.stops import Stops, StoredStops
from kyvvu_core.journal.store import Store
from kyvvu_core.vocabulary.errors import JournalError, KyvvuConfigError
from kyvvu_core.vocabulary.values import JsonObject

logger = logging.getLogger("kyvvu")


class Journal:
    fleet_ledger: Ledger | None = None
    """If there is one, it holds the limits that reach beyond a task, in place of the store's."""

    def __init__(
        self,
        locations: Locations,
        full: bool = False,
        full_sync: bool = False,
        memory_key: object = None,
    ) -> None:
        self.full, self.memory_key = full, memory_key
        self.store: Store = MemoryStore(full)
        if locations.store:
            database = locations.database(create=True, full_sync=full_sync)
            self.store = SqlStore(database, full, memory_key)
            # A path that was named is a setting, and is checked now. A server may be back later.
            if not locations.is_default and not database.is_remote:
                try:
                    database.rows("SELECT 1")
                except JournalError as error:
                    raise KyvvuConfigError(str(error)) from None
        self.sinks: list[Sink] = [
            StdoutSink(sink) if sink == "stdout" else FileSink(sink) for sink in locations.sinks
        ]
        self.stops = StoredStops(database, self.sinks) if locations.store else Stops(self.sinks)

    def check_memory_key(self, is_needed: bool) -> None:
        """Raises `KyvvuConfigError` if this process needs the key of task memory, and lacks it."""
        if not isinstance(self.store, SqlStore):
            return
        try:
            # A database that is down may be back later. No step runs until the key is checked.
            with suppress(JournalError):
                self.store.memory.key()
        except KyvvuConfigError as error:
            if is_needed:
                raise
            logger.warning("kyvvu: policies in shadow mode go without stored memory. %s", error)

    def record(self, agent_id: str, task_id: str, handle: StepHandle) -> JsonObject:
        decision = handle.entry or decision_entry(handle, self.full)
        if "outcome" not in decision:
            decision["outcome"] = outcome_part(handle, self.full)
        return log_record(agent_id, task_id, decision)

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
