"""The calls that wait for a person. Their arguments are kept until the answer, and no longer."""

from __future__ import annotations

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson
from fastapi import HTTPException

from kyvvu_core.journal.database import Database
from kyvvu_core.server.models import ApprovalState, Question
from kyvvu_core.vocabulary.approval import AttemptedCall
from kyvvu_core.vocabulary.errors import JournalError

MAX_PENDING = 1000
"""For each agent."""
LONGEST_WAIT_SECONDS = 7 * 86400
USE_WITHIN_SECONDS = 60
"""How long after its time-out an answer can still be used."""
KEPT_SECONDS = 30 * 86400
_SELECT = """SELECT id, agent_id, task_id, step_name, asked, expires, state, answered_by, reason,
    {} FROM kyvvu_approvals"""
_SPEND = "UPDATE kyvvu_approvals SET fingerprint = NULL"
_EXPIRE = "UPDATE kyvvu_approvals SET state = 'expired', question = NULL"
_PENDING = "state = 'pending' AND expires > ?"
_POST = f"""INSERT INTO kyvvu_approvals
    (id, agent_id, task_id, step_name, asked, expires, fingerprint, question, state)
    SELECT ?, ?, ?, ?, ?, ?, ?, ?, 'pending'
    WHERE (SELECT count(*) FROM kyvvu_approvals WHERE {_PENDING} AND agent_id = ?) < {MAX_PENDING}
    ON CONFLICT DO NOTHING"""


class Inbox:
    def __init__(self, database: Database, reader: Database) -> None:
        """`reader` is a connection that no decision waits for."""
        self._change, self._reader = database.change, reader
        self._has_erased = True  # An earlier process may have been killed just after erasing.

    def post(self, question: Question, call: AttemptedCall | None = None) -> ApprovalState:
        """Posting it again changes nothing. With `call`, the answer can be spent by `use`."""
        fingerprint = call and orjson.dumps([call.fingerprint, sorted(call.policies)]).decode()
        now, agent_id = time.time(), question.agent_id
        expires = now + min(question.timeout_seconds, LONGEST_WAIT_SECONDS)
        row = (question.id, agent_id, question.task_id, question.step_name, now, expires)
        self._change(_POST, *row, fingerprint, orjson.dumps(question.model_dump()), now, agent_id)
        if not (known := self.find(question.id)):
            raise HTTPException(429, f"The agent already has {MAX_PENDING:,} requests in the inbox")
        if (known.agent_id, known.task_id) != (agent_id, question.task_id):
            raise HTTPException(409, "Another request has that id")
        return known

    def find(self, id: str) -> ApprovalState | None:
        return next(iter(self._select("WHERE id = ?", id)), None)

    def count(self) -> int:
        counting = f"SELECT count(*) FROM kyvvu_approvals WHERE {_PENDING}"
        return int(self._reader.rows(counting, time.time())[0][0])

    def pending(self, limit: int, skip: int, with_questions: bool) -> list[ApprovalState]:
        """Oldest first, so that a new request moves no button under a person's finger."""
        order = f"WHERE {_PENDING} ORDER BY asked, id LIMIT ? OFFSET ?"
        return self._select(order, time.time(), limit, skip, with_questions=with_questions)

    def settled(self, limit: int) -> list[ApprovalState]:
        order = f"WHERE NOT ({_PENDING}) ORDER BY asked DESC LIMIT ?"
        return self._select(order, time.time(), limit)

    def answer(self, id: str, approved: bool, by: str, reason: str | None) -> ApprovalState:
        """The first answer stands."""
        state = "approved" if approved else "denied"
        self._erase(
            f"""UPDATE kyvvu_approvals SET state = ?, answered_by = ?, reason = ?, question = NULL
            WHERE id = ? AND {_PENDING}""",
            *(state, by, reason or None, id, time.time()),
        )
        if not (found := self.find(id)):
            raise HTTPException(404, "There is no such request")
        if (found.state, found.by) != (state, by):
            was = f"was already {found.state} by {found.by}" if found.by else "has expired"
            raise HTTPException(409, f"The request for {found.step_name} {was}")
        return found

    def use(self, id: str, call: AttemptedCall) -> AttemptedCall | None:
        """Spend the answer on the very call that it is about. Only one caller can.

        Gives the call with the policies that the person was shown, since it clears no others.
        """
        found = "SELECT fingerprint FROM kyvvu_approvals WHERE id = ? AND fingerprint IS NOT NULL"
        using = f"""{_SPEND}
            WHERE id = ? AND fingerprint = ? AND (state <> 'approved' OR expires > ?)"""
        for (stored,) in self._reader.rows(found, id):
            fingerprint, shown = orjson.loads(stored)
            in_time = time.time() - USE_WITHIN_SECONDS
            if fingerprint == call.fingerprint and self._change(using, id, stored, in_time):
                return replace(call, policies=frozenset(shown))
        return None

    def lapse(self, agent_id: str, task_id: str) -> None:
        """The turn has ended, and its approvals with it."""
        unused = "fingerprint IS NOT NULL AND agent_id = ? AND task_id = ?"
        self._change(f"{_SPEND} WHERE {unused}", agent_id, task_id)
        self._withdraw(agent_id, task_id)

    def withdraw_ended(self, agent_id: str, task_ids: Collection[str]) -> None:
        """Nobody is asked about a call that can no longer run."""
        ended = """SELECT DISTINCT task_id FROM kyvvu_approvals JOIN kyvvu_tasks
            USING (agent_id, task_id)
            WHERE state = 'pending' AND agent_id = ? AND ended_by IS NOT NULL"""
        for (task_id,) in self._reader.rows(ended, agent_id):
            if task_id in task_ids:
                self._withdraw(agent_id, task_id)

    def _withdraw(self, agent_id: str, task_id: str) -> None:
        waiting = "state = 'pending' AND agent_id = ? AND task_id = ?"
        self._erase(f"{_EXPIRE} WHERE {waiting}", agent_id, task_id)

    def tidy(self) -> None:
        """Erase what has expired."""
        now = time.time()
        self._erase(f"{_EXPIRE} WHERE state = 'pending' AND expires <= ?", now)
        self._erase(f"{_SPEND} WHERE fingerprint IS NOT NULL AND expires < ?", now - 86400)
        self._erase("DELETE FROM kyvvu_approvals WHERE asked < ?", now - KEPT_SECONDS)
        self._empty_log()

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

    def _select(self, rest: str, *values: Any, with_questions: bool = False) -> list[ApprovalState]:
        sql = f"{_SELECT.format('question' if with_questions else 'NULL')} {rest}"
        found = []
        for row in self._reader.rows(sql, *values):
            fields = dict(zip(ApprovalState.model_fields, row, strict=True))
            if fields["state"] == "pending" and fields["expires"] <= time.time():
                fields.update(state="expired", question=None)
            fields["question"] = fields["question"] and orjson.loads(fields["question"])
            found.append(ApprovalState(**fields))
        return found
