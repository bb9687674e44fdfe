"""The calls that wait for a person. Their arguments are kept until the answer, and no longer."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson
from fastapi import HTTPException

from kyvvu_core.journal.database import Database
from kyvvu_core.server import outcomes
from kyvvu_core.server.keys import Key
from kyvvu_core.server.models import ApprovalState, Question
from kyvvu_core.vocabulary.approval import AttemptedCall
from kyvvu_core.vocabulary.errors import JournalError

MAX_PENDING = 1000
"""For each agent."""
LONGEST_WAIT_SECONDS = 7 * 86400
USE_WITHIN_SECONDS = 60
"""How long after its time-out an answer can still be used."""
KEPT_SECONDS = 30 * 86400
RETURN_SECONDS = 60
RECONNECT_SECONDS = 5
"""How soon a waiting agent must be back: after its wait has ended, and after it was cut off."""

_GONE = "its agent stopped waiting"
_SELECT = """SELECT id, agent_id, task_id, step_name, asked, expires, settled, state,
    answered_by, reason, member_of, outcome, gone_at, {question} FROM kyvvu_approvals"""
_PENDING = "state = 'pending' AND expires > ?"
_OF_TASK = "agent_id = ? AND task_id = ?"
_POST = f"""INSERT INTO kyvvu_approvals (id, agent_id, task_id, step_name, asked, expires,
        key_id, gone_at, fingerprint, question, state)
    SELECT ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'pending'
    WHERE (SELECT count(*) FROM kyvvu_approvals WHERE {_PENDING} AND agent_id = ?) < {MAX_PENDING}
    ON CONFLICT DO NOTHING"""
_LAPSE = """UPDATE kyvvu_approvals SET fingerprint = NULL, outcome = 'not_run'
    WHERE fingerprint IS NOT NULL"""
_KEY_REVOKED = """NOT EXISTS (SELECT 1 FROM kyvvu_api_keys k WHERE k.revoked IS NULL
    AND k.agent_id = kyvvu_approvals.agent_id AND k.id = coalesce(key_id, k.id))"""
# A dead agent's task stays open, and only this table says what became of its request.
_REMOVE_OLD = """DELETE FROM kyvvu_approvals WHERE asked < ? AND NOT EXISTS
    (SELECT 1 FROM kyvvu_tasks t WHERE answered_by IS NULL AND t.ended_by IS NULL
        AND t.agent_id = kyvvu_approvals.agent_id AND t.task_id = kyvvu_approvals.task_id)"""


class Inbox:
    """A request is pending until it is approved, denied, withdrawn or expired."""

    def __init__(self, database: Database, reader: Database) -> None:
        """`reader` is a connection that no decision waits for."""
        self._change, self._reader = database.change, reader
        self._has_erased = True  # An earlier process may have been killed just after erasing.
        self._last_looked = 0.0

    def post(
        self, question: Question, key: Key, call: AttemptedCall | None = None
    ) -> ApprovalState:
        """Posting it again changes nothing. A REST agent's comes with its `call`, for `use`."""
        now, agent_id = time.time(), question.agent_id
        expires = now + min(question.timeout_seconds, LONGEST_WAIT_SECONDS)
        if call:
            # A REST agent need not wait on a connection, so it is watched only once it does.
            gone_at = None
            fingerprint = orjson.dumps([call.fingerprint, sorted(call.policies)]).decode()
        else:
            gone_at, fingerprint = now + RETURN_SECONDS, None
            # A client that was taken for dead may ask again.
            forgetting = f"""DELETE FROM kyvvu_approvals
                WHERE id = ? AND {_OF_TASK} AND state = 'withdrawn' AND reason = ?"""
            self._change(forgetting, question.id, agent_id, question.task_id, _GONE)
        row = (question.id, agent_id, question.task_id, question.step_name, now, expires, key.id)
        body = orjson.dumps(question.model_dump())
        self._change(_POST, *row, gone_at, fingerprint, body, now, agent_id)
        if not (known := self.find(question.id)):
            raise HTTPException(429, f"The agent already has {MAX_PENDING:,} requests in the inbox")
        if (known.agent_id, known.task_id) != (agent_id, question.task_id):
            raise HTTPException(409, "Another request has that id")
        return known

    def find(self, id: str, with_question: bool = False) -> ApprovalState | None:
        return next(iter(self._select("id = ?", id, with_questions=with_question)), None)

    def get(self, id: str, key: Key) -> ApprovalState:
        """The request, or a 404. An agent's key sees only that agent's."""
        found = self.find(id)
        if found is None or key.agent_id not in (None, found.agent_id):
            raise HTTPException(404, "There is no such request")
        return found

    def waiting(self) -> tuple[int, float | None]:
        """How many requests wait, and when the oldest was asked."""
        counting = f"SELECT count(*), min(asked) FROM kyvvu_approvals WHERE {_PENDING}"
        return self._reader.rows(counting, time.time())[0]

    def pending(
        self, limit: int, skip: int, with_questions: bool, without: Collection[str] = ()
    ) -> list[ApprovalState]:
        """Oldest first, `without` those of these ids."""
        test = f"{_PENDING}{' AND id <> ?' * len(without)} ORDER BY asked, id LIMIT ? OFFSET ?"
        return self._select(test, time.time(), *without, limit, skip, with_questions=with_questions)

    def settled(self, limit: int, task: tuple[str, str] | None = None) -> list[ApprovalState]:
        """The latest that wait no more: of every task, or of an (agent_id, task_id)."""
        test = f"NOT ({_PENDING}) AND {_OF_TASK}" if task else f"NOT ({_PENDING})"
        order = "ORDER BY coalesce(settled, expires) DESC LIMIT ?"
        return self._select(f"{test} {order}", time.time(), *task or (), limit)

    def check(self, id: str, key: Key, wait_ends: float | None) -> ApprovalState:
        """How a request stands. Its agent shows by this that it is alive, or gets the answer."""
        found = self.get(id, key)
        if key.agent_id and found.state == "approved":
            collecting = f"""UPDATE kyvvu_approvals SET {outcomes.START_FOLLOWING}
                WHERE id = ? AND outcome IS NULL AND fingerprint IS NULL"""
            if self._change(collecting, id):
                found.outcome = "unknown"
        elif key.agent_id and found.state == "pending" and (wait_ends or found.gone_at):
            gone_at = (wait_ends or time.time()) + RETURN_SECONDS
            if gone_at > (found.gone_at or 0):
                self.expect_agent(id, key, gone_at)
        return found

    def expect_agent(self, id: str, key: Key, by: float) -> None:
        """The request is withdrawn if its agent is not back by then, or this key is revoked."""
        expecting = "UPDATE kyvvu_approvals SET gone_at = ?, key_id = ? WHERE id = ?"
        self._change(expecting, by, key.id, id)

    def answer(self, id: str, key: Key, approved: bool, reason: str | None) -> ApprovalState:
        """The first answer stands. Someone outside the groups that it wants can give none."""
        self._withdraw_abandoned()
        for waiting in self._select("id = ?", id, with_questions=True):
            if waiting.question and (why := waiting.question.why_not_answerable(key.groups)):
                raise HTTPException(403, why)
        state = "approved" if approved else "denied"
        self._settle(state, reason or None, "id = ? AND expires > ?", id, time.time(), by=key)
        found = self.get(id, key)
        if found.by is None:
            raise HTTPException(409, f"The request for {found.step_name} is {found.state}")
        if (found.state, found.by) != (state, key.name):
            was = f"was already {found.state} by {found.by}"
            raise HTTPException(409, f"The request for {found.step_name} {was}")
        return found

    def withdraw(self, id: str, key: Key) -> ApprovalState:
        """The agent will not make the call. An approval that it has not used lapses."""
        self.get(id, key)
        self._settle("withdrawn", "its agent cancelled the call", "id = ?", id)
        self._change(f"{_LAPSE} AND state = 'approved' AND id = ?", id)
        return self.get(id, key)

    def use(self, id: str, call: AttemptedCall) -> AttemptedCall | None:
        """Spend the answer on the very call that it is about. Only one caller can.

        Gives the call with the policies that the person was shown, since it clears no others.
        """
        found = "SELECT fingerprint FROM kyvvu_approvals WHERE id = ? AND fingerprint IS NOT NULL"
        using = f"""UPDATE kyvvu_approvals SET fingerprint = NULL, {outcomes.START_FOLLOWING}
            WHERE id = ? AND fingerprint = ? AND (state <> 'approved' OR expires > ?)"""
        for (stored,) in self._reader.rows(found, id):
            fingerprint, shown = orjson.loads(stored)
            in_time = time.time() - USE_WITHIN_SECONDS
            if fingerprint == call.fingerprint and self._change(using, id, stored, in_time):
                return replace(call, policies=frozenset(shown))
        return None

    def take_unanswered(self) -> Iterator[tuple[ApprovalState, list[str]]]:
        """REST agents' requests that closed with no answer, each once, with their policies."""
        unrecorded = "fingerprint IS NOT NULL AND outcome IS NULL AND answered_by IS NULL"
        found = f"SELECT id, fingerprint FROM kyvvu_approvals WHERE {unrecorded}"
        taking = f"UPDATE kyvvu_approvals SET outcome = 'not_run' WHERE id = ? AND {unrecorded}"
        for id, stored in self._reader.rows(f"{found} AND NOT ({_PENDING})", time.time()):
            if self._change(taking, id) and (request := self.find(id)):
                yield request, orjson.loads(stored)[1]

    def end_turn(self, agent_id: str, task_id: str) -> None:
        """The turn's requests expire, and its unused approvals lapse."""
        self._change(f"{_LAPSE} AND {_OF_TASK}", agent_id, task_id)
        self._settle("expired", "its turn ended", _OF_TASK, agent_id, task_id)

    def expire_ended(self, agent_id: str, task_ids: Collection[str]) -> None:
        """The requests expire of those of the tasks that have ended."""
        ended = """SELECT DISTINCT task_id FROM kyvvu_approvals JOIN kyvvu_tasks
            USING (agent_id, task_id)
            WHERE state = 'pending' AND agent_id = ? AND ended_by IS NOT NULL"""
        for (task_id,) in self._reader.rows(ended, agent_id):
            if task_id in task_ids:
                self._settle("expired", "its task ended", _OF_TASK, agent_id, task_id)

    def tidy(self) -> None:
        """Close the requests that nobody waits for any more, and remove old ones."""
        now = time.time()
        self._settle("expired", None, "expires <= ?", now)
        self._withdraw_abandoned()
        self._erase(f"{_LAPSE} AND expires < ?", now - 86400)
        self._erase(_REMOVE_OLD, now - KEPT_SECONDS)
        self._empty_log()

    def _withdraw_abandoned(self) -> None:
        now = time.time()
        if now - self._last_looked > RECONNECT_SECONDS:
            # This process or the database was down, so agents could not show that they wait.
            postponing = f"UPDATE kyvvu_approvals SET gone_at = ? WHERE {_PENDING} AND gone_at < ?"
            self._change(postponing, now + RETURN_SECONDS, now, now + RETURN_SECONDS)
        self._settle("withdrawn", "its agent's key was revoked", _KEY_REVOKED)
        self._settle("withdrawn", _GONE, "gone_at < ?", now)
        self._last_looked = now

    def _settle(
        self, state: str, reason: str | None, test: str, *values: Any, by: Key | None = None
    ) -> None:
        """Close the pending requests that pass `test`, and erase their arguments."""
        settling = f"""UPDATE kyvvu_approvals SET state = ?, reason = ?, answered_by = ?,
            member_of = ?, settled = CASE WHEN expires < ? THEN expires ELSE ? END, question = NULL
            WHERE state = 'pending' AND {test}"""
        person = (by.name, by.groups_json) if by else (None, "[]")
        now = time.time()
        self._erase(settling, state, reason, *person, now, now, *values)

    def _erase(self, sql: str, *values: Any) -> None:
        if self._change(sql, *values):
            self._has_erased = True
            # The change is stored, so its caller must hear so. `tidy` tries again, and reports.
            with suppress(JournalError):
                self._empty_log()

    def _empty_log(self) -> None:
        """SQLite's write-ahead log still holds the old pages.

        Writers wait while it is emptied, so it gives way to a reader quickly, and is tried again.
        """
        if self._has_erased and not self._reader.is_remote:
            self._has_erased, was_busy = False, True
            try:
                [(was_busy, *_)] = self._reader.rows("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                self._has_erased |= bool(was_busy)

    def _select(self, test: str, *values: Any, with_questions: bool = False) -> list[ApprovalState]:
        columns = _SELECT.format(question="question" if with_questions else "NULL")
        found = []
        for row in self._reader.rows(f"{columns} WHERE {test}", *values):
            fields = dict(zip(ApprovalState.model_fields, row, strict=True))
            if fields["state"] == "pending" and fields["expires"] <= time.time():
                fields.update(state="expired", question=None)
            if fields["state"] != "pending" and fields["settled"] is None:
                fields["settled"] = fields["expires"]
            if fields["state"] != "approved" or not fields["outcome"]:
                fields["outcome"] = "not_run"
            fields["question"] = fields["question"] and orjson.loads(fields["question"])
            fields["groups"] = orjson.loads(fields["groups"])
            found.append(ApprovalState(**fields))
        return found
