"""Judging a message while it is still being written, so that its text can be streamed."""

from __future__ import annotations

from collections.abc import Callable, Collection

from kyvvu_core.engine import KyvvuBlockedError, Program, State, Verdict
from kyvvu_core.integration.call import Call
from kyvvu_core.rules.fields import Matches
from kyvvu_core.rules.patterns import lasting, pattern_search
from kyvvu_core.vocabulary.step import Outcome

WINDOW = 4096
"""A match up to this many characters long is found in the piece that completes it."""
_GROWTH = 1.125
"""Longer ones are found when the whole text is searched, each time it has grown this much."""


class Draft:
    """The text so far of an answer. `outgoing` gives the call that would send a text, and holds
    that text in each of the `fields` of its input.

    A policy refuses a draft only if no way of going on could satisfy it: a pattern that has
    been found stays found, and every other question about the input is still open.
    `writer` is the call in flight that makes the text, and will have completed before it is sent.

    A framework that cannot delay a piece, but only stop the stream, passes `can_hold=False`.
    Then each piece is released whole, or refused.
    """

    rest = ""
    """The text that is held back, to release once the whole answer has passed."""

    def __init__(
        self,
        outgoing: Callable[[str], Call],
        fields: Collection[str] = ("text",),
        writer: Call | None = None,
        can_hold: bool = True,
    ) -> None:
        self._outgoing, self._empty, self._writer = outgoing, outgoing(""), writer
        self._can_hold = can_hold
        self._approved: frozenset[str] = frozenset()
        self._paths = {("input",), *(("input", field) for field in fields)}
        self._pieces: list[str] = []
        self._tail = ""
        self._length = self._searched = 0
        self._program: Program | None = None
        self._last: tuple[Verdict | None, int, frozenset[str]] = (None, 0, frozenset())

    @property
    def text(self) -> str:
        self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    def add(self, piece: str) -> str:
        """The text that may be released now. Raises, with the block on record, if none ever may."""
        if not (blocking := self._blocking_after(piece)) <= self._approved:
            self._outgoing(self.text).record()
            self._approved |= blocking  # It did not raise, so somebody has approved it.
        return piece

    async def aadd(self, piece: str) -> str:
        blocking = await self._empty.off_loop(lambda: self._blocking_after(piece))
        if not blocking <= self._approved:
            await self._outgoing(self.text).arecord()
            self._approved |= blocking
        return piece

    def is_unrecorded(self, error: BaseException) -> bool:
        """Whether a stream that ended in `error` has put out text that is not on record."""
        return bool(self._length) and not isinstance(error, KyvvuBlockedError)

    def _blocking_after(self, piece: str) -> frozenset[str]:
        """The policies that would block the message, however it goes on after `piece`."""
        self._pieces.append(piece)
        self._length += len(piece)
        self._tail = self._tail[-WINDOW:] + piece
        verdict = self._empty.check().verdict
        if not isinstance(verdict.program, Program):
            return verdict.blocking
        if verdict.program is not self._program:
            self._prepare(verdict.program)
        if self._bits:
            self._search()
        if self._last[:2] != (verdict, self._found):
            may_hold = self._on_input | self._awaited
            plan = verdict.program.plans[self._empty.step.pair]
            hopeless = plan.still_blocking(verdict, may_hold, self._on_input, self._found)
            self._last = (verdict, self._found, hopeless)
        return self._last[2]

    def _prepare(self, program: Program) -> None:
        self._program = program
        self._on_input = self._found = self._searched = 0
        self._awaited = self._permitted_by_writer(program)
        self._bits, patterns = [], []
        evaluated = program.plans[self._empty.step.pair].evaluated
        for index, atom in enumerate(program.atoms):
            if getattr(atom, "path", ())[:1] == ("input",) and evaluated >> index & 1:
                self._on_input |= 1 << index
                if isinstance(atom, Matches) and atom.path in self._paths:
                    self._bits.append(1 << index)
                    patterns.append(lasting(atom.pattern))
        self._in_whole = pattern_search(tuple(patterns))
        # The tail's first character is only context, so that `^` and `\b` keep their meaning.
        self._in_tail = pattern_search(tuple(f".{pattern}" for pattern in patterns))

    def _permitted_by_writer(self, program: Program) -> int:
        """The machines that hold once the writer has completed, whatever came before it."""
        if (writer := self._writer) is None:
            return 0
        state = State(program)
        state.replay(writer.step.ended(Outcome({"status": "success"})))
        return state.holding & ~program.holding_at_start & program.machines & ~program.negated

    def _search(self) -> None:
        if self._length == len(self._tail) or self._length >= self._searched * _GROWTH:
            self._searched = self._length
            found = self._in_whole(self.text)
        else:
            found = self._in_tail(self._tail)
        for index in found:
            self._found |= self._bits[index]
