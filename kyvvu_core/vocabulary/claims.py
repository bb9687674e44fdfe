"""What a step asks of a `limit`. The engine says what that is, and a ledger answers it."""

from __future__ import annotations

import decimal
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

EXACT = decimal.Context(prec=decimal.MAX_PREC)
"""Adds and subtracts with no rounding, whatever a program does to the global context."""
ZERO = Decimal(0)


class Terms(NamedTuple):
    """What a ledger needs to know of one `limit`."""

    name: str
    """What its counts belong to: the names of its manifest and policy, or the policy's `id`."""
    policy: str
    manifest: str | None
    scope: str
    max: Decimal
    window: int | None
    """In seconds. None is for ever."""
    counts_after: bool = False
    """True for `sum_after`."""

    def allows(self, used: Decimal, amount: Decimal) -> bool:
        return used < self.max if self.counts_after else EXACT.add(used, amount) <= self.max

    def owner(self, agent_id: str, task_id: str) -> tuple[str, str]:
        """The agent and the task that a count belongs to. Empty text stands for all."""
        return "" if self.scope == "all" else agent_id, task_id if self.scope == "task" else ""


@dataclass(slots=True)
class Claim:
    """An amount that one step would add to one count."""

    terms: Terms
    key: str = ""
    """The value of `per`, as JSON. No ledger stores it."""
    amount: Decimal = ZERO
    failure: str | None = None
    """Why the claim is not known, or the ledger gave no answer. That violates the policy."""

    # The ledger's answer:
    count: str = ""
    """The count's id: a salted digest of the limit's name, its owner and `key`."""
    used: Decimal = ZERO
    fits: bool | None = None
    """None if it was not asked, as for an amount that an outcome has shown."""
    room_at: float | None = None
    """When a claim that does not fit will, if it ever will."""
    is_made: bool = False
    is_read_ahead: bool = False
    """Answered before its task's lock was taken, and not yet found to be out of date."""

    def asks_the_same(self, other: Claim) -> bool:
        return (self.terms, self.key, self.amount) == (other.terms, other.key, other.amount)

    @property
    def is_settled(self) -> bool:
        """Whether it stands as it is, even if its step is judged again."""
        return self.is_made or self.failure is not None
