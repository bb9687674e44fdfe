"""The ledger, for Python clients that judge their own steps.

A client says what it claims, but the server says whose count that is, and what time it is. Where
the server has the limit itself, its own terms hold, so no client can shorten a shared window.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from decimal import Decimal

from fastapi import HTTPException

from kyvvu_core.journal.ledger import Claimant, JudgeAgain
from kyvvu_core.journal.sql_ledger import SqlLedger, terms_from_json
from kyvvu_core.policies.source import PolicySource
from kyvvu_core.server import models
from kyvvu_core.vocabulary.behavior import repaired_text
from kyvvu_core.vocabulary.claims import Claim, Terms
from kyvvu_core.vocabulary.values import JsonObject


class FleetClaims:
    def __init__(self, ledger: SqlLedger, source: PolicySource) -> None:
        self._ledger, self._source = ledger, source

    def read(self, agent_id: str, request: models.ReadClaims) -> JsonObject:
        claims = [
            Claim(self._terms(agent_id, each.terms), each.key, Decimal(each.amount))
            for each in request.claims
        ]
        # Of every limit, since the claims that follow may remove any expired count.
        served = [terms for terms, only_for in self._served() if only_for in (None, agent_id)]
        limits = {terms.name: terms for terms in [*(claim.terms for claim in claims), *served]}
        self._ledger.note_windows(limits.values(), agent_id)
        self._ledger.read(claims, Claimant(agent_id, request.task_id, time.time()))
        answers = [
            {"count": it.count, "used": f"{it.used:f}", "fits": it.fits, "room_at": it.room_at}
            for it in claims
        ]
        return {"claims": answers}

    def add(self, agent_id: str, request: models.MakeClaims) -> bool:
        """False if an answer is no longer the one that was read. Then none is made."""
        by, claims = Claimant(agent_id, request.task_id, time.time()), []
        for each in request.claims:
            terms = self._terms(agent_id, each.terms)
            claim = Claim(terms, amount=Decimal(each.amount), count=each.count, fits=each.fits)
            if not self._ledger.is_own(claim, by):
                raise HTTPException(409, "That count is another agent's, or another limit's")
            claims.append(claim)
        try:
            self._ledger.add(claims, by, f"{agent_id} {request.claim_id}")
        except JudgeAgain:
            return False
        return True

    def _served(self) -> Iterator[tuple[Terms, str | None]]:
        """The server's own limits, each with its agent if it is only for one."""
        for policy in self._source.policies or ():
            if policy.limit is not None:
                only_for = policy.entry.agent_id
                yield policy.limit.terms, only_for and repaired_text("agent_id", only_for)

    def _terms(self, agent_id: str, written: models.Terms) -> Terms:
        given = terms_from_json(written.model_dump())
        served = [each for each in self._served() if each[0].name == given.name]
        if not served:
            # Agents share a count of a client's own limit only if they agree on its window.
            is_shared = given.scope == "all"
            return given._replace(name=f"{given.name} in {given.window}") if is_shared else given
        own = [terms for terms, only_for in served if only_for in (None, agent_id)]
        if not own:
            raise HTTPException(409, f"The limit {given.policy!r} is another agent's")
        # A client that has not seen an edit yet is held to the lower `max`.
        return given if given in own else own[0]._replace(max=min(own[0].max, given.max))
