"""A step as its task holds it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from kyvvu_core.engine import Verdict
from kyvvu_core.journal.database import Execute
from kyvvu_core.journal.ledger import Claimant
from kyvvu_core.vocabulary.claims import Claim
from kyvvu_core.vocabulary.step import Step, StepRef
from kyvvu_core.vocabulary.values import JsonObject

NO_VERDICT = Verdict((), None, 0)


@dataclass(slots=True)
class StepHandle:
    """The step as it is now, and how it was judged. Only its task and that task's log change it."""

    step: Step
    verdict: Verdict = NO_VERDICT
    causes: tuple[StepRef | None, ...] = ()
    """For each violation, the earlier step that led to it."""
    approved_by: str | None = None
    entry: JsonObject | None = None
    """Its decision, as a durable store has it."""
    stored_slots: Collection[str] = ()
    """The slots of `step.kept` that a durable store has dealt with."""
    claims: Sequence[Claim] = ()
    """What it asked of each `limit`, with the totals that it was judged on."""
    claims_after: Sequence[Claim] = ()
    """What its outcome added, for `sum_after`."""
    to_claim: tuple[Sequence[Claim], Claimant] | None = None
    """What a durable store must add to its ledger along with the next event."""
    to_stop: Callable[[Execute], None] | None = None
    """Writes the stop that a policy made of this step, along with its record."""
    left_to_claim: Sequence[Claim] = ()
    """What its outcome adds to a ledger after its task's lock is released."""
