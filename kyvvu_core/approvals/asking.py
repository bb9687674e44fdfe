"""Asking a person about one blocked call, and waiting for the answer."""

from __future__ import annotations

import contextvars
import inspect
import json
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from kyvvu_core.approvals.hidden import escape_hidden, reads_right_to_left
from kyvvu_core.engine import KyvvuBlockedError, PolicyResult
from kyvvu_core.process.waiting import Job, current_job
from kyvvu_core.rules.conditions import Finding
from kyvvu_core.vocabulary.approval import NOT_APPROVED, AttemptedCall, checked_groups
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.step import Refusal, StepRef
from kyvvu_core.vocabulary.values import JsonObject, shorten

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

logger = logging.getLogger("kyvvu")

_LONGEST_DENIAL = 800

is_asking = contextvars.ContextVar("kyvvu_is_asking", default=False)
"""True inside an approver, whose own steps must not ask it again."""


@dataclass(frozen=True)
class Decision:
    """An approver's answer, with who gave it and why."""

    approved: bool
    by: str | None = None
    reason: str | None = None
    groups: Sequence[str] = ()
    """Those that the person belongs to. A policy with `approvers` needs one of its own here."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", checked_groups(self.groups))

    def as_refusal(self) -> Refusal:
        """What the agent is told of a no."""
        who = "Nobody approved it" if self.by in (None, "nobody") else f"Denied by {self.by}"
        reason = " ".join(str(self.reason or "").split())
        told = f"{who}: {reason}" if reason else who
        return Refusal(NOT_APPROVED, escape_hidden(shorten(told, _LONGEST_DENIAL)))


def _new_future() -> Future[Decision | Suspended]:
    # Imported late, as asyncio is below: most programs never ask, and would only start slower.
    from concurrent.futures import Future

    return Future()


@dataclass(frozen=True)
class ApprovalRequest:
    """What an approver is given: one blocked call, and the policies that block it."""

    agent_id: str
    call: AttemptedCall
    policies: Sequence[PolicyResult]
    """Those that block the call."""
    deadline: float
    """On the clock of `time.monotonic`."""
    id: str = field(default_factory=lambda: str(uuid4()))
    _answer: Future[Decision | Suspended] = field(
        default_factory=_new_future, init=False, repr=False, compare=False
    )

    @classmethod
    def about(cls, block: KyvvuBlockedError, agent_id: str, seconds: float) -> ApprovalRequest:
        assert block.call
        # Copies, so that an approver cannot change what is judged.
        parts = ("input", "arguments", "properties")
        call = replace(block.call, **{name: captured(getattr(block.call, name)) for name in parts})
        return cls(agent_id, call, block.result.blocking, time.monotonic() + seconds)

    @property
    def step_name(self) -> str:
        return self.call.step_name

    @property
    def arguments(self) -> JsonObject:
        """The call's arguments, each of them once."""
        return (self.call.input or {}) if self.call.arguments is None else self.call.arguments

    @property
    def earlier_steps(self) -> list[StepRef]:
        """The steps that led to the block."""
        return sorted({policy.caused_by for policy in self.policies if policy.caused_by})

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    @property
    def is_withdrawn(self) -> bool:
        """Whether the caller has stopped waiting: it was cancelled, or its time ran out."""
        return self._answer.cancelled()

    def withdraw(self) -> None:
        """Stop waiting, unless it has been answered."""
        self._answer.cancel()

    def on_withdrawal(self, callback: Callable[[], object]) -> None:
        """Call `callback` when the request is withdrawn, or now if it is. It must not block."""
        self._answer.add_done_callback(lambda answer: answer.cancelled() and callback())

    def as_lines(self) -> list[str]:
        """The whole call and what stops it, for a person to read."""
        call = self.call
        sort = " ".join(filter(None, (call.kind, call.verb)))
        user = "" if call.user_id is None else f" for {call.user_id}"
        lines = [escape_hidden(f"{self.agent_id} wants to run {call.step_name} ({sort}){user}")]
        lines += [_value_line(f"{name} =", value) for name, value in self.arguments.items()]
        for policy in self.policies:
            cause = f", because of {policy.caused_by}" if policy.caused_by else ""
            why = (f"Stopped by {policy.name}{cause}", f"  It {policy.violation_details}.")
            lines += map(escape_hidden, why)
            for finding in policy.findings:
                lines += [_value_line(f"{field} is", value) for field, value in finding.values]
                if finding.compared and not finding.values:
                    lines.append(_value_line(f"{finding.compared.field}:", finding.compared.value))
        return lines

    def as_json(self) -> JsonObject:
        """All that a person needs to decide, the arguments included."""
        call = self.call
        return {
            "id": self.id,
            "agent_id": self.agent_id,
            "task_id": call.task_id,
            "kind": call.kind,
            "verb": call.verb,
            "step_name": call.step_name,
            "user_id": call.user_id,
            "arguments": self.arguments,
            "properties": call.properties,
            "policies": [_policy_json(policy) for policy in self.policies],
        }


def _value_line(label: str, value: Any) -> str:
    """JSON doubles the value's own backslashes, so an escape cannot be taken for its text."""
    shown = escape_hidden(json.dumps(value, ensure_ascii=False), with_look_alikes=True)
    if isinstance(value, str) and reads_right_to_left(value):
        shown = f"\u2067{shown}\u2069"  # Or it would be laid out as the English around it is.
    return f"  {escape_hidden(label)} {shown}"


def _policy_json(policy: PolicyResult) -> JsonObject:
    return {
        "name": policy.name,
        "details": policy.violation_details,
        "approvers": list(policy.approvers),
        "caused_by": policy.caused_by and policy.caused_by._asdict(),
        "findings": list(map(_finding_json, policy.findings)),
    }


def _finding_json(finding: Finding) -> JsonObject:
    compared = finding.compared._asdict() if finding.compared else {}
    values = {"values": [each._asdict() for each in finding.values]} if finding.values else {}
    return {"reason": finding.reason, **compared, **values}


Approver = Callable[[ApprovalRequest], "bool | Decision | Awaitable[bool | Decision | None] | None"]


class Suspended(Exception):
    """An approver raises this to pause the run: `error` is raised in its place, with no block.

    The call is asked about again when the run comes back to it.
    """

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


class ApproverPlugin:
    """What `Kyvvu(approver=...)` is short for."""

    def __init__(self, approver: Approver) -> None:
        def ask(request: ApprovalRequest) -> Any:
            return approver(request)

        ask.__qualname__ = getattr(approver, "__name__", type(approver).__name__)
        self.ask = ask


def ask(approvers: Sequence[Callable[..., Any]], request: ApprovalRequest) -> Decision:
    """Wait for the first approver's answer. None, an error or a time-out is a no."""
    from concurrent import futures

    asking = _Asking(approvers, request, loop=None)
    try:
        with suppress(futures.CancelledError, futures.TimeoutError):
            asking.start().result(request.seconds_left)
    finally:
        request.withdraw()
    return asking.decision()


async def ask_async(approvers: Sequence[Callable[..., Any]], request: ApprovalRequest) -> Decision:
    """The same without holding up the event loop. An async approver runs on that loop."""
    import asyncio

    asking = _Asking(approvers, request, asyncio.get_running_loop())
    try:
        await asyncio.wait([asyncio.wrap_future(asking.start())], timeout=request.seconds_left)
    finally:
        request.withdraw()
    return asking.decision()


@dataclass
class _Asking:
    """Tries each approver in turn, and gives the request the first answer."""

    approvers: Sequence[Callable[..., Any]]
    request: ApprovalRequest
    loop: AbstractEventLoop | None
    """Where an async approver runs. With None it gets a loop of its own."""
    name: str = "the approver"
    """That of the approver whose turn it is."""
    job: Job | None = field(default_factory=current_job)

    def start(self) -> Future[Decision | Suspended]:
        if self.job:
            self.job.when_abandoned(self.request.withdraw)
        # A thread of its own, so that a slow person holds up no pool and no exit.
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._fill_answer,), daemon=True).start()
        return self.request._answer

    def decision(self) -> Decision:
        if self.job and self.job.is_abandoned:
            return Decision(False, "nobody", "the request was withdrawn: its caller was cancelled")
        if self.request.is_withdrawn:
            return Decision(False, "nobody", f"{self.name} did not answer in time")
        answer = self.request._answer.result()
        if isinstance(answer, Suspended):
            raise answer
        return answer

    def _fill_answer(self) -> None:
        from concurrent.futures import InvalidStateError

        is_asking.set(True)
        answer: Decision | Suspended
        try:
            answer = self._first_answer()
        except Suspended as pause:
            answer = pause
        except BaseException as error:
            answer = self._fault(f"raised {type(error).__name__}", error)
        with suppress(InvalidStateError):  # The request was withdrawn meanwhile.
            self.request._answer.set_result(answer)

    def _first_answer(self) -> Decision:
        for approver in self.approvers:
            if self.request.is_withdrawn:
                break
            self.name = approver.__qualname__
            answer = approver(request=self.request)
            if inspect.isawaitable(answer):
                answer = self._awaited(answer)
            if isinstance(answer, bool):
                answer = Decision(answer)
            if isinstance(answer, Decision) and isinstance(answer.approved, bool):
                return replace(answer, by=answer.by or self.name)
            if answer is not None:
                return self._fault("gave neither a bool nor a Decision")
        return Decision(False, "nobody", "no approver answered")

    def _awaited(self, answer: Awaitable[Any]) -> Any:
        """The result of an async approver, which is cancelled if the request is withdrawn."""
        import asyncio

        async def until_withdrawn() -> Any:
            loop, task = asyncio.get_running_loop(), asyncio.ensure_future(answer)
            self.request.on_withdrawal(
                lambda: task.done() or loop.call_soon_threadsafe(task.cancel)
            )
            return await task

        if self.loop is None:
            return asyncio.run(until_withdrawn())
        return asyncio.run_coroutine_threadsafe(until_withdrawn(), self.loop).result()

    def _fault(self, cause: str, error: BaseException | None = None) -> Decision:
        """An approver has failed, which counts as a no."""
        cause = f"{self.name} {cause}"
        if not self.request.is_withdrawn:
            logger.error("kyvvu: the approver %s, so the block stands", cause, exc_info=error)
        return Decision(False, "nobody", cause)
