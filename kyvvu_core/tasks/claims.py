"""One task's dealings with the ledger.

A step is judged on totals that were read with no lock held. Its claims are then made under the
ledger's lock, and only if each answer is still the same. If not, the step is judged again.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Sequence
from time import time

from kyvvu_core.engine import Plan, State
from kyvvu_core.journal import Journal, StepHandle
from kyvvu_core.journal.ledger import Claimant, JudgeAgain, Ledger, mark_unreachable
from kyvvu_core.vocabulary.claims import Claim
from kyvvu_core.vocabulary.errors import JournalError
from kyvvu_core.vocabulary.step import Outcome, Step

logger = logging.getLogger("kyvvu")


class TaskClaims:
    """Not thread-safe: its task holds the lock."""

    def __init__(self, journal: Journal, agent_id: str, task_id: str) -> None:
        self._journal, self._agent_id, self._task_id = journal, agent_id, task_id
        self.last_try: Sequence[Claim] = ()
        """The claims of the last try at storing the event in hand. Its task resets this."""

    def read(self, state: State, plan: Plan, step: Step) -> dict[str, Claim]:
        """What the step would claim, with the ledger's answers, by the limit's name."""
        claims = state.claims_of(plan, step)
        for claim in self.last_try:
            if claim.is_settled:
                claims[claim.terms.name] = claim
        by = Claimant(self._agent_id, self._task_id, step.at)
        for ledger, asked in self._by_ledger(claims.values()):
            try:
                ledger.read(asked, by)
            except JournalError as error:
                mark_unreachable(asked, error)
        return claims

    def make(self, state: State, plan: Plan, handle: StepHandle, outcome: Outcome | None) -> None:
        """Make the claims of a step that is admitted, with its outcome if it has one already."""
        if outcome:
            if (outcome.output or {}).get("status") == "blocked":
                return  # Its caller records that it did not run.
            _read_outcome(state, plan, handle.step.ended(outcome), handle.claims)
        self._add(handle, handle.claims, handle.step.at)

    def make_after(self, state: State, plan: Plan, handle: StepHandle) -> None:
        """Add what `sum_after` reads of the outcome of a step."""
        if not (claims := self.last_try):
            counts = {each.terms.name: each.count for each in handle.claims if not each.failure}
            if handle.entry:  # Another process may have admitted it.
                counts = {
                    each["limit"]: each.get("count") for each in handle.entry.get("limits", ())
                }
            claims = [
                Claim(limit.terms, count=counts[name])
                for name, limit in plan.limits_on(handle.step).items()
                if limit.terms.counts_after and counts.get(name)
            ]
            _read_outcome(state, plan, handle.step, claims)
        handle.claims_after = claims
        self._add(handle, claims, time())

    def _add(self, handle: StepHandle, claims: Sequence[Claim], at: float) -> None:
        by, store = Claimant(self._agent_id, self._task_id, at), self._journal.store
        self.last_try, handle.to_claim = claims, None
        for ledger, adding in self._by_ledger([each for each in claims if each.amount]):
            if ledger is store.ledger and store.is_durable:
                handle.to_claim = (adding, by)
                continue
            try:
                ledger.add(adding, by, "" if ledger is store.ledger else os.urandom(16).hex())
            except JournalError as error:
                mark_unreachable(adding, error)
                raise JudgeAgain from None
            for claim in adding:
                claim.is_made = True

    def _by_ledger(self, claims: Iterable[Claim]) -> list[tuple[Ledger, list[Claim]]]:
        """The claims that are not settled. The fleet's come first, as they may yet be refused."""
        own: list[Claim] = []
        shared: list[Claim] = []
        fleet = self._journal.fleet_ledger
        for claim in claims:
            if not claim.is_settled:
                (shared if fleet and claim.terms.scope != "task" else own).append(claim)
        found = [(fleet, shared)] if fleet and shared else []
        return [*found, (self._journal.store.ledger, own)] if own else found


def _read_outcome(state: State, plan: Plan, step: Step, claims: Iterable[Claim]) -> None:
    for claim in claims:
        limit = plan.limits_on(step).get(claim.terms.name)
        if limit is not None and limit.terms.counts_after and not claim.is_settled:
            claim.amount, cause = limit.amount_after(state, step)
            if cause:
                logger.error("kyvvu: %r counts as used up: %s", claim.terms.policy, cause)
