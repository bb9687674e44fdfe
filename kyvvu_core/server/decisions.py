"""REST calls, translated into the step lifecycle: `evaluate` reserves, and `record` completes."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache
from typing import Any

import orjson
from fastapi import HTTPException

from kyvvu_core.approvals.asking import ApprovalRequest, Decision
from kyvvu_core.client.policy_engine import EvalContext
from kyvvu_core.engine import EvalResult, KyvvuBlockedError, PolicyResult, Verdict
from kyvvu_core.events.describe import behavior_step, plain_step
from kyvvu_core.events.outcomes import reported
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.lifecycle import Lifecycle
from kyvvu_core.journal.database import Database
from kyvvu_core.server.agents import Agents, ServedAgent
from kyvvu_core.server.inbox import Inbox
from kyvvu_core.server.keys import Key
from kyvvu_core.server.models import (
    ApprovalState,
    EvaluateRequest,
    PolicyVerdict,
    Question,
    RecordRequest,
    check_clock,
)
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.approval import AttemptedCall
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS, Behavior
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.errors import (
    JournalError,
    KyvvuValidationError,
    TaskClosedError,
    TaskStateError,
)
from kyvvu_core.vocabulary.step import Context, Step
from kyvvu_core.vocabulary.values import JsonObject, deep_merge


class Decisions:
    def __init__(self, database: Database, agents: Agents, inbox: Inbox) -> None:
        self._database, self._agents, self._inbox = database, agents, inbox

    def evaluate(self, agent: ServedAgent, request: EvaluateRequest, key: Key) -> JsonObject:
        check_clock(request.context)
        task_id, step = (
            request.intended.task_id,
            _described(agent, request.intended, request.context),
        )
        with agent.serving(task_id, request.context) as lifecycle:
            try:
                if step.kind in TASK_BOUNDARY_KINDS:
                    return verdict_json(_evaluate_boundary(agent, lifecycle, task_id, step))
                step = step._replace(action_id=step.action_id or os.urandom(16).hex())
                call = Call(lifecycle, agent.tasks.find(task_id), step)
                if request.approval_id:
                    self._admit_with_answer(lifecycle, call, request.approval_id)
                elif question := call.admit_or_request(None, may_ask=request.ask):
                    return self._ask(call, question, request.timeout_seconds, key)
            except KyvvuBlockedError as block:
                return verdict_json(block.result)
            return {**verdict_json(call.result), "recorded_seq": None}

    def _ask(self, call: Call, request: ApprovalRequest, seconds: float, key: Key) -> JsonObject:
        question = Question(**request.as_json(), timeout_seconds=seconds)
        try:
            self._inbox.post(question, key, request.call)
        except HTTPException:
            call.fail("nobody could be asked")
            raise
        return {**verdict_json(call.check()), "approval_id": request.id}

    def _admit_with_answer(self, lifecycle: Lifecycle, call: Call, approval_id: str) -> None:
        task = call.task
        answer = self._inbox.find(approval_id)
        if answer is None or answer.agent_id != task.agent_id:
            raise HTTPException(409, "The agent has no request with that approval_id")
        if answer.state == "pending":
            raise HTTPException(409, "Nobody has answered that request yet")
        self.record_unanswered()
        if not (asked := self._inbox.use(approval_id, AttemptedCall.of(task.id, call.step))):
            raise HTTPException(409, "That answer is about another call, was used, or has lapsed")
        if answer.by is None:
            # Why nobody answered is on record already. This adds the blocked step, and raises.
            lifecycle.begin(task, call.step._replace(refusal=_no_answer(answer).as_refusal()))
        decision = Decision(answer.state == "approved", answer.by, answer.reason, answer.groups)
        call.admit_with_answer(asked, approval_id, decision)

    def record_unanswered(self) -> None:
        """Put withdrawn and expired requests on record, since their agents may never come back."""
        for request, policies in self._inbox.take_unanswered():
            # Its arguments are erased, and the record of an answer has none.
            asked = AttemptedCall(
                request.task_id, "", None, request.step_name, None, {}, frozenset(policies)
            )
            agent, no = self._agents.of(request.agent_id, None), _no_answer(request)
            with suppress(TaskClosedError), agent.serving(request.task_id, None) as lifecycle:
                lifecycle.note_answer(agent.tasks.find(request.task_id), asked, no, request.id)

    def record(self, agent: ServedAgent, request: RecordRequest) -> JsonObject:
        given, step = request.step, _described(agent, request.step, request.context)
        if given.output is None and step.kind not in TASK_BOUNDARY_KINDS:
            raise KyvvuValidationError(f"A {step.kind} is recorded with its output")
        with agent.serving(given.task_id, request.context) as lifecycle:
            try:
                seq, is_blocked = self._record(lifecycle, request, step), False
            except KyvvuBlockedError as block:
                seq, is_blocked = block.result.recorded_seq, True
        return {"seq": seq, "task_id": given.task_id, "blocked": is_blocked}

    def _record(self, lifecycle: Lifecycle, request: RecordRequest, step: Step) -> int | None:
        """Gives the step's place in its task."""
        given = request.step
        if step.kind == "task.start":
            check_clock(request.context)
            return _start(lifecycle, given.task_id, step).length
        task = lifecycle.tasks.find(given.task_id)
        if given.output is not None and (call := _reserved(lifecycle, task, step)):
            _complete(call, step.properties, given.output)
            return call.step.seq
        check_clock(request.context)
        call = Call(lifecycle, task, step)
        call.record(given.output)
        if step.ends_turn:
            self._inbox.end_turn(task.agent_id, task.id)
        elif not task.is_open:
            self._inbox.expire_ended(task.agent_id, [task.id])
        return call.step.seq

    def end_task(self, agent: ServedAgent, task_id: str) -> None:
        """Close it if `task.end` was not recorded, whatever the verdict on that."""
        with agent.serving(task_id, None) as lifecycle, suppress(TaskClosedError):
            end = plain_step(("task.end", None), "task.end", {})
            lifecycle.begin(agent.tasks.find(task_id), end, force=True)
        self._inbox.expire_ended(agent.id, [task_id])
        number = "SELECT number FROM kyvvu_tasks WHERE agent_id = ? AND task_id = ?"
        forgetting = f"DELETE FROM kyvvu_contexts WHERE task = ({number})"
        self._database.change(forgetting, agent.id, task_id)
        releasing = f"INSERT INTO kyvvu_released {number} ON CONFLICT DO NOTHING"
        if not self._database.change(releasing, agent.id, task_id):
            raise TaskClosedError(f"Task {task_id!r} has ended")


def _no_answer(request: ApprovalState) -> Decision:
    if request.state == "withdrawn":
        return Decision(False, "nobody", f"the request was withdrawn: {request.reason}")
    return Decision(False, "nobody", "nobody answered in the inbox in time")


def _described(agent: ServedAgent, given: Behavior, context: EvalContext | None) -> Step:
    """Unlike the rest of a context, the user is never that of an earlier request."""
    step = agent.registered.current_tools().classified(behavior_step(given))
    if step.kind == "task.start":
        step = agent.registered.with_registration(step)
    return step._replace(user=context.user if context else None)


def _evaluate_boundary(
    agent: ServedAgent, lifecycle: Lifecycle, task_id: str, step: Step
) -> EvalResult:
    """A boundary is crossed by /record. Only its block goes on record here."""
    if step.kind != "task.start":
        return Call(lifecycle, agent.tasks.find(task_id), step).record_if_blocked()
    store, context = agent.journal.store, lifecycle.context()
    if store.find(agent.id, task_id):
        raise TaskStateError(f"Task {task_id!r} is already open")
    unopened = Task(store.create(agent.id, task_id, None), agent)
    if (result := unopened.check(_about_agent(step, context), context)).action == "block":
        _start(lifecycle, task_id, step)
    return result


def _about_agent(start: Step, context: Context) -> Step:
    about = {"risk_classification": context.risk_classification, "environment": context.environment}
    return start._replace(properties=deep_merge({"agent": about}, start.properties))


def _start(lifecycle: Lifecycle, task_id: str, step: Step) -> Task:
    with lifecycle.tasks.starting(task_id):
        return lifecycle.start_task(_about_agent(step, lifecycle.context()), task_id)


def _reserved(lifecycle: Lifecycle, task: Task, step: Step) -> Call | None:
    """The evaluated call that this step completes.

    With no `action_id` it is the oldest of its name, and of its user if it names one.
    """
    for handle in list(task.in_flight.values()):
        running = handle.step
        is_alike = (running.pair, running.step_name) == (step.pair, step.step_name)
        if step.action_id and running.action_id == step.action_id and not is_alike:
            raise KyvvuValidationError(
                f"action_id {step.action_id!r} is that of {running.kind} {running.step_name!r}"
            )
        may_be_meant = step.user is None or step.user_id == running.user_id
        if is_alike and (step.action_id == running.action_id if step.action_id else may_be_meant):
            return Call.running(lifecycle, task, handle)
    return None


def _complete(call: Call, properties: JsonObject, output: JsonObject) -> None:
    step = call.step
    # The properties that the outcome adds or corrects.
    late = dict(item for item in properties.items() if item not in step.properties.items())
    outcome = reported(output, is_gate=step.kind == "step.gate")
    if not call.end(outcome._replace(properties=late or None)):
        call.task.check_open()
        if call.is_running:
            raise JournalError("The outcome could not be stored")
        raise KyvvuValidationError(f"action_id {step.action_id!r} is already recorded")


def verdict_json(result: EvalResult) -> JsonObject:
    verdict = result.verdict
    policies: object
    if verdict.violated:
        listed = [*map(_policy_json, result.all_violated), *_passed(verdict)[0]]
        policies = sorted(listed, key=lambda policy: policy["name"])
    else:
        policies = _passed(verdict)[1]
    return {
        "action": result.action.value,
        "risk_score": result.risk_score,
        "would": result.would,
        "policies": policies,
        "action_id": result.action_id,
        "blocked": verdict.effect.blocks,
        "recorded_seq": result.recorded_seq,
        "approvable": result.approvable,
        "approval_id": None,
        "denial": result.denial if verdict.violated else None,
    }


@lru_cache(maxsize=256)
def _passed(verdict: Verdict) -> tuple[list[JsonObject], orjson.Fragment]:
    """Steps share their verdicts, so the long list of policies that passed is written once."""
    listed = [_policy_json(policy) for policy in verdict.passed()]
    return listed, orjson.Fragment(orjson.dumps(listed))


def _policy_json(policy: PolicyResult) -> Any:
    fields = {name: getattr(policy, name) for name in PolicyVerdict.model_fields}
    return captured({**fields, "caused_by": policy.caused_by and policy.caused_by._asdict()})
