"""The few sorts of step that some policies can tell apart."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from kyvvu_core.analysis.examples import Settings, probes
from kyvvu_core.analysis.limits import Deadline, Unsettled
from kyvvu_core.analysis.variables import DECLARED, Option, Variables, step_with
from kyvvu_core.engine import Program
from kyvvu_core.engine.formula import Formula, indexes
from kyvvu_core.engine.plan import Transitions
from kyvvu_core.rules.conditions import Meter, ValueTest
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS, VERBS_BY_KIND, Pair
from kyvvu_core.vocabulary.step import Context, Outcome, Step, blocked_output

# Where any step would do, the first of these is shown.
PAIRS: list[Pair] = [
    (str(kind), verb and str(verb))
    for kind in sorted(VERBS_BY_KIND, key=lambda kind: (kind != "step.model", kind[0]))
    for verb in VERBS_BY_KIND[kind] or (None,)
]


class StepEnding(NamedTuple):
    """How a step ends, and what the whole step then does to the machines."""

    step: Step
    effect: bytes | None
    """Equal for endings that move the machines alike. None if it is on no path."""
    moves: list[tuple[int, Transitions]]


class Letter(NamedTuple):
    step: Step
    is_declared: bool
    formulas: tuple[Formula, ...]
    """What is left of the formulas that were asked about: only machines and meters."""
    meters: list[tuple[int, Meter]]
    ran: list[StepEnding]
    blocked: list[StepEnding]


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
        self.variables = Variables(program, context, wide, deadline)
        self.outputs = program.by_root["output"]
        self.watched = [f for index in indexes(program.machines) for f in program.watches[index]]
        self._watched_bits = program.all_bands(Formula(True, 0, 0, tuple(self.watched)).atoms())
        self._effects: dict[Hashable, tuple[bytes, list[tuple[int, Transitions]]]] = {}
        self.stateless = program.every - sum(1 << index for index in program.watches)
        tests = program.each(ValueTest, self.outputs)
        self._reads_block_text = any(test.path == ("output", "error") for _, test in tests)
        self._splits: dict[Hashable, list[_Row]] = {}
        self.letters = [letter for pair in PAIRS for letter in self._letters(pair)]

    def real(self, step: Step) -> StepEnding:
        """What a step does whose output is already given."""
        return self._ending(step, self.program.plans[step.pair].read(step, None))

    def _letters(self, pair: Pair) -> Iterator[Letter]:
        plan = self.program.plans[pair]
        true, false = plan.base & plan.fixed, ~plan.base & plan.fixed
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
                step = step_with(settings, pair)
                step = step._replace(input=None if is_boundary else step.input, outcome=None)
                is_declared = (DECLARED, False) not in settings
                if self.wide:
                    facts, left = true | row.true | unfinished, row.left[: len(asked)]
                else:
                    tools = frozenset([step.step_name] * is_declared)
                    facts = plan.read(step, replace(self.context, tools=tools))
                    left = tuple(f.folded(facts, self.stateless & ~facts) for f in asked)
                if is_boundary:
                    # A blocked boundary is on no path.
                    ran, blocked = [self._ending(step, facts)], [StepEnding(step, None, [])]
                else:
                    ends = self._split(row.left[len(asked) :], "output")
                    ran = [self._ran(pair, settings, facts, end) for end in ends]
                    stopped = step.ended(Outcome(blocked_output(step.kind, "blocked")))
                    blocked = [self._ending(stopped, facts)]
                    blocked += ran * (self.wide and self._reads_block_text)
                yield Letter(step, is_declared, left, meters, ran, blocked)

    def _ran(self, pair: Pair, settings: Settings, facts: int, end: _Row) -> StepEnding:
        step = step_with(settings + end.settings, pair)
        step = step.ended(Outcome(step.output or {}))
        return self._ending(step, facts, facts & ~self.outputs | end.true if self.wide else None)

    def _ending(self, step: Step, facts: int, after: int | None = None) -> StepEnding:
        """`after` are the facts at its completion, where they are not read from its output."""
        plan = self.program.plans[step.pair]
        if after is None:
            after = plan.read_outcome(step, facts)
        key = (facts & self._watched_bits, after & self._watched_bits)
        if key not in self._effects:
            admission = plan.admissions[facts & plan.admission_key]
            completion = plan.completions[after & plan.completion_key]
            if admission.raised or completion.raised:
                raise Unsettled("a plugin's rule raised an error")
            # What is met at admission, what may still be met then, and what is met at the end.
            pending = self.outputs
            truths = [(facts & ~pending, ~facts & ~pending), (facts | pending, ~facts | pending)]
            truths.append((after, ~after))
            effect = bytes(formula.passes(*truth) for formula in self.watched for truth in truths)
            self._effects[key] = effect, admission.each + completion.each
        return StepEnding(step, *self._effects[key])

    def _split(self, formulas: tuple[Formula, ...], part: str) -> list[_Row]:
        """One row for each way that the variables of `part` can leave the formulas.

        Rows that leave them alike are merged after each variable, so that the work follows the
        number of different answers, and not the number of combinations.
        """
        if (formulas, part) not in self._splits:
            rows = [_Row(formulas, 0, ())]
            for root, bits, options in self.variables.each:
                if (root == "output") == (part == "output"):
                    # A boundary has no input, which is the first option that sets a value.
                    is_absent = part == "boundary" and root == "input" and options[0].settings
                    rows = self._branched(rows, bits, options[:1] if is_absent else options)
            self._splits[formulas, part] = rows
        return self._splits[formulas, part]

    def _branched(self, rows: list[_Row], bits: int, options: list[Option]) -> list[_Row]:
        distinct: dict[tuple[Formula, ...], _Row] = {}
        for row in rows:
            reads = [formula.atoms() & bits for formula in row.left]
            for true, false, settings in options[: None if any(reads) else 1]:
                self.deadline.check()
                left = tuple(
                    formula.folded(true, false) if read else formula
                    for formula, read in zip(row.left, reads, strict=True)
                )
                if left not in distinct:
                    distinct[left] = _Row(left, row.true | true, row.settings + settings)
        return list(distinct.values())
