"""How far a state is from the goal, judged by each machine on its own. It guides a long search.

Two counts of 1,000 make a million states, but each alone has a thousand.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kyvvu_core.analysis.alphabet import Alphabet, StepEnding
from kyvvu_core.analysis.search_bounds import MAX_STEPS
from kyvvu_core.engine.formula import Formula, indexes
from kyvvu_core.rules.conditions import Machine

Join = Callable[[list[float]], float]


class Distances:
    """Distances are exact up to `MAX_STEPS` from the start, and more than that past it."""

    def __init__(
        self, alphabet: Alphabet, start: StepEnding, slots: Mapping[int, int], must_violate: bool
    ) -> None:
        self.slots, self.must_violate, self.deadline = slots, must_violate, alphabet.deadline
        self.goals = list(dict.fromkeys(letter.roles[:2] for letter in alphabet.letters))
        endings = [each for letter in alphabet.letters for each in (*letter.ran, *letter.blocked)]
        distinct = {each.moves_key: each for each in (start, *endings)}.values()
        machines = alphabet.program.each(Machine, alphabet.program.machines)
        self.to_flip = {
            index: self._steps_to_flip(index, machine, distinct) for index, machine in machines
        }

    def estimate(self, node: tuple[Any, ...], join: Join) -> float:
        """How many steps must come before the last one. With `max` as `join`, a lower bound."""
        return min(
            join(
                [
                    self._cost(violated, False, node, join) if self.must_violate else 0,
                    self._cost(passed, True, node, join),
                ]
            )
            for violated, passed in self.goals
        )

    def _cost(self, formula: Formula, wanted: bool, node: tuple[Any, ...], join: Join) -> float:
        costs = [self._cost(part, wanted, node, join) for part in formula.parts]
        for bits, holds in ((formula.holding, wanted), (formula.failing, not wanted)):
            for index in indexes(bits):
                must_flip = index in self.to_flip and bool(node[0] >> index & 1) != holds
                costs.append(self.to_flip[index][node[self.slots[index]]] if must_flip else 0)
        return join([0, *costs]) if formula.needs_all == wanted else min(costs, default=math.inf)

    def _steps_to_flip(
        self, index: int, machine: Machine, endings: Iterable[StepEnding]
    ) -> Mapping[Any, float]:
        """For each state of one machine, the fewest steps that change its answer."""
        steps = [[moved for moved in each.moves if moved.index == index] for each in endings]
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
