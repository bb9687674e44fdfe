"""How far a state is from the goal, judged by each machine on its own.

Two counts of 1,000 make a million states, but each alone has a thousand.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kyvvu_core.analysis.letters import Alphabet, StepEnding
from kyvvu_core.analysis.limits import MAX_STEPS
from kyvvu_core.engine.formula import Formula, indexes
from kyvvu_core.rules.conditions import Machine

Join = Callable[[list[float]], float]


class Guide:
    """Distances are exact up to `MAX_STEPS` from the start, and more than that past it."""

    def __init__(
        self, alphabet: Alphabet, start: StepEnding, slots: Mapping[int, int], must_fire: bool
    ) -> None:
        self.slots, self.must_fire, self.deadline = slots, must_fire, alphabet.deadline
        self.goals = list(dict.fromkeys(letter.formulas[:2] for letter in alphabet.letters))
        endings = [each for letter in alphabet.letters for each in (*letter.ran, *letter.blocked)]
        distinct = {each.effect: each for each in (start, *endings)}.values()
        machines = alphabet.program.each(Machine, alphabet.program.machines)
        self.flips = {index: self._flips(index, machine, distinct) for index, machine in machines}

    def estimate(self, node: tuple[Any, ...], join: Join) -> float:
        """The steps before a last step can do what it must. With `max`, never too many."""
        return min(
            join(
                [
                    self._cost(firing, False, node, join) if self.must_fire else 0,
                    self._cost(quiet, True, node, join),
                ]
            )
            for firing, quiet in self.goals
        )

    def _cost(self, formula: Formula, wanted: bool, node: tuple[Any, ...], join: Join) -> float:
        costs = [self._cost(part, wanted, node, join) for part in formula.parts]
        for bits, holds in ((formula.holding, wanted), (formula.failing, not wanted)):
            for index in indexes(bits):
                must_flip = index in self.flips and bool(node[0] >> index & 1) != holds
                costs.append(self.flips[index][node[self.slots[index]]] if must_flip else 0)
        return join([0, *costs]) if formula.needs_all == wanted else min(costs, default=math.inf)

    def _flips(
        self, index: int, machine: Machine, endings: Iterable[StepEnding]
    ) -> Mapping[Any, float]:
        """For each state of one machine, the fewest steps that change its answer."""
        steps = [[moved for at, moved in each.moves if at == index] for each in endings]
        sources: dict[Any, list[Any]] = {machine.start: []}
        distance: dict[Any, float] = {}
        level = [machine.start]
        for _ in range(MAX_STEPS + 1):
            self.deadline.check()
            following = []
            for old in level:
                for moves in steps:
                    new = old
                    for moved in moves:
                        new = change[0] if (change := moved[new]) else new
                    if new not in sources:
                        following.append(new)
                    sources.setdefault(new, []).append(old)
                    if machine.holds(new) != machine.holds(old):
                        distance[old] = 1
            if not (level := following):
                break
        nearest_first = list(distance)
        for new in nearest_first:
            for old in sources[new]:
                if old not in distance:
                    distance[old] = distance[new] + 1
                    nearest_first.append(old)
        beyond = MAX_STEPS + 1 if level else math.inf
        return defaultdict(lambda: beyond, distance)
