"""The calls that a turn hands out, and the block that stops them all."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from kyvvu_core.approvals.asking import ApprovalRequest
from kyvvu_core.engine import KyvvuBlockedError
from kyvvu_core.events.arguments import missing_defaults
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.decorated import MARK, Offer, offered
from kyvvu_core.process.waiting import WouldWait
from kyvvu_core.vocabulary.approval import Approval

ResultT = TypeVar("ResultT")


class CallGroup:
    """What the calls of one turn share."""

    stopped: BaseException | None = None
    """Why nothing more may start. Each later call raises it again."""

    def __init__(self, blocks_told: int | None) -> None:
        self._blocks_left = blocks_told
        self._by_hand: dict[int, Call] = {}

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

    def watch(self, call: Call) -> None:
        """Keep a call that was admitted by hand, in case nobody ends it."""
        in_flight = call.task.in_flight
        if len(self._by_hand) > 2 * len(in_flight) + 8:
            for seq in self._by_hand.keys() - in_flight.keys():
                self._by_hand.pop(seq, None)
        self._by_hand[call.step.seq] = call

    def unwatch(self, call: Call) -> None:
        self._by_hand.pop(call.step.seq, None)

    def fail_unfinished(self) -> None:
        for call in list(self._by_hand.values()):
            if call.is_running:
                call.fail("The run ended before this step did")
        self._by_hand.clear()


class TurnCall(Call):
    group: CallGroup
    may_go_on = False
    """Whether the agent could be told of its block."""
    offer: Offer | None = None
    """Set if its function is a `@kv.step`."""
    described_again: Callable[[Mapping[str, Any], object], TurnCall] | None = None
    """Of a tool call whose function was not known: the same call, for arguments and a function."""
    positional: tuple[Any, ...] = ()
    """What `run` gives the body, if not the arguments by name."""

    def run(self, body: Callable[..., ResultT]) -> ResultT:
        call = self._for(body)
        call.admit()
        return call.finish_with(call._action(body))

    async def arun(self, body: Callable[..., Awaitable[ResultT]]) -> ResultT:
        call = self._for(body)
        await call.aadmit()
        return await call.afinish_with(call._action(body))

    def _for(self, body: Callable[..., Any]) -> TurnCall:
        """The call as `body` will get it: with its defaults, and as it is decorated."""
        if self.described_again is None or self.arguments is None:
            return self
        defaults = missing_defaults(body, self.arguments)
        if not defaults and not hasattr(body, MARK):
            return self
        return self.described_again({**self.arguments, **defaults}, body)

    def _action(self, body: Callable[..., ResultT]) -> Callable[[], ResultT]:
        self.group.unwatch(self)  # It will end by itself, even if that is after the turn.
        if self.offer:
            offered.set(self.offer)
        if self.positional:
            return partial(body, *self.positional)
        return partial(body, **self.arguments or {})

    def admit_or_request(self, approval: Approval | None, may_ask: bool) -> ApprovalRequest | None:
        group = self.group
        if group.stopped:
            raise group.stopped
        if self.is_running:
            return None  # It had paused, and was judged before that.
        try:
            request = Call.admit_or_request(self, approval, may_ask)
        except Exception as error:
            if not isinstance(error, WouldWait):
                group.count_block(error, self.may_go_on)
            raise
        if self.is_running:
            group.watch(self)
        return request
