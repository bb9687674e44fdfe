"""REST calls, translated into the step lifecycle: `evaluate` reserves, and `record` completes."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache
from typing import Any

import orjson
from fastapi import HTTPException

from kyvvu_core.approvals.asking import ApprovalRequest
from kyvvu_core.engine import EvalResult, PolicyResult, Verdict
from kyvvu_core.events.describe import (
    answer_note,
    captured_output,
    captured_step,
    check_gate_kind,
    error_properties,
    gate_output,
    request_note,
)
from kyvvu_core.journal.database import Database
from kyvvu_core.server.agents import ServedAgent
from kyvvu_core.server.inbox import Inbox
from kyvvu_core.server.models import (
    EvaluateRequest,
    PolicyVerdict,
    Question,
    RecordRequest,
    check_clock,
)
from kyvvu_core.tasks.task import Task, Unanswered
from kyvvu_core.vocabulary.approval import Approval, Call
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS, Behavior, checked_pair
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.errors import (
    JournalError,
    KyvvuBlockedError,
    KyvvuValidationError,
    TaskClosedError,
    TaskStateError,
)
from kyvvu_core.vocabulary.step import Context, Step
from kyvvu_core.vocabulary.values import JsonObject, deep_merge


class Decisions:
    def __init__(self, database: Database, inbox: Inbox) -> None:
        self._database, self._inbox = database, inbox

    def evaluate(self, agent: ServedAgent, request: EvaluateRequest) -> JsonObject:
        check_clock(request.context)
        task_id, step = request.intended.task_id, _step(request.intended)
        with agent.serving(task_id, request.context) as context:
            if step.kind == "task.start":
                return _evaluate_start(agent, task_id, step, context)
            task = agent.tasks.find(task_id)
            try:
                if step.kind in TASK_BOUNDARY_KINDS:
                    # A boundary is crossed by /record. Only its block goes on record here.
                    if task.check(step, context):
                        task.begin(step, context)
                    return _allowed(step)
                step.action_id = step.action_id or os.urandom(16).hex()
                if request.approval_id:
                    self._take_answer(task, step, request.approval_id)
                task.begin(step, context, hold=request.ask and not request.approval_id)
            except KyvvuBlockedError as block:
                return verdict_json(block.result)
            except Unanswered as held:
                return self._ask(task, step, context, held.block, request.timeout_seconds)
            return _allowed(step)

    def _ask(
        self, task: Task, step: Step, context: Context, block: KyvvuBlockedError, seconds: float
    ) -> JsonObject:
        request = ApprovalRequest.about(block, task.agent_id, seconds)
        try:
            self._inbox.post(Question(**request.as_json(), timeout_seconds=seconds), request.call)
        except HTTPException:
            # Nobody can be asked, so the block stands, and goes on record.
            step.denied = True
            with suppress(KyvvuBlockedError):
                task.begin(step, context)
            raise
        task.note(request_note(request.call, request.id))
        return {**verdict_json(block.result), "approval_id": request.id}

    def _take_answer(self, task: Task, step: Step, approval_id: str) -> None:
        answer = self._inbox.find(approval_id)
        if answer is None or answer.agent_id != task.agent_id:
            raise HTTPException(409, "The agent has no request with that approval_id")
        if answer.state == "pending":
            raise HTTPException(409, "Nobody has answered that request yet")
        if not (call := self._inbox.use(approval_id, Call.of(task.id, step))):
            raise HTTPException(409, "That answer is about another call, was used, or has lapsed")
        by, is_yes = answer.by or "nobody", answer.state == "approved"
        reason = "nobody answered in the inbox in time" if answer.by is None else answer.reason
        approval = Approval(by, reason, call.policies)
        task.note(answer_note(call, approval, "pass" if is_yes else "deny", approval_id))
        step.approval, step.denied = approval if is_yes else None, not is_yes

    def record(self, agent: ServedAgent, request: RecordRequest) -> JsonObject:
        given, step = request.step, _step(request.step)
        output = _output(given, step)
        with agent.serving(given.task_id, request.context) as context:
            task = None if step.kind == "task.start" else agent.tasks.find(given.task_id)
            is_blocked = False
            if task and output is not None and (reserved := _reserved(task, step)):
                step = _complete(task, reserved, given, output)
            else:
                check_clock(request.context)
                try:
                    if task:
                        self._record_whole(task, step, context, output)
                    else:
                        _start(agent, given.task_id, step, context)
                except KyvvuBlockedError:
                    is_blocked = True
        return {"seq": step.seq or None, "task_id": given.task_id, "blocked": is_blocked}

    def _record_whole(
        self, task: Task, step: Step, context: Context, output: JsonObject | None
    ) -> None:
        task.begin(step, context, output=None if output is None else captured_output(step, output))
        if step.ends_turn:
            self._inbox.lapse(task.agent_id, task.id)
        elif not task.is_open:
            self._inbox.withdraw_ended(task.agent_id, [task.id])

    def end_task(self, agent: ServedAgent, task_id: str) -> None:
        """Close it if `task.end` was not recorded, whatever the verdict on that."""
        with agent.serving(task_id, None) as context, suppress(TaskClosedError):
            end = captured_step(("task.end", None), "task.end", {}, None)
            agent.tasks.find(task_id).begin(end, context, force=True)
        self._inbox.withdraw_ended(agent.id, [task_id])
        number = "SELECT number FROM kyvvu_tasks WHERE agent_id = ? AND task_id = ?"
        forgetting = f"DELETE FROM kyvvu_contexts WHERE task = ({number})"
        self._database.change(forgetting, agent.id, task_id)
        releasing = f"INSERT INTO kyvvu_released {number} ON CONFLICT DO NOTHING"
        if not self._database.change(releasing, agent.id, task_id):
            raise TaskClosedError(f"Task {task_id!r} has ended")


def _step(behavior: Behavior) -> Step:
    pair = checked_pair(behavior.kind, behavior.verb)
    step = captured_step(pair, behavior.step_name, behavior.properties, behavior.input)
    if step.kind == "step.gate":
        check_gate_kind(step)
    step.meta, step.action_id = behavior.meta, behavior.action_id
    return step


def _output(given: Behavior, step: Step) -> JsonObject | None:
    if step.kind in TASK_BOUNDARY_KINDS:
        return None
    if given.output is None:
        raise KyvvuValidationError(f"A {step.kind} is recorded with its output")
    return gate_output(given.output) if step.kind == "step.gate" else given.output


def _evaluate_start(agent: ServedAgent, task_id: str, step: Step, context: Context) -> JsonObject:
    """Opens nothing, unless it is blocked: then the attempt goes on record."""
    store = agent.journal.store
    if store.find(agent.id, task_id):
        raise TaskStateError(f"Task {task_id!r} is already open")
    _describe_agent(step, context)
    if Task(store.create(agent.id, task_id, None), agent).check(step, context):
        try:
            _start(agent, task_id, step, context)
        except KyvvuBlockedError as block:
            return verdict_json(block.result)
    return _allowed(step)


def _describe_agent(step: Step, context: Context) -> None:
    about = {"risk_classification": context.risk_classification, "environment": context.environment}
    step.properties = deep_merge({"agent": about}, step.properties)


def _start(agent: ServedAgent, task_id: str, step: Step, context: Context) -> None:
    _describe_agent(step, context)
    with agent.tasks.starting(task_id):
        task = agent.tasks.new(task_id)
        try:
            task.begin(step, context)
        except KyvvuBlockedError as block:
            error = captured_step(("task.error", None), "task.error", error_properties(block), None)
            try:
                task.begin(error, context, force=True)
            finally:
                task.close("task.error")
            raise
        except BaseException:
            agent.forget(task)
            raise


def _reserved(task: Task, step: Step) -> Step | None:
    """The evaluated step that this one completes. With no `action_id`, the oldest of its name."""
    flying = list(task.in_flight.values())
    for running in reversed(flying) if step.action_id else flying:
        is_alike = (running.pair, running.step_name) == (step.pair, step.step_name)
        if step.action_id and running.action_id == step.action_id and not is_alike:
            raise KyvvuValidationError(
                f"action_id {step.action_id!r} is that of {running.kind} {running.step_name!r}"
            )
        if is_alike and step.action_id in (None, running.action_id):
            return running
    return None


def _complete(task: Task, step: Step, given: Behavior, output: JsonObject) -> Step:
    # The properties that the outcome adds or corrects.
    known = step.properties.items()
    late = dict(item for item in given.properties.items() if item not in known)
    step.late_properties = late or None
    done: list[Step] = []
    task.complete(step, captured_output(step, output), done.append)
    if not done:
        task.check_open()
        if step.seq in task.in_flight:
            raise JournalError("The outcome could not be stored")
        raise KyvvuValidationError(f"action_id {step.action_id!r} is already recorded")
    return step


def _allowed(step: Step) -> JsonObject:
    return verdict_json(EvalResult(step.verdict, step, step.causes, action_id=step.action_id))


def verdict_json(result: EvalResult) -> JsonObject:
    verdict = result._verdict
    policies: object
    if verdict.risk_score:
        listed = [*map(_policy_json, result.violated), *_passed(verdict)[0]]
        policies = sorted(listed, key=lambda policy: policy["name"])
    else:
        policies = _passed(verdict)[1]
    return {
        "action": result.action.value,
        "risk_score": result.risk_score,
        "policies": policies,
        "action_id": result.action_id,
        "blocked": verdict.blocks,
        "recorded_seq": result.recorded_seq,
        "approvable": result.approvable,
        "approval_id": None,
    }


@lru_cache(maxsize=256)
def _passed(verdict: Verdict) -> tuple[list[JsonObject], orjson.Fragment]:
    """Steps share their verdicts, so the long list of policies that passed is written once."""
    listed = [_policy_json(policy) for policy in verdict.passed()]
    return listed, orjson.Fragment(orjson.dumps(listed))


def _policy_json(policy: PolicyResult) -> Any:
    fields = {name: getattr(policy, name) for name in PolicyVerdict.model_fields}
    return captured({**fields, "caused_by": policy.caused_by and policy.caused_by._asdict()})
