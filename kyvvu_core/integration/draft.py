"""Judging a message while it is still being written, so that its text can be streamed."""

from __future__ import annotations

from collections.abc import Collection

from kyvvu_core.engine import Program, State, Verdict
from kyvvu_core.integration.runner import KyvvuRunner
from kyvvu_core.rules.fields import Matches
from kyvvu_core.rules.patterns import lasting, pattern_search
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.step import Step

WINDOW = 4096
"""A match up to this many characters long is found in the piece that completes it."""
_GROWTH = 1.125
"""Longer ones are found when the whole text is searched, each time it has grown this much."""


class Draft:
    """The text so far of `step`, which will hold it in each of the `fields` of its input.

    A policy refuses a draft only if no way of going on could satisfy it: a pattern that has
    been found stays found, and every other question about the input is still open.
    `writer` is the step in flight that makes the text, and will have completed before it is sent.
    """

    def __init__(
        self,
        runner: KyvvuRunner,
        task: Task,
        step: Step,
        fields: Collection[str],
        writer: Step | None = None,
    ) -> None:
        self._runner, self._task, self._step, self._writer = runner, task, step, writer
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

    def add(self, piece: str) -> frozenset[str]:
        """The policies that would block the message, however it goes on after `piece`."""
        self._pieces.append(piece)
        self._length += len(piece)
        self._tail = self._tail[-WINDOW:] + piece
        self._runner.check_step(self._task, self._step)
        verdict = self._step.verdict
        if verdict.program is None:
            return verdict.blocking
        if verdict.program is not self._program:
            self._prepare(verdict.program)
        if self._bits:
            self._search()
        if self._last[:2] != (verdict, self._found):
            may_hold = self._on_input | self._awaited
            hopeless = verdict.still_blocking(
                self._step.pair, may_hold, self._on_input, self._found
            )
            self._last = (verdict, self._found, hopeless)
        return self._last[2]

    def _prepare(self, program: Program) -> None:
        self._program = program
        self._on_input = self._found = self._searched = 0
        self._awaited = self._permitted_by_writer(program)
        self._bits, patterns = [], []
        evaluated = program.plans[self._step.pair].evaluated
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
        done = Step(writer.pair, writer.step_name, writer.properties, writer.input, writer.at)
        done.output, state = {"status": "success"}, State(program)
        state.replay(done)
        return state.holding & ~program.holding_at_start & program.machines & ~program.negated

    def _search(self) -> None:
        if self._length == len(self._tail) or self._length >= self._searched * _GROWTH:
            self._searched = self._length
            found = self._in_whole(self.text)
        else:
            found = self._in_tail(self._tail)
        for index in found:
            self._found |= self._bits[index]
