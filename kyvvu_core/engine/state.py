"""The state of one task's machines. Its size does not depend on how long the task is."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any

from kyvvu_core.engine.moves import Moves
from kyvvu_core.engine.plan import Named, Plan
from kyvvu_core.engine.program import Program
from kyvvu_core.engine.verdict import Verdict, Violation
from kyvvu_core.engine.withheld import guarded
from kyvvu_core.rules.base import Finding
from kyvvu_core.rules.conditions import ALONE, Atom, Check, Meter, Overlap, Stateful, Unknown
from kyvvu_core.vocabulary.claims import Claim
from kyvvu_core.vocabulary.step import Step, StepRef
from kyvvu_core.vocabulary.values import JsonObject

MAX_FINDINGS = 20


class State:
    """Not thread-safe: its task holds the lock. Steps are told apart by their `seq`."""

    __slots__ = (
        "at_start",
        "causes",
        "claims",
        "context",
        "doubts",
        "holding",
        "in_flight",
        "last_completed",
        "length",
        "program",
        "unknowns",
        "values",
    )

    def __init__(self, program: Program) -> None:
        self.program = program
        self.values = program.start_values.copy()
        self.holding = program.holding_at_start
        """The bits of the machines that hold."""
        self.at_start = program.machines
        """The bits of the machines that are in their first state."""
        self.causes: dict[int, tuple[int, str]] = {}
        """For each machine or meter, the `seq` and name of the step that last changed it."""
        self.in_flight: dict[int, tuple[int, int, int, str]] = {}
        """For each step in flight: its facts, position, the atoms it puts in doubt, and name."""
        self.doubts: dict[int, int] = {}
        """How many steps in flight have each set of doubts."""
        self.unknowns: dict[int, str] = {}
        """For each meter that has raised `Unknown`, why."""
        self.context = program.context
        """What is known of the agent now. Its task keeps this up to date."""
        self.claims: Mapping[str, Claim] | None = None
        """The ledger's answers for the step that is judged next. Its task sets this too."""
        self.length = 0
        self.last_completed = 0

    def judge(self, plan: Plan, step: Step, facts: int) -> Verdict:
        """The verdict on a step with these facts. Changes nothing."""
        program = self.program
        facts |= self.holding
        doubted = 0
        if self.in_flight:
            for doubts in self.doubts:
                doubted |= doubts
            if next(reversed(self.in_flight.values()))[1] > self.last_completed:
                doubted |= program.needing_latest
            machines = doubted & program.machines
            facts = facts & ~machines | machines & program.negated
        for index, meter in plan.judged_meters:
            try:
                state = self.values[index]
                if doubted and doubted >> index & 1:
                    state = meter.expecting(state, self._count_in_doubt(1 << index))
                if meter.holds(state, step):
                    facts |= 1 << index
            except Exception:
                facts |= program.raised(1 << index)
        if plan.named is not None and (named := plan.named[step.step_name]).checks:
            facts |= self._checked(named, step)
        verdict = plan.verdicts[facts & plan.verdict_key]
        if verdict.violations and (program.explaining or self.unknowns):
            # Now, and not when someone reads them: by then a meter may have moved on.
            findings = [self._findings(violation, step) for violation in verdict.violations]
            if any(findings):
                return verdict.with_findings(findings)
        return verdict

    def _checked(self, named: Named, step: Step) -> int:
        """The facts that the checks give."""
        facts, checks = 0, named.checks
        try:
            suspects = named.screen(step, self) if named.screen else range(len(checks))
            if named.limits and named.screen:
                suspects = [*suspects, *range(len(checks) - len(named.limits), len(checks))]
        except Exception:
            suspects = range(len(checks))
        for at in suspects:
            index, check = checks[at]
            try:
                facts |= check.holds(self, step) << index
            except Exception:
                facts |= self.program.raised(1 << index)
        return facts

    def claims_of(self, plan: Plan, step: Step) -> dict[str, Claim]:
        """What the step would claim, by the limit's name. Changes nothing."""
        limits = plan.limits_on(step).items()
        return {name: claim for name, limit in limits if (claim := limit.claim(self, step))}

    def with_kept(self, plan: Plan, step: Step, admitting: bool) -> Step:
        """The step with what the meters keep of its admission or its outcome. Changes nothing."""
        kept: JsonObject = {}
        for _, meter in plan.named[step.step_name].keepers if plan.named is not None else ():
            with suppress(Exception):  # The meter will find its slot empty.
                kept |= meter.keep(_as_shown(meter, step), admitting, self)
        return step._replace(kept={**kept, **step.kept}) if kept else step

    def value_of(self, atom: Atom) -> Any:
        """The state of a machine or meter. None if the program does not have it."""
        index = self.program.index.get(atom.key)
        return None if index is None else self.values[index]

    def _count_in_doubt(self, bit: int) -> int:
        """How many steps in flight put this atom in doubt."""
        running = 0
        for doubts, count in self.doubts.items():
            if doubts & bit:
                running += count
        return running

    def _findings(self, violation: Violation, step: Step) -> tuple[Finding, ...]:
        found: list[Finding] = []
        for index in violation.culprits:
            if index in self.unknowns:
                found.append(Finding(self.unknowns[index]))
            elif (atom := self.program.explaining.get(index)) is not None:
                state = self if isinstance(atom, Check) else self.values[index]
                # The violation stands, whether or not it can be explained.
                with suppress(Exception):
                    found += islice(atom.findings(state, step), MAX_FINDINGS + 1)
        if len(found) > MAX_FINDINGS:
            found[MAX_FINDINGS:] = [Finding(f"there is more than these {MAX_FINDINGS} findings")]
        return tuple(found)

    def judge_approved(self, plan: Plan, step: Step, facts: int) -> Verdict:
        """The verdict if a person approved this call now. Changes nothing.

        Only the completion of a passed gate is applied, and only to a copy, so an approval adds
        to no count, breaks no run and permits no other call.
        """
        scratch = State.__new__(type(self))
        for name in State.__slots__:  # As `copy` does, in a fifth of the time.
            setattr(scratch, name, getattr(self, name))
        scratch.values, scratch.causes = self.values.copy(), {}
        scratch.last_completed = self.length
        scratch._apply(self.program.approval_moves, step, ALONE)
        return scratch.judge(plan, step, facts | self.program.approved)

    def admit(self, plan: Plan, step: Step, facts: int) -> None:
        """Put a step on the path. It is in flight until `complete`."""
        moves = plan.admissions[facts & plan.admission_key]
        self.length += 1
        self.in_flight[step.seq] = (facts, self.length, moves.doubts, step.step_name)
        if moves.doubts:
            self.doubts[moves.doubts] = self.doubts.get(moves.doubts, 0) + 1
        if moves.each or moves.raised:
            self._apply(moves, step, ALONE)
        if plan.plain_meters:
            self._update_meters(plan.plain_meters, step, admitting=True)
        if plan.named is not None:
            self._update_meters(plan.named[step.step_name].keepers, step, admitting=True)

    def outcome_facts(self, plan: Plan, step: Step) -> int:
        return plan.read_outcome(step, self.in_flight[step.seq][0])

    def complete(self, plan: Plan, step: Step, facts: int) -> None:
        _, position, doubts, _ = self.in_flight.pop(step.seq)
        if doubts and (others := self.doubts.pop(doubts) - 1):
            self.doubts[doubts] = others
        if not facts & self.program.unfinished:
            self.last_completed = position
        alone = position == self.length and not self.in_flight
        overlap = ALONE if alone else Overlap(self.length - position, bool(self.in_flight))
        self._apply(plan.completions[facts & plan.completion_key], step, overlap)
        if plan.reads_results or (step.outcome and step.outcome.properties):
            self._update_meters(plan.plain_meters, step, admitting=False)
        if plan.named is not None:
            self._update_meters(plan.named[step.step_name].keepers, step, admitting=False)

    def replay(self, step: Step, admits: bool = True, completes: bool = True) -> None:
        """Apply an event that is already on record."""
        plan = self.program.plans[step.pair]
        if admits:
            step = self.with_kept(plan, step, admitting=True)
            self.admit(plan, step, plan.read(step, None))
        if completes:
            step = self.with_kept(plan, step, admitting=False)
            self.complete(plan, step, self.outcome_facts(plan, step))

    def adopt(self, old: State) -> None:
        """Take over the state of each machine that the old program had too."""
        for index, atom in self.program.each(Stateful, self.program.every):
            if (was := old.program.index.get(atom.key)) is not None:
                self.values[index] = old.values[was]
                self.at_start &= ~(1 << index)
                self.at_start |= (old.at_start >> was & 1) << index
                self.holding &= ~self.program.all_bands(1 << index)
                self.holding |= (old.holding >> was & 1) << index
                if old.holding & old.program.unknown(1 << was):
                    self.holding |= self.program.raised(1 << index)
                self.unknowns.pop(index, None)
                if was in old.unknowns:
                    self.unknowns[index] = old.unknowns[was]

    def blame(self, verdict: Verdict) -> tuple[StepRef | None, ...]:
        """For each violation, the earlier step that caused it, if one did."""
        causes = []
        for violation, findings in zip_longest(verdict.violations, verdict.findings):
            named = findings and next((each.cause for each in findings if each.cause), None)
            causes.append(named or self._cause(violation.culprits))
        return tuple(causes)

    def _cause(self, culprits: tuple[int, ...]) -> StepRef | None:
        program = self.program
        for index in culprits:
            bit = 1 << index
            names_its_own_cause = index in program.explaining and not bit & program.machines
            if bit & program.machines and self.holding & bit != program.negated & bit:
                # The machine itself is content, so a step in flight put it in doubt.
                for seq, (_, _, doubts, name) in reversed(self.in_flight.items()):
                    if bit & (doubts | program.needing_latest):
                        return StepRef(seq, name)
            elif index in self.causes and not names_its_own_cause:
                return StepRef(*self.causes[index])
        return None

    def _apply(self, moves: Moves, step: Step, overlap: Overlap) -> None:
        values = self.values
        if moves.raised:
            self.holding |= moves.raised
        alone = overlap is ALONE
        for each in moves.without[self.at_start & moves.idle] if alone else moves.each:
            index = each.index
            try:
                if change := each[values[index]] if alone else each.after(values[index], overlap):
                    values[index], answer, start = change
                    if start:
                        self.at_start ^= start
                    if answer:
                        self.holding ^= answer
                        self.causes[index] = (step.seq, step.step_name)
            except Exception:
                self.holding |= self.program.raised(1 << index)

    def _update_meters(self, meters: list[tuple[int, Meter]], step: Step, admitting: bool) -> None:
        values = self.values
        for index, meter in meters:
            try:
                old, shown = values[index], _as_shown(meter, step) if step.withheld else step
                new = meter.admit(old, shown) if admitting else meter.complete(old, shown)
                if new is not old and new != old:
                    values[index] = new
                    self.causes[index] = (step.seq, step.step_name)
            except Exception as error:
                self.holding |= self.program.raised(1 << index)
                if isinstance(error, Unknown):
                    self.unknowns.setdefault(index, str(error))


def _as_shown(meter: Meter, step: Step) -> Step:
    return guarded(step) if step.withheld and not meter.knows_withheld else step
