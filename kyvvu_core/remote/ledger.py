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
from kyvvu_core.journal.sql_ledger import SqlLedger, terms_as_json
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
        # And the counts from before it had this server, which the server has been given.
        "CREATE TABLE kyvvu_handed_over (server TEXT, id TEXT, PRIMARY KEY (server, id))",
    ]
]
_OWE = "INSERT INTO kyvvu_owed VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
_OWED = "FROM kyvvu_owed WHERE server = ? AND agent_id = ?"
_IS_HANDED_OVER = "SELECT 1 FROM kyvvu_handed_over WHERE server = ? AND id = ?"
_HAND_OVER = "INSERT INTO kyvvu_handed_over VALUES (?, ?) ON CONFLICT DO NOTHING"


class FleetLedger:
    def __init__(self, connection: Connection, database: Database) -> None:
        self._connection, self._database = connection, database
        self._own = SqlLedger(database)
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
            if self._hand_over(claims, by):
                self.read(claims, by)
        except (Unreachable, Refused) as error:
            raise JournalError(str(error)) from None
        except (LookupError, TypeError, ValueError, ArithmeticError):
            raise JournalError(f"{self._connection.url} did not answer with counts") from None

    def add(self, claims: Sequence[Claim], by: Claimant, claim_id: str) -> None:
        _leave_the_event_loop()
        request = _request_to_add(claims, by, claim_id)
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

    def _hand_over(self, claims: Sequence[Claim], by: Claimant) -> bool:
        """Give the server, once, what the client's journal counted alone. True if there was any.

        It happens as each count is next used, since only a step knows the key behind a count.
        """
        database, server = self._database, self._connection.url
        if not database.rows(database.has_table, "kyvvu_counts"):
            return False
        database.ensure_tables("owed", _VERSIONS)
        earlier, found = [Claim(claim.terms, claim.key) for claim in claims], False
        self._own.read(earlier, by)
        for own, fleets in zip(earlier, claims, strict=True):
            is_apart = own.count != fleets.count  # Or the server uses this very journal.
            if own.used and is_apart and not database.rows(_IS_HANDED_OVER, server, own.count):
                used = Claim(own.terms, amount=own.used, count=fleets.count)
                # Workers that do this at once send the same id, so it counts once.
                self._call("/claims", _request_to_add([used], by, own.count), RETRY_SECONDS)
                database.change(_HAND_OVER, server, own.count)
                found = True
        return found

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


def _request_to_add(claims: Sequence[Claim], by: Claimant, claim_id: str) -> JsonObject:
    made = [{**_written(claim), "count": claim.count, "fits": claim.fits} for claim in claims]
    return {"task_id": by.task_id, "claim_id": claim_id, "claims": made}


def _written(claim: Claim) -> JsonObject:
    return {"terms": terms_as_json(claim.terms), "amount": f"{claim.amount:f}"}
