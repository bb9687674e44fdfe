"""The ledger of a journal in memory. It counts for one client, while that lives."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path

from kyvvu_core.journal.ledger import Claimant, answer, check_unchanged, salt_and_mark, window_start
from kyvvu_core.journal.sql_ledger import SqlLedger
from kyvvu_core.process import Lock
from kyvvu_core.vocabulary.claims import EXACT, ZERO, Claim, Terms
from kyvvu_core.vocabulary.errors import JournalError

COUNTS_IN_MEMORY = 10_000
"""Any more go to a temporary file. A task's own counts stay in memory, as its history does."""


class Count:
    """A running total, with the time of each amount."""

    __slots__ = ("expires", "times", "total", "totals_before")

    def __init__(self) -> None:
        self.total = ZERO
        self.times: list[float] = []
        self.totals_before: list[Decimal] = []
        self.expires = math.inf

    def used_after(self, start: float) -> Decimal:
        first = bisect_right(self.times, start)
        if first == len(self.times):
            return ZERO
        return EXACT.subtract(self.total, self.totals_before[first])

    def add(self, amount: Decimal, at: float, window: int | None) -> None:
        times, totals = self.times, self.totals_before
        noted_at = max(at, times[-1]) if times else at
        times.append(noted_at)
        totals.append(self.total)
        self.total = EXACT.add(self.total, amount)
        self.expires = noted_at + (window or math.inf)
        if not window:  # Nothing will leave, so one claim stands for all.
            del times[:-1], totals[1:]
        elif times[len(times) // 2] <= at - window:  # Half at a time, since the rest must move.
            expired = bisect_right(times, at - window)
            del times[:expired], totals[:expired]


class MemoryLedger:
    def __init__(self) -> None:
        self._salt = os.urandom(16)
        self._counts: dict[str, Count] = {}
        self._of_task: dict[tuple[str, str], dict[str, Count]] = {}
        self._overflow: SqlLedger | None = None
        self._swept_at = -math.inf
        self._windows: dict[str, int | None] = {}
        # Reentrant, since a finaliser that ends a task can run in the middle of any call.
        self._lock = Lock(reentrant=True)

    def note_windows(self, limits: Iterable[Terms], agent_id: str) -> None:
        """Keep earlier claims for these windows, even if they were made under shorter ones."""
        with self._lock:
            for terms in limits:
                mark = salt_and_mark(self._salt, terms.name, terms.owner(agent_id, ""))[1]
                if self._windows.get(mark, 0) == terms.window:
                    continue
                if self._overflow:
                    self._overflow.note_windows([terms], agent_id)
                self._windows[mark] = terms.window
                for id, count in self._counts.items():
                    if id.endswith(mark):
                        count.expires = count.times[-1] + (terms.window or math.inf)

    def read(self, claims: Sequence[Claim], by: Claimant) -> None:
        with self._lock:
            for claim in claims:
                is_own = claim.terms.scope == "task"
                home = self._of_task.get((by.agent_id, by.task_id), {}) if is_own else self._counts
                answer(claim, by, self._salt, partial(self._used_after, home))

    def add(self, claims: Sequence[Claim], by: Claimant, claim_id: str) -> None:
        with self._lock:
            if abs(by.at - self._swept_at) >= 1:
                self._remove_expired(by.at)
            in_memory, on_disk = [], []
            for claim in claims:
                is_own = claim.terms.scope == "task"
                home = (
                    self._of_task.setdefault((by.agent_id, by.task_id), {})
                    if is_own
                    else self._counts
                )
                used = self._used_after(home, claim.count, window_start(claim.terms, by.at))
                check_unchanged(claim, used)
                is_full = not is_own and len(home) >= COUNTS_IN_MEMORY
                if claim.count not in home and (used or is_full):
                    on_disk.append(claim)
                else:
                    in_memory.append((claim, home))
            if on_disk:  # First, since only this can fail.
                self._overflow = self._overflow or _temporary_ledger()
                self._overflow.add(on_disk, by, "")
            for claim, home in in_memory:
                if (count := home.get(claim.count)) is None:
                    count = home[claim.count] = Count()
                count.add(claim.amount, by.at, claim.terms.window)

    def forget_task(self, agent_id: str, task_id: str) -> None:
        """Remove the counts of a task that has ended."""
        self._of_task.pop((agent_id, task_id), None)

    def _used_after(self, home: dict[str, Count], count: str, start: float) -> Decimal:
        if found := home.get(count):
            return found.used_after(start)
        if self._overflow and home is self._counts:
            return self._overflow.used_after(count, start)
        return ZERO

    def _remove_expired(self, at: float) -> None:
        self._swept_at = at
        self._counts = {id: each for id, each in self._counts.items() if each.expires > at}


def _temporary_ledger() -> SqlLedger:
    """Its file holds only digests of the keys, and their salt stays in memory."""
    from kyvvu_core.journal.sqlite import SQLite

    try:
        folder = tempfile.mkdtemp(prefix="kyvvu-")
    except OSError as error:
        raise JournalError(f"Cannot make a temporary folder for more counts: {error}") from None
    ledger = SqlLedger(SQLite(Path(folder, "counts.db"), full_sync=False, create=True))
    weakref.finalize(ledger, _remove_folder, folder, os.getpid())
    ledger.prepare()
    return ledger


def _remove_folder(folder: str, made_by: int) -> None:
    if os.getpid() == made_by:  # A fork's exit must leave it to its parent.
        shutil.rmtree(folder, ignore_errors=True)
