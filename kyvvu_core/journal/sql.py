"""The store on either SQL database."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from functools import cached_property, partial

import orjson

from kyvvu_core.engine import Plan
from kyvvu_core.engine.compiled import CompiledPolicies
from kyvvu_core.journal import policy_sets
from kyvvu_core.journal.chain import Chain, closing_kind
from kyvvu_core.journal.conversations import key_digest, own_id
from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.journal.entry import restored, stored_entry
from kyvvu_core.journal.handle import StepHandle
from kyvvu_core.journal.sealed_memory import (
    MAX_TASK_MEMORY,
    SealedMemory,
    TaskMemory,
    erase_task,
    insert_row,
)
from kyvvu_core.journal.sql_ledger import SqlLedger, forget_task
from kyvvu_core.journal.store import Behind, Event, Events
from kyvvu_core.process.waiting import WouldWait
from kyvvu_core.vocabulary.errors import JournalError, TaskClosedError, TaskStateError
from kyvvu_core.vocabulary.values import JsonObject

logger = logging.getLogger("kyvvu")


class SqlStore:
    is_durable = True

    def __init__(self, database: Database, full: bool, memory_key: object) -> None:
        self.database, self.full = database, full
        self.memory = SealedMemory(database, memory_key)
        self.ledger = SqlLedger(database)
        self.is_remote = database.is_remote
        self.described: set[tuple[str, str]] = set()
        """The agents and digests of the policy sets that this process has stored."""

    def describe(self, agent_id: str, program: CompiledPolicies) -> None:
        """Store what a policy set holds. Only reports read that, so a failure stops no step."""
        body = orjson.dumps(policy_sets.describe(program.offered, agent_id))
        try:
            policy_sets.store(self.database, agent_id, program.digest, body)
        except WouldWait:
            return
        except JournalError as error:
            logger.warning("kyvvu: the list of policies in force was not stored. %s", error)
        self.described.add((agent_id, program.digest))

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
        for number, task_id in self.database.rows(found, agent_id, key_digest(key)):
            return SqlLog(self, Chain(self.database, agent_id, task_id, number), key)
        return None


class SqlLog:
    def __init__(self, store: SqlStore, chain: Chain, key: str | None) -> None:
        self.task_id, self.key = chain.task_id, key
        self._store, self.chain = store, chain
        self._head, self._nonce = chain.origin, os.urandom(4).hex()
        self._memory_size = 0
        """How many bytes the task has kept, up to `_head`."""

    @cached_property
    def _memory(self) -> TaskMemory:
        return TaskMemory(self._store.memory, self.chain)

    def append(self, event: Event, handle: StepHandle, plan: Plan, facts: int) -> None:
        entry = stored_entry(event, handle, plan, facts, self._store.full)
        # Two writers never store the same bytes, so each can tell its own record.
        entry["nonce"] = f"{self._nonce}{os.getpid():x}"
        is_first = not self._head.length
        if is_first and self.key is not None:
            entry["key"], entry["own_id"] = key_digest(self.key), key_digest(own_id(self.key))
        has_memory = plan.program.has_memory or self._memory_size or handle.step.kept
        also = self._memory_change(event, handle, entry, plan) if has_memory else None
        if (
            handle.to_claim
            or handle.to_stop
            or (plan.program.has_task_limits and closing_kind(entry))
        ):
            also = partial(self._with_shared_changes, handle, closing_kind(entry), also)
        if not (head := self.chain.append(self._head, entry, orjson.dumps(entry), also=also)):
            if is_first:
                self._store.find(self.chain.agent_id, self.task_id)
                raise TaskStateError(f"Task {self.task_id!r} is already open: use resume_task")
            raise Behind
        self._head, self._memory_size = head, entry.get("memory", self._memory_size)
        handle.stored_slots, handle.to_stop = handle.step.kept, None
        if "kind" in entry:
            handle.entry = entry
        elif handle.entry:
            handle.entry["outcome"] = entry["outcome"]
        if (self.chain.agent_id, plan.program.digest) not in self._store.described:
            self._store.describe(self.chain.agent_id, plan.program)

    def _with_shared_changes(
        self,
        handle: StepHandle,
        ended_by: str | None,
        other: Callable[[Execute, int], None] | None,
        execute: Execute,
        number: int,
    ) -> None:
        """Write `other`, and what the event changes outside its task: stops and counts."""
        if other:
            other(execute, number)
        if handle.to_stop:
            handle.to_stop(execute)
        # Last, since other tasks wait for these counts until the commit.
        if handle.to_claim:
            self._store.ledger.add_inside(execute, *handle.to_claim)
        if ended_by:
            forget_task(self._store.database, execute, self.chain.agent_id, self.task_id)

    def _memory_change(
        self, event: Event, handle: StepHandle, entry: JsonObject, plan: Plan
    ) -> Callable[[Execute, int], None] | None:
        """What to write along with the record. If it keeps something, `entry` gets the new size."""
        if closing_kind(entry):
            return partial(erase_task, self._store.database) if self._memory_size else None
        kept = handle.step.kept
        added = {slot: kept[slot] for slot in kept if slot not in handle.stored_slots}
        # Also for a step that keeps nothing yet: its outcome may, and then it has already run.
        if added or (event.admits and plan.program.needs_memory):
            try:
                self._store.memory.require_key()
            except JournalError:
                if plan.program.needs_memory:
                    raise
                # It is only for policies in shadow mode. A reader will find the row missing.
                entry["memory"] = self._memory_size + 1
                return None
        if not added:
            return None
        position = self._head.length + 1
        sealed = self._memory.seal(added, position)
        entry["memory"] = self._memory_size + len(sealed)
        return partial(insert_row, sealed, position) if entry["memory"] <= MAX_TASK_MEMORY else None

    def read(self, in_flight: Mapping[int, StepHandle], with_memory: bool) -> Events:
        for head, entry, _ in self.chain.entries():
            if head.length > self._head.length:
                return
            yield self._restored(entry, head.length, in_flight, with_memory)

    def read_new(self, in_flight: Mapping[int, StepHandle], with_memory: bool) -> Events:
        for head, entry, _ in self.chain.entries(self._head):
            # Before the head moves, so that an event is read again if its memory could not be.
            event = self._restored(entry, head.length, in_flight, with_memory)
            self._head, self._memory_size = head, entry.get("memory", self._memory_size)
            yield event

    def _restored(
        self,
        entry: JsonObject,
        position: int,
        in_flight: Mapping[int, StepHandle],
        with_memory: bool,
    ) -> tuple[Event, StepHandle]:
        if not (with_memory and "memory" in entry):
            return restored(entry, in_flight)
        added = self._memory.open(position, entry["memory"])
        event, handle = restored(entry, in_flight)
        handle.stored_slots = kept = {**handle.step.kept, **added}
        handle.step = handle.step._replace(kept=kept)
        return event, handle

    def release(self) -> None: ...
