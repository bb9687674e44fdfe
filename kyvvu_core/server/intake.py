"""Records that Python clients send. They are outside input, so each is checked first."""

from __future__ import annotations

from hashlib import sha256
from typing import Annotated, Literal

import orjson
from pydantic import BaseModel, ConfigDict, FailFast, Field, ValidationError

from kyvvu_core.journal import policy_sets
from kyvvu_core.journal.chain import LENGTH, BrokenChain, Chain, Head, closing_kind
from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.policies.effects import Then
from kyvvu_core.server.models import (
    Cause,
    Receipt,
    Receipts,
    TaskRecords,
    Upload,
    check_value_count,
)
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS, checked_pair, checked_text
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.conversions import MAX_VALUES
from kyvvu_core.vocabulary.errors import JournalError
from kyvvu_core.vocabulary.values import JsonObject, place_text, shorten

_YEAR_3000 = 32_503_680_000
_Paths = Annotated[list[Annotated[list[str], Field(min_length=1, fail_fast=True)]], FailFast()]
_Count = Annotated[int, Field(ge=0, le=2**53)]
_Amount = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)?$", max_length=1000)]
_TASK = f"""SELECT number, {LENGTH}, ended_by, pruned_length FROM kyvvu_tasks t
    WHERE agent_id = ? AND task_id = ?"""
_UPLOADS = "SELECT uploads FROM kyvvu_uploads_taken WHERE agent_id = ? AND sender = ?"
_COUNT_UPLOAD = """INSERT INTO kyvvu_uploads_taken VALUES (?, ?, 1) ON CONFLICT (agent_id, sender)
    DO UPDATE SET uploads = kyvvu_uploads_taken.uploads + 1"""
_ID_TAKEN = "The server has other records for a task of that id"


class _Part(BaseModel):
    """A key with a default may be left out, but may not be null."""

    model_config = ConfigDict(strict=True)


class _Claim(_Part):
    policy: str
    limit: str
    count: str = ""
    amount: _Amount = "0"
    used: _Amount = "0"
    failure: str = ""


class _Outcome(_Part):
    output: JsonObject
    withheld: _Paths
    size: _Count = 0
    properties: JsonObject = {}
    answers: dict[str, bool] = {}
    not_remembered: dict[str, str] = {}
    limits: list[_Claim] = Field([], fail_fast=True)


class _Violated(_Part):
    name: str
    rule_type: str
    severity: str
    violation_details: str | None
    caused_by: Cause | None = None
    manifest: str | None = None
    mode: Literal["shadow"] = "shadow"
    then: Then = "block"


class _Context(_Part):
    declared_tools: list[str] = []
    project_root: str = ""
    own_files: list[str] = []


class _Meta(_Part):
    context: _Context = Field(default=_Context(), alias="kyvvu.context")


class _Entry(_Part):
    seq: _Count
    at: float = Field(ge=0, le=_YEAR_3000)
    memory: _Count = 0


class _Completion(_Entry):
    outcome: _Outcome
    action: None = None


class _Decision(_Entry):
    kind: str
    verb: str | None
    name: str
    properties: JsonObject
    policy_set: str | None
    input: JsonObject = {}
    size: _Count = 0
    withheld: _Paths = []
    action: Literal["allow", "warn", "block"] = "warn"
    would: Then = "warn"
    mode: Literal["shadow"] = "shadow"
    risk_score: float = Field(0, ge=0, le=1)
    violated: list[_Violated] = Field([], fail_fast=True)
    limits: list[_Claim] = Field([], fail_fast=True)
    meta: _Meta = _Meta()
    action_id: str = ""
    approved_by: str = ""
    user: dict[Literal["id"], str | int] = {}
    answers: dict[str, bool] = {}
    checks: dict[Literal["true", "false", "failed"], str] = {}
    key: str = Field("", pattern="^[0-9a-f]{64}$")
    own_id: str = Field("", pattern="^[0-9a-f]{64}$")


class _BadRecords(Exception):
    pass


def receive(database: Database, upload: Upload) -> Receipts:
    sender = (upload.agent_id, upload.sender)
    [(uploads,)] = database.rows(_UPLOADS, *sender) or [(0,)]
    if uploads < upload.uploads:
        return Receipts(uploads=uploads, tasks=[])
    receipts = [_receive_task(database, upload.agent_id, part) for part in upload.tasks]
    for digest, described in upload.policy_sets.items():
        body = orjson.dumps(captured(described.model_dump()))
        policy_sets.store(database, upload.agent_id, digest, body)
    # Counted last, so that any copy of the database that has the count has the records.
    database.change(_COUNT_UPLOAD, *sender)
    [(uploads,)] = database.rows(_UPLOADS, *sender) or [(0,)]
    return Receipts(uploads=uploads, tasks=receipts)


def _receive_task(database: Database, agent_id: str, part: TaskRecords) -> Receipt:
    """Store the records that are new, all or none. Sending them again changes nothing."""
    try:
        for _ in range(5):
            if receipt := _try_to_store(database, agent_id, part):
                return receipt
    except (_BadRecords, BrokenChain) as error:
        return Receipt(length=0, refused=str(error))
    raise JournalError(f"Others keep writing to task {part.task_id!r}")


def _try_to_store(database: Database, agent_id: str, part: TaskRecords) -> Receipt | None:
    """Check and store the new records. None if another writer changed the task meanwhile."""
    rows = database.rows(_TASK, agent_id, part.task_id) or [(None, 0, None, None)]
    [(number, length, ended_by, pruned_length)] = rows
    end = part.after + len(part.records)
    if pruned_length is not None:
        if end > pruned_length:
            raise _BadRecords("The task was pruned on the server")
        return Receipt(length=end)
    if part.after > length:
        return Receipt(length=length)
    chain = Chain(database, agent_id, part.task_id, number)
    head = chain.head_at(min(length, end))
    bodies = [record.encode() for record in part.records[head.length - part.after :]]
    last = head.hash
    for body in bodies:
        last = sha256(last + body).digest()
    if last.hex() != part.head:
        raise _BadRecords(_ID_TAKEN if length else "The records do not match their hash")
    if not bodies:
        return Receipt(length=end)
    entries = [_checked(body, position) for position, body in enumerate(bodies, length + 1)]
    _check_order(chain, head, entries, bool(ended_by))

    def append(execute: Execute) -> bool:
        # A new one for each try, since a try that is rolled back may have numbered it.
        fresh = Chain(database, agent_id, part.task_id, number)
        last: Head | None = head
        for entry, body in zip(entries, bodies, strict=True):
            assert last
            new = fresh.append(last, entry, body, execute)
            if new is None and "key" in entry and not last.length:
                # Two machines can each have an open task for one conversation. Both are kept.
                new = fresh.append(last, {**entry, "key": None}, body, execute)
            if not (last := new):
                return False
        return True

    return Receipt(length=end) if database.run(append, atomic=True) else None


def _checked(body: bytes, position: int) -> JsonObject:
    try:
        # A step's input, output, properties and meta can each be at the limit.
        check_value_count(body, 4 * MAX_VALUES)
        entry: JsonObject = orjson.loads(body)
        # A reader puts its parts a few levels deeper, and must be able to write them again.
        orjson.dumps([[[[entry]]]])
        if not isinstance(entry, dict) or "kind" not in entry:
            _Completion.model_validate(entry)
            return entry
        _Decision.model_validate(entry)
        checked_pair(entry["kind"], entry["verb"])
        checked_text("step_name", entry["name"])
        if entry.get("outcome", {}) != {}:
            _Outcome.model_validate(entry["outcome"])
        return entry
    except ValidationError as error:
        first = error.errors()[0]
        cause = shorten(f"{place_text(first['loc'])}: {first['msg']}", 200)
        raise _BadRecords(f"Record {position} is not an entry: {cause}") from None
    except (ValueError, TypeError) as error:
        raise _BadRecords(f"Record {position} is not an entry: {error}") from None


def _check_order(chain: Chain, head: Head, entries: list[JsonObject], ended: bool) -> None:
    """Steps are numbered in order, outcomes are of running steps, and nothing follows the end."""
    running: set[int] = set()

    def follow(entry: JsonObject) -> None:
        if "kind" not in entry:
            running.discard(entry["seq"])
        elif "outcome" not in entry:
            running.add(entry["seq"])

    steps = head.steps
    oldest = min((entry["seq"] for entry in entries if "kind" not in entry), default=steps + 1)
    if oldest <= steps:
        for stored, entry, _ in chain.entries(chain.head_before(oldest, head.length)):
            if stored.length <= head.length:
                follow(entry)
    for position, entry in enumerate(entries, head.length + 1):
        seq = entry["seq"]
        if "kind" not in entry:
            fits = seq in running
        elif "outcome" in entry:
            fits = seq in (0, steps + 1)
        else:
            fits = seq == steps + 1 and entry["kind"] not in TASK_BOUNDARY_KINDS
        if ended or not fits:
            raise _BadRecords(f"Record {position} cannot follow the one before it")
        follow(entry)
        steps, ended = max(steps, seq), bool(closing_kind(entry))
