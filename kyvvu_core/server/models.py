"""The bodies of the REST routes."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictBool

from kyvvu_core.behavior import Behavior, checked_text
from kyvvu_core.capture import checked_json
from kyvvu_core.policy_engine import EvalContext
from kyvvu_core.values import JsonObject

LONGEST_WAIT_SECONDS = 7 * 86400


def _is_text(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character")
    return text


_IsJson = BeforeValidator(partial(checked_json, name="it"))
TaskId = Annotated[str, AfterValidator(partial(checked_text, "task_id"))]
ApprovalId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{8,100}$")]
Timeout = Annotated[
    float, Field(ge=0, allow_inf_nan=False, description="Anything over a week counts as a week.")
]
Reason = Annotated[str, Field(max_length=500), AfterValidator(_is_text)]
Context = Annotated[EvalContext, _IsJson]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class RegisterRequest(Body):
    agent_data: Annotated[JsonObject, _IsJson]
    context: Context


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
    caused_by: Cause | None


class Verdict(BaseModel):
    action: Literal["allow", "warn", "block"]
    risk_score: float
    policies: list[PolicyVerdict]
    action_id: str | None
    blocked: bool
    recorded_seq: int | None
    approvable: bool
    approval_id: str | None = Field(description="Set if the call now waits in the inbox.")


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
    registration_blocked: bool = Field(description="Of the agent whose key was sent, if one was.")


class ServedManifest(BaseModel):
    source: str
    base64: str


class ServedPolicies(BaseModel):
    agent_key: str
    version: str
    manifests: list[ServedManifest] | None = Field(description="None if you `have` this version.")


class TaskRecords(Body):
    task_id: TaskId
    after: int = Field(ge=0, le=2**53, description="How many of its records come before these.")
    records: list[str] = Field(description="Journal entries, byte for byte.")
    head: str = Field(pattern="^[0-9a-f]{64}$", description="The chain's hash after the last one.")


class Upload(Body):
    agent_id: str
    tasks: list[TaskRecords] = Field(max_length=1000)


class Receipt(BaseModel):
    length: int = Field(description="Go on after this many records.")
    refused: str | None = None


class Receipts(BaseModel):
    tasks: list[Receipt]


class Finding(BaseModel):
    reason: str
    field: str | None = None
    value: Annotated[Any, _IsJson] = None


class BlockingPolicy(BaseModel):
    name: str
    details: str | None = None
    caused_by: Cause | None = None
    findings: list[Finding] = []


class Question(BaseModel):
    """One call, with all that a person needs to decide."""

    id: ApprovalId
    agent_id: str
    task_id: TaskId
    kind: str
    verb: str | None = None
    step_name: Annotated[str, AfterValidator(partial(checked_text, "step_name"))]
    arguments: Annotated[JsonObject, _IsJson]
    properties: Annotated[JsonObject, _IsJson] = {}
    policies: list[BlockingPolicy]
    timeout_seconds: Timeout = 600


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
    state: Literal["pending", "approved", "denied", "expired"]
    by: str | None
    reason: str | None
    question: Question | None = Field(None, description="For an approver, while it is pending.")


class Approvals(BaseModel):
    pending: list[ApprovalState]


class Problem(BaseModel):
    detail: str | list[JsonObject]
