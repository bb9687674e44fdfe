"""One task's dealings with the ledger.

A step is judged on totals that were read without the ledger's lock. Its claims are then made under
that lock, and only if each answer is still the same. If not, the step is judged again.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from time import time

from kyvvu_core.engine import Plan, Program, State
from kyvvu_core.journal import Journal, StepHandle
from kyvvu_core.journal.ledger import Claimant, JudgeAgain, Ledger, mark_unreachable
from kyvvu_core.process.waiting import WouldWait, must_not_wait
from kyvvu_core.vocabulary.claims import Claim, Terms
from kyvvu_core.vocabulary.errors import JournalError
from kyvvu_core.vocabulary.step import Outcome, Step

logger = logging.getLogger("kyvvu")


class TaskClaims:
    """Its task holds the lock, except for `read_ahead` and `make_rest`."""

    def __init__(self, journal: Journal, agent_id: str, task_id: str) -> None:
        self._journal, self._agent_id, self._task_id = journal, agent_id, task_id
        self.last_try: Sequence[Claim] = ()
        """The claims of the last try at storing the event in hand. Its task resets this."""
        self._program: Program | None = None

    def of_fleet(self, state: State, step: Step) -> list[Claim]:
        """What the step would ask of the fleet's ledger."""
        limits = state.program.plans[step.pair].limits_on(step).values()
        claims = (each.claim(state, step) for each in limits if self._is_fleets(each.terms))
        return [claim for claim in claims if claim and not claim.failure]

    def read_ahead(self, claims: list[Claim], step: Step) -> list[Claim]:
        self._ask(claims, step)
        for claim in claims:
            claim.is_read_ahead = True
        return claims

    def read(self, state: State, plan: Plan, step: Step) -> dict[str, Claim]:
        """What the step would claim, with the ledger's answers, by the limit's name."""
        if state.program is not self._program:
            self._note_windows(state.program)
        claims = state.claims_of(plan, step)
        for earlier in self.last_try:
            claim = claims.get(earlier.terms.name)
            still_holds = earlier.is_read_ahead and claim and claim.asks_the_same(earlier)
            if earlier.is_settled or still_holds:
                claims[earlier.terms.name] = earlier
        self._ask([each for each in claims.values() if not each.is_read_ahead], step)
        return claims

    def make(self, state: State, plan: Plan, handle: StepHandle, outcome: Outcome | None) -> None:
        """Make the claims of a step that is admitted, with its outcome if it has one already."""
        if outcome:
            if (outcome.output or {}).get("status") == "blocked":
                return  # Its caller records that it did not run.
            _read_outcome(state, plan, handle.step.ended(outcome), handle.claims)
        self.last_try = handle.claims
        for claim in handle.claims:
            claim.is_read_ahead = False
        self._add(handle, handle.claims, handle.step.at)

    def make_after(self, state: State, plan: Plan, handle: StepHandle) -> None:
        """Add what `sum_after` reads of the outcome of a step. The fleet's part is left."""
        claims = self.last_try = self.last_try or _used_by(state, plan, handle.step, handle)
        _leave(handle, [each for each in claims if self._is_fleets(each.terms)])
        handle.claims_after = claims
        self._add(handle, [each for each in claims if not self._is_fleets(each.terms)], time())

    def make_late(self, state: State, handle: StepHandle, outcome: Outcome) -> None:
        """The same for a step that outlived its task. That has no outcome, but has had its cost."""
        step = handle.step
        if handle.claims_after or (step.output or {}).get("status") not in (None, "abandoned"):
            return
        claims = _used_by(state, state.program.plans[step.pair], step.ended(outcome), handle)
        _leave(handle, [each for each in claims if each.terms.scope != "task"])
        handle.claims_after = claims

    def make_rest(self, handle: StepHandle) -> None:
        """Add what `make_after` or `make_late` has left. The step has run, so nothing raises."""
        claims, handle.left_to_claim = handle.left_to_claim, ()
        ledger = self._journal.fleet_ledger or self._journal.store.ledger
        try:
            ledger.add(claims, Claimant(self._agent_id, self._task_id, time()), _claim_id())
        except JournalError as error:
            mark_unreachable(claims, error)

    def _note_windows(self, program: Program) -> None:
        own = (terms for terms in program.limit_terms if not self._is_fleets(terms))
        with suppress(JournalError):  # Reading a count will say so.
            self._journal.store.ledger.note_windows(own, self._agent_id)
            self._program = program

    def _ask(self, claims: list[Claim], step: Step) -> None:
        by = Claimant(self._agent_id, self._task_id, step.at)
        for ledger, asked in self._by_ledger(claims):
            try:
                ledger.read(asked, by)
            except JournalError as error:
                mark_unreachable(asked, error)

    def _add(self, handle: StepHandle, claims: Sequence[Claim], at: float) -> None:
        by, store = Claimant(self._agent_id, self._task_id, at), self._journal.store
        handle.to_claim = None
        for ledger, adding in self._by_ledger([each for each in claims if each.amount]):
            if ledger is store.ledger and store.is_durable:
                handle.to_claim = (adding, by)
                continue
            try:
                ledger.add(adding, by, "" if ledger is store.ledger else _claim_id())
            except JournalError as error:
                mark_unreachable(adding, error)
                raise JudgeAgain from None
            for claim in adding:
                claim.is_made = True

    def _is_fleets(self, terms: Terms) -> bool:
        return self._journal.fleet_ledger is not None and terms.scope != "task"

    def _by_ledger(self, claims: Iterable[Claim]) -> list[tuple[Ledger, list[Claim]]]:
        """The claims that are not settled. The fleet's come first, as they may yet be refused."""
        own: list[Claim] = []
        shared: list[Claim] = []
        fleet = self._journal.fleet_ledger
        for claim in claims:
            if not claim.is_settled:
                (shared if fleet and self._is_fleets(claim.terms) else own).append(claim)
        found = [(fleet, shared)] if fleet and shared else []
        return [*found, (self._journal.store.ledger, own)] if own else found


def _claim_id() -> str:
    return os.urandom(16).hex()


def _leave(handle: StepHandle, claims: list[Claim]) -> None:
    """Leave these to `make_rest`, which may wait, and so cannot be on an event loop."""
    left = [each for each in claims if each.amount]
    if left and must_not_wait.get():
        raise WouldWait
    handle.left_to_claim = left


def _used_by(state: State, plan: Plan, ended: Step, handle: StepHandle) -> list[Claim]:
    """What a step that has ended adds to the counts of `sum_after`."""
    counts = {each.terms.name: each.count for each in handle.claims if not each.failure}
    if handle.entry:  # Another process may have admitted it.
        counts = {each["limit"]: each.get("count") for each in handle.entry.get("limits", ())}
    claims = [
        Claim(limit.terms, count=counts[name])
        for name, limit in plan.limits_on(ended).items()
        if limit.terms.counts_after and counts.get(name)
    ]
    _read_outcome(state, plan, ended, claims)
    return claims


def _read_outcome(state: State, plan: Plan, step: Step, claims: Iterable[Claim]) -> None:
    for claim in claims:
        limit = plan.limits_on(step).get(claim.terms.name)
        if limit is not None and limit.terms.counts_after and not claim.is_settled:
            claim.amount, cause = limit.amount_after(state, step)
            if cause:
                logger.error("kyvvu: %r counts as used up: %s", claim.terms.policy, cause)
