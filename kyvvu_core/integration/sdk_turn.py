"""`SdkTurn`: what every agent SDK needs around its tools, its provider's tools and its streams."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from kyvvu_core.approvals.asking import Decision
from kyvvu_core.engine import KyvvuBlockedError
from kyvvu_core.events.outcomes import returned
from kyvvu_core.events.results import result_value
from kyvvu_core.events.texts import text_of
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.draft import Draft
from kyvvu_core.integration.pausing_turn import PausingTurn
from kyvvu_core.vocabulary.errors import KyvvuError, TaskClosedError

TurnT = TypeVar("TurnT", bound="SdkTurn")
ResultT = TypeVar("ResultT")
EventT = TypeVar("EventT")
_inside: ContextVar[tuple[SdkTurn | None, Call | None]] = ContextVar(
    "kyvvu_sdk_turn", default=(None, None)
)
"""The innermost turn, and its tool call whose body is running here."""


class SdkTurn(PausingTurn):
    """The turn of an `SdkRunner`. An `id` is the framework's id of a tool call."""

    is_streamed = False
    """Whether it was opened by `start`."""
    failure: BaseException | None = None
    """What had stopped it when it closed."""
    _withheld: frozenset[str] = frozenset()
    _last_sent: object = None
    _replies_sent = 0
    _wake_reader: Callable[[], None] | None = None

    @classmethod
    def current(cls: type[TurnT]) -> TurnT | None:
        """The turn of this class whose `with` block the calling code is in."""
        turn, _ = _inside.get()
        return turn if isinstance(turn, cls) else None

    @property
    def running_tool(self) -> Call | None:
        """Its tool call whose body the calling code is in."""
        turn, call = _inside.get()
        return call if turn is self else None

    def _make_current(self) -> None:
        self._outside = _inside.get()
        _inside.set((self, None))
        super()._make_current()

    def _restore_current(self) -> None:
        _inside.set(self._outside)
        super()._restore_current()

    def _close_block(self, error: BaseException | None) -> None:
        self.failure = self.stopped
        super()._close_block(error)
        if self.failure and self.failure is not error and isinstance(error, Exception):
            raise self.failure from error  # The framework wrapped it, or failed because of it.

    def start(self, begin: Callable[[], ResultT]) -> ResultT:
        """Open the turn, and call `begin` inside it, for a run that streams in the background."""
        self.is_streamed, context = True, copy_context()
        context.run(self.__enter__)
        try:
            return context.run(begin)
        except BaseException as error:
            self._close_block(error)
            raise

    def close_after(self, run: Any, is_paused: Callable[[], bool]) -> None:
        """Close the turn when the asyncio task `run` ends. Its stream then raises any block."""

        def close(_: object) -> None:
            self.is_paused = is_paused()
            try:
                self._close_block(None if run.cancelled() else run.exception())
            except KyvvuError as error:
                self.failure = error
            if self._wake_reader:
                self._wake_reader()

        run.add_done_callback(close)

    async def run_tool(
        self,
        call: Call,
        id: str,
        answer: Decision | None,
        body: Callable[[], Awaitable[Any]],
        pauses: tuple[type[BaseException], ...] = (),
    ) -> Any:
        """`admit_tool`, and then run `body`. If that returns, the caller completes the call.

        If it raises one of `pauses`, the call is held. A block inside it counts as the call's own.
        """
        await self.admit_tool(call, id, answer)
        token = _inside.set((self, call))
        try:
            return await body()
        except pauses:
            await self.hold(call, id)
            raise
        except BaseException as error:
            await call.afail(error)
            if isinstance(error, KyvvuError):
                self.count_block(error, getattr(call, "may_go_on", False))
            raise
        finally:
            _inside.reset(token)

    async def may_offer(self, name: str) -> bool:
        """Whether the model may have a tool that its provider runs, and that cannot be stopped.

        It is judged as a call with no arguments. Its first refusal in the turn goes on record.
        """
        call = self.tool(name, {}, event={"tool_type": name})
        if (await call.off_loop(call.check)).action != "block":
            return True
        if name not in self._withheld:
            self._withheld |= {name}
            step = call.step.ended(returned(None, 0.0))
            with suppress(KyvvuBlockedError):
                await call.off_loop(partial(self._lifecycle.begin, self.task, step))
        return False

    async def record_hosted(self, name: str, arguments: Any, result: Any) -> None:
        """Put a call that the provider has run on the path. A forbidden one stops the turn."""
        call = self.tool(name, arguments, event={"tool_type": name})
        step = call.step.ended(returned(result, 0.0))
        record = partial(self._lifecycle.begin, self.task, step, force=True)
        call.handle = await call.off_loop(record)
        if call.result.action == "block":
            self.stop(block := KyvvuBlockedError(call.result, name))
            raise block

    async def send(self, answer: Any) -> None:
        """`aanswer`, unless the same has just been sent, as the text of a stream is."""
        if self.stopped:
            raise self.stopped
        said = text_of(result_value(answer))
        if said != self._last_sent:
            await self.aanswer(answer)
            self._last_sent = said

    async def end_reply(self, text: str) -> None:
        """A reply that is being streamed is whole. If its text may be sent, all of it is let go."""
        if text:
            await self.send(text)
        self._replies_sent += 1
        if self._wake_reader:
            self._wake_reader()

    def released(
        self, events: AsyncIterable[EventT], piece_of: Callable[[EventT], str | None]
    ) -> AsyncIterator[EventT]:
        """A stream's events, which are held back from text that may not be sent yet.

        `piece_of` gives the text that an event adds, or None for the last event of a reply.
        """
        return self._released(events, piece_of, self._replies_sent)

    async def _released(
        self, events: AsyncIterable[EventT], piece_of: Callable[[EventT], str | None], reply: int
    ) -> AsyncIterator[EventT]:
        held: list[EventT] = []
        draft = None
        async for event in events:
            held.append(event)
            if (piece := piece_of(event)) is None:
                await self._until_judged(reply)
            # A run need not wait for its reader, so it may be some replies ahead.
            if piece and self._replies_sent <= reply and not self.has_ended:
                draft = draft or self._new_draft(reply)
                await self._add_piece(draft, piece, reply)
            if self._replies_sent <= reply:
                # If the run failed or was cancelled, nothing more can be judged.
                if self.has_ended or (draft and draft.rest):
                    continue
            elif piece is None:
                draft, reply = None, reply + 1
            for each in held:
                yield each
            held.clear()
        if self.failure:
            raise self.failure
        for each in held if self._replies_sent > reply else ():
            yield each

    async def _add_piece(self, draft: Draft, piece: str, reply: int) -> None:
        try:
            await draft.aadd(piece)
        except TaskClosedError:
            # With a remote store it is judged in a thread, and the run may end meanwhile.
            if self._replies_sent <= reply and not self.has_ended:
                raise

    async def _until_judged(self, reply: int) -> None:
        import asyncio  # Late, since most programs that import Kyvvu have no event loop.

        while self._replies_sent <= reply and not self.has_ended:
            progress = asyncio.Event()
            self._wake_reader = progress.set
            await progress.wait()

    def _new_draft(self, reply: int) -> Draft:
        """If the reply is never whole, the turn's end puts its text so far on record."""
        draft = Draft(self.outgoing)

        def record() -> None:
            if self._replies_sent <= reply and not self.stopped:
                with suppress(KyvvuError):
                    self.answer(draft.text)

        self._drafts.append(record)
        return draft
