"""Tables kept beside the journal's own, and finding a place in a task's chain."""

from __future__ import annotations

from collections.abc import Sequence

from kyvvu_core.journal.chain import Chain, Head
from kyvvu_core.journal.database import Database, Execute

LENGTH = "coalesce((SELECT max(position) FROM kyvvu_records WHERE task = t.number), 0)"
"""How many records the task `t` has."""
_CREATION_LOCK = int.from_bytes(b"kyvvu+", "big")
_IN_SQLITE = "SELECT 1 FROM sqlite_master WHERE name = ?"
_IN_POSTGRES = """SELECT 1 FROM pg_tables
    WHERE tablename = ? AND schemaname = ANY (current_schemas(false))"""


def ensure_tables(database: Database, part: str, version: int, schema: Sequence[str]) -> None:
    """Create the tables of `part`, which has a version of its own, or refuse a newer one."""
    marker = f"kyvvu_{part}_schema"
    exists = _IN_POSTGRES if database.is_remote else _IN_SQLITE

    def create(execute: Execute) -> None:
        if database.is_remote:
            execute("SELECT pg_advisory_xact_lock(?)", (_CREATION_LOCK,))
        if not list(execute(exists, (marker,))):
            execute(f"CREATE TABLE {marker} (version INTEGER NOT NULL)", ())
            execute(f"INSERT INTO {marker} VALUES (?)", (version,))
            for statement in schema:
                execute(statement.format(**database.types), ())

    if not database.rows(exists, marker):
        database.run(create, atomic=True)
    [(found,)] = database.rows(f"SELECT max(version) FROM {marker}")
    if found != version:
        raise database.failure(
            f"its {part} tables have version {found}, and this Kyvvu reads only up to {version}. "
            "They were written by a newer one, so upgrade Kyvvu"
        )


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
