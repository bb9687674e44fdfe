"""Expressions in a search. A proof knows nothing of them, so they are only tried on examples.

The examples are an expression's own constants and their neighbours, at each path that it reads.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from typing import Any

from kyvvu_core.analysis.examples import Assignments
from kyvvu_core.analysis.pattern_samples import samples
from kyvvu_core.analysis.variables import HOURS
from kyvvu_core.engine import Program
from kyvvu_core.expressions.checks import Breaks
from kyvvu_core.expressions.language import Expression, Language
from kyvvu_core.expressions.limits import OverLimit
from kyvvu_core.expressions.remember import Entry
from kyvvu_core.expressions.source import Source
from kyvvu_core.parsers.functions import parser_type
from kyvvu_core.rules.conditions import Meter
from kyvvu_core.rules.memory import UserWords
from kyvvu_core.vocabulary.values import Path, nested_values

_MOST_EXAMPLES = 500
"""For one step. Past this, a fixed sample of the combinations is tried."""
_FEW_EXAMPLES = 30
"""The sample for each further sort of step that the same expressions judge."""
_ANY_VALUES = [1, "a", 2, True, [1]]
_ROOTS = {name: (name,) for name in ("input", "properties", "user")} | {
    "result": ("output", "result")
}
_AT, _NAME, _TEXT = ("at",), ("step_name",), ("input", "text")


def expression_examples(
    meters: Iterable[Meter], program: Program, is_first: bool
) -> list[Assignments]:
    """Steps that may change what these checks say, or what these meters remember."""
    everywhere = [check for _, check in program.each(Breaks, program.every)]
    values = defaultdict[Path, list[Any]](list)
    for meter in meters:
        if isinstance(meter, (Breaks, Entry)):
            for path, found in _values_read(meter.expressions, meter.memories.language):
                values[path] += found
        if isinstance(meter, OverLimit):
            for path, found in _values_claimed(meter):
                values[path] += found
        if isinstance(meter, Entry):
            for check in (each for each in everywhere if meter in each.uses()):
                for path, found in _fields_looked_up(check, meter):
                    values[path] += found
        if isinstance(meter, UserWords):
            said = [each for check in everywhere for each in _constants(check)]
            values[_TEXT] += ["a", "1", *(each for each in said if isinstance(each, str))]
    # A path that leads on to another is filled by that one.
    inner = {path[:length] for path in values for length in range(len(path))}
    choices = [
        [(path, value) for value in {repr(each): each for each in found}.values()]
        for path, found in values.items()
        if path not in inner
    ]
    if math.prod(map(len, choices)) <= _MOST_EXAMPLES:
        return list(product(*choices)) if choices else []
    rng = random.Random(0)
    # A path is sometimes left out, since an expression may ask whether it is there.
    return [
        tuple(rng.choice(each) for each in choices if rng.random() < 0.8)
        for _ in range(_MOST_EXAMPLES if is_first else _FEW_EXAMPLES)
    ]


def _values_read(
    expressions: Sequence[Expression], language: Language
) -> Iterator[tuple[Path, list[Any]]]:
    """A path that is compared with constants gets those, and any other gets them all."""
    sources = list(dict.fromkeys(source for each in expressions for source in each.sources))
    every = _near([each for source in sources for each in _written_in(source, language)])
    for name in sorted(language.parsers_in(expressions)):
        every += parser_type(name).examples
    if any(each.searches_input for each in expressions):
        yield ("input", "other"), ["a", *parser_type("finds").examples]
    compared = defaultdict[Path, list[Any]](list)
    for source in sources:
        for use, _, constants in source.comparisons():
            compared[use.path] += (language.constant(each.text) for each in constants)
    for source in sources:
        only_compared = {each.use for each in source.comparisons()}
        for use in source.uses:
            root, *keys = use.path
            own = _near(compared[use.path]) if use in only_compared else []
            if root == "now":
                yield _AT, HOURS
            elif use.path == ("step", "name"):
                yield _NAME, [each for each in own or every if each and isinstance(each, str)]
            elif root in _ROOTS and keys:
                yield (*_ROOTS[root], *keys), own or [*every, *_ANY_VALUES]
            elif keys and isinstance(defined := language.defines.get(root), Expression):
                # A `define` may be another name for a part of the step.
                for first, *inner in dict.fromkeys(each.path for each in defined.source.uses):
                    if first in _ROOTS:
                        yield (*_ROOTS[first], *inner, *keys), own or [*every, *_ANY_VALUES]


def _values_claimed(limit: OverLimit) -> Iterator[tuple[Path, list[Any]]]:
    """One key, and amounts that just fit the limit, just do not, and are parts of it."""
    language = limit.memories.language
    yield from _values_read([limit.when] if limit.when else [], language)
    for path, _ in _values_read([limit.per] if limit.per else [], language):
        if path not in (_AT, _NAME):
            yield path, ["a"]
    for path, _ in _values_read([limit.amount] if limit.amount else [], language):
        most = float(limit.terms.max)
        yield path, [*_near([most])[:2], most / 10, most / 100]


def _fields_looked_up(check: Breaks, entry: Entry) -> Iterator[tuple[Path, list[Any]]]:
    """Where in a result the `total` of `order(key).total` comes from."""
    kept = entry.value_of.source
    if [use.path[0] for use in kept.uses] != ["result"]:
        return
    values = [*_near(_constants(check)), *_ANY_VALUES[:3]]
    for source in (source for each in check.expressions for source in each.sources):
        for use in source.uses:
            if use.path == (entry.name,):
                yield ("output", *kept.uses[0].path, *source.keys_after_call(use)), values


def _constants(check: Breaks) -> list[Any]:
    sources = (source for each in check.expressions for source in each.sources)
    return [each for source in sources for each in _written_in(source, check.memories.language)]


def _written_in(source: Source, language: Language) -> Iterator[Any]:
    yield from (language.constant(token.text) for token in source.tokens if token.literal_type)
    for pattern in source.patterns():
        yield from samples(language.constant(pattern.text))[:3]
    for name in sorted(source.names & language.defines.keys()):
        found = nested_values(language.defines[name])
        yield from (each for each in found if isinstance(each, (str, int, float)))


def _near(constants: list[Any]) -> list[Any]:
    """Each constant and its neighbours, with a number between any two that are close."""
    found: list[Any] = []
    for each in constants:
        if isinstance(each, bool):
            found += [each, not each]
        elif isinstance(each, str):
            found += [each, "other"]
        else:
            whole = int(each) if each % 1 == 0 else each
            found += [whole, whole + 1, whole - 1]
    numbers = sorted({each for each in constants if type(each) in (int, float)})
    return found + [(a + b) / 2 for a, b in pairwise(numbers) if b - a <= 1]
