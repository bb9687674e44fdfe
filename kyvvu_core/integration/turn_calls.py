"""The calls that a turn hands out, and the block that stops them all."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from kyvvu_core.approvals.asking import ApprovalRequest, Decision
from kyvvu_core.engine import KyvvuBlockedError
from kyvvu_core.events.arguments import missing_defaults
from kyvvu_core.events.texts import text_sent
from kyvvu_core.integration.call import CHANGED, Call
from kyvvu_core.integration.decorated import MARK, Offer, offered
from kyvvu_core.process.waiting import WouldWait
from kyvvu_core.vocabulary.approval import Approval, AttemptedCall
from kyvvu_core.vocabulary.errors import TaskClosedError, TaskStateError

ResultT = TypeVar("ResultT")
_RUN_ENDED = "its run ended"


class CallGroup:
    """What the calls of one turn share."""

    stopped: BaseException | None = None
    """Why nothing more may start. Each later call raises it again."""
    has_ended = False

    def __init__(self, blocks_told: int | None) -> None:
        self._blocks_left = blocks_told
        self._admitted: dict[int, TurnCall] = {}
        self.waiting: set[Call] = set()
        """The calls that a person has been asked about."""
        self.answering = threading.RLock()
        """Held while one of those gets its answer, so that it is not withdrawn as well."""

    def stop(self, error: BaseException) -> None:
        """Let nothing more start. The first cause is the one that the caller gets."""
        self.stopped = self.stopped or error

    def count_block(self, error: BaseException, may_go_on: bool) -> None:
        """A call was refused. That stops the turn, unless the agent may be told and try again."""
        if self._blocks_left is None:
            return
        if may_go_on and self._blocks_left > 0 and isinstance(error, KyvvuBlockedError):
            self._blocks_left -= 1
        else:
            self.stop(error)

    def watch(self, seq: int, call: TurnCall) -> None:
        """Keep an admitted call, in case nobody ends it."""
        in_flight = call.task.in_flight
        if len(self._admitted) > 2 * len(in_flight) + 8:
            for ended in self._admitted.keys() - in_flight.keys():
                self._admitted.pop(ended, None)
        self._admitted[seq] = call

    def leave_running(self, call: Call) -> None:
        """Let a call outlive the turn, for a later one to end."""
        self._admitted.pop(call.step.seq, None)

    def withdraw_waiting(self) -> None:
        """The turn is ending, so no later yes may let a call run."""
        with self.answering:
            self.has_ended = True
            for call in list(self.waiting):
                call.fail(_RUN_ENDED)

    def fail_unfinished(self) -> None:
        for call in list(self._admitted.values()):
            if call.is_running and not call.ends_itself:
                call.fail("The run ended before this step did")
        self._admitted.clear()


class TurnCall(Call):
    group: CallGroup
    may_go_on = False
    """Whether the agent could be told of its block."""
    offer: Offer | None = None
    """Set if its function is a `@kv.step`."""
    describe_again: Callable[[Mapping[str, Any], object], TurnCall] | None = None
    """Of a tool call: the same call, for other arguments and a function."""
    messages: Any = None
    """Of a model call: what `run` gives the body."""
    ends_itself = False
    """Whether `run` has it, which records its outcome even after the turn."""

    def _action(self, body: Callable[..., ResultT]) -> Callable[[], ResultT]:
        if self.describe_again and self.arguments is not None and not self.handle:
            self._take_function(body, self.arguments)
        action = super()._action(body)
        if not self.handle and self._has_changed():
            self.refuse(CHANGED)
        self.ends_itself = True
        if self.offer:
            offered.set(self.offer)
        return partial(body, self.messages) if self.messages is not None else action

    def _take_function(self, body: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        """Become the call as `body` will get it: with its defaults, and as it is decorated."""
        assert self.describe_again
        if (defaults := missing_defaults(body, arguments)) or hasattr(body, MARK):
            again = self.describe_again({**arguments, **defaults}, body)
            self._step = again.step._replace(refusal=self._step.refusal or again.step.refusal)
            self.arguments = again.arguments
            self.offer = again.offer and again.offer.for_call(self)

    def _has_changed(self) -> bool:
        if self.messages is None or self._step.refusal:
            return super()._has_changed()
        text = text_sent(self.messages, self.task.resent)
        return bool(text != self._step.value(("input", "text")))

    def admit_or_request(self, approval: Approval | None, may_ask: bool) -> ApprovalRequest | None:
        group = self.group
        if group.has_ended and self.step.refusal:  # It only needs its record.
            return Call.admit_or_request(self, approval, may_ask)
        if group.stopped:
            raise group.stopped
        if self.handle:
            if self.is_running:
                return None  # It was judged already, perhaps before it paused.
            raise TaskStateError(f"The call {self._step.step_name!r} has ended")
        try:
            request = Call.admit_or_request(self, approval, may_ask)
        except Exception as error:
            if not isinstance(error, WouldWait):
                group.count_block(error, self.may_go_on)
            raise
        if handle := self.handle:
            group.watch(handle.step.seq, self)
        elif request:
            group.waiting.add(self)
            if group.has_ended:
                group.withdraw_waiting()
        return request

    def admit_with_answer(self, asked: AttemptedCall, request_id: str, answer: Decision) -> None:
        with self.group.answering:
            if self not in self.group.waiting:
                raise TaskClosedError("The run ended while this call waited for approval")
            self.group.waiting.remove(self)
            Call.admit_with_answer(self, asked, request_id, answer)
