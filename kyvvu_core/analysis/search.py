"""The search over the states of a few policies' machines."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from heapq import heappop, heappush
from itertools import count
from typing import Any, NamedTuple

from kyvvu_core.analysis.guide import Guide
from kyvvu_core.analysis.letters import Alphabet, Deadline, Letter, Outcome, Unsettled
from kyvvu_core.engine import Program
from kyvvu_core.engine.formula import Formula, indexes
from kyvvu_core.manifest import Policy
from kyvvu_core.rules.conditions import Meter
from kyvvu_core.rules.counts import WithinBudget
from kyvvu_core.step import Context, Step
from kyvvu_core.tools import UNCLASSIFIED

MAX_STEPS = 5_000
MAX_STATES = 2_000_000
PLAIN_STATES = 20_000
"""Up to this many states the search is breadth-first, so that its path is the shortest."""

Node = tuple[Any, ...]
"""The machines that hold, then the state of each machine, and then of each meter."""


class Roles(NamedTuple):
    """What each policy is to a search."""

    firing: Collection[Policy] = ()
    """The last step violates one of these, if there are any."""
    quiet: Collection[Policy] = ()
    """The last step violates none of these."""
    blockers: Collection[Policy] = ()
    """A step that violates one of these is on the path as blocked."""
    avoided: Collection[Policy] = ()
    """No earlier step violates one of these."""


class Taken(NamedTuple):
    letter: Letter
    outcome: Outcome
    is_blocked: bool


class Choices(NamedTuple):
    """What can happen in a state."""

    last: list[Letter]
    """The steps that violate and pass what the last step must."""
    onward: list[Taken]
    can_end: bool


class Found(NamedTuple):
    graph: Graph
    path: list[Taken]
    least: int
    """No path in the graph is shorter than this."""


Trail = dict[Node, tuple[Node, Taken] | None]
Accepts = Callable[[Node, Letter], bool]


class Graph:
    """The states of the `tracked` policies, for one agent in one environment.

    Any other policy can only block a step, and a step that ends as blocked is among the letters.
    So the wide graph holds every real path, whatever was left out.
    """

    def __init__(
        self,
        tracked: Sequence[Policy],
        roles: Roles,
        context: Context,
        start: Step,
        wide: bool,
        deadline: Deadline,
    ) -> None:
        self.context, self.deadline = context, deadline
        program = Program(tracked, context)
        formulas = list(zip(program.policies, program.formulas, strict=True))
        passing = [
            Formula(True, 0, 0, tuple(f for p, f in formulas if p in role)) for role in roles
        ]
        self.alphabet = Alphabet(program, context, passing, wide, deadline)
        self._must_fire = bool(roles.firing)
        machines = list(indexes(program.machines))
        meters = [] if wide else [index for index, _ in program.each(Meter, program.every)]
        self.machine_slots = 1 + len(machines)
        self._slot = {index: slot for slot, index in enumerate([*machines, *meters], 1)}
        self._choices: dict[Hashable, Choices] = {}
        self._can_end: dict[Node, bool] = {}

        empty: Node = (
            program.holding_at_start,
            *(program.start_values[index] for index in machines),
            *(None for _ in meters),
        )
        self._unstarted = 1 << program.width
        start_meters = [] if wide else program.plans[start.pair].meters
        self._start = self.alphabet.real(start)
        started = self.after(empty, self._start, start_meters)
        self.roots = [started, (empty[0] | self._unstarted, *empty[1:])]
        self.empty = empty
        self.start_matters = started != empty

    def after(self, node: Node, outcome: Outcome, meters: list[tuple[int, Meter]]) -> Node:
        values, slot_of = list(node), self._slot
        holding = node[0] & ~self._unstarted
        try:
            for index, moved in outcome.moves:
                slot = slot_of[index]
                if change := moved[values[slot]]:
                    values[slot] = change[0]
                    holding ^= change[1] << index
            for index, meter in meters if outcome.effect is not None else ():
                values[slot_of[index]] = _measured(meter, values[slot_of[index]], outcome.step)
        except Exception as error:
            raise Unsettled(f"a plugin's rule raised {error!r}") from None
        values[0] = holding
        return tuple(values)

    def choices(self, node: Node) -> Choices:
        key = (node[0], node[self.machine_slots :])
        if key not in self._choices:
            self._choices[key] = self._choose(node)
        return self._choices[key]

    def _choose(self, node: Node) -> Choices:
        self.deadline.check()
        last, can_end = [], False
        onward: dict[Hashable, Taken] = {}
        for letter in self.alphabet.letters:
            kind = letter.step.kind
            if (kind == "task.start") != bool(node[0] & self._unstarted):
                continue
            true = node[0]
            for index, meter in letter.meters:
                with suppress(Exception):
                    state = _thawed(meter, node[self._slot[index]])
                    true |= bool(meter.holds(state, letter.step)) << index
            unfired, quiet, runs, permitted = (f.passes(true, ~true) for f in letter.formulas)
            if quiet and not (unfired and self._must_fire):
                last.append(letter)
            if kind in ("task.end", "task.error"):
                can_end |= runs and kind == "task.end"
            elif permitted:
                for outcome in letter.ran if runs else letter.blocked:
                    effect = id(outcome) if letter.meters else outcome.effect
                    # Of steps that do the same, one that runs makes the better example.
                    if effect not in onward or (runs and onward[effect].is_blocked):
                        onward[effect] = Taken(letter, outcome, not runs)
        # Arguments read better on a tool call than on a model call.
        last.sort(key=lambda each: bool(each.step.input) and each.step.pair != UNCLASSIFIED)
        return Choices(last, sorted(onward.values(), key=lambda each: each.is_blocked), can_end)

    def walk(self, roots: Sequence[Node], came_by: Trail) -> Iterator[tuple[int, Node, Choices]]:
        """Each state that `roots` lead to, nearest first, with its distance."""
        came_by.update(dict.fromkeys(roots))
        level, depth = list(roots), 0
        while level:
            following: list[Node] = []
            for node in level:
                choices = self.choices(node)
                yield depth, node, choices
                following += self._expand(node, choices, came_by)
            level, depth = following, depth + 1

    def find(self, accepts: Accepts, shorter_than: float = math.inf) -> Found | None:
        """A path whose last step does what it must, and is accepted."""
        came_by: Trail = {}
        depth = 0
        try:
            for depth, node, choices in self.walk(self.roots, came_by):
                if depth + 1 >= shorter_than:
                    break
                if depth >= MAX_STEPS or len(came_by) > PLAIN_STATES:
                    guide = Guide(
                        self.alphabet, self._start, self._slot, self._must_fire, MAX_STEPS
                    )
                    bound = min(guide.estimate(root, max) for root in self.roots)
                    depth = depth if bound == math.inf else min(max(depth, int(bound)), MAX_STEPS)
                    path = self._guided(guide, accepts)
                    return Found(self, path, depth + 1) if path else None
                if path := _ending(node, choices, accepts, came_by):
                    return Found(self, path, len(path))
        except Unsettled as stop:
            raise Unsettled(f"no path of up to {depth:,} steps was found, and {stop}") from None
        return None

    def _guided(self, guide: Guide, accepts: Accepts) -> list[Taken] | None:
        """Goes on from the state that looks nearest, and leaves out only hopeless ones."""
        came_by: Trail = dict.fromkeys(self.roots)
        order, was_cut = count(), False
        pending = [(0.0, 0, next(order), root) for root in self.roots]
        while pending:
            _, depth, _, node = heappop(pending)
            bound = guide.estimate(node, max)
            if depth + bound >= MAX_STEPS:
                was_cut |= bound < math.inf
                continue
            choices = self.choices(node)
            if path := _ending(node, choices, accepts, came_by):
                return path
            for new in self._expand(node, choices, came_by):
                heappush(pending, (guide.estimate(new, sum), depth + 1, next(order), new))
        if was_cut:
            raise Unsettled(f"paths of more than {MAX_STEPS:,} steps are not searched")
        return None

    def _expand(self, node: Node, choices: Choices, came_by: Trail) -> Iterator[Node]:
        self.deadline.check()
        if len(came_by) > MAX_STATES:
            raise Unsettled(f"the limit of {MAX_STATES:,} states was reached")
        for taken in choices.onward:
            if (new := self.after(node, taken.outcome, taken.letter.meters)) not in came_by:
                came_by[new] = (node, taken)
                yield new

    def can_always_end(self) -> bool:
        """Whether some `task.end` is let through in every state."""
        ends = (each for each in self.alphabet.letters if each.step.kind == "task.end")
        return any(runs.passes(0, 0) for _, _, runs, _ in (each.formulas for each in ends))

    def can_end(self, node: Node) -> bool:
        """Whether any steps lead from this state to a `task.end` that is let through."""
        if node not in self._can_end:
            seen: dict[Node, Any] = {}
            walked = self.walk([node], seen)
            found = any(choices.can_end or self._can_end.get(each) for _, each, choices in walked)
            self._can_end.update(dict.fromkeys([node] if found else seen, found))
        return self._can_end[node]


def _ending(node: Node, choices: Choices, accepts: Accepts, came_by: Trail) -> list[Taken] | None:
    for letter in choices.last:
        if accepts(node, letter):
            path = [Taken(letter, letter.ran[0], False)]
            while link := came_by[node]:
                node, taken = link
                path.append(taken)
            return path[::-1]
    return None


def _thawed(meter: Meter, frozen: bytes | None) -> Any:
    return meter.start if frozen is None else pickle.loads(frozen)


def _measured(meter: Meter, frozen: bytes | None, step: Step) -> bytes | None:
    """A meter's state may change in place, so a node holds it as bytes, or None for its start."""
    state = meter.complete(meter.admit(_thawed(meter, frozen), step), step)
    if isinstance(meter, WithinBudget) and state > meter.budget:
        state = math.inf
    return None if state is meter.start else pickle.dumps(state)
