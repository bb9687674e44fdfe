"""What the two SQL databases share: the schema, transactions, and errors in the user's words."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

from kyvvu_core.process.waiting import WouldWait, must_not_wait
from kyvvu_core.vocabulary.errors import JournalError, NoJournal

LOCK_SECONDS = 10
_BATCH = 500
_SCHEMA_LOCK = int.from_bytes(b"kyvvu", "big")
ResultT = TypeVar("ResultT")
Execute = Callable[[str, Sequence[Any]], Any]
"""Runs one statement, with `?` for each value, and gives a cursor."""

# A step writes to one tree only, which is what keeps it cheap. So a task's row changes only when
# it ends or is pruned, and all else about it is read from its last record.
_SCHEMA = (
    """CREATE TABLE kyvvu_tasks (
        number {serial} PRIMARY KEY,
        agent_id TEXT NOT NULL,
        task_id TEXT NOT NULL,
        open_key TEXT,
        started DOUBLE PRECISION NOT NULL,
        ended_by TEXT,
        pruned_length BIGINT,
        pruned_head {bytes},
        UNIQUE (task_id, agent_id))""",
    "CREATE UNIQUE INDEX kyvvu_keys ON kyvvu_tasks (agent_id, open_key) WHERE open_key IS NOT NULL",
    """CREATE TABLE kyvvu_records (
        task BIGINT NOT NULL,
        position BIGINT NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        steps BIGINT NOT NULL,
        action TEXT,
        hash {bytes} NOT NULL,
        body {bytes} NOT NULL,
        PRIMARY KEY (task, position)){clustered}""",
    "CREATE INDEX kyvvu_findings ON kyvvu_records (task, action, at) WHERE action IS NOT NULL",
)


class Database(ABC):
    is_remote = False
    types: dict[str, str]
    has_table: str
    """A query that finds a table by its name."""
    body_contains: str
    """A test for bytes in a record's `body`."""
    errors: tuple[type[Exception], ...]
    retry_pause: float
    """Seconds between tries."""

    def __init__(self, shown: str, create: bool) -> None:
        self.shown = shown
        """The location, without any password."""
        self.creates = create

    @abstractmethod
    def attempt(self, work: Callable[[Execute], ResultT], atomic: bool) -> ResultT:
        """Run `work` once, on a connection of its own."""

    @abstractmethod
    def retry_seconds(self, error: Exception) -> float:
        """For how many seconds it is worth trying again."""

    def run(self, work: Callable[[Execute], ResultT], atomic: bool = False) -> ResultT:
        """Run `work`, in one transaction if `atomic`. It must be safe to run twice."""
        first_failure = pause = 0.0
        while True:
            try:
                return self.attempt(work, atomic)
            except self.errors as error:
                first_failure = first_failure or time.monotonic()
                if time.monotonic() - first_failure >= self.retry_seconds(error):
                    raise self.failure(" ".join(str(error).split())) from None
                if must_not_wait.get():
                    raise WouldWait from None
            time.sleep(pause)
            pause = self.retry_pause

    def rows(self, sql: str, *values: Any) -> list[tuple[Any, ...]]:
        return self.run(lambda execute: list(execute(sql, values)))

    def change(self, sql: str, *values: Any) -> int:
        """Run one statement, and say how many rows it changed."""
        return int(self.run(lambda execute: execute(sql, values).rowcount))

    def stream(self, sql: str, *values: Any, after: Any) -> Iterator[tuple[Any, ...]]:
        """Read in batches, so that no transaction stays open. `sql` is ordered by its first
        column, and its last `?` is the value of that column after which to go on."""
        while True:
            rows = self.rows(f"{sql} LIMIT {_BATCH}", *values, after)
            yield from rows
            if len(rows) < _BATCH:
                return
            after = rows[-1][0]

    def failure(self, cause: str, sort: type[JournalError] = JournalError) -> JournalError:
        return sort(
            f"Cannot use the journal at {self.shown}: {cause}. "
            "It is set by log_location, or KV_LOG_LOCATION."
        )

    def check_schema(self, execute: Execute) -> None:
        """Make the journal's own tables, if this is a new database that may be written."""
        if not self.creates and not self._version(execute, "kyvvu_schema"):
            raise self.failure("it holds no journal", NoJournal)
        self._upgrade(execute, "kyvvu_schema", "its schema version is", [_SCHEMA])

    def ensure_tables(self, part: str, versions: Sequence[Sequence[str]]) -> None:
        """Bring the tables of `part` up to date, by the statements that each version adds."""
        marker, prefix = f"kyvvu_{part}_schema", f"its {part} tables have version"
        if self.run(lambda execute: self._version(execute, marker)) != len(versions):
            self.run(lambda execute: self._upgrade(execute, marker, prefix, versions), atomic=True)

    def _version(self, execute: Execute, marker: str) -> int:
        if not list(execute(self.has_table, (marker,))):
            return 0
        return int(execute(f"SELECT max(version) FROM {marker}", ()).fetchone()[0])

    def _upgrade(
        self, execute: Execute, marker: str, prefix: str, versions: Sequence[Sequence[str]]
    ) -> None:
        """Inside a transaction. In SQLite, that must already exclude other writers."""
        if self.is_remote and self._version(execute, marker) < len(versions):
            execute("SELECT pg_advisory_xact_lock(?)", (_SCHEMA_LOCK,))
        if (found := self._version(execute, marker)) > len(versions):
            raise self.failure(
                f"{prefix} {found}, and this Kyvvu reads only up to {len(versions)}. "
                "A newer one wrote it, so upgrade Kyvvu"
            )
        if found < len(versions):
            execute(f"CREATE TABLE IF NOT EXISTS {marker} (version INTEGER NOT NULL)", ())
            execute(f"INSERT INTO {marker} VALUES (?)", (len(versions),))
            for statement in chain.from_iterable(versions[found:]):
                execute(statement.format(**self.types), ())
