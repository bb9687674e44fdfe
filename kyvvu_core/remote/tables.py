"""Tables kept beside the journal's own, and finding a place in a task's chain."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from kyvvu_core.journal.chain import Chain, Head
from kyvvu_core.journal.database import Database, Execute

LENGTH = "coalesce((SELECT max(position) FROM kyvvu_records WHERE task = t.number), 0)"
"""How many records the task `t` has."""
_CREATION_LOCK = int.from_bytes(b"kyvvu+", "big")
_IN_SQLITE = "SELECT 1 FROM sqlite_master WHERE name = ?"
_IN_POSTGRES = """SELECT 1 FROM pg_tables
    WHERE tablename = ? AND schemaname = ANY (current_schemas(false))"""


def ensure_tables(database: Database, part: str, versions: Sequence[Sequence[str]]) -> None:
    """Bring the tables of `part` up to date, by the statements that each version adds."""
    marker = f"kyvvu_{part}_schema"

    def version(execute: Execute) -> int:
        if not list(execute(_IN_POSTGRES if database.is_remote else _IN_SQLITE, (marker,))):
            return 0
        return int(execute(f"SELECT max(version) FROM {marker}", ()).fetchone()[0])

    def upgrade(execute: Execute) -> None:
        if database.is_remote:
            execute("SELECT pg_advisory_xact_lock(?)", (_CREATION_LOCK,))
        missing = versions[version(execute) :]
        execute(f"CREATE TABLE IF NOT EXISTS {marker} (version INTEGER NOT NULL)", ())
        execute(f"INSERT INTO {marker} VALUES (?)", (len(versions),))
        for statement in itertools.chain.from_iterable(missing):
            execute(statement.format(**database.types), ())

    if (found := database.run(version)) < len(versions):
        database.run(upgrade, atomic=True)
    elif found > len(versions):
        raise database.failure(
            f"its {part} tables have version {found}, and this Kyvvu reads only up to "
            f"{len(versions)}. They were written by a newer one, so upgrade Kyvvu"
        )


def change(database: Database, sql: str, *values: object) -> int:
    """Run one statement, and say how many rows it changed."""
    return int(database.run(lambda execute: execute(sql, values).rowcount))


def head_at(chain: Chain, position: int) -> Head:
    """The chain as it ended after that many records. Its origin, if it has no such record."""
    found = "SELECT position, hash, steps, at FROM kyvvu_records WHERE task = ? AND position = ?"
    rows = chain.database.rows(found, chain.number, position) if position else []
    return Head(*rows[0]) if rows else chain.origin


def head_before(chain: Chain, seq: int, length: int) -> Head:
    """The chain as it ended just before step `seq` began."""
    low, high = 0, length
    while low < high:
        middle = (low + high + 1) // 2
        if head_at(chain, middle).steps < seq:
            low = middle
        else:
            high = middle - 1
    return head_at(chain, low)
