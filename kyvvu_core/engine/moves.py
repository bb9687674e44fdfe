"""What one sort of event does to the machines, remembered so that a step seldom works it out."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

from kyvvu_core.engine.memo import Memo
from kyvvu_core.rules.conditions import ALONE, Machine, Move, Overlap

_REMEMBERED = 64
Change = tuple[Any, int, int] | None
"""The new state; the machine's bit if it changed its answer; its bit if it left or reached its
start. None if nothing changed."""


class Transitions(dict[Any, Change]):
    """One move of the machine at `index`: by its state, for a step that overlaps no other."""

    __slots__ = ("_machine", "_move", "index")

    def __init__(self, index: int, machine: Machine, move: Move) -> None:
        self.index, self._machine, self._move = index, machine, move

    def __missing__(self, old: Any) -> Change:
        change = self.after(old, ALONE)
        if len(self) < _REMEMBERED:
            self[old] = change
        return change

    def after(self, old: Any, overlap: Overlap) -> Change:
        new, holds, start = self._move(old, overlap), self._machine.holds, self._machine.start
        if new == old:
            return None
        answer_changed, start_changed = holds(new) != holds(old), start in (old, new)
        return new, answer_changed << self.index, start_changed << self.index

    def leaves_start(self) -> bool:
        with suppress(Exception):  # The step that meets the error will record it.
            return self[self._machine.start] is not None
        return True


class Moves:
    """`doubts` are the machines and meters that wait for the outcome of an admitted step."""

    def __init__(self, each: list[Transitions], doubts: int, raised: int) -> None:
        self.each, self.doubts, self.raised = each, doubts, raised
        self.idle = sum(1 << one.index for one in each if not one.leaves_start())
        """The machines that this does not move from their start. Most never leave it."""
        self.without = Memo(partial(_without, each), _REMEMBERED)
        """`each`, by the bits of the machines to leave out."""


def _without(each: list[Transitions], resting: int) -> list[Transitions]:
    return [one for one in each if not resting >> one.index & 1]
