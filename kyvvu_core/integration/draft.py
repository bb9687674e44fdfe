"""Judging a message while it is still being written, so that its text can be streamed."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

from kyvvu_core.engine import Program, State, Verdict
from kyvvu_core.integration.call import Call
from kyvvu_core.streams.origins import LONGEST_LINK
from kyvvu_core.streams.text import TextStream
from kyvvu_core.vocabulary.step import Outcome, Refusal

_LINK_TOO_LONG = Refusal(
    "link_too_long", f"a streamed link has over {LONGEST_LINK:,} characters, and cannot be held"
)


class Draft:
    """The text so far of an answer. `outgoing` gives the call that would send a text, and holds
    that text in each of the `fields` of its input.

    A piece is held back while it ends in an unfinished link, or completes a denied match that more
    text could undo. If an expression reads the text, all of it is held. The stream is blocked
    once no way of going on could satisfy a policy.
    `writer` is the call in flight that makes the text, and will have completed before it is sent.

    A framework that cannot delay a piece, but only stop the stream, passes `can_hold=False`.
    Then a piece that would be held is refused, unless it begins a link that has an origin, and
    expressions are judged on the text so far.
    """

    _verdict: Verdict
    """The latest on the message with no text."""

    def __init__(
        self,
        outgoing: Callable[[str], Call],
        fields: Collection[str] = ("text",),
        writer: Call | None = None,
        can_hold: bool = True,
    ) -> None:
        self._outgoing, self._empty, self._writer = outgoing, outgoing(""), writer
        self._fields, self._can_hold = fields, can_hold
        self._pieces: list[str] = []
        self._held: list[str] = []
        self._held_length = 0
        self._stream: TextStream | None = None
        self._awaited = 0
        self._approved: frozenset[str] = frozenset()
        """The policies that block any text, and that a person has cleared for this answer."""

    @property
    def text(self) -> str:
        self._pieces = ["".join(self._pieces)]  # So that asking again joins only what is new.
        return self._pieces[0]

    @property
    def rest(self) -> str:
        """The text that is held back, to release once the whole answer has passed."""
        return "".join(self._held)

    def add(self, piece: str) -> str:
        """The text that may be released now. Raises, with the block on record, if none ever may."""
        if self._is_blocked_after(piece):
            self._text_so_far().record()
            self._go_on_approved()
        return self._release()

    async def aadd(self, piece: str) -> str:
        if await self._empty.off_loop(partial(self._is_blocked_after, piece)):
            await self._text_so_far().arecord()
            self._go_on_approved()
        return self._release()

    def _is_blocked_after(self, piece: str) -> bool:
        self._verdict = self._empty.check().verdict
        self._pieces.append(piece)
        self._held.append(piece)
        self._held_length += len(piece)
        if not isinstance(program := self._verdict.program, Program):
            self._stream = None
            return self._verdict.effect.blocks
        if not (stream := self._stream) or stream.program is not program:
            stream = self._stream = TextStream(program, self._empty.step, self._fields)
            self._awaited, piece = self._permitted_by_writer(program), self.text
        self._empty.task.read_state(partial(stream.add, piece, lambda: self.text, self._can_hold))
        return bool(self._blocking(for_good=self._can_hold))

    def _blocking(self, for_good: bool) -> frozenset[str]:
        assert self._stream
        return self._stream.blocking(self._verdict, self._awaited, for_good) - self._approved

    def _text_so_far(self) -> Call:
        call = self._outgoing(self.text)
        if not self._can_hold and self._stream and self._stream.has_too_long_a_link:
            call.refuse(_LINK_TOO_LONG)
        return call

    def _go_on_approved(self) -> None:
        """The text so far was let through. That says nothing of a later link or match."""
        if self._stream:
            self._stream.forget_findings()
            self._approved |= self._blocking(for_good=True)

    def _release(self) -> str:
        released = self._held_length
        if self._can_hold and self._stream:
            must_wait = self._stream.needs_whole_text or self._blocking(for_good=False)
            released = 0 if must_wait else released - self._stream.unfinished_length
        if released <= 0:
            return ""
        held = self.rest
        self._held, self._held_length = [held[released:]], len(held) - released
        return held[:released]

    def _permitted_by_writer(self, program: Program) -> int:
        """The machines that hold once the writer has completed, whatever came before it."""
        if (writer := self._writer) is None:
            return 0
        state = State(program)
        state.replay(writer.step.ended(Outcome({"status": "success"})))
        return state.holding & ~program.holding_at_start & program.machines & ~program.negated
