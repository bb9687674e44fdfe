"""Limits, counted again over recorded steps that come in the order of their time.

A call counts if the new policies would have admitted it. Where that is not known, it counts
towards an upper total and not towards a lower one, and an answer needs the two to agree.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from heapq import heappop, heappush
from itertools import count

from kyvvu_core.analysis.replay_state import ReplayState
from kyvvu_core.engine import Plan
from kyvvu_core.expressions.limits import OverLimit
from kyvvu_core.journal.ledger import window_start
from kyvvu_core.journal.memory_ledger import Count
from kyvvu_core.journal.policy_sets import RecordedLimit, RecordedPolicy
from kyvvu_core.vocabulary.claims import EXACT, ZERO, Terms
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject, lookup

_ANY = Decimal("Infinity")


@dataclass
class ReplayedClaim:
    """What the record tells of one step's claim."""

    terms: Terms
    at: float
    """When its amount counts."""
    amount: Decimal | None = None
    key: Hashable = None
    """Its count. None if nothing is known of the claim, not even that there was one."""
    key_from: str = "nowhere"
    """Keys that were worked out again cannot be compared with the digests on record."""
    failed: bool = False
    recorded: JsonObject | None = None
    """As the live ledger answered it, if that was for the same count and window."""


def claims_of(
    state: ReplayState,
    plan: Plan,
    step: Step,
    entry: JsonObject,
    owner: tuple[str, str],
    in_force: Sequence[RecordedPolicy],
) -> Iterator[ReplayedClaim]:
    """Each is worked out again if its values are known, or else taken from the record."""
    program, knows_name = state.program, step.knows(("step_name",))
    every = (limit for _, limit in program.each(OverLimit, plan.evaluated))
    for limit in plan.limits_on(step).values() if knows_name else every:
        claim, twin = ReplayedClaim(limit.terms, step.at), _twin(limit, in_force)
        found = _on_record(entry, twin)
        if twin and not found:
            continue  # Its `when` left the step out.
        if knows_name and state.can_ask(limit, limit.needs, step):
            if not (fresh := limit.claim(state, step._replace(outcome=None))):
                continue
            claim.amount, claim.failed = fresh.amount, bool(fresh.failure)
            claim.key, claim.key_from = (limit.terms.owner(*owner), fresh.key), "values"
        elif found and twin and "failure" not in found:
            claim.amount = Decimal(found["amount"])
            claim.key, claim.key_from = found["count"], twin.name
        if found and twin:
            claim.failed = "failure" in found
            if twin.window == limit.terms.window and "used" in found:
                claim.recorded = found
        if limit.terms.counts_after:
            claim.amount = None
        yield claim


def add_outcome(
    claim: ReplayedClaim,
    state: ReplayState,
    step: Step,
    entry: JsonObject,
    in_force: Sequence[RecordedPolicy],
) -> None:
    """Give a claim under `sum_after` its amount, if its step ran and the record tells."""
    limit = state.program.plans[step.pair].limits_on(step).get(claim.terms.name)
    if limit is None or not limit.terms.counts_after or entry.get("action") == "block":
        return
    claim.at, twin = entry.get("completed_at", claim.at), _twin(limit, in_force)
    found = _on_record(entry["outcome"], twin) or _on_record(entry, twin)
    if found and "amount" in found:
        claim.amount = Decimal(found["amount"])
    elif state.can_ask(limit, limit.needs_after, step) and (
        "result" not in limit.needs_after or step.knows(("output", "result"))
    ):
        claim.amount, _ = limit.amount_after(state, step)


def _twin(limit: OverLimit, in_force: Sequence[RecordedPolicy]) -> RecordedLimit | None:
    """The limit that was in force, and of which each step claimed the same."""
    alike = [p.limit for p in in_force if p.limit and p.limit.claim == limit.claim_digest]
    return max(
        alike,
        key=lambda each: (each.name == limit.terms.name, each.window == limit.terms.window),
        default=None,
    )


def _on_record(part: JsonObject, twin: RecordedLimit | None) -> JsonObject | None:
    claims = lookup(part, ("limits",)) or ()
    return next((each for each in claims if twin and each["limit"] == twin.name), None)


class _Range:
    """The least and the most that a count can have used."""

    def __init__(self) -> None:
        self._least, self._most = Count(), Count()
        self._unknown_at = -math.inf

    def add(self, least: Decimal, most: Decimal, at: float, window: int | None) -> None:
        if most == _ANY:
            most, self._unknown_at = least, at
        self._least.add(least, at, window)
        self._most.add(most, at, window)

    def after(self, start: float) -> tuple[Decimal, Decimal]:
        most = _ANY if self._unknown_at > start else self._most.used_after(start)
        return self._least.used_after(start), most


class ReplayLedger:
    def __init__(self) -> None:
        self._used: dict[Hashable, _Range] = defaultdict(_Range)
        self._beyond_record: dict[Hashable, _Range] = defaultdict(_Range)
        """How much more than the live ledger. That one also knew of other machines and resets."""
        self._last_from: dict[str, dict[str, float]] = defaultdict(dict)
        """For each limit, when a claim with a key from each source last counted."""
        self._due: list[tuple[float, int, ReplayedClaim, bool | None, bool]] = []
        self._order = count()

    def fits(self, claim: ReplayedClaim, at: float) -> bool | None:
        """None if that is not known."""
        while self._due and self._due[0][0] <= at:
            self._add(*heappop(self._due)[2:])
        if claim.failed or claim.key is None:
            return False if claim.failed else None
        terms, start = claim.terms, window_start(claim.terms, at)
        if recorded := claim.recorded:
            beyond = self._beyond_record.get((terms.name, recorded["count"])) or _Range()
            used = Decimal(recorded["used"])
            least, most = (max(EXACT.add(used, each), ZERO) for each in beyond.after(start))
        else:
            least, most = self._used[terms.name, claim.key].after(start)
            others = self._last_from[terms.name].items()
            if any(last > start for source, last in others if source != claim.key_from):
                most = _ANY
        amount = claim.amount or ZERO
        if terms.allows(most, amount):
            return True
        return None if terms.allows(least, amount) else False

    def make(self, claim: ReplayedClaim, is_admitted: bool | None, was_admitted: bool) -> None:
        if not claim.failed:
            heappush(self._due, (claim.at, next(self._order), claim, is_admitted, was_admitted))

    def _add(self, claim: ReplayedClaim, is_admitted: bool | None, was_admitted: bool) -> None:
        terms, known = claim.terms, claim.amount or ZERO
        least = known if is_admitted else ZERO
        most = ZERO if is_admitted is False else _ANY if claim.amount is None else known
        if most:
            self._used[terms.name, claim.key].add(least, most, claim.at, terms.window)
            self._last_from[terms.name][claim.key_from] = claim.at
        if claim.recorded and is_admitted is not was_admitted:
            before = known if was_admitted else ZERO
            differences = EXACT.subtract(least, before), EXACT.subtract(most, before)
            beyond = self._beyond_record[terms.name, claim.recorded["count"]]
            beyond.add(*differences, claim.at, terms.window)
