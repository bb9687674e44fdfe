"""The ledger of a journal in memory. It counts for one client, while that lives."""

from __future__ import annotations

import math
import os
from bisect import bisect_right
from collections.abc import Sequence
from decimal import Decimal

from kyvvu_core.journal.ledger import Claimant, answer, check_unchanged, window_start
from kyvvu_core.process import Lock
from kyvvu_core.vocabulary.claims import EXACT, ZERO, Claim


class _Count:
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
        self._counts: dict[str, _Count] = {}
        self._of_task: dict[tuple[str, str], set[str]] = {}
        self._swept_at = -math.inf
        # Reentrant, since a finaliser that ends a task can run in the middle of any call.
        self._lock = Lock(reentrant=True)

    def read(self, claims: Sequence[Claim], by: Claimant) -> None:
        with self._lock:
            for claim in claims:
                answer(claim, by, self._salt, self._used_after)

    def add(self, claims: Sequence[Claim], by: Claimant, claim_id: str) -> None:
        with self._lock:
            for claim in claims:
                start = window_start(claim.terms, by.at)
                check_unchanged(claim, self._used_after(claim.count, start))
            if abs(by.at - self._swept_at) >= 1:
                self._remove_expired(by.at)
            for claim in claims:
                if claim.amount:
                    count = self._counts.get(claim.count) or self._new_count(claim, by)
                    count.add(claim.amount, by.at, claim.terms.window)

    def forget_task(self, agent_id: str, task_id: str) -> None:
        """Remove the counts of a task that has ended."""
        if (agent_id, task_id) in self._of_task:
            with self._lock:
                for count in self._of_task.pop((agent_id, task_id), ()):
                    self._counts.pop(count, None)

    def _used_after(self, count: str, start: float) -> Decimal:
        found = self._counts.get(count)
        return found.used_after(start) if found else ZERO

    def _new_count(self, claim: Claim, by: Claimant) -> _Count:
        if claim.terms.scope == "task":
            self._of_task.setdefault((by.agent_id, by.task_id), set()).add(claim.count)
        count = self._counts[claim.count] = _Count()
        return count

    def _remove_expired(self, at: float) -> None:
        self._swept_at = at
        self._counts = {id: each for id, each in self._counts.copy().items() if each.expires > at}
