"""Conditions as bit masks. Each atom has one bit, so a formula reads a single integer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kyvvu_core.rules.conditions import AllOf, AnyOf, Atom, Condition, Not


class Formula(NamedTuple):
    """All, or any, of: the atoms in `holding` hold, those in `failing` fail, the `parts` pass.

    Truth comes as two masks, the atoms to take as true and those to take as false. An atom
    in neither satisfies nothing, and an atom in both satisfies everything.
    """

    needs_all: bool
    holding: int
    failing: int
    parts: tuple[Formula, ...]

    def passes(self, true: int, false: int) -> bool:
        needs_all, holding, failing, parts = self
        if needs_all:
            if holding & true != holding or failing & false != failing:
                return False
        elif holding & true or failing & false:
            return True
        for part in parts:
            if part.passes(true, false) is not needs_all:
                return not needs_all
        return needs_all

    def folded(self, true: int, false: int) -> Formula:
        """What is left to decide once these atoms are known."""
        needs_all, holding, failing, parts = self
        decided = FALSE if needs_all else TRUE
        against = holding & false | failing & true
        if against if needs_all else holding & true | failing & false:
            return decided
        known = true | false
        rest = _joined(
            needs_all, holding & ~known, failing & ~known, [p.folded(true, false) for p in parts]
        )
        return decided if decided in rest.parts else rest

    def atoms(self) -> int:
        bits = self.holding | self.failing
        for part in self.parts:
            bits |= part.atoms()
        return bits

    def culprits(self, true: int, false: int) -> int:
        """The atoms on which it fails."""
        if self.passes(true, false):
            return 0
        bits = self.holding & ~true | self.failing & ~false
        for part in self.parts:
            bits |= part.culprits(true, false)
        return bits


TRUE = Formula(True, 0, 0, ())
FALSE = Formula(False, 0, 0, ())


def _joined(needs_all: bool, holding: int, failing: int, parts: list[Formula]) -> Formula:
    kept: list[Formula] = []
    for part in parts:
        if part.needs_all is needs_all:
            holding, failing = holding | part.holding, failing | part.failing
            kept += part.parts
        else:
            kept.append(part)
    if len(kept) == 1 and not holding and not failing:
        return kept[0]
    return Formula(needs_all, holding, failing, tuple(kept))


def to_formula(condition: Condition, bit_of: Callable[[Atom], int]) -> Formula:
    """The condition, with each atom as its bit."""
    whole = condition if isinstance(condition, (AllOf, AnyOf)) else AllOf((condition,))
    holding = failing = 0
    parts = []
    for part in whole.parts:
        if isinstance(part, Not):
            failing |= bit_of(part.atom)
        elif isinstance(part, Atom):
            holding |= bit_of(part)
        elif isinstance(part, Condition):
            parts.append(to_formula(part, bit_of))
        else:
            raise TypeError(f"A rule's passes() must give a condition, not {part!r}")
    return _joined(isinstance(whole, AllOf), holding, failing, parts)


def indexes(bits: int) -> Iterator[int]:
    """The positions of the bits that are set, lowest first."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
