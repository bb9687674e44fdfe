"""Handing a described step to its task, and telling people and plugins what came of it."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import orjson

from kyvvu_core.approvals.asking import ApprovalRequest, Decision, ask, ask_async, is_asking
from kyvvu_core.events.describe import (
    answer_note,
    error_details,
    refuse_if_arguments_changed,
    request_note,
)
from kyvvu_core.plugins.hooks import Hooks, notify
from kyvvu_core.tasks.agent import Agent
from kyvvu_core.tasks.task import Task, Unanswered
from kyvvu_core.vocabulary.approval import Approval, Call
from kyvvu_core.vocabulary.errors import KyvvuBlockedError, KyvvuWarning
from kyvvu_core.vocabulary.step import Context, Step, unfinished_output
from kyvvu_core.vocabulary.values import JsonObject, deep_merge


class Desk:
    """One runner's way in: it asks about what a person could clear, warns, and notifies."""

    def __init__(
        self, agent: Agent, hooks: Hooks, tool_name: Callable[[str], str], timeout: float
    ) -> None:
        self._agent, self._hooks, self._tool_name, self._timeout = agent, hooks, tool_name, timeout
        self._contexts: tuple[Context | None, Context] = (None, agent.context)
        self._block_listeners = hooks.listeners("on_block")
        self._recorders = hooks.listeners("on_record")
        self.approvers = hooks.listeners("ask")
        self.stored = self._on_stored if self._recorders else None

    def note_decision(
        self, task: Task, call: Call, approval: Approval, decision: str, request: str | None = None
    ) -> None:
        step = answer_note(call, approval, decision, request)
        step.properties = deep_merge(
            step.properties, self._hooks.gate_properties(task.id, step, decision)
        )
        task.note(step, self.stored)

    def submit(
        self, task: Task, step: Step, output: JsonObject | None = None, force: bool = False
    ) -> None:
        if self.approvers:
            if not (request := self._submit_or_request(task, step, output, force)):
                return
            self._take_answer(task, step, request, ask(self.approvers, request))
        self._record(task, step, output, force)

    async def submit_async(self, task: Task, step: Step) -> None:
        first_try = self._submit_or_request if self.approvers else self._record
        if request := await self._admitting(first_try, task, step):
            answer = await ask_async(self.approvers, request)
            await self.off_loop(self._take_answer, task, step, request, answer)
            await self._admitting(self._record, task, step)
        if self._agent.journal.store.is_remote:
            # Other coroutines ran while it was stored, and may have changed the arguments.
            again = Step(step.pair, step.step_name, step.properties, step.input, time.time())
            again.arguments, again.private = step.arguments, step.private
            refuse_if_arguments_changed(again)
            if again.refusal:
                await self.off_loop(self.fail, step, "Its arguments changed")
                await self.off_loop(self._record, task, again)

    async def _admitting(self, admit: Callable[[Task, Step], Any], task: Task, step: Step) -> Any:
        if not self._agent.journal.store.is_remote:
            return admit(task, step)
        import asyncio

        admitted, cancelled = threading.Event(), threading.Event()

        def admit_or_undo() -> Any:
            request = admit(task, step)
            if request is None:
                admitted.set()
                if cancelled.is_set():
                    self.fail(step, asyncio.CancelledError())
            return request

        try:
            return await self.off_loop(admit_or_undo)
        except asyncio.CancelledError as error:
            # The thread cannot be stopped, and nothing else would ever finish its step.
            cancelled.set()
            if admitted.is_set():
                await self.off_loop(self.fail, step, error)
            raise

    async def off_loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._agent.journal.store.is_remote:
            return function(*arguments)
        import asyncio

        return await asyncio.to_thread(function, *arguments)

    def fail(self, step: Step, error: BaseException | str) -> None:
        details = {**error_details(error), "execution_time_seconds": running_time(step)}
        step.task.complete(step, unfinished_output(step.kind, "failed", **details), self.stored)

    def _submit_or_request(
        self, task: Task, step: Step, output: JsonObject | None = None, force: bool = False
    ) -> ApprovalRequest | None:
        """A call that a person could clear is not recorded yet, and reserves nothing meanwhile."""
        try:
            self._record(task, step, output, force, hold=not is_asking.get())
        except Unanswered as held:
            request = ApprovalRequest.about(held.block, task.agent_id, self._timeout)
        else:
            return None
        task.note(request_note(request.call, request.id), self.stored)
        return request

    def _take_answer(
        self, task: Task, step: Step, request: ApprovalRequest, answer: Decision
    ) -> None:
        approval = Approval(str(answer.by), answer.reason, request.call.policies)
        self.note_decision(
            task, request.call, approval, "pass" if answer.approved else "deny", request.id
        )
        step.at = time.time()
        step.approval, step.denied = approval if answer.approved else None, not answer.approved
        refuse_if_arguments_changed(step)

    def _record(
        self,
        task: Task,
        step: Step,
        output: JsonObject | None = None,
        force: bool = False,
        hold: bool = False,
    ) -> None:
        try:
            task.begin(step, self.context(), self.stored, output=output, force=force, hold=hold)
        except KyvvuBlockedError as block:
            notify(self._block_listeners, task_id=task.id, exc=block)
            raise
        if step.verdict.risk_score and not step.verdict.blocks:
            names = "; ".join([each.policy.name for each in step.verdict.violations])
            text = f"Policy warning on {step.step_name!r}: risk_score={step.verdict.risk_score:.2f}"
            try:
                warnings.warn(f"{text} ({names})", KyvvuWarning, stacklevel=5)
            except BaseException as error:
                # A filter has made warnings errors, so the action will not run.
                self.fail(step, error)
                raise

    def context(self) -> Context:
        agent = self._agent
        if time.monotonic() >= agent.next_refresh:
            agent.refresh()
        source, spelled = self._contexts
        if source is not agent.context:
            source = agent.context
            spelled = replace(source, tools=frozenset(map(self._tool_name, source.tools)))
            self._contexts = source, spelled
        return spelled

    def _on_stored(self, step: Step) -> None:
        record = self._agent.journal.record(step.task.agent_id, step.task.id, step)
        # A copy, since the record shares its parts with the task's history.
        notify(self._recorders, record=orjson.loads(orjson.dumps(record)))


def running_time(step: Step) -> float:
    """A step that began in another process has only its timestamp."""
    return time.perf_counter() - step.began if step.began else max(time.time() - step.at, 0.0)
