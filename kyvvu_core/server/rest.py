"""The REST routes."""

from __future__ import annotations

import asyncio
import time
from base64 import b64encode
from hashlib import sha256
from itertools import islice
from pathlib import PurePath
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import generate_latest

from kyvvu_core.journal.counts import CountFilter, listed_counts, reset_count
from kyvvu_core.journal.operator import Act
from kyvvu_core.server import intake, models
from kyvvu_core.server.access import (
    MAX_UPLOAD,
    bearer_key,
    json_response,
    key_of,
    router_for,
    service_of,
)
from kyvvu_core.server.agents import Registration, ServedAgent
from kyvvu_core.server.browser import is_browser, page
from kyvvu_core.server.decisions import verdict_json
from kyvvu_core.server.inbox import RECONNECT_SECONDS
from kyvvu_core.server.keys import Role
from kyvvu_core.server.metrics import Metrics
from kyvvu_core.vocabulary.values import JsonObject, printable

_ANSWER_CHECK_SECONDS = 0.2
_COUNTS_LISTED = 1000
_PROBLEMS = {
    401: "No key, or a revoked one.",
    403: "The key's role, or its groups, may not do this.",
    404: "No such approval request.",
    409: "The task or request is in another state, or is another agent's.",
    413: "The body is too large.",
    422: "The body is not JSON, or a field is missing or wrong.",
    429: "The key is over its share, so wait for `Retry-After`; or the agent's inbox is full.",
    503: "The journal cannot be used, so the step must not run.",
}


def _router(*roles: Role, **options: Any) -> APIRouter:
    responses = {
        status: {"model": models.Problem, "description": text} for status, text in _PROBLEMS.items()
    }
    return router_for(*roles, tags=[f"role: {', '.join(roles)}"], responses=responses, **options)


anyone = APIRouter(tags=["no key"])
agents = _router(Role.agent)
uploads = _router(Role.agent, limit=MAX_UPLOAD)
people = _router(Role.viewer, Role.approver)
approvers = _router(Role.approver)
agents_and_approvers = _router(Role.agent, Role.approver)
every_role = _router(*Role)
ROUTERS = (agents, uploads, people, approvers, agents_and_approvers, every_role, anyone)


def _own_id(request: Request, *named: str | None) -> str:
    """The id of the key's agent, if the body names no other."""
    key = key_of(request)
    if not key.agent_id or not {None, key.agent_id, key.name}.issuperset(named):
        raise HTTPException(409, f"The key is that of the agent {key.agent_id!r}, and no other")
    return key.agent_id


def _own_agent(request: Request, *named: str | None) -> ServedAgent:
    return service_of(request).agents.of(_own_id(request, *named), key_of(request).registration)


@agents.post("/evaluate", response_model=models.Verdict)
def evaluate(body: models.EvaluateRequest, request: Request) -> JsonObject:
    """Judge a step before it runs. An allowed step is reserved, and a blocked one is recorded."""
    agent = _own_agent(request, body.intended.agent_id, body.context.agent_id)
    return service_of(request).decisions.evaluate(agent, body, key_of(request))


@agents.post("/record", response_model=models.Recorded)
def record(body: models.RecordRequest, request: Request) -> JsonObject:
    """Complete an evaluated step. A boundary, or any other step, is judged and recorded at once."""
    agent = _own_agent(request, body.step.agent_id, body.context.agent_id if body.context else None)
    return service_of(request).decisions.record(agent, body)


@agents.post("/end_task")
def end_task(body: models.EndTaskRequest, request: Request) -> models.Ended:
    """Be done with a task. If it is still open, it is closed with `task.end`."""
    service_of(request).decisions.end_task(_own_agent(request, body.agent_id), body.task_id)
    return models.Ended(status="ok", task_id=body.task_id)


@agents.post("/register_agent", response_model=models.Verdict)
def register_agent(body: models.RegisterRequest, request: Request) -> JsonObject:
    """Judge and store the agent record. After a block, every step is blocked until one passes."""
    agent_id = _own_id(request, body.context.agent_id)
    models.check_clock(body.context)
    registration = Registration(
        record=body.agent_data, context=body.context, own_findings=body.findings
    )
    return verdict_json(service_of(request).agents.register(agent_id, registration))


@agents.get("/policies", response_model=models.ServedPolicies)
def policies(request: Request, have: str = "") -> JsonObject:
    """The manifests in force, byte for byte, and the stops, for a client that decides by itself."""
    manifests = [
        {
            "source": printable(PurePath(each.source).name),
            "base64": b64encode(each.content).decode(),
        }
        for each in service_of(request).source.manifests
    ]
    stopped = service_of(request).switch.stops.look(_own_id(request))
    version = sha256(orjson.dumps(manifests) + stopped.version.encode()).hexdigest()[:32]
    reply = {"agent_key": key_of(request).name, "version": version}
    if have == version:
        return {**reply, "manifests": None, "stops": None}
    return {**reply, "manifests": manifests, "stops": [stop.as_json() for stop in stopped.stops]}


@uploads.post("/records")
def records(body: models.Upload, request: Request) -> models.Receipts:
    """Take records from a Python client's journal. Each is stored once, however often it comes."""
    service, body.agent_id = service_of(request), _own_id(request, body.agent_id)
    receipts = intake.receive(service.database, body)
    pairs = zip(body.tasks, receipts.tasks, strict=False)
    taken = {task.task_id for task, receipt in pairs if not receipt.refused}
    service.inbox.expire_ended(body.agent_id, taken)
    return receipts


@agents.post("/approvals")
def ask(body: models.Question, request: Request) -> models.ApprovalState:
    """For a client that decides by itself. Others pass `ask` to /evaluate."""
    body.agent_id = _own_id(request, body.agent_id)
    return service_of(request).inbox.post(body, key_of(request))


@people.get("/approvals")
def pending_approvals(
    request: Request, skip: Annotated[int, Query(ge=0, le=10**9)] = 0
) -> models.Approvals:
    """The 50 oldest requests that wait."""
    may_answer = key_of(request).role == Role.approver
    return models.Approvals(pending=service_of(request).inbox.pending(50, skip, may_answer))


@every_role.get("/approvals/{id}")
async def approval(
    id: models.ApprovalId, request: Request, wait: Annotated[float, Query(ge=0, le=60)] = 0
) -> models.ApprovalState:
    """How a request stands. While it is pending, the reply takes up to `wait` seconds.

    An agent that has begun to wait must go on waiting, or its request is withdrawn.
    """
    service, key, deadline = service_of(request), key_of(request), time.time() + wait
    while True:
        found = await run_in_threadpool(service.inbox.check, id, key, deadline if wait else None)
        if found.state != "pending" or time.time() >= deadline or service.stopping.is_set():
            return found
        await asyncio.sleep(_ANSWER_CHECK_SECONDS)
        if await request.is_disconnected():
            if key.agent_id:
                back_by = time.time() + RECONNECT_SECONDS
                await run_in_threadpool(service.inbox.expect_agent, id, key, back_by)
            return found


@agents.post("/approvals/{id}/withdraw")
def withdraw(id: models.ApprovalId, request: Request) -> models.ApprovalState:
    """Take back a request whose call will not be made. It can no longer be approved or used."""
    service = service_of(request)
    withdrawn = service.inbox.withdraw(id, key_of(request))
    service.decisions.record_unanswered()
    return withdrawn


@approvers.post("/approvals/{id}/answer")
def answer(id: models.ApprovalId, body: models.Answer, request: Request) -> models.ApprovalState:
    """Approve or deny one call. Who answered goes on record, and the arguments are erased."""
    return service_of(request).inbox.answer(id, key_of(request), body.approved, body.reason)


@agents_and_approvers.post("/stop")
def stop(body: models.StopOrder, request: Request) -> models.Stopped:
    """Block every later step of an agent, or of one task. An agent's key stops only that agent."""
    if key_of(request).role == Role.agent:
        _own_id(request, body.agent_id)
    return service_of(request).switch.stop(body, key_of(request))


@approvers.post("/resume")
def resume(body: models.StopOrder, request: Request) -> models.Resumed:
    """Lift the stop of an agent, or that of one task. Neither lifts the other."""
    return service_of(request).switch.resume(body, key_of(request))


@people.get("/stops")
def stops(request: Request, agent_id: models.AgentId | None = None) -> models.Stops:
    """What is stopped now."""
    return service_of(request).switch.listed(agent_id)


@agents.post("/stops")
def take_stop(body: models.Stop, request: Request) -> models.StopTaken:
    """Take a stop that a Python client has made. It is stored once, however often it comes."""
    body.agent_id = _own_id(request, body.agent_id)
    return models.StopTaken(in_force=service_of(request).switch.take(body, key_of(request)))


@agents.post("/claims/read", response_model=models.ClaimAnswers)
def read_claims(body: models.ReadClaims, request: Request) -> JsonObject:
    """Whether a step's claims would fit, for a client that decides by itself. Stores nothing."""
    return service_of(request).claims.read(_own_id(request), body)


@agents.post("/claims")
def make_claims(body: models.MakeClaims, request: Request) -> models.ClaimsMade:
    """Make claims that were read, all or none."""
    return models.ClaimsMade(is_made=service_of(request).claims.add(_own_id(request), body))


@people.get("/limits", response_model=models.Counts)
def limits(request: Request, wanted: Annotated[models.WantedCounts, Query()]) -> JsonObject:
    """The counts that have something used, up to 1,000."""
    found = listed_counts(service_of(request).reader.database, CountFilter(**wanted.model_dump()))
    counts = list(islice(found, _COUNTS_LISTED + 1))
    return {"counts": counts[:_COUNTS_LISTED], "has_more": len(counts) > _COUNTS_LISTED}


@approvers.post("/limits/reset", response_model=models.Count)
def reset_limit(body: models.ResetOrder, request: Request) -> JsonObject:
    """Free the one count that matches, on record. The reply has it as it was."""
    wanted = CountFilter(**body.model_dump(exclude={"reason"}))
    act = Act.now(key_of(request).name, body.reason)
    return reset_count(service_of(request).reader.database, wanted, act)


@people.get("/metrics", include_in_schema=False)
def metrics(request: Request) -> Response:
    text = generate_latest(Metrics(service_of(request)))
    return Response(text, media_type="text/plain; version=0.0.4")


@every_role.get("/openapi.json", include_in_schema=False)
async def openapi(request: Request) -> Response:
    return json_response(request.app.openapi())


@anyone.get("/health", response_model=models.Health)
def health(request: Request) -> models.Health | Response:
    """Whether policies are in force. It names no file and no policy."""
    service, key = service_of(request), bearer_key(request)
    agent = service.agents.of(key.agent_id, key.registration) if key and key.agent_id else None
    status = service.status()
    if is_browser(request):
        return page(request, "health", load_state=status.load_state)
    return models.Health(
        loaded=status.loaded,
        load_state=status.load_state,
        source="local",
        policy_count=status.policy_count,
        policies_offered=status.policies_offered,
        stale=status.stale,
        governed=status.policy_count > len(status.shadow_policies),
        mode=status.mode,
        shadow_count=len(status.shadow_policies),
        registration_blocked=bool(agent and agent.refusal),
    )
