"""The engine, run on stored steps, saying what it does not know.

A live task lets an unknown answer count against the agent. Here it stays unknown: a test on a
withheld value, a question on the agent that the journal cannot answer, and each machine or meter
that such an answer could have moved.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from kyvvu_core.engine import Plan, Program, State, Verdict
from kyvvu_core.engine.formula import indexes
from kyvvu_core.engine.plan import Moves, Transitions
from kyvvu_core.journal import StepHandle
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.rules.agent import ClassifiedAs, Declared, DuringHours
from kyvvu_core.rules.conditions import ContextTest, Overlap
from kyvvu_core.rules.counts import WithinBudget
from kyvvu_core.rules.paths import InsideRoot
from kyvvu_core.rules.provenance import HasOrigins
from kyvvu_core.vocabulary.step import Context, Step, is_known
from kyvvu_core.vocabulary.values import Path

_REMEMBERED = 16_384
_MOST_UNKNOWNS = 8

Ways = dict[int, list[Transitions | None]]
"""For each machine that watches an unknown answer, its move under each of the answers.

There are none if there would be too many.
"""


class Judged(NamedTuple):
    surely: frozenset[Policy]
    perhaps: frozenset[Policy]
    """Violated or not, depending on what is unknown."""


class PastProgram(Program):
    """With `has_scope`, the risk class and the environment of `context` are the task's own."""

    def __init__(self, policies: Iterable[Policy], context: Context, has_scope: bool) -> None:
        super().__init__(policies, context)
        self.has_scope = has_scope
        self.explaining = {}
        self.inside_root = sum(1 << index for index, _ in self.each(InsideRoot, self.every))
        # In its other polarity, provenance gives what it cannot know the other answer.
        self.mirrors: dict[int, Any] = {
            index: meter.flipped() for index, meter in self.each(HasOrigins, self.every)
        }
        remembered = lru_cache(_REMEMBERED)
        self.hidden = remembered(self._hidden)
        self.ways = remembered(self._ways)
        self.judged = remembered(self._judged)

    def _hidden(self, plan: Plan, withheld: tuple[Path, ...], has_tools: bool) -> tuple[int, int]:
        """The context tests that the record cannot answer, and the meters that it cannot move."""
        knows = {DuringHours: True, ClassifiedAs: self.has_scope, Declared: has_tools}
        tests = meters = 0
        for index, test in self.each(ContextTest, self.every):
            is_shown = isinstance(test, InsideRoot) and is_known(test.path, withheld, ())
            tests |= (not knows.get(type(test), is_shown and has_tools)) << index
        for index, meter in plan.meters:
            if isinstance(meter, WithinBudget):
                meters |= (not is_known(("properties", *meter.path), withheld, ())) << index
            elif withheld and index not in self.mirrors:
                meters |= 1 << index
        return tests, meters

    def _ways(self, plan: Plan, facts: int, admitting: bool) -> Ways:
        unknown = self.truth(facts)[2]
        ways: Ways = {}
        for index in indexes(self.machines if unknown else 0):
            bits = {1 << at for f in self.watches[index] for at in indexes(f.atoms() & unknown)}
            if len(bits) > _MOST_UNKNOWNS:
                ways[index] = []
            elif bits:
                choices = [facts & ~self.all_bands(sum(bits))]
                for bit in bits:
                    choices += [each | bit for each in choices]
                moves = (plan.moves(each, admitting) for each in choices)
                ways[index] = [dict(move.each).get(index) for move in moves]
        return ways

    def _judged(self, plan: Plan, verdict: Verdict) -> Judged:
        true, false, unknown = self.truth(verdict.facts)
        violated = frozenset(each.policy for each in verdict.violations)
        surely = {each.policy for each in verdict.violations if each.raised}
        for policy, formula, _ in plan.policies:
            if policy in violated and not formula.passes(true | unknown, false | unknown):
                surely.add(policy)
        if not self.has_scope:
            surely -= {p for p in surely if p.entry.environment or p.entry.risk_classification}
        return Judged(frozenset(surely), violated - surely)


class PastState(State):
    program: PastProgram

    def __init__(self, program: PastProgram) -> None:
        super().__init__(program)
        self.recorded: Context | None = None
        """With the tools and the root as they were last recorded."""
        self.possible: dict[int, set[Any]] = {}
        """For each machine that may be in several states, those states."""
        self.lost = 0
        """The machines and meters that stay unknown."""
        self.wavering: dict[int, int] = {}
        """For a step in flight, the machines that it may or may not put in doubt."""

    def judge_past(self, plan: Plan, handle: StepHandle, facts: int) -> Judged:
        program, step = self.program, handle.step
        unknown = self._unknown(plan, handle, facts)
        facts = facts & ~program.all_bands(unknown) | program.unknown(unknown) if unknown else facts
        plain = program.judged(plan, self.judge(plan, step, facts))
        if not step.approved or not any(policy.blocks for policy in plain.surely | plain.perhaps):
            return plain
        approved = program.judged(plan, self.judge_approved(plan, step, facts))
        if any(policy.blocks for policy in plain.surely):
            return approved
        # Whether the approval would have been needed is not known.
        warnings = {policy for policy in plain.surely | plain.perhaps if not policy.blocks}
        surely = plain.surely & approved.surely
        return Judged(surely, (approved.surely | approved.perhaps | warnings) - surely)

    def _unknown(self, plan: Plan, handle: StepHandle, facts: int) -> int:
        program, step = self.program, handle.step
        tests, meters = program.hidden(plan, step.withheld, self.recorded is not None)
        unknown = self.lost | tests | meters
        if facts & program.inside_root and _left_the_root(handle):
            # The text of the path is inside, so it may have been stopped for a link on disk.
            unknown |= facts & program.inside_root
        for index, states in self.possible.items():
            machine: Any = program.atoms[index]
            unknown |= (len(set(map(machine.holds, states))) > 1) << index
        for machines in self.wavering.values():
            unknown |= machines
        for index, meter in plan.judged_meters if program.mirrors else ():
            if (mirror := program.mirrors.get(index)) is not None:
                state = self.values[index]
                unknown |= (meter.holds(state, step) != mirror.holds(state, step)) << index
        return unknown

    def follow(self, plan: Plan, step: Step, facts: int, admitting: bool) -> None:
        """Admit or complete a step, and take each machine in doubt every way that it may go."""
        key = facts & (plan.admission_key if admitting else plan.completion_key)
        ways = self.program.ways(plan, key, admitting)
        if plan.meters and step.withheld:
            self.lost |= self.program.hidden(plan, step.withheld, True)[1]
        self.wavering.pop(step.seq, None)
        step = self.with_kept(plan, step, admitting)
        apply = self.admit if admitting else self.complete
        if not ways and not self.possible:
            return apply(plan, step, facts)
        if admitting:
            self.wavering[step.seq] = sum(1 << index for index in ways)
        before = {index: {self.values[index]} for index in ways} | self.possible
        apply(plan, step, facts)
        usual, self.possible = dict(self._moves.each), {}
        for index, olds in before.items():
            moves = ways.get(index, [usual.get(index)])
            if not (states := {self._moved(old, move) for old in olds for move in moves}):
                self.lost |= 1 << index
                continue
            machine: Any = self.program.atoms[index]
            self.values[index] = one = next(iter(states))
            self.holding = self.holding & ~(1 << index) | machine.holds(one) << index
            if len(states) > 1:
                self.possible[index] = states

    def _apply(self, moves: Moves, step: Step, overlap: Overlap) -> None:
        self._moves, self._overlap = moves, overlap
        State._apply(self, moves, step, overlap)

    def _moved(self, old: Any, move: Transitions | None) -> Any:
        change = None if move is None else move.after(old, self._overlap)
        return change[0] if change else old


def _left_the_root(handle: StepHandle) -> bool:
    violated = (handle.entry or {}).get("violated", ())
    return any("project_root" in str(each.get("violation_details")) for each in violated)
