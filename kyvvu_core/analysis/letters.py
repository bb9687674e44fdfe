"""The few sorts of step that some policies can tell apart."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from kyvvu_core.analysis.probes import Settings, probes
from kyvvu_core.analysis.values import DECLARED, Variable, Variables, step_with
from kyvvu_core.behavior import TASK_BOUNDARY_KINDS, VERBS_BY_KIND, Pair
from kyvvu_core.engine import Plan, Program
from kyvvu_core.engine.formula import Formula
from kyvvu_core.engine.plan import Transitions
from kyvvu_core.rules.conditions import Meter, ValueTest
from kyvvu_core.step import Context, Step, blocked_output

# Where any step would do, the first of these is shown.
PAIRS: list[Pair] = [
    (str(kind), verb and str(verb))
    for kind in sorted(VERBS_BY_KIND, key=lambda kind: (kind != "step.model", kind[0]))
    for verb in VERBS_BY_KIND[kind] or (None,)
]


class Unsettled(Exception):
    """The search cannot go on. The text says why."""


class Deadline:
    """Counts this thread's own time, so that a busy machine or process gives the same answers."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.end = time.thread_time() + seconds

    def check(self) -> None:
        if time.thread_time() > self.end:
            raise Unsettled(f"the limit of {self.seconds:g} s was reached")


class Outcome(NamedTuple):
    """How a step ends, and what the whole step then does to the machines."""

    step: Step
    effect: Hashable
    """Equal for outcomes that move the machines alike."""
    moves: list[tuple[int, Transitions]]


class Letter(NamedTuple):
    step: Step
    is_declared: bool
    formulas: tuple[Formula, ...]
    """What is left of the formulas that were asked about: only machines and meters."""
    meters: list[tuple[int, Meter]]
    ran: list[Outcome]
    blocked: list[Outcome]


class _Row(NamedTuple):
    left: tuple[Formula, ...]
    true: int
    settings: Settings


class Alphabet:
    """Wide letters cover every real step. Narrow letters are real steps."""

    def __init__(
        self,
        program: Program,
        context: Context,
        formulas: Sequence[Formula],
        wide: bool,
        deadline: Deadline,
    ) -> None:
        self.program, self.context, self.wide, self.deadline = program, context, wide, deadline
        self.formulas = formulas
        self.variables = Variables(program, context, wide)
        self.outputs = program.by_root["output"]
        self.watched = tuple(
            formula
            for index, watched in program.watches.items()
            if program.machines >> index & 1
            for formula in watched
        )
        self.stateless = program.every
        for index in program.watches:
            self.stateless ^= 1 << index
        tests = program.each(ValueTest, self.outputs)
        self._reads_block_text = any(test.path == ("output", "error") for _, test in tests)
        self._splits: dict[Hashable, list[_Row]] = {}
        self.letters = [letter for pair in PAIRS for letter in self._letters(pair)]

    def real(self, step: Step) -> Outcome:
        """What a step does whose output is already given."""
        plan = self.program.plans[step.pair]
        facts = plan.read(step, None)
        return self._outcome(plan, step, facts, plan.read_outcome(step, facts))

    def _letters(self, pair: Pair) -> Iterator[Letter]:
        plan, fixed = self.program.plans[pair], self.variables.fixed
        true, false = plan.base & plan.fixed | fixed.true, ~plan.base & plan.fixed | fixed.false
        unfinished = plan.base & self.outputs
        asked = [
            f.folded(true | unfinished, false | self.outputs & ~unfinished) for f in self.formulas
        ]
        watched = [formula.folded(true, false) for formula in self.watched]
        is_boundary = pair[0] in TASK_BOUNDARY_KINDS
        meters = [] if self.wide else plan.meters
        extras = [[(), *group] for group in probes(meter for _, meter in meters)]
        for row in self._split((*asked, *watched), "boundary" if is_boundary else "step"):
            for extra in product(*extras):
                self.deadline.check()
                settings = sum(extra, row.settings)
                step = step_with(pair, settings)
                step.input, step.output = None if is_boundary else step.input, None
                is_declared = (DECLARED, False) not in settings
                if self.wide:
                    facts, left = true | row.true | unfinished, row.left[: len(asked)]
                else:
                    tools = frozenset([step.step_name] * is_declared)
                    facts = plan.read(step, replace(self.context, tools=tools))
                    left = tuple(f.folded(facts, self.stateless & ~facts) for f in asked)
                if is_boundary:
                    ran = [self._outcome(plan, step, facts, plan.read_outcome(step, facts))]
                    # A blocked boundary is on no path.
                    yield Letter(step, is_declared, left, meters, ran, [Outcome(step, None, [])])
                    continue
                ends = self._split(row.left[len(asked) :], "output")
                ran = [self._ending(pair, settings, facts, end) for end in ends]
                stopped = step_with(pair, settings)
                stopped.output = blocked_output(step.kind, "blocked")
                blocked = [self._outcome(plan, stopped, facts, plan.read_outcome(stopped, facts))]
                blocked += ran * (self.wide and self._reads_block_text)
                yield Letter(step, is_declared, left, meters, ran, blocked)

    def _ending(self, pair: Pair, settings: Settings, facts: int, end: _Row) -> Outcome:
        plan, step = self.program.plans[pair], step_with(pair, settings + end.settings)
        step.output = step.output or {}
        after = facts & ~self.outputs | end.true if self.wide else plan.read_outcome(step, facts)
        return self._outcome(plan, step, facts, after)

    def _outcome(self, plan: Plan, step: Step, facts: int, after: int) -> Outcome:
        admission = plan.admissions[facts & plan.admission_key]
        completion = plan.completions[after & plan.completion_key]
        if admission.raised or completion.raised:
            raise Unsettled("a plugin's rule raised an error")
        pending = self.outputs
        effect = tuple(
            (
                formula.passes(facts & ~pending, ~facts & ~pending),
                formula.passes(facts | pending, ~facts | pending),
                formula.passes(after, ~after),
            )
            for formula in self.watched
        )
        return Outcome(step, effect, admission.each + completion.each)

    def _split(self, formulas: tuple[Formula, ...], part: str) -> list[_Row]:
        """One row for each way that the variables of `part` can leave the formulas.

        Rows that leave them alike are merged after each variable, so that the work follows the
        number of different answers, and not the number of combinations.
        """
        if (formulas, part) not in self._splits:
            rows = [_Row(formulas, 0, ())]
            for variable in self.variables.each:
                if (variable.root == "output") == (part == "output"):
                    # A boundary has no input, which is the first option that sets a value.
                    if (
                        part == "boundary"
                        and variable.root == "input"
                        and variable.options[0].settings
                    ):
                        variable = variable._replace(options=variable.options[:1])
                    rows = list(self._branched(rows, variable))
            self._splits[formulas, part] = rows
        return self._splits[formulas, part]

    def _branched(self, rows: list[_Row], variable: Variable) -> Iterable[_Row]:
        distinct: dict[tuple[Formula, ...], _Row] = {}
        for row in rows:
            self.deadline.check()
            reads = [formula.atoms() & variable.bits for formula in row.left]
            for true, false, settings in variable.options[: None if any(reads) else 1]:
                left = tuple(
                    formula.folded(true, false) if read else formula
                    for formula, read in zip(row.left, reads, strict=True)
                )
                if left not in distinct:
                    distinct[left] = _Row(left, row.true | true, row.settings + settings)
        return distinct.values()
