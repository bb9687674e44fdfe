"""The engine, run on stored steps, saying what it does not know.

A live task lets an unknown answer count against the agent. Here it stays unknown: a test on a
withheld value, a question on the agent that the journal cannot answer, and each machine or meter
that such an answer could have moved.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from kyvvu_core.behavior import Pair
from kyvvu_core.engine import Plan, Program, State, Verdict
from kyvvu_core.engine.formula import indexes
from kyvvu_core.engine.plan import Memo, Moves, Transitions
from kyvvu_core.manifest import Policy
from kyvvu_core.rules.agent import ClassifiedAs, Declared, DuringHours
from kyvvu_core.rules.conditions import ContextTest, Machine, Meter, Overlap
from kyvvu_core.rules.counts import WithinBudget
from kyvvu_core.rules.paths import InsideRoot
from kyvvu_core.rules.provenance import HasOrigins
from kyvvu_core.step import Context, Step

_REMEMBERED = 4096
_MOST_UNKNOWNS = 8


class KnownAgent(NamedTuple):
    """A context, and which of its parts are true to the task."""

    context: Context
    has_scope: bool
    """The risk class and the environment."""


class Reach(NamedTuple):
    """What an agent may use. It can change within a task."""

    tools: frozenset[str]
    project_root: str | None


class Judged(NamedTuple):
    surely: frozenset[Policy]
    perhaps: frozenset[Policy]
    """Violated or not, depending on what is unknown."""


class _Cache(dict[Hashable, Any]):
    def keep(self, key: Hashable, value: Any) -> Any:
        if len(self) >= _REMEMBERED:
            self.clear()
        self[key] = value
        return value


class PastProgram(Program):
    def __init__(self, policies: Iterable[Policy], agent: KnownAgent) -> None:
        super().__init__(policies, agent.context)
        self.agent = agent
        self.explaining = {}
        self.past_plans: dict[Pair, PastPlan] = {}

    def plan(self, pair: Pair) -> PastPlan:
        if pair not in self.past_plans:
            self.past_plans[pair] = PastPlan(self, pair)
        return self.past_plans[pair]


class PastPlan(Plan):
    def __init__(self, program: PastProgram, pair: Pair) -> None:
        super().__init__(program, pair)
        self.agent = program.agent
        self._masks, self._asked, self._judged = _Cache(), _Cache(), _Cache()
        self.admission_ways = Memo(lambda facts: self._ways(facts, admitting=True))
        self.completion_ways = Memo(lambda facts: self._ways(facts, admitting=False))
        # In its other polarity, provenance gives what it cannot know the other answer.
        self.mirrors: list[tuple[int, Meter, Any]] = [
            (index, meter, meter.flipped())
            for index, meter in self.judged_meters
            if isinstance(meter, HasOrigins)
        ]

    def _withholding(self, step: Step, facts: int, among: int) -> int:
        key = (among, step.withheld, tuple(step.output or ()), *(step.answers or {}).items())
        masks = self._masks.get(key)
        if masks is None:
            put, kept = (Plan._withholding(self, step, each, among) for each in (0, -1))
            masks = self._masks.keep(key, (kept, put))
        changed: int = facts & masks[0] | masks[1]
        return changed

    def about_the_agent(self, step: Step, reach: Reach | None) -> tuple[int, int]:
        """The facts of the context tests, and the meters that this step leaves unknown."""
        key = (step.step_name, step.at // 900, step.withheld, reach)
        asked = self._asked.get(key)
        if asked is None:
            context, has_scope = self.agent
            if reach:
                context = replace(context, **reach._asdict())
            knows = {DuringHours: True, ClassifiedAs: has_scope, Declared: bool(reach)}
            named = [each for each in self.name_tests if knows.get(type(each[0]))]
            shown = [each for each in self.context_tests if reach and _is_shown(each[0], step)]
            hidden = _bits(self.name_tests + self.context_tests) & ~_bits(named + shown)
            facts = self._ask(named, step, context) | self.program.unknown(hidden)
            blinded = sum(1 << index for index, meter in self.meters if _blinds(step, meter))
            asked = self._asked.keep(key, (facts, shown, context, blinded))
        facts, shown, context, blinded = asked
        return (facts | self._ask(shown, step, context) if shown else facts), blinded

    def _ways(self, facts: int, admitting: bool) -> dict[int, list[Transitions | None] | None]:
        """For each machine that watches an unknown answer, its move under each of the answers.

        None if there are too many.
        """
        program = self.program
        unknown = program.truth(facts)[2]
        ways: dict[int, list[Transitions | None] | None] = {}
        for index, _ in program.each(Machine, program.machines if unknown else 0):
            bits = {bit for f in program.watches[index] for bit in indexes(f.atoms() & unknown)}
            if len(bits) > _MOST_UNKNOWNS:
                ways[index] = None
            elif bits:
                choices = [facts & ~program.all_bands(sum(1 << bit for bit in bits))]
                for bit in bits:
                    choices += [each | 1 << bit for each in choices]
                ways[index] = [
                    dict(self.moves(each, admitting).each).get(index) for each in choices
                ]
        return ways

    def judged(self, verdict: Verdict) -> Judged:
        found: Judged | None = self._judged.get(verdict.facts)
        if found is None:
            true, false, unknown = self.program.truth(verdict.facts)
            violated = {each.policy for each in verdict.violations}
            surely = {each.policy for each in verdict.violations if each.raised}
            for policy, formula, _ in self.policies:
                if policy in violated and not formula.passes(true | unknown, false | unknown):
                    surely.add(policy)
            if not self.agent.has_scope:
                surely = {
                    p for p in surely if not (p.entry.environment or p.entry.risk_classification)
                }
            found = Judged(frozenset(surely), frozenset(violated - surely))
            self._judged.keep(verdict.facts, found)
        return found


def _bits(tests: list[tuple[ContextTest, int]]) -> int:
    return sum(bit for _, bit in tests)


def _is_shown(test: ContextTest, step: Step) -> bool:
    return isinstance(test, InsideRoot) and step.knows(test.path)


def _blinds(step: Step, meter: Meter) -> bool:
    if isinstance(meter, WithinBudget):
        return not step.knows(("properties", *meter.path))
    return bool(step.withheld) and not isinstance(meter, HasOrigins)


class PastState(State):
    def __init__(self, program: PastProgram) -> None:
        super().__init__(program)
        self.reach: Reach | None = None
        """As it was last recorded."""
        self.possible: dict[int, set[Any]] = {}
        """For each machine that may be in several states, those states."""
        self.lost = 0
        """The machines and meters that stay unknown."""
        self.wavering: dict[int, int] = {}
        """For a step in flight, the machines that it may or may not put in doubt."""

    def judge_past(self, plan: PastPlan, step: Step, facts: int, approved: bool = False) -> Judged:
        about, blinded = plan.about_the_agent(step, self.reach)
        unknown = self.lost | blinded
        for index, states in self.possible.items():
            machine: Any = self.program.atoms[index]
            unknown |= (len(set(map(machine.holds, states))) > 1) << index
        for machines in self.wavering.values():
            unknown |= machines
        for index, meter, mirror in plan.mirrors:
            state = self.values[index]
            unknown |= (meter.holds(state, step) != mirror.holds(state, step)) << index
        facts |= about | self.program.unknown(unknown) if unknown else about
        return plan.judged((self.judge_approved if approved else self.judge)(plan, step, facts))

    def admit_past(self, plan: PastPlan, step: Step, facts: int) -> None:
        key = facts & plan.admission_key
        ways = plan.admission_ways[key]
        if plan.meters and step.withheld:
            self.lost |= plan.about_the_agent(step, self.reach)[1]
        if not ways and not self.possible:
            return self.admit(plan, step, facts)
        before = self.values.copy()
        self.admit(plan, step, facts)
        self._branch(before, ways, plan.admissions[key])
        self.wavering[step.seq] = sum(1 << index for index in ways)

    def complete_past(self, plan: PastPlan, step: Step) -> None:
        facts = self.outcome_facts(plan, step)
        key = facts & plan.completion_key
        ways = plan.completion_ways[key]
        self.wavering.pop(step.seq, None)
        if plan.meters and step.withheld:
            self.lost |= plan.about_the_agent(step, self.reach)[1]
        if not ways and not self.possible:
            return self.complete(plan, step, facts)
        before = self.values.copy()
        self.complete(plan, step, facts)
        self._branch(before, ways, plan.completions[key])

    def _apply(self, moves: Moves, step: Step, overlap: Overlap) -> None:
        self._overlap = overlap
        State._apply(self, moves, step, overlap)

    def _branch(
        self, before: list[Any], ways: dict[int, list[Transitions | None] | None], usual: Moves
    ) -> None:
        """Take each machine that is in doubt through each move that it may have made."""
        known = dict(usual.each)
        for index in {*ways, *self.possible}:
            olds = self.possible.pop(index, None) or {before[index]}
            moves = ways.get(index, [known.get(index)])
            if moves is None:
                self.lost |= 1 << index
                continue
            states = {
                change[0]
                if move is not None and (change := move.after(old, self._overlap))
                else old
                for old in olds
                for move in moves
            }
            machine: Any = self.program.atoms[index]
            self.values[index] = one = next(iter(states))
            self.holding = self.holding & ~(1 << index) | machine.holds(one) << index
            if len(states) > 1:
                self.possible[index] = states
