"""The states of a few policies' machines, and the walk over them."""

from __future__ import annotations

import math
import pickle
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from heapq import heappop, heappush
from typing import Any, NamedTuple

from kyvvu_core.analysis.alphabet import Alphabet, Letter, StepEnding
from kyvvu_core.analysis.distances import Distances
from kyvvu_core.analysis.search_bounds import MAX_STATES, MAX_STEPS, Deadline, SearchStopped
from kyvvu_core.engine import Program, State
from kyvvu_core.engine.formula import Formula, indexes
from kyvvu_core.expressions.limits import OverLimit
from kyvvu_core.expressions.remember import Entry
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.policies.short_form import ShortForm
from kyvvu_core.policies.tools import UNCLASSIFIED
from kyvvu_core.rules.conditions import Atom, Condition, Meter
from kyvvu_core.rules.counts import WithinBudget
from kyvvu_core.rules.paths import InsideRoot
from kyvvu_core.trial.run import implied_start
from kyvvu_core.vocabulary.claims import ZERO
from kyvvu_core.vocabulary.step import Context, Step

BREADTH_FIRST_STATES = 20_000
"""Up to this many states the search is breadth-first, so that its path is the shortest."""

Node = tuple[Any, ...]
"""The machines that hold, then the state of each machine, and then of each meter."""
Total = tuple[str, Decimal]
"""A limit's state: the latest key, and what it has used. An example needs no more than one."""


class Question(NamedTuple):
    """Is there a path on which each of these policies plays its part?"""

    tracked: Sequence[Policy]
    """Those whose states are searched, for the agents to which the first applies."""
    violated: Collection[Policy] = ()
    """The last step violates one of these, if there are any."""
    passed: Collection[Policy] = ()
    """The last step violates none of these."""
    blockers: Collection[Policy] = ()
    """A step that violates one of these is on the path as blocked."""
    avoided: Collection[Policy] = ()
    """No earlier step violates one of these."""
    dead_end: bool = False
    """Whether the last step is a `task.end`, where no further steps could let one through."""
    without_errors: bool = False
    """Whether an example must be one in which no expression fails on the last step."""


class PathStep(NamedTuple):
    letter: Letter
    ending: StepEnding
    is_blocked: bool
    totals: tuple[tuple[int, Total], ...] = ()
    """The new state of each limit that it claims from, by the limit's index."""


class NextSteps(NamedTuple):
    """What can happen in a state."""

    last: list[Letter]
    """The steps that violate and pass what the last step must."""
    onward: list[PathStep]
    can_end: bool


class Found(NamedTuple):
    graph: Graph
    path: list[PathStep]
    lower_bound: int
    """No path in the graph is shorter than this."""


Parents = dict[Node, tuple[Node, PathStep] | None]
"""For each state that was reached, the state and the step before it."""


@dataclass(frozen=True)
class _Fails(Atom):
    """Stands for an error in a check. No example sets it, but a proof must allow for it."""

    check: str


class _SearchProgram(Program):
    def always_kept(self) -> Iterable[Meter]:
        """A search follows only the memories that its own policies read."""
        return ()

    def passing(self, policy: Policy) -> Condition:
        """A `when` that fails violates its policy, even where the policy's rule would pass."""
        form = policy.rule
        if isinstance(form, ShortForm) and form.rule and form.breaks is not None:
            return form.passes() & (~form.selected | ~_Fails(form.breaks.key))
        return form.passes()


class Graph:
    """The states of the tracked policies, for one agent in one environment.

    Any other policy can only block a step, and a step that ends as blocked is among the letters.
    So an abstract graph holds every real path, whatever was left out. A graph is concrete if it
    is given the `abstract` one for its agent.
    """

    def __init__(
        self,
        question: Question,
        context: Context,
        deadline: Deadline,
        abstract: Graph | None = None,
    ) -> None:
        self.question, self.context, self.deadline = question, context, deadline
        self._abstract = abstract
        program = (
            abstract.alphabet.program if abstract else _SearchProgram(question.tracked, context)
        )
        formulas = list(zip(program.policies, program.formulas, strict=True))
        # No example goes on after its task was stopped. A proof also covers the task's end.
        stopping = [each for each in question.blockers if abstract and each.then == "stop"]
        avoided = [*question.avoided, *stopping]
        passing = [
            Formula(True, 0, 0, tuple(formula for policy, formula in formulas if policy in role))
            for role in (question.violated, question.passed, question.blockers, avoided)
        ]
        self.alphabet: Alphabet = Alphabet(program, context, passing, not abstract, deadline)
        machines = list(indexes(program.machines))
        meters = [index for index, _ in program.each(Meter, program.every)] if abstract else []
        self._first_meter = 1 + len(machines)
        self._slot = {index: slot for slot, index in enumerate([*machines, *meters], 1)}
        self._next_steps: dict[Hashable, NextSteps] = {}
        self._can_end: dict[Node, bool] = {}

        values = (*(program.start_values[index] for index in machines), *(None for _ in meters))
        self.empty: Node = (program.holding_at_start, *values)
        self._unstarted = 1 << program.width
        self._start = self.alphabet.ending_of(implied_start(context))
        start_meters = program.plans["task.start", None].meters if abstract else []
        started = self._after(self.empty, self._start, start_meters)
        # A path begins with the usual `task.start`, or else with one of its own.
        self.roots = [started, (program.holding_at_start | self._unstarted, *values)]
        self.start_matters = started != self.empty

    def concrete(self) -> Iterator[Graph]:
        """The concrete graph for this agent, and one with the widest root if the root matters."""
        yield Graph(self.question, self.context, self.deadline, self)
        if any(isinstance(atom, InsideRoot) for atom in self.alphabet.program.atoms):
            yield Graph(self.question, replace(self.context, project_root="/"), self.deadline, self)

    def find(self, shorter_than: float) -> Found | None:
        """A path that answers the question. Raises `SearchStopped` at a limit."""
        parents: Parents = {}
        depth = 0
        try:
            for depth, node, following in self.walk(self.roots, parents):
                if depth + 1 >= shorter_than:
                    return None
                if depth >= MAX_STEPS or len(parents) > BREADTH_FIRST_STATES:
                    break
                if path := self._path_to(node, following, parents):
                    return Found(self, path, len(path))
            else:
                return None
            must_violate = bool(self.question.violated)
            distances = Distances(self.alphabet, self._start, self._slot, must_violate)
            bound = min(distances.estimate(root, max) for root in self.roots)
            depth = depth if bound == math.inf else min(max(depth, int(bound)), MAX_STEPS)
            parents.clear()
            for _, node, following in self.walk(self.roots, parents, distances):
                if path := self._path_to(node, following, parents):
                    return Found(self, path, depth + 1)
        except SearchStopped as stop:
            raise SearchStopped(f"no path of up to {depth:,} steps was found, and {stop}") from None
        return None

    def walk(
        self, roots: Sequence[Node], parents: Parents, distances: Distances | None = None
    ) -> Iterator[tuple[int, Node, NextSteps]]:
        """Each state that `roots` lead to, nearest first, with its distance.

        With `distances`, the state that looks nearest to the goal is first, and hopeless ones are
        left out.
        """
        parents.update(dict.fromkeys(roots))
        pending = [(0.0, 0, order, root) for order, root in enumerate(roots)]
        was_cut = False
        while pending:
            self.deadline.check()
            if len(parents) > MAX_STATES:
                raise SearchStopped(f"the limit of {MAX_STATES:,} states was reached")
            _, depth, _, node = heappop(pending)
            if distances and depth + (bound := distances.estimate(node, max)) >= MAX_STEPS:
                was_cut |= bound < math.inf
                continue
            key = (node[0], node[self._first_meter :])
            if (following := self._next_steps.get(key)) is None:
                following = self._next_steps[key] = self._find_next_steps(node)
            yield depth, node, following
            for taken in following.onward:
                new = self._after(node, taken.ending, taken.letter.meters)
                for index, total in taken.totals:
                    new = (*new[: self._slot[index]], total, *new[self._slot[index] + 1 :])
                if new not in parents:
                    parents[new] = (node, taken)
                    remaining = distances.estimate(new, sum) if distances else 0
                    heappush(pending, (remaining, depth + 1, len(parents), new))
        if was_cut:
            raise SearchStopped(f"paths of more than {MAX_STEPS:,} steps are not searched")

    def can_always_end(self) -> bool:
        """Whether some `task.end` is let through in every state."""
        ends = (each for each in self.alphabet.letters if each.step.kind == "task.end")
        return any(runs.passes(0, 0) for _, _, runs, _ in (each.roles for each in ends))

    def can_end(self, node: Node) -> bool:
        """Whether any steps lead from this state to a `task.end` that is let through."""
        if self._abstract:
            return self._abstract.can_end(node[: self._first_meter])
        if node not in self._can_end:
            seen: Parents = {}
            walked = self.walk([node], seen)
            found = any(steps.can_end or self._can_end.get(each) for _, each, steps in walked)
            self._can_end.update(dict.fromkeys([node] if found else seen, found))
        return self._can_end[node]

    def _path_to(self, node: Node, following: NextSteps, parents: Parents) -> list[PathStep] | None:
        """The path through this state, if it answers the question."""
        dead_end = self.question.dead_end
        last = [each for each in following.last if not dead_end or each.step.kind == "task.end"]
        if not last or (dead_end and self.can_end(node)):
            return None
        path = [PathStep(last[0], last[0].ran[0], False)]
        while link := parents[node]:
            node, taken = link
            path.append(taken)
        return path[::-1]

    def _after(self, node: Node, ending: StepEnding, meters: list[tuple[int, Meter]]) -> Node:
        values, slot_of = list(node), self._slot
        holding = node[0] & ~self._unstarted
        try:
            for moved in ending.moves:
                slot = slot_of[moved.index]
                if change := moved[values[slot]]:
                    values[slot] = change[0]
                    holding ^= change[1]
            for index, meter in meters if ending.moves_key is not None else ():
                values[slot_of[index]] = _measured(meter, values[slot_of[index]], ending.step)
        except Exception as error:
            raise SearchStopped(f"a plugin's rule raised {error!r}") from None
        values[0] = holding
        return tuple(values)

    def _surroundings(self, node: Node) -> State:
        """What a check can read in this state."""
        state = State(self.alphabet.program)
        for index, meter in state.program.each(Meter, state.program.every):
            if index in self._slot and not isinstance(meter, OverLimit):
                state.values[index] = _unpickled(meter, node[self._slot[index]])
        state.context = self.context
        return state

    def _find_next_steps(self, node: Node) -> NextSteps:
        last, can_end = [], False
        around, failing = self._surroundings(node), set()
        onward: dict[Hashable, PathStep] = {}
        for letter in self.alphabet.letters:
            kind = letter.step.kind
            if (kind == "task.start") != bool(node[0] & self._unstarted):
                continue
            true = node[0]
            for index, meter in letter.meters:
                with suppress(Exception):
                    state = _unpickled(meter, node[self._slot[index]])
                    true |= bool(meter.holds(state, letter.step)) << index
            totals: list[tuple[int, Total]] = []
            for index, check in letter.checks:
                self.deadline.check()
                try:
                    if isinstance(check, OverLimit):
                        used = node[self._slot[index]]
                        if total := claimed(check, used, around, letter):
                            totals.append((index, total))
                    true |= check.holds(around, letter.step) << index
                except Exception:
                    true |= 1 << index
                    failing.add(id(letter))
            unviolated, passed, runs, permitted = (f.passes(true, ~true) for f in letter.roles)
            is_ruled_out = self.question.without_errors and id(letter) in failing
            if passed and not (is_ruled_out or (unviolated and self.question.violated)):
                last.append(letter)
            if kind in ("task.end", "task.error"):
                can_end |= runs and kind == "task.end"
            elif permitted:
                for ending in letter.ran if runs else letter.blocked:
                    made = tuple(totals) if runs else ()
                    key = (id(ending) if letter.meters else ending.moves_key, made)
                    # Of steps that do the same, one that runs makes the better example.
                    if key not in onward or (runs and onward[key].is_blocked):
                        onward[key] = PathStep(letter, ending, not runs, made)
        last.sort(key=lambda each: _rank_as_example(each, fails=id(each) in failing))
        return NextSteps(last, sorted(onward.values(), key=lambda each: each.is_blocked), can_end)


def _rank_as_example(letter: Letter, fails: bool) -> tuple[int, ...]:
    """Lowest for the best. An expression that is merely given nothing to read makes a poor example,
    and arguments read better on a tool call than on a model call."""
    no_tool, given = letter.step.pair != UNCLASSIFIED, len(letter.step.input or ())
    return fails, no_tool and bool(letter.checks), -given if fails else 0, no_tool and given > 0


def claimed(limit: OverLimit, total: Total | None, around: State, letter: Letter) -> Total | None:
    """Answer the step's claim in `around`, as a ledger would. Gives the total if the step runs."""
    claim = limit.claim(around, letter.step)
    around.claims = {limit.terms.name: claim} if claim else {}
    if not claim or claim.failure:
        return None
    claim.used = total[1] if total and total[0] == claim.key else ZERO
    claim.fits = limit.terms.allows(claim.used, claim.amount)
    if limit.terms.counts_after:
        claim.amount, _ = limit.amount_after(around, letter.ran[0].step)
    # Every total past the limit is alike.
    return claim.key, min(claim.used + claim.amount, limit.terms.max + 1)


def _unpickled(meter: Meter, pickled: bytes | None) -> Any:
    return meter.start if pickled is None else pickle.loads(pickled)


def _measured(meter: Meter, pickled: bytes | None, step: Step) -> bytes | None:
    """A meter's state may change in place, so a node holds it as bytes, or None for its start."""
    state = meter.complete(meter.admit(_unpickled(meter, pickled), step), step)
    if isinstance(meter, WithinBudget) and state[0] > meter.limit:
        state = (Decimal("Infinity"), 0)  # Every total past the limit is alike.
    if isinstance(meter, Entry):
        state.size = 0  # Or no two states would be alike.
    return None if state is meter.start else pickle.dumps(state)
