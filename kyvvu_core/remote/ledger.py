"""The fleet's ledger, which the server keeps. Only a step that claims waits for it."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from kyvvu_core.journal.ledger import Claimant, JudgeAgain, hidden_key
from kyvvu_core.journal.sql_ledger import terms_as_json
from kyvvu_core.process import forks
from kyvvu_core.process.waiting import WouldWait, must_not_wait
from kyvvu_core.remote.connection import Connection, Refused, Unreachable
from kyvvu_core.vocabulary.claims import Claim
from kyvvu_core.vocabulary.errors import JournalError
from kyvvu_core.vocabulary.values import JsonObject

logger = logging.getLogger("kyvvu")

REPLY_SECONDS = 5.0
RETRY_SECONDS = 10.0
"""How long it tries to learn whether claims were made, once it has asked for them."""
_PAUSE_SECONDS = 0.2


class FleetLedger:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.owed: deque[JsonObject] = deque()
        """Requests for what steps that have run turned out to use, which did not get through."""
        self._hung_at = -math.inf
        forks.watch(self)

    def after_fork(self) -> None:
        self.owed = deque()  # They are the parent's to send.

    def read(self, claims: Sequence[Claim], by: Claimant) -> None:
        _leave_the_event_loop()
        if time.monotonic() - self._hung_at < REPLY_SECONDS:
            # Steps of one task wait in turn, and their time-outs must not add up.
            raise JournalError(f"{self._connection.url} gave no answer a moment ago")
        asked = [{**_written(claim), "key": hidden_key(claim.key)} for claim in claims]
        try:
            self.send_owed()  # Or the totals would be too low.
            # A second try at once, since the server may have closed an idle connection.
            reply = self._call("/claims/read", {"task_id": by.task_id, "claims": asked}, 0.1)
            for claim, answer in zip(claims, reply["claims"], strict=True):
                claim.count, claim.used = str(answer["count"]), Decimal(answer["used"])
                claim.fits, claim.room_at = answer["fits"] is True, answer["room_at"]
        except (Unreachable, Refused) as error:
            raise JournalError(str(error)) from None
        except (LookupError, TypeError, ValueError, ArithmeticError):
            raise JournalError(f"{self._connection.url} did not answer with counts") from None

    def add(self, claims: Sequence[Claim], by: Claimant, claim_id: str) -> None:
        _leave_the_event_loop()
        made = [{**_written(claim), "count": claim.count, "fits": claim.fits} for claim in claims]
        request = {"task_id": by.task_id, "claim_id": claim_id, "claims": made}
        if all(claim.fits is None for claim in claims):
            # The step has run, so what it used must count, however late.
            self.owed.append(request)
            with suppress(Unreachable):
                self.send_owed()
            return
        try:
            is_made = self._call("/claims", request, RETRY_SECONDS).get("is_made")
        except (Unreachable, Refused) as error:
            raise JournalError(str(error)) from None
        if is_made is False:
            raise JudgeAgain
        if is_made is not True:
            raise JournalError(f"{self._connection.url} did not say whether it made the claims")

    def send_owed(self) -> None:
        """An outage raises. Two threads may send the same request, which counts once."""
        for request in self.owed.copy():
            try:
                self._call("/claims", request, 0)
            except Refused as error:
                logger.error("kyvvu: what a step used was not counted. %s", error)
            with suppress(ValueError):
                self.owed.remove(request)

    def _call(self, path: str, request: JsonObject, retry_seconds: float) -> Any:
        began, pause = time.monotonic(), 0.0
        while True:
            try:
                return self._connection.call(path, request, seconds=REPLY_SECONDS)
            except Unreachable:
                if (waited := time.monotonic() - began) + pause >= retry_seconds:
                    if waited >= REPLY_SECONDS:
                        self._hung_at = time.monotonic()
                    raise
            time.sleep(pause)
            pause = _PAUSE_SECONDS


def _leave_the_event_loop() -> None:
    if must_not_wait.get():
        raise WouldWait


def _written(claim: Claim) -> JsonObject:
    return {"terms": terms_as_json(claim.terms), "amount": f"{claim.amount:f}"}
