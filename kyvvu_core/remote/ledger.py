"""The fleet's ledger, which the server keeps. Only a step that claims waits for it."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import orjson

from kyvvu_core.journal.database import Database
from kyvvu_core.journal.ledger import Claimant, JudgeAgain, hidden_key
from kyvvu_core.journal.sql_ledger import terms_as_json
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
_VERSIONS = [
    [
        # In the client's journal: what steps turned out to use while the server was down.
        """CREATE TABLE kyvvu_owed (
            server TEXT NOT NULL,
            agent_id TEXT NOT NULL,
            claim_id TEXT PRIMARY KEY,
            request {bytes} NOT NULL)""",
    ]
]
_OWE = "INSERT INTO kyvvu_owed VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
_OWED = "FROM kyvvu_owed WHERE server = ? AND agent_id = ?"


class FleetLedger:
    def __init__(self, connection: Connection, database: Database) -> None:
        self._connection, self._database = connection, database
        self._hung_at = -math.inf
        # These differ while something may be owed, as it may at the start.
        self._last_owed, self._sent_up_to = "unknown", ""

    def read(self, claims: Sequence[Claim], by: Claimant) -> None:
        _leave_the_event_loop()
        if time.monotonic() - self._hung_at < REPLY_SECONDS:
            # Steps of one task wait in turn, and their time-outs must not add up.
            raise JournalError(f"{self._connection.url} gave no answer a moment ago")
        asked = [{**_written(claim), "key": hidden_key(claim.key)} for claim in claims]
        try:
            self.send_owed(by.agent_id)  # Or the totals would be too low.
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
            return self._add_used(by.agent_id, request)
        try:
            is_made = self._call("/claims", request, RETRY_SECONDS).get("is_made")
        except (Unreachable, Refused) as error:
            raise JournalError(str(error)) from None
        if is_made is False:
            raise JudgeAgain
        if is_made is not True:
            raise JournalError(f"{self._connection.url} did not say whether it made the claims")

    def _add_used(self, agent_id: str, request: JsonObject) -> None:
        """The step has run, so what it used must count, however late."""
        try:
            self._call("/claims", request, 0)
        except (Unreachable, Refused):
            self._database.ensure_tables("owed", _VERSIONS)
            row = (self._connection.url, agent_id, request["claim_id"], orjson.dumps(request))
            self._database.change(_OWE, *row)
            self._last_owed = request["claim_id"]

    def send_owed(self, agent_id: str, everything: bool = False) -> None:
        """Send what did not get through: with `everything`, also what other processes have left.

        An outage raises. A request that two of them send counts once.
        """
        database, owner, last = self._database, (self._connection.url, agent_id), self._last_owed
        may_owe = everything or last != self._sent_up_to
        if may_owe and database.rows(database.has_table, "kyvvu_owed"):
            for claim_id, request in database.rows(f"SELECT claim_id, request {_OWED}", *owner):
                try:
                    self._call("/claims", orjson.loads(request), 0)
                except Refused as error:
                    if error.status in (401, 403):
                        raise  # A new key may send it.
                    logger.error("kyvvu: what a step used was not counted. %s", error)
                database.change(f"DELETE {_OWED} AND claim_id = ?", *owner, claim_id)
        self._sent_up_to = last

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
