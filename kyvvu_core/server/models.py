"""The bodies of the REST routes."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictBool

from kyvvu_core.client.policy_engine import EvalContext
from kyvvu_core.journal.policy_sets import RecordedSet
from kyvvu_core.journal.record import timestamp
from kyvvu_core.policies.effects import Mode, Then
from kyvvu_core.vocabulary.approval import may_approve, members_text
from kyvvu_core.vocabulary.behavior import Behavior, checked_text, repaired_text
from kyvvu_core.vocabulary.capture import checked_json
from kyvvu_core.vocabulary.errors import KyvvuValidationError
from kyvvu_core.vocabulary.values import JsonObject

CLOCK_SKEW_SECONDS = 300


def check_value_count(content: bytes, limit: int) -> None:
    """Refuse JSON with too many values, unparsed: a small one takes thirty times its size."""
    if len(content) <= limit:
        return
    unescaped, values, quotes = content.replace(b"\\\\", b"").replace(b'\\"', b""), 0, 0
    for start in range(0, len(unescaped), 2**20):
        parts = unescaped[start : start + 2**20].split(b'"')
        outside_strings = b"".join(parts[quotes % 2 :: 2])
        values += sum(map(outside_strings.count, b",[{"))
        quotes += len(parts) - 1
        if max(values, quotes / 4) > limit:
            raise ValueError(f"it has more than the limit of {limit:,} values")


def check_clock(context: EvalContext | None) -> None:
    """Refuse a `now` that is not the server's time, lest the caller think that it was used."""
    if context and abs(context.clock() - time.time()) > CLOCK_SKEW_SECONDS:
        raise KyvvuValidationError(
            f"context.now is not the server's time, {timestamp(time.time())}, which is the one "
            "that policies see. Leave it out. To try another hour, use `kyvvu try`."
        )


_IsJson = BeforeValidator(partial(checked_json, name="it"))
TaskId = Annotated[str, AfterValidator(partial(checked_text, "task_id"))]
AgentId = Annotated[str, Field(min_length=1), AfterValidator(partial(repaired_text, "agent_id"))]
TaskName = Annotated[str, AfterValidator(partial(checked_text, "task"))]
Amount = Annotated[str, Field(pattern=r"^[0-9]{1,400}(\.[0-9]{1,400})?$")]
ApprovalId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{8,100}$")]
Timeout = Annotated[
    float, Field(ge=0, allow_inf_nan=False, description="Anything over a week counts as a week.")
]
Reason = Annotated[str, Field(max_length=500, pattern=r"^[^\x00]*$")]
Context = Annotated[EvalContext, _IsJson]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class RegistrationFinding(BaseModel):
    name: Annotated[str, _IsJson]
    severity: Literal["low", "medium", "high", "critical"]
    details: Annotated[str | None, _IsJson] = None
    mode: Mode = "enforce"
    then: Then = "block"


class RegisterRequest(Body):
    agent_data: Annotated[JsonObject, _IsJson]
    context: Context
    findings: list[RegistrationFinding] = Field(
        [], fail_fast=True, description="What a client that decides by itself found in the record."
    )


class EvaluateRequest(Body):
    intended: Behavior
    context: Context
    ask: StrictBool = Field(False, description="Put a block that a person can clear in the inbox.")
    timeout_seconds: Timeout = 600
    approval_id: ApprovalId | None = Field(None, description="The answered request for this call.")


class RecordRequest(Body):
    step: Behavior
    context: Context | None = None


class EndTaskRequest(Body):
    task_id: TaskId
    agent_id: str


class Cause(Body):
    seq: int = Field(ge=1, le=2**53, strict=True)
    step_name: str


class PolicyVerdict(BaseModel):
    policy_id: Any
    name: str
    rule_type: str
    severity: str
    violated: bool
    violation_details: str | None
    manifest_id: Any
    manifest_name: str | None
    approvers: list[str] = Field(description="The groups whose yes clears it. With none, anyone's.")
    caused_by: Cause | None
    mode: Mode = Field(description="In `shadow`, a violation has no effect.")


class Verdict(BaseModel):
    action: Literal["allow", "warn", "block"]
    risk_score: float
    would: Then | None = Field(description="What the policies in shadow mode would have done.")
    policies: list[PolicyVerdict]
    action_id: str | None
    blocked: bool
    recorded_seq: int | None
    approvable: bool
    approval_id: str | None = Field(description="Set if the call now waits in the inbox.")
    denial: str | None = Field(description="If it was asked about and got no yes: who, and why.")


class Recorded(BaseModel):
    seq: int | None = Field(description="None for a blocked boundary.")
    task_id: str
    blocked: bool = Field(description="It had not been evaluated, and is on record as blocked.")


class Ended(BaseModel):
    status: Literal["ok"]
    task_id: str


class Health(BaseModel):
    loaded: bool
    load_state: str
    source: str
    policy_count: int
    policies_offered: int
    stale: bool
    governed: bool
    mode: str = Field(description="`shadow` if no policy is enforced.")
    shadow_count: int = Field(description="How many of the policies are in shadow mode.")
    registration_blocked: bool = Field(description="Of the agent whose key was sent, if one was.")


class StopOrder(Body):
    agent_id: AgentId
    task_id: TaskName | None = Field(None, description="Its id, or its conversation's.")
    reason: Reason | None = None


class Stop(BaseModel):
    id: ApprovalId
    agent_id: str
    task_id: TaskName | None = Field(description="None if the whole agent is stopped.")
    conversation: str | None = Field(pattern="^[0-9a-f]{64}$", description="Its key's digest.")
    at: float
    by: str
    reason: str


class Stopped(Stop):
    is_known: bool = Field(description="False if nothing of that agent or task is on record yet.")


class Stops(BaseModel):
    stops: list[Stop] = Field(description="Those in force.")


class Resumed(Stops):
    lifted: list[Stop]


class StopTaken(BaseModel):
    in_force: bool


class Terms(Body):
    name: str
    policy: str
    manifest: str | None
    scope: Literal["agent", "all"]
    max: Amount
    window: int | None = Field(ge=1, le=10**12, description="In seconds.")
    counts_after: bool


class ClaimToRead(Body):
    terms: Terms
    amount: Amount
    key: str = Field(pattern="^#[0-9a-f]{64}$", description="A digest of the value of `per`.")


class ReadClaims(Body):
    task_id: TaskId
    claims: list[ClaimToRead] = Field(max_length=1000, fail_fast=True)


class ClaimAnswer(BaseModel):
    count: str
    used: Amount
    fits: bool
    room_at: float | None


class ClaimAnswers(BaseModel):
    claims: list[ClaimAnswer]


class ClaimToMake(Body):
    terms: Terms
    amount: Amount
    count: str = Field(pattern="^[0-9a-f]{36}$")
    fits: bool | None = Field(description="As it was read. None for what an outcome has shown.")


class MakeClaims(Body):
    task_id: TaskId
    claim_id: ApprovalId = Field(description="Random. A request that comes again counts once.")
    claims: list[ClaimToMake] = Field(max_length=1000, fail_fast=True)


class ClaimsMade(BaseModel):
    is_made: bool = Field(description="False if a `fits` has changed: read and judge again.")


class WantedCounts(Body):
    agent_id: AgentId | None = None
    policy: str | None = None
    key: str | None = Field(None, description="A value of `per`, as text or JSON.")
    task_id: str | None = Field(None, description="The task that made the last claim.")
    id: str | None = Field(None, description="An id, or its beginning.")


class ResetOrder(WantedCounts):
    reason: Reason | None = None


class Count(BaseModel):
    id: str
    policy: str
    manifest: str | None
    scope: str
    agent_id: str | None
    used: str
    max: str
    window: str | None
    frees_at: str | None = Field(description="When its oldest claim leaves the window.")
    last_claim_at: str
    last_task_id: str


class Counts(BaseModel):
    counts: list[Count]
    has_more: bool


class ServedPolicies(BaseModel):
    agent_key: str
    version: str
    manifests: list[dict[str, str]] | None = Field(
        description="Each one's `source` and `base64`. None if you `have` this version."
    )
    stops: list[Stop] | None = Field(description="The agent's. They are part of the version.")


class TaskRecords(Body):
    task_id: TaskId
    after: int = Field(ge=0, le=2**53, description="How many of its records come before these.")
    records: list[str] = Field(fail_fast=True, description="Journal entries, byte for byte.")
    head: str = Field(pattern="^[0-9a-f]{64}$", description="The chain's hash after the last one.")


class Upload(Body):
    agent_id: str
    sender: ApprovalId = Field("anonymous", description="A random name for the client's journal.")
    uploads: int = Field(0, ge=0, description="The highest count that the sender was told of.")
    tasks: list[TaskRecords] = Field(max_length=1000, fail_fast=True)
    policy_sets: dict[Annotated[str, Field(pattern="^[0-9a-f]{16}$")], RecordedSet] = Field(
        {}, max_length=10, description="What the policy sets hold that records name by a digest."
    )


class Receipt(BaseModel):
    length: int = Field(description="Go on after this many records.")
    refused: str | None = None


class Receipts(BaseModel):
    uploads: int = Field(description="Unless it is above the sender's, records have been lost.")
    tasks: list[Receipt]


class Compared(BaseModel):
    field: str | None = None
    value: Annotated[Any, _IsJson] = None


class Finding(Compared):
    reason: str
    values: list[Compared] = Field([], fail_fast=True)


class BlockingPolicy(BaseModel):
    name: str
    details: str | None = None
    approvers: list[str] = Field([], fail_fast=True)
    caused_by: Cause | None = None
    findings: list[Finding] = Field([], fail_fast=True)


class Question(BaseModel):
    """One call, with all that a person needs to decide."""

    id: ApprovalId
    agent_id: str
    task_id: TaskId
    kind: str
    verb: str | None = None
    step_name: Annotated[str, AfterValidator(partial(checked_text, "step_name"))]
    user_id: Annotated[str | int | None, _IsJson] = None
    arguments: Annotated[JsonObject, _IsJson]
    properties: Annotated[JsonObject, _IsJson] = {}
    policies: list[BlockingPolicy] = Field(fail_fast=True)
    timeout_seconds: Timeout = 600

    def why_not_answerable(self, groups: Sequence[str]) -> str | None:
        """Why a person in these groups may not answer it. None if they may."""
        unmet = [
            each.approvers for each in self.policies if not may_approve(groups, each.approvers)
        ]
        if not unmet:
            return None
        own = f"Your key is in {', '.join(groups)}." if groups else "Your key is in no group."
        return f"Only {members_text(unmet)} can answer this request. {own}"


class Answer(Body):
    approved: StrictBool
    reason: Reason | None = None


class ApprovalState(BaseModel):
    id: str
    agent_id: str
    task_id: str
    step_name: str
    asked: float
    expires: float
    settled: float | None = Field(description="When it was answered, or stopped waiting.")
    state: Literal["pending", "approved", "denied", "expired", "withdrawn"]
    by: str | None
    reason: str | None
    groups: list[str] = Field(description="Those of the person who answered.")
    outcome: Literal["not_run", "unknown", "blocked", "started", "ran", "failed"] = Field(
        description="Of the call. `unknown`: the agent has its approval, and no record has come."
    )
    gone_at: float | None = Field(None, exclude=True)
    question: Question | None = Field(None, description="For an approver, while it is pending.")


class Approvals(BaseModel):
    pending: list[ApprovalState]


class Problem(BaseModel):
    detail: str | list[JsonObject]
