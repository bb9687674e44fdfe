"""`Call`: one step, from its judgement to its outcome."""

from __future__ import annotations

import inspect
import time
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from kyvvu_core.approvals.asking import (
    ApprovalRequest,
    Decision,
    Suspended,
    ask,
    ask_async,
    is_asking,
)
from kyvvu_core.approvals.gates import HOW_TO_PASS, gate_decision
from kyvvu_core.engine import EvalResult
from kyvvu_core.events import outcomes
from kyvvu_core.events.describe import approval_note, arguments_changed
from kyvvu_core.events.usage import is_stream, token_usage
from kyvvu_core.integration import own_files
from kyvvu_core.integration.lifecycle import Lifecycle
from kyvvu_core.journal import StepHandle
from kyvvu_core.process.waiting import WouldWait, in_thread
from kyvvu_core.tasks.blocks import NeedsApproval
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.approval import REQUEST_ID_IN_META, Approval, AttemptedCall
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.errors import KyvvuError, KyvvuWarning, TaskStateError
from kyvvu_core.vocabulary.step import Outcome, Refusal, Step
from kyvvu_core.vocabulary.values import JsonObject, deep_merge

ResultT = TypeVar("ResultT")
CHANGED = Refusal("arguments_changed", "they changed while it waited", yields_to_shadow=True)


class Call:
    """`run` does all of a call. Where a framework runs the action, `admit` it before, and then
    `complete` or `fail` it. A method that starts with `a` is the same for a coroutine.

    `arguments` are the caller's own objects, of which the step holds a copy.
    """

    handle: StepHandle | None = None
    """Set once it is admitted."""
    _began = 0.0
    _request: ApprovalRequest | None = None
    """The question that is waiting for a person's answer."""
    _has_waited = _has_run = False

    def __init__(
        self,
        lifecycle: Lifecycle,
        task: Task,
        step: Step,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self._lifecycle, self.task, self._step, self.arguments = lifecycle, task, step, arguments

    @classmethod
    def running(cls, lifecycle: Lifecycle, task: Task, handle: StepHandle) -> Call:
        """The call of a step in flight, whichever process admitted it."""
        call = cls(lifecycle, task, handle.step)
        call.handle = handle
        return call

    @property
    def step(self) -> Step:
        """What policies see. Once admitted it has its `seq`, and once ended its `output`."""
        return self.handle.step if self.handle else self._step

    @property
    def is_running(self) -> bool:
        return self.handle is not None and self.handle.step.outcome is None

    @property
    def result(self) -> EvalResult:
        """The verdict with which it was admitted."""
        if not self.handle:
            raise TaskStateError(f"The call {self._step.step_name!r} has not been admitted")
        step, verdict, causes = self.handle.step, self.handle.verdict, self.handle.causes
        return EvalResult(verdict, step, causes, action_id=step.action_id, recorded_seq=step.seq)

    def check(self) -> EvalResult:
        """The verdict that `admit` would give now. Records and reserves nothing."""
        return self.task.check(self._step, self._lifecycle.context())

    def record_if_blocked(self) -> EvalResult:
        """`check`, except that a block is put on record and raised."""
        if (result := self.check()).action == "block":
            self.admit()
        return result

    def refuse(self, refusal: Refusal) -> None:
        """Have it blocked when it is judged, whatever the policies say."""
        self._step = self._step._replace(refusal=refusal)

    def protect_own_files(self) -> None:
        """Have it blocked if it would change the agent's manifests, hooks or journal."""
        if own_files.changes_own_files(self._step, self._lifecycle.context()):
            self.refuse(own_files.OWN_FILES)

    def run(self, body: Callable[..., ResultT]) -> ResultT:
        """Admit the call, give `body` the judged arguments, and record how it ended."""
        action = self._action(body)
        try:
            self.admit()
            result = action()
            if isinstance(result, Coroutine):
                result.close()
                raise TypeError(f"{self._step.step_name!r} is async: use `await call.arun(...)`")
            self.complete(result)
        except BaseException as error:
            self.fail(error)
            raise
        return result

    async def arun(self, body: Callable[..., Awaitable[ResultT] | ResultT]) -> ResultT:
        action = self._action(body)
        await self.aadmit()
        try:
            result = await given if isinstance(given := action(), Awaitable) else given
        except BaseException as error:
            await self.afail(error)
            raise
        await self.acomplete(result)
        return result

    def _action(self, body: Callable[..., ResultT]) -> Callable[[], ResultT]:
        """`body` with what it gets. One admission is good for one run."""
        if self._has_run:
            raise TaskStateError(f"The call {self._step.step_name!r} has been run already")
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
            raise TypeError(f"{body!r} is a generator, so its body would run after its step ended")
        self._has_run = True
        return partial(body, **self.arguments or {})

    def _has_changed(self) -> bool:
        return arguments_changed(self._step, self.arguments)

    def admit(self, approval: Approval | None = None) -> None:
        """Judge and reserve, asking the approver if that would help. A block raises.

        `approval` is a person's yes to exactly this call, where the framework did the asking.
        """
        approvers = self._lifecycle.hooks.ask
        if request := self.admit_or_request(approval, bool(approvers) and not is_asking.get()):
            try:
                answer = ask(approvers, request)
            except BaseException as error:
                raise self._stopped_asking(error)  # noqa: B904 (it is the same error)
            self.admit_with_answer(request.call, request.id, answer)

    async def aadmit(self, approval: Approval | None = None) -> None:
        approvers, in_thread_if_stored = (
            self._lifecycle.hooks.ask,
            self._lifecycle.in_thread_if_stored,
        )
        first_try = partial(
            self.admit_or_request, approval, bool(approvers) and not is_asking.get()
        )
        if request := await self.off_loop(first_try, undo=self.fail):
            try:
                answer = await ask_async(approvers, request)
            except BaseException as error:
                raise await in_thread_if_stored(partial(self._stopped_asking, error))  # noqa: B904
            self._has_waited = True
            await in_thread_if_stored(
                partial(self.admit_with_answer, request.call, request.id, answer), self.fail
            )
        # Other coroutines ran while it was stored.
        may_refuse = self._has_waited and self.is_running and self.task.mode == "enforce"
        if may_refuse and self._has_changed():
            await in_thread_if_stored(self._refuse_changed_arguments)

    def admit_or_request(self, approval: Approval | None, may_ask: bool) -> ApprovalRequest | None:
        """Admit it, or with `may_ask` give the question for a person who could clear its block.

        Only the question is on record meanwhile, so the call reserves nothing while it waits.
        """
        lifecycle, task = self._lifecycle, self.task
        try:
            self.handle = lifecycle.begin(task, self._step, approval, False, may_ask)
        except NeedsApproval as held:
            request = ApprovalRequest.about(held.block, task.agent_id, lifecycle.approval_timeout)
        else:
            self._began = time.perf_counter()
            return None
        pending = {"status": "pending"}
        lifecycle.note(task, approval_note("approval_request", request.call, pending, request.id))
        self._request = request
        return request

    def admit_with_answer(self, asked: AttemptedCall, request_id: str, answer: Decision) -> None:
        """Put a person's answer on record, and judge the call again with it."""
        self._request = None
        self._lifecycle.note_answer(self.task, asked, answer, request_id)
        refusal = None if answer.approved else answer.as_refusal()
        if self._has_changed():
            refusal = CHANGED
        step, meta = self._step, {**(self._step.meta or {}), REQUEST_ID_IN_META: request_id}
        self._step = step._replace(at=time.time(), refusal=step.refusal or refusal, meta=meta)
        approval = Approval(str(answer.by), answer.reason, asked.policies, answer.groups)
        self.admit_or_request(approval if answer.approved else None, False)

    def record(self, output: JsonObject | None = None) -> None:
        """Judge and record, in one act, a call that is over as soon as it is allowed."""
        self._take_output(output)
        self.admit()
        self._lifecycle.journal.flush()

    async def arecord(self, output: JsonObject | None = None) -> None:
        self._take_output(output)
        await self.aadmit()
        self._lifecycle.journal.flush()

    def complete(
        self,
        result: Any = None,
        *,
        usage: Any = None,
        reply: Any = None,
        properties: JsonObject | None = None,
    ) -> bool:
        """The action returned. False if the call had ended already, or this could not be stored.

        `usage` is a model's token count, as its provider gave it. `reply` is all that the model
        wrote, if that is more than `result`. `properties` are what only the outcome revealed.
        """
        if not (handle := self.handle):
            return False
        outcome, kind = outcomes.returned(result, self._seconds()), handle.step.kind
        if kind == "step.gate":
            return self._complete_gate(outcome, result, properties)
        if properties or kind == "step.model":
            value = result if is_stream(result) else (outcome.output or {}).get("result")
            reply = value if reply is None else captured(reply)
            outcome = self._with_properties(outcome, reply, usage, properties)
        return self._lifecycle.complete(self.task, handle, outcome)

    async def acomplete(self, result: Any = None, **details: Any) -> bool:
        return await self.off_loop(partial(self.complete, result, **details))

    def fail(
        self,
        error: BaseException | str,
        result: Any = None,
        *,
        usage: Any = None,
        reply: Any = None,
    ) -> None:
        """The action raised, or will not run.

        `result` is what a tool gave all the same, and `reply` what a model had written by then.
        """
        if request := self._request:
            cause = error if isinstance(error, str) else type(error).__name__
            withdrawn = Decision(False, "nobody", f"the request was withdrawn: {cause}")
            with suppress(KyvvuError):
                self.admit_with_answer(request.call, request.id, withdrawn)
            request.withdraw()
        elif (handle := self.handle) and self.is_running:
            outcome = outcomes.raised(handle.step.kind, error, self._seconds())
            if result is not None:
                given = outcomes.returned(result, 0.0)
                outcome = given._replace(output={**(given.output or {}), **(outcome.output or {})})
            self.end(self._with_properties(outcome, captured(reply), usage, None))

    async def afail(self, error: BaseException | str, **details: Any) -> None:
        await self.off_loop(partial(self.fail, error, **details))

    def end(self, outcome: Outcome) -> bool:
        """Record an outcome that the caller has described itself."""
        return self.handle is not None and self._lifecycle.complete(self.task, self.handle, outcome)

    def _stopped_asking(self, error: BaseException) -> BaseException:
        """What to raise. A run that only pauses will ask again, so its question stays open."""
        if isinstance(error, Suspended):
            self._request = None
            return error.error
        self.fail(error)
        return error

    def _refuse_changed_arguments(self) -> None:
        self.fail("Its arguments changed")
        self._step = self._step._replace(refusal=CHANGED, action_id=None)
        self.admit_or_request(None, False)

    def _take_output(self, output: JsonObject | None) -> None:
        is_gate = self._step.kind == "step.gate"
        step = self._step._replace(outcome=outcomes.reported(output, is_gate))
        if is_gate:
            step = self._lifecycle.hooks.with_gate_properties(self.task.id, step)
        self._step = step

    def _complete_gate(self, outcome: Outcome, answer: Any, given: JsonObject | None) -> bool:
        decision = gate_decision(answer)
        try:
            added = self._lifecycle.hooks.gate_properties(
                self.task.id, self.step, decision or "deny"
            )
        except BaseException as error:
            self.fail(error)
            raise
        output = {**(outcome.output or {}), "decision": decision or "deny"}
        late = deep_merge(captured(given or {}), added) or None
        is_stored = self.end(Outcome(output, late, outcome.size, outcome.withheld))
        if is_stored and decision is None:
            warnings.warn(
                f"The gate {self.step.step_name!r} denied, because what it returned is no plain "
                f"yes or no ({type(answer).__name__}). {HOW_TO_PASS} to deny.",
                KyvvuWarning,
                stacklevel=4,
            )
        return is_stored

    def _with_properties(
        self, outcome: Outcome, reply: Any, usage: Any, given: JsonObject | None
    ) -> Outcome:
        """A model's tokens always count, unless the step states them itself."""
        assert self.handle
        step, late = self.handle.step, captured(given) if given else {}
        is_stated = "usage" in late or ("usage" in step.properties and usage is None)
        if step.kind == "step.model" and not is_stated:
            late["usage"] = token_usage(step, reply, usage)
            if "estimated" in late["usage"]:
                self._lifecycle.tell_of_estimate(self.handle)
        return outcome._replace(properties=late) if late else outcome

    def _seconds(self) -> float:
        """A call that began in another process has only its timestamp."""
        began = self._began
        return time.perf_counter() - began if began else max(time.time() - self._step.at, 0.0)

    async def off_loop(
        self, work: Callable[[], ResultT], undo: Callable[[BaseException], None] | None = None
    ) -> ResultT:
        """Do `work`, which stores at most one event: at once if it can, or else in a thread."""
        try:
            return self._lifecycle.without_waiting(work)
        except WouldWait:
            self._has_waited = True
        return await in_thread(work, undo)
