"""What a task needs of a ledger, and the arithmetic that every ledger shares.

A count is a running total. Each claim notes its time and the total before it, so what is used in
a window is one subtraction, however many claims there are. A claim is never noted as earlier than
the one before it, so a clock that goes back frees nothing.
"""

from __future__ import annotations

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from hashlib import blake2b, sha256
from typing import NamedTuple, Protocol

import orjson

from kyvvu_core.vocabulary.claims import ZERO, Claim, Terms

logger = logging.getLogger("kyvvu")
UsedAfter = Callable[[str, float], Decimal]
"""Gives the sum of a count's claims that are later than a time."""


class Claimant(NamedTuple):
    """Who claims, and when."""

    agent_id: str
    task_id: str
    at: float


class JudgeAgain(Exception):
    """The ledger's answer to a claim is no longer the one that was judged. Nothing was stored."""


class Ledger(Protocol):
    """Both methods raise `JournalError` if the ledger cannot be reached."""

    def read(self, claims: Sequence[Claim], by: Claimant) -> None:
        """Fill in each claim's `count`, `used`, `fits` and `room_at`. Stores nothing."""

    def add(self, claims: Sequence[Claim], by: Claimant, claim_id: str) -> None:
        """Make claims that were read, all or none. Raises `JudgeAgain` if a `fits` has changed.

        A `claim_id` that is not empty is added once, even if it comes again after a lost reply.
        """


def count_id(salt: bytes, name: str, owner: tuple[str, str], key: str) -> str:
    """It ends in the mark of its limit and owner, so a server can tell whose it is."""
    secret, mark = salt_and_mark(salt, name, owner)
    return blake2b(hidden_key(key).encode(), digest_size=12, key=secret).hexdigest() + mark


@lru_cache(maxsize=1024)
def salt_and_mark(salt: bytes, name: str, owner: tuple[str, str]) -> tuple[bytes, str]:
    """Those of all the counts that one owner has under one limit."""
    digest = blake2b(orjson.dumps((name, owner)), digest_size=22, key=salt).digest()
    return digest[:16], digest[16:].hex()


def hidden_key(key: str) -> str:
    """A value of `per` as a client sends it to a server. No JSON begins with `#`."""
    return key if key.startswith("#") else f"#{sha256(key.encode()).hexdigest()}"


def window_start(terms: Terms, at: float) -> float:
    return at - terms.window if terms.window else -math.inf


def answer(claim: Claim, by: Claimant, salt: bytes, used_after: UsedAfter) -> None:
    """`Ledger.read` for one claim."""
    terms = claim.terms
    claim.count = count_id(salt, terms.name, terms.owner(by.agent_id, by.task_id), claim.key)
    claim.used = used_after(claim.count, window_start(terms, by.at))
    claim.fits = terms.allows(claim.used, claim.amount)
    if not claim.fits and terms.allows(ZERO, claim.amount):
        claim.room_at = first_second_when(
            lambda used: terms.allows(used, claim.amount), claim.count, terms, by.at, used_after
        )


def check_unchanged(claim: Claim, used: Decimal) -> None:
    if claim.fits is not None and claim.fits != claim.terms.allows(used, claim.amount):
        raise JudgeAgain


def mark_unreachable(claims: Sequence[Claim], error: Exception) -> None:
    """The cause is only logged, since a block's text may reach a model."""
    logger.error("kyvvu: the ledger cannot be reached. %s", error)
    for claim in claims:
        claim.failure = "the ledger cannot be reached"


def first_second_when(
    is_enough: Callable[[Decimal], bool], count: str, terms: Terms, at: float, used_after: UsedAfter
) -> float | None:
    """When enough of a count's claims will have left its window. None if it has no window."""
    if not (window := terms.window):
        return None

    def is_late_enough(second: int) -> bool:
        return is_enough(used_after(count, second - window))

    first, wait = math.ceil(at), window
    while not is_late_enough(first + wait):  # A claim was made by a clock that is ahead.
        wait *= 2
    return first + bisect_left(range(first, first + wait), True, key=is_late_enough)
