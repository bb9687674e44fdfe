"""The ledger in either SQL database. Its tables lie outside the chain, and outlive pruning."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property, partial
from typing import NamedTuple

import orjson

from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.journal.ledger import (
    Claimant,
    JudgeAgain,
    answer,
    check_unchanged,
    count_id,
    first_second_when,
    mark_unreachable,
    salt_and_mark,
    window_start,
)
from kyvvu_core.vocabulary.claims import EXACT, ZERO, Claim, Terms

_RECEIPT_SECONDS = 3600
_REMOVED_AT_ONCE = 200
_WINDOWS_REMEMBERED = 10_000
# Amounts are text, since SQLite has no exact decimals.
_VERSIONS = [
    [
        """CREATE TABLE kyvvu_counts (
            id TEXT PRIMARY KEY,
            terms TEXT NOT NULL,
            agent_id TEXT NOT NULL,
            task_id TEXT NOT NULL,
            last_task_id TEXT NOT NULL,
            last_at DOUBLE PRECISION NOT NULL,
            total TEXT NOT NULL,
            expires BIGINT){clustered}""",
        "CREATE INDEX kyvvu_expiring ON kyvvu_counts (expires) WHERE expires IS NOT NULL",
        "CREATE INDEX kyvvu_task_counts ON kyvvu_counts (task_id) WHERE task_id <> ''",
        """CREATE TABLE kyvvu_claims (
            count_id TEXT NOT NULL,
            at DOUBLE PRECISION NOT NULL,
            total_before TEXT NOT NULL,
            PRIMARY KEY (count_id, at)){clustered}""",
        "CREATE TABLE kyvvu_receipts (claim_id TEXT PRIMARY KEY, at DOUBLE PRECISION NOT NULL)",
        "CREATE INDEX kyvvu_old_receipts ON kyvvu_receipts (at)",
        "CREATE TABLE kyvvu_ledger_salt (id INTEGER PRIMARY KEY, salt {bytes} NOT NULL)",
        # Each limit's window as it is now. A count knows only that of its last claim.
        "CREATE TABLE kyvvu_windows (mark TEXT PRIMARY KEY, seconds BIGINT)",
    ]
]
_SALT = "SELECT salt FROM kyvvu_ledger_salt"
_NEW_SALT = "INSERT INTO kyvvu_ledger_salt VALUES (1, ?) ON CONFLICT DO NOTHING"
_STANDING = """SELECT total, last_at, (SELECT total_before FROM kyvvu_claims
    WHERE count_id = ? AND at > ? ORDER BY at LIMIT 1) FROM kyvvu_counts WHERE id = ?"""
_LOCK = """INSERT INTO kyvvu_counts VALUES (?, ?, ?, ?, ?, ?, '0', NULL) ON CONFLICT (id)
    DO UPDATE SET terms = excluded.terms, last_task_id = excluded.last_task_id"""
_UPDATE = "UPDATE kyvvu_counts SET total = ?, last_at = ?, expires = ? WHERE id = ?"
# Claims of the same instant share a row.
_NOTE = "INSERT INTO kyvvu_claims VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_DROP_CLAIMS = "DELETE FROM kyvvu_claims WHERE count_id = ? AND at <= ?"
_RECEIPT = "INSERT INTO kyvvu_receipts VALUES (?, ?) ON CONFLICT DO NOTHING"
_WINDOW = "SELECT seconds FROM kyvvu_windows WHERE mark = ?"
_NEW_WINDOW = """INSERT INTO kyvvu_windows VALUES (?, ?)
    ON CONFLICT (mark) DO UPDATE SET seconds = excluded.seconds"""
_OF_TASK = "FROM kyvvu_counts WHERE task_id <> '' AND task_id = ? AND agent_id = ?"
_COUNTS = """SELECT id, terms, agent_id, task_id, last_task_id, last_at FROM kyvvu_counts
    WHERE id > ? ORDER BY id"""


class Count(NamedTuple):
    """One count as it stands, for a person to read."""

    id: str
    terms: Terms
    """As they were at its last claim."""
    agent_id: str
    task_id: str
    """Its owners. Empty text stands for all."""
    last_task_id: str
    last_at: float
    used: Decimal
    frees_at: float | None
    """When the oldest claim leaves the window."""


class SqlLedger:
    """No table is made until it is used."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._has_tables = False
        self._swept_at = -math.inf
        self._windows: dict[str, int | None] = {}

    @cached_property
    def _salt(self) -> bytes:
        self.prepare()
        if not self._database.rows(_SALT):
            self._database.change(_NEW_SALT, os.urandom(16))
        return bytes(self._database.rows(_SALT)[0][0])

    def prepare(self) -> None:
        """Make its tables, if the database does not have them yet."""
        if not self._has_tables:
            self._database.ensure_tables("ledger", _VERSIONS)
            self._has_tables = True

    def note_windows(self, limits: Iterable[Terms], agent_id: str) -> None:
        """Keep earlier claims for these windows, even if they were made under shorter ones."""
        for terms in limits:
            mark = _window_mark(terms, agent_id)
            if self._windows.get(mark, 0) != terms.window:
                self.prepare()
                self._database.change(_NEW_WINDOW, mark, terms.window)
                if len(self._windows) >= _WINDOWS_REMEMBERED:
                    self._windows.clear()
                self._windows[mark] = terms.window

    def read(self, claims: Sequence[Claim], by: Claimant) -> None:
        for claim in claims:
            answer(claim, by, self._salt, self.used_after)

    def add(self, claims: Sequence[Claim], by: Claimant, claim_id: str) -> None:
        def add_once(execute: Execute) -> None:
            if not claim_id or execute(_RECEIPT, (claim_id, by.at)).rowcount:
                self._add_all(execute, claims, by)

        self.prepare()
        self._database.run(add_once, atomic=True)

    def is_own(self, claim: Claim, by: Claimant) -> bool:
        """Whether its `count` is one of its limit, and one that this claimant uses."""
        owner = claim.terms.owner(by.agent_id, by.task_id)
        return claim.count.endswith(salt_and_mark(self._salt, claim.terms.name, owner)[1])

    def add_inside(self, execute: Execute, claims: Sequence[Claim], by: Claimant) -> None:
        """`add`, as a part of the transaction that stores a step's record."""
        try:
            self._add_all(execute, claims, by)
        except self._database.errors as error:
            if self._database.retry_seconds(error):
                raise
            # The record may still be stored, and a limit that only warns must not stop its step.
            mark_unreachable(claims, error)
            raise JudgeAgain from None

    def _add_all(self, execute: Execute, claims: Sequence[Claim], by: Claimant) -> None:
        # In order, so that no two steps wait for each other.
        for claim in sorted(claims, key=lambda claim: claim.count):
            _add(execute, claim, by)
        if abs(by.at - self._swept_at) >= 1 and not self._remove_expired(execute, by.at):
            self._swept_at = by.at

    def counts(
        self,
        at: float,
        policy: str | None = None,
        key: str | None = None,
        is_wanted: Callable[[str, str, str], bool] = lambda id, agent_id, last_task_id: True,
    ) -> Iterator[Count]:
        """Those with something used: all, or a policy's, or those for one `per_text` of `per`."""
        if not self._database.rows(self._database.has_table, "kyvvu_counts"):
            return
        for id, written, agent_id, task_id, *last in self._database.stream(_COUNTS, after=""):
            terms, owner = terms_from_json(orjson.loads(written)), (agent_id, task_id)
            if policy not in (None, terms.policy) or not is_wanted(id, agent_id, last[0]):
                continue
            if key is not None and id != count_id(self._salt, terms.name, owner, key):
                continue
            if used := self.used_after(id, window_start(terms, at)):
                frees_at = first_second_when(used.__gt__, id, terms, at, self.used_after)
                yield Count(id, terms, agent_id, task_id, last[0], last[1], used, frees_at)

    def free(self, count: str, inside: Execute | None = None) -> None:
        """Start one count afresh. With `inside`, it is part of that transaction."""
        if inside:
            _remove(inside, count)
        else:
            self._database.run(partial(_remove, count=count), atomic=True)

    def used_after(self, count: str, start: float) -> Decimal:
        rows = self._database.rows(_STANDING, count, start, count)
        return _used(rows[0][0], rows[0][2]) if rows else ZERO

    def _remove_expired(self, execute: Execute, at: float) -> bool:
        """Whether there may be more. It waits for no other step."""
        unlocked = f"LIMIT {_REMOVED_AT_ONCE}"
        unlocked += " FOR UPDATE SKIP LOCKED" * self._database.is_remote
        old = f"SELECT claim_id FROM kyvvu_receipts WHERE at < ? {unlocked}"
        receipts = execute(
            f"DELETE FROM kyvvu_receipts WHERE claim_id IN ({old})", (at - _RECEIPT_SECONDS,)
        ).rowcount
        expired = "SELECT id, terms, agent_id, last_at FROM kyvvu_counts WHERE expires <= ?"
        counts = list(execute(f"{expired} {unlocked}", (math.floor(at),)))
        for count, written, agent_id, last_at in counts:
            mark = _window_mark(terms_from_json(orjson.loads(written)), agent_id)
            [(window,)] = list(execute(_WINDOW, (mark,))) or [(0,)]
            if window is None or last_at + window > at:  # It has been lengthened since.
                expires = window and math.ceil(last_at + window)
                execute("UPDATE kyvvu_counts SET expires = ? WHERE id = ?", (expires, count))
            else:
                _remove(execute, count)
        return _REMOVED_AT_ONCE in (receipts, len(counts))


def terms_as_json(terms: Terms) -> dict[str, object]:
    return {**terms._asdict(), "max": f"{terms.max:f}"}


def terms_from_json(written: dict[str, object]) -> Terms:
    return Terms(**{**written, "max": Decimal(str(written["max"]))})  # type: ignore[arg-type]


def forget_task(database: Database, execute: Execute, agent_id: str, task_id: str) -> None:
    """Remove the counts that belong to one task, which has ended."""
    if list(execute(database.has_table, ("kyvvu_counts",))):
        task = (task_id, agent_id)
        execute(f"DELETE FROM kyvvu_claims WHERE count_id IN (SELECT id {_OF_TASK})", task)
        execute(f"DELETE {_OF_TASK}", task)


def _window_mark(terms: Terms, agent_id: str) -> str:
    """Names a limit of one agent, or one that all share."""
    return salt_and_mark(b"", terms.name, terms.owner(agent_id, ""))[1]


def _add(execute: Execute, claim: Claim, by: Claimant) -> None:
    count, terms = claim.count, claim.terms
    written = orjson.dumps(terms_as_json(terms)).decode()
    execute(_LOCK, (count, written, *terms.owner(by.agent_id, by.task_id), by.task_id, by.at))
    start = window_start(terms, by.at)
    [(total, last_at, first_before)] = execute(_STANDING, (count, start, count))
    check_unchanged(claim, _used(total, first_before))
    at = max(by.at, last_at)
    if terms.window:
        execute(_DROP_CLAIMS, (count, start))
        execute(_NOTE, (count, at, total))
    else:  # Nothing will leave, so one claim stands for all.
        execute(_DROP_CLAIMS, (count, at))
        execute(_NOTE, (count, at, first_before or total))
    expires = math.ceil(at + terms.window) if terms.window else None
    execute(_UPDATE, (str(EXACT.add(Decimal(total), claim.amount)), at, expires, count))


def _used(total: str, first_before: str | None) -> Decimal:
    return ZERO if first_before is None else EXACT.subtract(Decimal(total), Decimal(first_before))


def _remove(execute: Execute, count: str) -> None:
    # The count first, since its row is the lock.
    execute("DELETE FROM kyvvu_counts WHERE id = ?", (count,))
    execute("DELETE FROM kyvvu_claims WHERE count_id = ?", (count,))
