"""The few sorts of step that some policies can tell apart. Each is a *letter*."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

from kyvvu_core.analysis.examples import Assignments, meter_examples
from kyvvu_core.analysis.expression_examples import expression_examples
from kyvvu_core.analysis.search_bounds import Deadline, SearchStopped
from kyvvu_core.analysis.variables import DECLARED, Choice, Variables, step_with
from kyvvu_core.engine import Program, State
from kyvvu_core.engine.formula import Formula, indexes
from kyvvu_core.engine.moves import Transitions
from kyvvu_core.engine.plan import Named, Plan
from kyvvu_core.policies.tools import UNCLASSIFIED
from kyvvu_core.rules.conditions import Check, Meter, ValueTest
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
    moves_key: bytes | None
    """Equal for endings that move the machines alike. None if it is on no path."""
    moves: list[Transitions]


class Letter(NamedTuple):
    step: Step
    is_declared: bool
    roles: tuple[Formula, ...]
    """What is left of the alphabet's `roles` for this step: only machines and meters."""
    meters: list[tuple[int, Meter]]
    checks: list[tuple[int, Check]]
    ran: list[StepEnding]
    blocked: list[StepEnding]


class _Row(NamedTuple):
    """Some choices, the atoms that they make true, and what they leave of the formulas."""

    left: tuple[Formula, ...]
    true: int
    assignments: Assignments


class Alphabet:
    """The letters of a program. `roles` are the formulas that the search will ask about."""

    def __init__(
        self,
        program: Program,
        context: Context,
        roles: Sequence[Formula],
        abstract: bool,
        deadline: Deadline,
    ) -> None:
        self.program, self.context, self.deadline = program, context, deadline
        self.roles, self.abstract = roles, abstract
        self.variables = Variables(program, context, abstract, deadline)
        self.outputs = program.by_root["output"]
        self.watched = [f for index in indexes(program.machines) for f in program.watches[index]]
        self._watched_bits = program.all_bands(Formula(True, 0, 0, tuple(self.watched)).atoms())
        self._endings: dict[Hashable, tuple[bytes, list[Transitions]]] = {}
        self.stateless = program.every - sum(1 << index for index in program.watches)
        tests = program.each(ValueTest, self.outputs)
        self._reads_block_text = any(test.path == ("output", "error") for _, test in tests)
        self._new_task = State(program)
        self._split = cache(self._rows)
        self._tried: set[Hashable] = set()
        # A tool call comes first, so that it is the one that gets the expressions' examples.
        by_pair = {
            pair: list(self._letters(pair)) for pair in dict.fromkeys([UNCLASSIFIED, *PAIRS])
        }
        self.letters = [letter for pair in PAIRS for letter in by_pair[pair]]

    def ending_of(self, step: Step) -> StepEnding:
        """What a step does whose output is already given."""
        return self._ending(step, self.program.plans[step.pair].read(step, None))

    def _letters(self, pair: Pair) -> Iterator[Letter]:
        plan = self.program.plans[pair]
        true, false = plan.base & plan.fixed, ~plan.base & plan.fixed
        unfinished = plan.base & self.outputs
        asked = [
            f.folded(true | unfinished, false | self.outputs & ~unfinished) for f in self.roles
        ]
        watched = [formula.folded(true, false) for formula in self.watched]
        is_boundary = pair[0] in TASK_BOUNDARY_KINDS
        meters = [] if self.abstract else plan.meters
        # Steps that a meter remembers must not be merged with those that it does not.
        keeping = (f for index, meter in meters if meter.keeps for f in self.program.watches[index])
        watched += [formula.folded(true, false) for formula in keeping]
        extras = [[(), *group] for group in meter_examples(meter for _, meter in meters)]
        for row in self._split((*asked, *watched), "boundary" if is_boundary else "step"):
            for extra in product(*extras, [(), *self._expression_examples(plan, pair, row)]):
                self.deadline.check()
                assignments = sum(extra, row.assignments)
                step = step_with(assignments, pair)
                step = step._replace(input=None if is_boundary else step.input, outcome=None)
                is_declared = (DECLARED, False) not in assignments
                if self.abstract:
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
                    ran = [self._ran(pair, assignments, facts, end) for end in ends]
                    stopped = step.ended(Outcome(blocked_output(step.kind, "blocked")))
                    blocked = [self._ending(stopped, facts)]
                    blocked += ran * (self.abstract and self._reads_block_text)
                keepers, checks, *_ = self._named(plan, step)
                moving = [] if self.abstract else [*plan.plain_meters, *keepers]
                moved = [each for each in moving if not isinstance(each[1], Check)]
                yield Letter(step, is_declared, left, moved, checks, ran, blocked)

    def _named(self, plan: Plan, step: Step) -> Named:
        if self.abstract or plan.named is None:
            return Named([], [], None)
        return plan.named[step.step_name]

    def _expression_examples(self, plan: Plan, pair: Pair, row: _Row) -> list[Assignments]:
        """There may be many, so kinds of step that these policies treat alike get them once."""
        keepers, checks, *_ = self._named(plan, step_with(row.assignments))
        meters = dict([*keepers, *checks])
        reads_kind = any("step" in getattr(each, "needs", ()) for each in meters.values())
        sort = (row.left, *meters, len(plan.meters), reads_kind and pair)
        if not meters or sort in self._tried:
            return []
        is_first = tuple(meters) not in self._tried
        self._tried |= {sort, tuple(meters)}
        return expression_examples(meters.values(), self.program, is_first)

    def _ran(self, pair: Pair, assignments: Assignments, facts: int, end: _Row) -> StepEnding:
        step = step_with(assignments + end.assignments, pair)
        step = step.ended(Outcome(step.output or {}))
        after = facts & ~self.outputs | end.true if self.abstract else None
        return self._ending(step, facts, after)

    def _ending(self, step: Step, facts: int, after: int | None = None) -> StepEnding:
        """`after` are the facts at its completion, where they are not read from its output."""
        plan = self.program.plans[step.pair]
        if after is None:
            after = plan.read_outcome(step, facts)
            for admitting in (True, False):
                step = self._new_task.with_kept(plan, step, admitting)
        key = (facts & self._watched_bits, after & self._watched_bits)
        if key not in self._endings:
            admission = plan.admissions[facts & plan.admission_key]
            completion = plan.completions[after & plan.completion_key]
            if admission.raised or completion.raised:
                raise SearchStopped("a plugin's rule raised an error")
            # What is met at admission, what may still be met then, and what is met at the end.
            pending = self.outputs
            truths = [(facts & ~pending, ~facts & ~pending), (facts | pending, ~facts | pending)]
            truths.append((after, ~after))
            met = bytes(formula.passes(*truth) for formula in self.watched for truth in truths)
            self._endings[key] = met, admission.each + completion.each
        return StepEnding(step, *self._endings[key])

    def _rows(self, formulas: tuple[Formula, ...], part: str) -> list[_Row]:
        """One row for each way that the variables of `part` can leave the formulas.

        Rows that leave them alike are merged after each variable, so that the work follows the
        number of different answers, and not the number of combinations.
        """
        rows = [_Row(formulas, 0, ())]
        for root, bits, choices in self.variables.all:
            if (root == "output") == (part == "output"):
                # A boundary has no input, which is the first choice that sets a value.
                is_absent = part == "boundary" and root == "input" and choices[0].assignments
                rows = self._branched(rows, bits, choices[:1] if is_absent else choices)
        return rows

    def _branched(self, rows: list[_Row], bits: int, choices: list[Choice]) -> list[_Row]:
        distinct: dict[tuple[Formula, ...], _Row] = {}
        for row in rows:
            readers = [index for index, formula in enumerate(row.left) if formula.atoms() & bits]
            for true, false, assignments in choices if readers else choices[:1]:
                self.deadline.check()
                left = list(row.left)
                for index in readers:
                    left[index] = left[index].folded(true, false)
                new = _Row(tuple(left), row.true | true, row.assignments + assignments)
                distinct.setdefault(new.left, new)
        return list(distinct.values())
