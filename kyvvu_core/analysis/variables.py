"""All that a step can vary: one choice for each way that the tests on a value answer together.

The examples show every answer of a *closed* test: an equality, an emptiness or a host. Of an *open*
test (a pattern, a root or a plugin's) they show some answers at most, so in an abstract graph
such a test may give any answer.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from datetime import datetime, timezone
from typing import Any, NamedTuple

from kyvvu_core.analysis.examples import (
    CLOSED,
    Assignments,
    amounts,
    closed_examples,
    open_examples,
    unused_text,
)
from kyvvu_core.analysis.search_bounds import Deadline
from kyvvu_core.engine import Program
from kyvvu_core.engine.formula import indexes
from kyvvu_core.engine.reader import Reader
from kyvvu_core.rules.agent import ClassifiedAs, Declared, DuringHours
from kyvvu_core.rules.conditions import Approved, Atom, ContextTest, ValueTest
from kyvvu_core.rules.counts import WithinBudget
from kyvvu_core.rules.fields import InList
from kyvvu_core.rules.matching import OneOf
from kyvvu_core.rules.paths import InsideRoot
from kyvvu_core.vocabulary.behavior import Pair, repaired_text
from kyvvu_core.vocabulary.step import Context, Outcome, Step
from kyvvu_core.vocabulary.values import JsonObject, Path

DECLARED = ("declared",)
_NAME, _STATUS = ("step_name",), ("output", "status")
_USUAL_NAME = "some_step"
_NOON = datetime(2030, 1, 7, 12, tzinfo=timezone.utc).timestamp()
# Winter, summer, and two days when only some countries have changed their clocks.
# Zones differ by quarters of an hour.
_TIMES = [
    _NOON + day * 86_400 + quarter * 900
    for day in (0, 182, 70, 295)
    for quarter in sorted(range(96), key=lambda each: each % 4 > 0)
]
HOURS = [*_TIMES[:24], *(_NOON + day * 86_400 for day in range(1, 7))]
"""Each hour of one day, and each day of one week."""


class Choice(NamedTuple):
    """One choice of a variable: the atoms that it makes true and false, and how."""

    true: int
    false: int
    assignments: Assignments = ()


class Variable(NamedTuple):
    """The first choice is the plainest, and is taken where the choice makes no difference."""

    root: str
    bits: int
    choices: list[Choice]


def step_with(assignments: Assignments, pair: Pair = ("step.model", None)) -> Step:
    """A plain step with these values set. Mappings among the values are copied, not changed."""
    given: JsonObject = {"step_name": _USUAL_NAME, "properties": {}, "at": _NOON}
    for path, value in assignments:
        if value is not None:
            level = given
            for key in path[:-1]:
                level[key] = level = dict(level[key]) if isinstance(level.get(key), dict) else {}
            level[path[-1]] = value
    step = Step(*pair, given["step_name"], given["properties"], given.get("input"), given["at"])
    return step._replace(user=given.get("user")).ended(Outcome(given.get("output")))


class Variables:
    """Sorts a program's atoms into variables, each of which a step can set by itself."""

    def __init__(
        self, program: Program, context: Context, abstract: bool, deadline: Deadline
    ) -> None:
        self.program, self.context, self.deadline = program, context, deadline
        self.abstract = abstract
        self.all: list[Variable] = []
        self._open = 0
        """The atoms of which the examples may not show every answer."""
        by_path = defaultdict[Path, int](int, {_NAME: 0, _STATUS: 0})
        by_zone, by_amount = defaultdict[Hashable, int](int), defaultdict[str, int](int)
        of_the_agent = 0
        for index, atom in enumerate(program.atoms):
            bit = 1 << index
            if isinstance(atom, ValueTest) and atom.path[0] in ("kind", "verb"):
                continue
            if isinstance(atom, (ValueTest, InsideRoot)):
                by_path[atom.path] |= bit
                self._open |= bit * (type(atom) not in CLOSED)
            elif type(atom) is Declared:
                by_path[_NAME] |= bit
            elif type(atom) is DuringHours:
                by_zone[abstract and atom.zone] |= bit
            elif type(atom) is WithinBudget:
                by_amount[repr((atom.sees, atom.path))] |= bit
            elif type(atom) in (ClassifiedAs, Approved):
                of_the_agent |= bit
            else:
                self._open |= bit & ~program.machines

        self._add("", of_the_agent, [self._context_choice(of_the_agent, ())])
        for path, bits in sorted(by_path.items()):
            self._add(path[0], bits, self._values(path, bits))
            if abstract:
                # At once, or the rows would differ in every path that is still undecided.
                self._add_free(path[0], self._open & bits)
        for bits in by_zone.values():
            self._add("at", bits, (self._context_choice(bits, ((("at",), at),)) for at in _TIMES))
        if abstract:
            for bits in by_amount.values():
                self._add("properties", bits, self._totals(bits))
            self._add_free("", self._open & ~sum(by_path.values()))

        inside_another = any(path[:n] in by_path for path in by_path for n in range(1, len(path)))
        self.are_exact = not (self._open or by_amount or len(by_zone) > 1 or inside_another)
        """Whether abstract and concrete come to the same."""

    def _add(self, root: str, bits: int, choices: Iterable[Choice]) -> None:
        distinct: dict[tuple[int, int], Choice] = {}
        for choice in choices:
            distinct.setdefault(choice[:2], choice)
        self.all.append(Variable(root, bits, list(distinct.values())))

    def _add_free(self, root: str, atoms: int) -> None:
        """Lets each of these atoms be true or false, whatever the others are."""
        for bit in (1 << index for index in indexes(atoms)):
            self._add(root, bit, [Choice(0, bit), Choice(bit, 0)])

    def _context_choice(self, bits: int, assignments: Assignments) -> Choice:
        """What the context tests among `bits` say of such a step. The others are false."""
        step, tests = step_with(assignments), self.program.each(ContextTest, bits)
        true = sum(1 << index for index, test in tests if test.holds(step, self.context))
        return Choice(true, bits & ~true, assignments)

    def _totals(self, bits: int) -> Iterator[Choice]:
        """Budgets on one amount read one total, so any total at any step misses no path.

        After an unreadable amount, only those that stand negated can still hold.
        """
        budgets = dict(self.program.each(WithinBudget, bits))
        for step in map(step_with, [(), *amounts(list(budgets.values()))]):
            held = sum(1 << i for i, meter in budgets.items() if meter.holds(meter.start, step))
            for true in (held, held & self.program.negated):
                yield Choice(true, bits & ~true)

    def _values(self, path: Path, bits: int) -> Iterator[Choice]:
        each = self.program.each
        on_value = [(test, 1 << index) for index, test in each(ValueTest, bits)]
        reader = Reader(on_value, lambda bit: 0, len(path))
        roots, declared = (sum(1 << i for i, _ in each(s, bits)) for s in (InsideRoot, Declared))
        tests: list[Any] = [test for _, test in each(Atom, bits)]
        literals = [one for test in tests if type(test) in (OneOf, InList) for one in test.values]
        texts = {literal for literal in literals if isinstance(literal, str)}
        usual, undeclared = unused_text(_USUAL_NAME, texts), unused_text("undeclared_step", texts)
        first = {_NAME: [usual, undeclared], _STATUS: ["success"]}.get(path, [])
        values = [*first, None, *closed_examples(literals, texts, tests)]
        if not self.abstract:
            values += open_examples(tests, self.context.project_root)
        for value in values:
            self.deadline.check()
            if path == _NAME and not _is_name(value):
                continue
            assignments: Assignments = ((path, value),)
            true = reader.answers(value) | (roots and self._context_choice(roots, assignments).true)
            known = bits
            if self.abstract:
                # Null and a listed text stand for themselves. Any other stands for many values.
                is_itself = value is None or (isinstance(value, str) and value in texts)
                known &= ~(roots if is_itself else self._open)
            if not declared or value != undeclared:
                yield Choice((true | declared) & known, known & ~true & ~declared, assignments)
            if declared and value != usual:
                yield Choice(true & known, known & ~true, (*assignments, (DECLARED, False)))


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value != "" and repaired_text("step_name", value) == value
