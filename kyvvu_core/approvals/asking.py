"""Asking a person about one blocked call, and waiting for the answer."""

from __future__ import annotations

import contextvars
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from kyvvu_core.engine import PolicyResult
from kyvvu_core.vocabulary.approval import Call
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.errors import KyvvuBlockedError
from kyvvu_core.vocabulary.step import StepRef
from kyvvu_core.vocabulary.values import JsonObject

if TYPE_CHECKING:
    from concurrent.futures import Future

logger = logging.getLogger("kyvvu")

is_asking = contextvars.ContextVar("kyvvu_is_asking", default=False)
"""True inside an approver, whose own steps must not ask it again."""


@dataclass(frozen=True)
class Decision:
    """An approver's answer, with who gave it and why."""

    approved: bool
    by: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class ApprovalRequest:
    agent_id: str
    call: Call
    policies: Sequence[PolicyResult]
    """Those that block the call."""
    deadline: float
    """On the clock of `time.monotonic`."""
    id: str = field(default_factory=lambda: str(uuid4()))

    @classmethod
    def about(cls, block: KyvvuBlockedError, agent_id: str, seconds: float) -> ApprovalRequest:
        assert block.call
        # Copies, so that an approver cannot change what is judged.
        call = replace(
            block.call, input=captured(block.call.input), properties=captured(block.call.properties)
        )
        return cls(agent_id, call, block.result.blocking, time.monotonic() + seconds)

    @property
    def step_name(self) -> str:
        return self.call.step_name

    @property
    def arguments(self) -> JsonObject:
        """The call's input, without the key under which CrewAI's has it a second time."""
        given = self.call.input or {}
        own = {name: value for name, value in given.items() if name != "tool_args"}
        return own if given.get("tool_args") == own else given

    @property
    def earlier_steps(self) -> list[StepRef]:
        """The steps that led to the block."""
        return sorted({policy.caused_by for policy in self.policies if policy.caused_by})

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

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
            "arguments": self.arguments,
            "properties": call.properties,
            "policies": [_policy_json(policy) for policy in self.policies],
        }


def _policy_json(policy: PolicyResult) -> JsonObject:
    return {
        "name": policy.name,
        "details": policy.violation_details,
        "caused_by": policy.caused_by and policy.caused_by._asdict(),
        "findings": [
            {"reason": each.reason, **(each.compared._asdict() if each.compared else {})}
            for each in policy.findings
        ],
    }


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
    """The first answer. None, an error or a time-out is a no."""
    import asyncio
    from concurrent.futures import wait

    def call(approver: Callable[..., Any]) -> Any:
        answer = approver(request=request)
        return asyncio.run(_in_time(answer, request)) if inspect.isawaitable(answer) else answer

    for approver in approvers:
        answering = _in_thread(call, approver)
        wait([answering], request.seconds_left)
        if decision := _decision(approver, answering):
            return decision
    return Decision(False, "nobody", "no approver answered")


async def ask_async(approvers: Sequence[Callable[..., Any]], request: ApprovalRequest) -> Decision:
    """The same without holding up the event loop. An async approver runs on that loop."""
    import asyncio

    async def call(approver: Callable[..., Any]) -> Any:
        is_asking.set(True)
        answer = await asyncio.wrap_future(_in_thread(lambda: approver(request=request)))
        return await answer if inspect.isawaitable(answer) else answer

    for approver in approvers:
        answering = asyncio.ensure_future(call(approver))
        try:
            await asyncio.wait([answering], timeout=request.seconds_left)
            if decision := _decision(approver, answering):
                return decision
        finally:
            answering.cancel()
    return Decision(False, "nobody", "no approver answered")


async def _in_time(answer: Awaitable[Any], request: ApprovalRequest) -> Any:
    import asyncio

    return await asyncio.wait_for(answer, request.seconds_left + 1)


def _in_thread(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """A thread of its own, so that a slow person holds no pool and no exit."""
    from concurrent.futures import Future, InvalidStateError

    future: Future[Any] = Future()

    def run() -> None:
        is_asking.set(True)
        with suppress(InvalidStateError):
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


def _decision(approver: Callable[..., Any], answering: Any) -> Decision | None:
    name = approver.__qualname__
    if not answering.done() or answering.cancelled():
        return Decision(False, "nobody", f"{name} did not answer in time")
    error = answering.exception()
    if isinstance(error, Suspended):
        raise error.error
    answer = None if error else answering.result()
    if isinstance(answer, bool):
        answer = Decision(answer)
    if isinstance(answer, Decision) and isinstance(answer.approved, bool):
        return replace(answer, by=answer.by or name)
    if error is None and answer is None:
        return None
    cause = f"raised {type(error).__name__}" if error else "gave neither a bool nor a Decision"
    logger.error("kyvvu: the approver %s %s, so the block stands", name, cause, exc_info=error)
    return Decision(False, "nobody", f"{name} {cause}")
