"""The store on either SQL database."""

from __future__ import annotations

import os
from collections.abc import Mapping
from hashlib import sha256

import orjson

from kyvvu_core.engine import Plan
from kyvvu_core.journal.chain import Chain
from kyvvu_core.journal.database import Database
from kyvvu_core.journal.entry import restored, stored_entry
from kyvvu_core.journal.handle import StepHandle
from kyvvu_core.journal.store import Behind, Event, Events
from kyvvu_core.vocabulary.errors import TaskClosedError, TaskStateError


class SqlStore:
    is_durable = True

    def __init__(self, database: Database, full: bool) -> None:
        self.database, self.full = database, full
        self.is_remote = database.is_remote

    def create(self, agent_id: str, task_id: str, key: str | None) -> SqlLog:
        return SqlLog(self, Chain(self.database, agent_id, task_id, None), key)

    def find(self, agent_id: str, task_id: str) -> SqlLog | None:
        found = "SELECT number, ended_by FROM kyvvu_tasks WHERE agent_id = ? AND task_id = ?"
        for number, ended_by in self.database.rows(found, agent_id, task_id):
            if ended_by:
                raise TaskClosedError(f"Task {task_id!r} has ended")
            return SqlLog(self, Chain(self.database, agent_id, task_id, number), None)
        return None

    def find_keyed(self, agent_id: str, key: str) -> SqlLog | None:
        found = "SELECT number, task_id FROM kyvvu_tasks WHERE agent_id = ? AND open_key = ?"
        for number, task_id in self.database.rows(found, agent_id, _key_digest(key)):
            return SqlLog(self, Chain(self.database, agent_id, task_id, number), key)
        return None


def _key_digest(key: str) -> str:
    return sha256(key.encode(errors="surrogatepass")).hexdigest()


class SqlLog:
    def __init__(self, store: SqlStore, chain: Chain, key: str | None) -> None:
        self.task_id, self.key = chain.task_id, key
        self._store, self.chain = store, chain
        self._head, self._nonce = chain.origin, os.urandom(4).hex()

    def append(self, event: Event, handle: StepHandle, plan: Plan, facts: int) -> None:
        entry = stored_entry(event, handle, plan, facts, self._store.full)
        # Two writers never store the same bytes, so each can tell its own record.
        entry["nonce"] = f"{self._nonce}{os.getpid():x}"
        is_first = not self._head.length
        if is_first and self.key is not None:
            entry["key"] = _key_digest(self.key)
        if not (head := self.chain.append(self._head, entry, orjson.dumps(entry))):
            if is_first:
                self._store.find(self.chain.agent_id, self.task_id)
                raise TaskStateError(f"Task {self.task_id!r} is already open: use resume_task")
            raise Behind
        self._head = head
        if "kind" in entry:
            handle.entry = entry
        elif handle.entry:
            handle.entry["outcome"] = entry["outcome"]

    def read(self, in_flight: Mapping[int, StepHandle]) -> Events:
        for head, entry, _ in self.chain.entries():
            if head.length > self._head.length:
                return
            yield restored(entry, in_flight)

    def read_new(self, in_flight: Mapping[int, StepHandle]) -> Events:
        for head, entry, _ in self.chain.entries(self._head):
            self._head = head
            yield restored(entry, in_flight)

    def release(self) -> None: ...
