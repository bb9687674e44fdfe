"""Answers every test on a step's values in one walk over the step, not over the policies."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from kyvvu_core.rules.conditions import BatchedTest, ValueTest

_REMEMBERED_TEXTS = 512
_SHORT_TEXT = 100


class Reader:
    """The tests at one path and below it.

    `absent` is what they answer where the path leads nowhere, and `flips` how a value differs
    from that. So paths that a step does not have cost nothing.
    """

    def __init__(
        self, tests: Iterable[tuple[ValueTest, int]], raised: Callable[[int], int], depth: int = 0
    ) -> None:
        self.raised = raised
        self.bits = 0
        self.tests: list[tuple[ValueTest, int]] = []
        batches: dict[type[BatchedTest], list[tuple[ValueTest, int]]] = {}
        below: dict[str, list[tuple[ValueTest, int]]] = {}
        for test, bit in tests:
            self.bits |= bit
            if len(test.path) > depth:
                below.setdefault(test.path[depth], []).append((test, bit))
            elif isinstance(test, BatchedTest):
                batches.setdefault(type(test), []).append((test, bit))
            else:
                self.tests.append((test, bit))
        self.batches = [
            (sort.together(batch), sum(bit for _, bit in batch)) for sort, batch in batches.items()
        ]
        self.children = {key: Reader(group, raised, depth + 1) for key, group in below.items()}
        self.remembered: dict[str, int] = {}
        self.absent = self.absent_here = self.answers(None)
        for child in self.children.values():
            self.absent |= child.absent

    def answers(self, value: Any) -> int:
        bits = 0
        for test, bit in self.tests:
            try:
                if test.holds(value):
                    bits |= bit
            except Exception:
                bits |= self.raised(bit)
        for answer, among in self.batches:
            try:
                bits |= answer(value)
            except Exception:
                bits |= self.raised(among)
        return bits

    def flips(self, value: Any) -> int:
        """The bits that differ between `value` and no value."""
        if type(value) is str and len(value) <= _SHORT_TEXT:
            flips = self.remembered.get(value)
            if flips is None:
                if len(self.remembered) >= _REMEMBERED_TEXTS:
                    self.remembered.clear()
                flips = self.remembered[value] = self.answers(value) ^ self.absent_here
            return flips
        flips = self.answers(value) ^ self.absent_here if self.tests or self.batches else 0
        if type(value) is dict:
            children = self.children
            for key in value:
                if key in children:
                    child, item = children[key], value[key]
                    # Most values are short texts that have come before, and need no call.
                    known = child.remembered.get(item) if type(item) is str else None
                    flips ^= child.flips(item) if known is None else known
        return flips
