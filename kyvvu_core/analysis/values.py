"""Example values for the tests of a program: one for each way that they can answer together.

Examples are only ever proposed here. What a test says of one is asked of the test itself.

A *closed* test is one whose every answer the examples are known to show: an equality, an
emptiness or a host. Of a pattern, a root or a plugin's test we know some examples at most. So a
*wide* variable also lets those answer anything: a search over wide variables misses no path, and
one over narrow variables invents none.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone
from itertools import combinations, permutations
from typing import Any, NamedTuple

from kyvvu_core.analysis.patterns import samples
from kyvvu_core.analysis.probes import Settings, amounts
from kyvvu_core.behavior import checked_text
from kyvvu_core.engine import Program
from kyvvu_core.engine.formula import indexes
from kyvvu_core.engine.reader import Reader
from kyvvu_core.errors import KyvvuValidationError
from kyvvu_core.rules.agent import ClassifiedAs, Declared, DuringHours
from kyvvu_core.rules.conditions import Approved, Atom, ValueTest
from kyvvu_core.rules.counts import WithinBudget
from kyvvu_core.rules.fields import InList, Matches, NotEmpty
from kyvvu_core.rules.hosts import HostAllowed
from kyvvu_core.rules.matching import IsOrLists, OneOf
from kyvvu_core.rules.paths import InsideRoot
from kyvvu_core.rules.successor import Contains
from kyvvu_core.step import Context, Step
from kyvvu_core.values import JsonObject, Path

NAME, DECLARED, TIME = ("step_name",), ("declared",), ("at",)
STATUS = ("output", "status")
DEFAULT_NAME = "some_step"
NOON = datetime(2030, 1, 7, 12, tzinfo=timezone.utc).timestamp()
# Winter, summer, and two days when only some countries have changed their clocks.
# Zones differ by quarters of an hour.
_TIMES = [
    NOON + day * 86_400 + quarter * 900
    for day in (0, 182, 70, 295)
    for quarter in sorted(range(96), key=lambda each: each % 4 > 0)
]
_CLOSED = (OneOf, InList, NotEmpty, HostAllowed)
_MOST_COMBINED = 12


class Option(NamedTuple):
    """One choice of a variable: the atoms that it makes true and false, and how."""

    true: int
    false: int
    settings: Settings = ()


class Variable(NamedTuple):
    """The first option is the plainest, and is taken where the choice makes no difference."""

    root: str
    bits: int
    options: list[Option]


def nested(settings: Settings) -> JsonObject:
    """The settings as one object. No value that was given is changed."""
    tree: JsonObject = {}
    for path, value in settings:
        if value is not None:
            level = tree
            for key in path[:-1]:
                level[key] = level = dict(level[key]) if isinstance(level.get(key), dict) else {}
            level[path[-1]] = value
    return tree


def step_with(pair: tuple[str, str | None], settings: Settings) -> Step:
    given = nested(settings)
    name, at = given.get("step_name", DEFAULT_NAME), given.get("at", NOON)
    step = Step(pair, name, given.get("properties", {}), given.get("input"), at)
    step.output = given.get("output")
    return step


class Variables:
    """All that a step can choose, as far as the atoms of `program` can tell."""

    def __init__(self, program: Program, context: Context, wide: bool) -> None:
        self.program, self.context, self.wide = program, context, wide
        self.each: list[Variable] = []
        self.fixed = Option(0, 0)
        """What the agent alone decides."""
        self.budgets: dict[str, list[tuple[WithinBudget, int]]] = {}
        by_path: dict[Path, list[tuple[Any, int]]] = {NAME: [], STATUS: []}
        by_zone: dict[object, list[tuple[DuringHours, int]]] = {}
        self.open = 0
        """The atoms of which the examples may not show every answer."""
        for index, atom in enumerate(program.atoms):
            bit = 1 << index
            if isinstance(atom, (ValueTest, InsideRoot)):
                if atom.path[0] in ("kind", "verb") and isinstance(atom, ValueTest):
                    continue
                by_path.setdefault(atom.path, []).append((atom, bit))
                self.open |= bit * (type(atom) not in _CLOSED)
            elif type(atom) is Declared:
                by_path[NAME].append((atom, bit))
            elif type(atom) is DuringHours:
                by_zone.setdefault(atom.zone if wide else None, []).append((atom, bit))
            elif type(atom) is WithinBudget:
                self.budgets.setdefault(repr((atom.sees, atom.path)), []).append((atom, bit))
            elif type(atom) in (ClassifiedAs, Approved):
                holds = isinstance(atom, ClassifiedAs) and atom.holds(_ANY_STEP, context)
                self.fixed = Option(
                    self.fixed.true | bit * holds, self.fixed.false | bit * (not holds)
                )
            elif not bit & program.machines:
                self.open |= bit

        for path in sorted(by_path):
            self._add(path[0], by_path[path], self._options(path, by_path[path]))
            if wide:
                # At once, or the rows would differ in every path that is still undecided.
                self._free(path[0], self.open & self.each[-1].bits)
        for hours in by_zone.values():
            self._add("at", hours, (self._at(time, hours) for time in _TIMES))
        if wide:
            for group in self.budgets.values():
                self._add("properties", group, self._totals(group))
            on_paths = sum(bit for tests in by_path.values() for _, bit in tests)
            self._free("", self.open & ~on_paths)

        inside_another = any(path[:n] in by_path for path in by_path for n in range(1, len(path)))
        self.are_exact = not (self.open or self.budgets or len(by_zone) > 1 or inside_another)
        """Whether wide and narrow come to the same."""

    def _add(self, root: str, tests: Sequence[tuple[Atom, int]], options: Iterable[Option]) -> None:
        distinct: dict[tuple[int, int], Option] = {}
        for option in options:
            distinct.setdefault(option[:2], option)
        self.each.append(Variable(root, sum(bit for _, bit in tests), list(distinct.values())))

    def _free(self, root: str, atoms: int) -> None:
        for bit in (1 << index for index in indexes(atoms)):
            self.each.append(Variable(root, bit, [Option(0, bit), Option(bit, 0)]))

    def _options(self, path: Path, tests: list[tuple[Any, int]]) -> Iterator[Option]:
        on_value = [(test, bit) for test, bit in tests if isinstance(test, ValueTest)]
        reader = Reader(on_value, lambda bit: 0, len(path))
        roots = [(test, bit) for test, bit in tests if isinstance(test, InsideRoot)]
        declared = sum(bit for test, bit in tests if isinstance(test, Declared))
        every = sum(bit for _, bit in tests)
        literals = [
            each for test, _ in tests if type(test) in (OneOf, InList) for each in test.values
        ]
        texts = {each for each in literals if isinstance(each, str)}
        usual, undeclared = _fresh(DEFAULT_NAME, texts), _fresh("undeclared_step", texts)
        first = [usual, undeclared] if path == NAME else ["success"] if path == STATUS else []
        values = [*first, None, *_closed_examples(literals, texts, [test for test, _ in tests])]
        if not self.wide:
            values += _open_examples([test for test, _ in tests], self.context)
        for value in values:
            if path == NAME and not _is_name(value):
                continue
            true = reader.answers(value)
            if roots:
                step = step_with(_ANY_STEP.pair, ((path, value),))
                true |= sum(bit for test, bit in roots if test.holds(step, self.context))
            known = every
            if self.wide:
                # Null and a listed text stand for themselves. Any other stands for many values.
                is_itself = value is None or (isinstance(value, str) and value in texts)
                known &= ~(sum(bit for _, bit in roots) if is_itself else self.open)
            settings: Settings = ((path, value),)
            if not declared or value != undeclared:
                yield Option((true | declared) & known, known & ~true & ~declared, settings)
            if declared and value != usual:
                yield Option(true & known, known & ~true, (*settings, (DECLARED, False)))

    def _at(self, time: float, hours: list[tuple[DuringHours, int]]) -> Option:
        step = Step(_ANY_STEP.pair, DEFAULT_NAME, {}, None, time)
        true = sum(bit for test, bit in hours if test.holds(step, self.context))
        return Option(true, sum(bit for _, bit in hours) & ~true, ((TIME, time),))

    def _totals(self, group: list[tuple[WithinBudget, int]]) -> Iterator[Option]:
        """Budgets on one amount read one total, so any total at any step misses no path."""
        for settings in [(), *amounts([meter for meter, _ in group])]:
            step = step_with(_ANY_STEP.pair, settings)
            true = sum(bit for meter, bit in group if meter.holds(0.0, step))
            yield Option(true, sum(bit for _, bit in group) & ~true)


_ANY_STEP = Step(("step.model", None), DEFAULT_NAME, {}, None, NOON)


def _fresh(text: str, taken: set[str]) -> str:
    while text in taken:
        text += text[-1]
    return text


def _is_name(value: Any) -> bool:
    try:
        return bool(checked_text("step_name", value))
    except KyvvuValidationError:
        return False


def _closed_examples(literals: list[Any], texts: set[str], tests: list[Any]) -> Iterator[Any]:
    """Every listed value, and an unlisted one of each sort that a closed test knows."""
    for literal in literals:
        yield literal
        if literal in (0, 1):
            yield from (int(literal), bool(literal))
    domains = [each for test in tests if isinstance(test, HostAllowed) for each in test.domains]
    yield from (_fresh("other", texts), _fresh(" ", texts), _fresh("?", texts))
    for domain in domains:
        yield from (domain, _fresh(f"https://{domain}/", texts))
    label = _fresh("sub", {part for domain in domains for part in domain.split(".")})
    yield from (_fresh(f"https://{label}.{domain}/", texts) for domain in domains)


def _open_examples(tests: list[Any], context: Context) -> Iterator[Any]:
    plainest: list[Any] = []
    for test in tests:
        if isinstance(test, Matches):
            found = samples(test.pattern)
            yield from found
            for text in found[:20]:
                yield from (text.swapcase(), f"a {text}", f"{text} a", f"a{text}a", [text])
            plainest += [text for text in found if test.holds(text)][:1]
        elif isinstance(test, (IsOrLists, Contains)):
            yield from (test.wanted, [test.wanted], f"a {test.wanted} a")
            plainest.append(test.wanted)
        elif isinstance(test, InsideRoot):
            yield from (f"{context.project_root}/file", "/elsewhere", "~/file")
            plainest.append("/elsewhere")
        elif isinstance(test, HostAllowed):
            plainest += [f"https://{domain}" for domain in test.domains[:2]]
            yield from (f"{domain}/../.." for domain in test.domains[:2])
    yield from ("", "a", "0", "A" * 2000, 0, 1, -1, 10**9, True, [], {})
    for group in [
        *permutations(plainest[:_MOST_COMBINED], 2),
        *combinations(plainest[:6], 3),
        plainest,
    ]:
        yield list(group)
        yield from (joint.join(map(str, group)) for joint in (" ", "/", ""))
