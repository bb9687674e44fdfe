"""Hands steps to their task, and tells plugins and the developer what came of them.

The decorator, the integrations, REST, `PolicyEngine` and `kyvvu try` all go through here.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import orjson

from kyvvu_core.approvals.asking import Decision
from kyvvu_core.engine import KyvvuBlockedError, Program
from kyvvu_core.events.describe import approval_note, plain_step
from kyvvu_core.events.outcomes import error_properties, raised
from kyvvu_core.journal import StepHandle
from kyvvu_core.plugins.hooks import Hooks, notify
from kyvvu_core.process.waiting import WouldWait, in_thread, must_not_wait
from kyvvu_core.tasks.open_tasks import OpenTasks
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.approval import Approval, AttemptedCall
from kyvvu_core.vocabulary.errors import (
    JournalError,
    KyvvuWarning,
    TaskClosedError,
    TaskStateError,
)
from kyvvu_core.vocabulary.step import Context, Outcome, Step
from kyvvu_core.vocabulary.values import JsonObject

logger = logging.getLogger("kyvvu")
ResultT = TypeVar("ResultT")
_NO_HOOKS = Hooks([])


class Lifecycle:
    """`context` gives what rules know about the agent now. With `warns`, a step that violates a
    policy and still runs gives a `KyvvuWarning`."""

    def __init__(
        self,
        tasks: OpenTasks,
        context: Callable[[], Context],
        hooks: Hooks = _NO_HOOKS,
        approval_timeout: float = 0.0,
        warns: bool = False,
    ) -> None:
        self.tasks, self.context, self.hooks = tasks, context, hooks
        self.journal, self.approval_timeout, self._warns = tasks.journal, approval_timeout, warns
        self._told_of_estimates: Program | None = None

    def begin(
        self,
        task: Task,
        step: Step,
        approval: Approval | None = None,
        force: bool = False,
        may_ask: bool = False,
    ) -> StepHandle:
        """`Task.begin`, with its notices."""
        finished: list[StepHandle] = []
        try:
            handle = task.begin(step, self.context(), finished, approval, force, may_ask)
        except KyvvuBlockedError as block:
            self._announce(task, finished)
            notify(self.hooks.on_block, task_id=task.id, exc=block)
            raise
        if finished:
            self._announce(task, finished)
        if handle.verdict.effect.risk_score and self._warns and not force:
            self._warn(task, handle)
        return handle

    def complete(self, task: Task, handle: StepHandle, outcome: Outcome) -> bool:
        """`Task.complete`, with its notices."""
        is_stored = task.complete(handle, outcome)
        if is_stored and self.hooks.on_record:
            self._announce(task, [handle])
        return is_stored

    def note(self, task: Task, step: Step) -> None:
        """`Task.note`, with its notices."""
        self._announce(task, [task.note(step)])

    def note_answer(
        self, task: Task, asked: AttemptedCall, answer: Decision, request_id: str | None = None
    ) -> None:
        """Put a person's answer about one call on record, as a gate that no rule sees."""
        output = {"decision": "pass" if answer.approved else "deny"}
        note = approval_note(
            "approval", asked, output, request_id, answer.groups, by=answer.by, reason=answer.reason
        )
        self.note(task, self.hooks.with_gate_properties(task.id, note))

    def start_task(self, start: Step, task_id: str | None = None, key: str | None = None) -> Task:
        """A new task. A blocked start is recorded, and the task ends in `task.error`."""
        task = self.tasks.new(task_id, key)
        try:
            self.begin(task, start)
            self.journal.flush()
        except (JournalError, TaskStateError):
            self.tasks.forget(task)
            raise
        except BaseException as error:
            self.abort_task(task, error)
            raise
        return task

    def end_task(self, task: Task, describe: Callable[[], Step]) -> None:
        """End a task for good. A blocked `task.end` raises, and `task.error` takes its place."""
        try:
            if task.is_open:
                self.begin(task, describe())
        except TaskClosedError:
            pass
        except BaseException as error:
            self.abort_task(task, error)
            raise

    def abort_task(
        self,
        task: Task,
        error: BaseException,
        describe: Callable[[JsonObject], Step] | None = None,
    ) -> None:
        """End in `task.error` whatever its verdict. Never raises, so that `error` is not hidden."""
        if not task.is_open:
            return
        step = plain_step(("task.error", None), "task.error", error_properties(error))
        try:
            step = describe(step.properties) if describe else step
        except Exception:
            logger.exception("kyvvu: could not describe the end of task %s", task.id)
        try:
            with suppress(TaskClosedError):
                self.begin(task, step, force=True)
        except Exception as failure:
            logger.error("kyvvu: the end of task %s was not stored. %s", task.id, failure)
            task.close("task.error")

    def without_waiting(self, work: Callable[[], ResultT]) -> ResultT:
        """Do `work`, which stores one event, or raise `WouldWait` if that would take time."""
        store = self.journal.store
        if not store.is_durable:
            return work()
        if store.is_remote:
            raise WouldWait
        token = must_not_wait.set(True)
        try:
            return work()
        finally:
            must_not_wait.reset(token)

    async def in_thread_if_stored(
        self, work: Callable[[], ResultT], undo: Callable[[BaseException], object] | None = None
    ) -> ResultT:
        """Do any `work` on the journal, in a thread unless the journal is in memory."""
        return await in_thread(work, undo) if self.journal.store.is_durable else work()

    def tell_of_estimate(self, handle: StepHandle) -> None:
        """Say once for each policy set that a budget is counting estimated tokens."""
        program = handle.verdict.program
        if isinstance(program, Program) and program is not self._told_of_estimates:
            self._told_of_estimates = program
            paths = (path for policy in program.policies for path in policy.rule.paths())
            if any(path.startswith("properties.usage.") for path in paths):
                logger.warning(
                    "kyvvu: %r gave no token usage, so budgets count an estimate from its text. "
                    "Of a stream that a function returns, only max_tokens is counted: read it "
                    "inside the function, and return a result that has its `usage`.",
                    handle.step.step_name,
                )

    def _announce(self, task: Task, finished: list[StepHandle]) -> None:
        for handle in finished if self.hooks.on_record else ():
            record = self.journal.record(task.agent_id, task.id, handle)
            # A copy, since the record shares its parts with the task's history.
            notify(self.hooks.on_record, record=orjson.loads(orjson.dumps(record)))

    def _warn(self, task: Task, handle: StepHandle) -> None:
        step, verdict = handle.step, handle.verdict
        violated = [each for each in verdict.violated if each.mode == "enforce"]
        names = "; ".join([each.name for each in violated])
        # A name alone does not say how to comply safely.
        advice = "".join([f" {each.description}" for each in violated if each.description])
        text = f"Policy warning on {step.step_name!r}: risk_score={verdict.effect.risk_score:.2f}"
        try:
            warnings.warn(f"{text} ({names}){advice}", KyvvuWarning, stacklevel=6)
        except BaseException as error:
            # A filter has made warnings errors, so the action will not run.
            must_not_wait.set(False)
            self.complete(task, handle, raised(step.kind, error, 0.0))
            raise
