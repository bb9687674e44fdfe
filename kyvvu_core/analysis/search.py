"""The search over the states of a few policies' machines."""

from __future__ import annotations

import math
import pickle
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from heapq import heappop, heappush
from typing import Any, NamedTuple

from kyvvu_core.analysis.guide import Guide
from kyvvu_core.analysis.letters import Alphabet, Letter, StepEnding
from kyvvu_core.analysis.limits import MAX_STATES, MAX_STEPS, Deadline, Unsettled
from kyvvu_core.engine import Program
from kyvvu_core.engine.formula import Formula, indexes
from kyvvu_core.events.tools import UNCLASSIFIED
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.rules.conditions import Meter
from kyvvu_core.rules.counts import WithinBudget
from kyvvu_core.rules.paths import InsideRoot
from kyvvu_core.vocabulary.step import Context, Step

PLAIN_STATES = 20_000
"""Up to this many states the search is breadth-first, so that its path is the shortest."""

Node = tuple[Any, ...]
"""The machines that hold, then the state of each machine, and then of each meter."""


class Question(NamedTuple):
    """Is there a path on which each of these policies plays its part?"""

    tracked: Sequence[Policy]
    """Those whose states are searched, for the agents to which the first applies."""
    firing: Collection[Policy] = ()
    """The last step violates one of these, if there are any."""
    quiet: Collection[Policy] = ()
    """The last step violates none of these."""
    blockers: Collection[Policy] = ()
    """A step that violates one of these is on the path as blocked."""
    avoided: Collection[Policy] = ()
    """No earlier step violates one of these."""
    dead_end: bool = False
    """Whether the last step is a `task.end`, where no further steps could let one through."""


class Taken(NamedTuple):
    letter: Letter
    ending: StepEnding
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


class Graph:
    """The states of the tracked policies, for one agent in one environment.

    Any other policy can only block a step, and a step that ends as blocked is among the letters.
    So a wide graph holds every real path, whatever was left out. A graph is narrow, and made of
    real steps, if it is given the `wide` one for its agent.
    """

    def __init__(
        self,
        question: Question,
        context: Context,
        start: Step,
        deadline: Deadline,
        wide: Graph | None = None,
    ) -> None:
        self.question, self.context, self.deadline, self._wide = question, context, deadline, wide
        self.program: Program = wide.program if wide else Program(question.tracked, context)
        program = self.program
        formulas = list(zip(program.policies, program.formulas, strict=True))
        passing = [
            Formula(True, 0, 0, tuple(formula for policy, formula in formulas if policy in role))
            for role in (question.firing, question.quiet, question.blockers, question.avoided)
        ]
        self.alphabet = Alphabet(program, context, passing, not wide, deadline)
        machines = list(indexes(program.machines))
        meters = [index for index, _ in program.each(Meter, program.every)] if wide else []
        self._first_meter = 1 + len(machines)
        self._slot = {index: slot for slot, index in enumerate([*machines, *meters], 1)}
        self._choices: dict[Hashable, Choices] = {}
        self._can_end: dict[Node, bool] = {}

        values = (*(program.start_values[index] for index in machines), *(None for _ in meters))
        self.empty: Node = (program.holding_at_start, *values)
        self._unstarted = 1 << program.width
        self._start = self.alphabet.real(start)
        start_meters = program.plans[start.pair].meters if wide else []
        started = self._after(self.empty, self._start, start_meters)
        self.roots = [started, (program.holding_at_start | self._unstarted, *values)]
        self.start_matters = started != self.empty

    def narrowed(self) -> Iterator[Graph]:
        contexts = [self.context]
        if any(isinstance(atom, InsideRoot) for atom in self.program.atoms):
            contexts.append(replace(self.context, project_root="/"))
        for context in contexts:
            yield Graph(self.question, context, self._start.step, self.deadline, self)

    def find(self, shorter_than: float) -> Found | None:
        """A path that answers the question."""
        came_by: Trail = {}
        depth = 0
        try:
            for depth, node, choices in self.walk(self.roots, came_by):
                if depth + 1 >= shorter_than:
                    return None
                if depth >= MAX_STEPS or len(came_by) > PLAIN_STATES:
                    break
                if path := self._path_to(node, choices, came_by):
                    return Found(self, path, len(path))
            else:
                return None
            guide = Guide(self.alphabet, self._start, self._slot, bool(self.question.firing))
            bound = min(guide.estimate(root, max) for root in self.roots)
            depth = depth if bound == math.inf else min(max(depth, int(bound)), MAX_STEPS)
            came_by.clear()
            for _, node, choices in self.walk(self.roots, came_by, guide):
                if path := self._path_to(node, choices, came_by):
                    return Found(self, path, depth + 1)
        except Unsettled as stop:
            raise Unsettled(f"no path of up to {depth:,} steps was found, and {stop}") from None
        return None

    def walk(
        self, roots: Sequence[Node], came_by: Trail, guide: Guide | None = None
    ) -> Iterator[tuple[int, Node, Choices]]:
        """Each state that `roots` lead to, nearest first, with its distance.

        With a guide, the state that looks nearest to the goal is first, and hopeless ones are
        left out.
        """
        came_by.update(dict.fromkeys(roots))
        pending = [(0.0, 0, order, root) for order, root in enumerate(roots)]
        was_cut = False
        while pending:
            self.deadline.check()
            if len(came_by) > MAX_STATES:
                raise Unsettled(f"the limit of {MAX_STATES:,} states was reached")
            _, depth, _, node = heappop(pending)
            if guide and depth + (bound := guide.estimate(node, max)) >= MAX_STEPS:
                was_cut |= bound < math.inf
                continue
            key = (node[0], node[self._first_meter :])
            choices = self._choices.get(key) or self._choices.setdefault(key, self._choose(node))
            yield depth, node, choices
            for taken in choices.onward:
                if (new := self._after(node, taken.ending, taken.letter.meters)) not in came_by:
                    came_by[new] = (node, taken)
                    remaining = guide.estimate(new, sum) if guide else 0
                    heappush(pending, (remaining, depth + 1, len(came_by), new))
        if was_cut:
            raise Unsettled(f"paths of more than {MAX_STEPS:,} steps are not searched")

    def can_always_end(self) -> bool:
        """Whether some `task.end` is let through in every state."""
        ends = (each for each in self.alphabet.letters if each.step.kind == "task.end")
        return any(runs.passes(0, 0) for _, _, runs, _ in (each.formulas for each in ends))

    def can_end(self, node: Node) -> bool:
        """Whether any steps lead from this state to a `task.end` that is let through."""
        if self._wide:
            return self._wide.can_end(node[: self._first_meter])
        if node not in self._can_end:
            seen: Trail = {}
            walked = self.walk([node], seen)
            found = any(choices.can_end or self._can_end.get(each) for _, each, choices in walked)
            self._can_end.update(dict.fromkeys([node] if found else seen, found))
        return self._can_end[node]

    def _path_to(self, node: Node, choices: Choices, came_by: Trail) -> list[Taken] | None:
        """The path through this state, if it answers the question."""
        dead_end = self.question.dead_end
        last = [each for each in choices.last if not dead_end or each.step.kind == "task.end"]
        if not last or (dead_end and self.can_end(node)):
            return None
        path = [Taken(last[0], last[0].ran[0], False)]
        while link := came_by[node]:
            node, taken = link
            path.append(taken)
        return path[::-1]

    def _after(self, node: Node, ending: StepEnding, meters: list[tuple[int, Meter]]) -> Node:
        values, slot_of = list(node), self._slot
        holding = node[0] & ~self._unstarted
        try:
            for index, moved in ending.moves:
                slot = slot_of[index]
                if change := moved[values[slot]]:
                    values[slot] = change[0]
                    holding ^= change[1] << index
            for index, meter in meters if ending.effect is not None else ():
                values[slot_of[index]] = _measured(meter, values[slot_of[index]], ending.step)
        except Exception as error:
            raise Unsettled(f"a plugin's rule raised {error!r}") from None
        values[0] = holding
        return tuple(values)

    def _choose(self, node: Node) -> Choices:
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
            if quiet and not (unfired and self.question.firing):
                last.append(letter)
            if kind in ("task.end", "task.error"):
                can_end |= runs and kind == "task.end"
            elif permitted:
                for ending in letter.ran if runs else letter.blocked:
                    effect = id(ending) if letter.meters else ending.effect
                    # Of steps that do the same, one that runs makes the better example.
                    if effect not in onward or (runs and onward[effect].is_blocked):
                        onward[effect] = Taken(letter, ending, not runs)
        # Arguments read better on a tool call than on a model call.
        last.sort(key=lambda each: bool(each.step.input) and each.step.pair != UNCLASSIFIED)
        return Choices(last, sorted(onward.values(), key=lambda each: each.is_blocked), can_end)


def _thawed(meter: Meter, frozen: bytes | None) -> Any:
    return meter.start if frozen is None else pickle.loads(frozen)


def _measured(meter: Meter, frozen: bytes | None, step: Step) -> bytes | None:
    """A meter's state may change in place, so a node holds it as bytes, or None for its start."""
    state = meter.complete(meter.admit(_thawed(meter, frozen), step), step)
    if isinstance(meter, WithinBudget) and state[0] > meter.limit:
        state = (Decimal("Infinity"), 0)  # Every total past the limit is alike.
    return None if state is meter.start else pickle.dumps(state)
