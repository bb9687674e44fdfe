"""Values and steps that may change what a test or a meter says.

They are only ever proposed here. What a test says of one is asked of the test itself.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from ipaddress import IPv6Address
from itertools import combinations, permutations
from typing import Any

from kyvvu_core.analysis.pattern_samples import samples
from kyvvu_core.rules.conditions import Atom, Meter
from kyvvu_core.rules.counts import WithinBudget
from kyvvu_core.rules.fields import InList, Matches, NotEmpty
from kyvvu_core.rules.hosts import HostAllowed
from kyvvu_core.rules.matching import IsOrLists, OneOf
from kyvvu_core.rules.paths import InsideRoot
from kyvvu_core.rules.provenance import ArgumentProvenance, HasOrigins
from kyvvu_core.rules.selectors import IsNamed
from kyvvu_core.rules.successor import Contains
from kyvvu_core.vocabulary.values import Path

Assignments = tuple[tuple[Path, Any], ...]
"""Values for paths of a step. A later one wins."""

CLOSED = (OneOf, InList, NotEmpty, HostAllowed)
"""The tests whose every answer `closed_examples` is known to show."""

_MOST_COMBINED = 12
_UNKNOWN_TARGETS = {"email": "stranger@elsewhere.test", "url": "https://elsewhere.test/page"}
_SECRET = "a-secret-value"


def unused_text(text: str, taken: set[str]) -> str:
    """`text`, made longer until it is not `taken`."""
    while text in taken:
        text += text[-1]
    return text


def closed_examples(literals: list[Any], texts: set[str], tests: list[Atom]) -> Iterator[Any]:
    """Every listed value, and an unlisted one of each sort that a closed test knows."""
    for literal in literals:
        yield literal
        if literal in (0, 1):
            yield from (int(literal), bool(literal))
    domains = [each for test in tests if isinstance(test, HostAllowed) for each in test.domains]
    yield from (unused_text(text, texts) for text in ("other", " ", "?"))
    for domain in domains:
        yield from (domain, unused_text(f"https://{domain}/", texts))
        # Another spelling of an address, which a deny list knows and an allow list does not.
        if domain.startswith("["):
            yield f"[{IPv6Address(domain[1:-1]).exploded}]"
            yield f"[{IPv6Address(domain[1:-1])}]"
        elif not domain.strip("0123456789."):
            yield f"[::ffff:{domain}]"
    label = unused_text("sub", {part for domain in domains for part in domain.split(".")})
    yield from (unused_text(f"https://{label}.{domain}/", texts) for domain in domains)


def open_examples(tests: list[Atom], root: str | None) -> Iterator[Any]:
    """Values near what each test looks for, and then some that may meet several tests."""
    plainest: list[Any] = []
    for test in tests:
        if isinstance(test, Matches):
            found = samples(test.pattern)
            yield from found
            for text in found[:20]:
                yield from (text.swapcase(), f"a {text}", f"{text} a", f"a{text}a", [text])
                yield f"{text}\n"
            plainest += [text for text in found if test.holds(text)][:1]
        elif isinstance(test, (IsOrLists, Contains)):
            yield from (test.wanted, [test.wanted], f"a {test.wanted} a")
            plainest.append(test.wanted)
        elif isinstance(test, IsNamed):
            for tool in test.tools:
                yield from (tool.replace("*", star) for star in ("a", "", "other"))
        elif isinstance(test, InsideRoot):
            yield from (f"{root}/file", "/elsewhere", "~/file")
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


def meter_examples(meters: Iterable[Meter]) -> list[list[Assignments]]:
    """Groups of ways to move these meters. A step takes at most one of each group."""
    budgets: dict[Path, list[WithinBudget]] = {}
    calls: list[Assignments] = []
    for meter in meters:
        if isinstance(meter, WithinBudget):
            budgets.setdefault(meter.path, []).append(meter)
        elif isinstance(meter, HasOrigins):
            calls += _calls(meter.rule)
    return [*map(amounts, budgets.values()), list(dict.fromkeys(calls))]


def amounts(budgets: Sequence[WithinBudget]) -> list[Assignments]:
    """Spending that meets each budget exactly, that just exceeds it, and that is unreadable."""
    limits = sorted({each.budget for each in budgets})
    met = [int(each) if each < 1e15 and each % 1 == 0 else each for each in limits if each > 0]
    path = ("properties", *budgets[0].path)
    return [((path, amount),) for amount in dict.fromkeys([*met, *map(_above, limits), "many"])]


def _above(budget: float) -> float:
    return max(math.floor(budget) + 1, 1) if budget < 1e15 else math.nextafter(budget, math.inf)


def _calls(rule: ArgumentProvenance) -> Iterator[Assignments]:
    """Each sink with an unknown target, and each way for that target to get an origin."""
    sorts = {"url"}
    for name, sink in rule.sinks.items():
        for path, sort in [*sink.args.items(), *((each, "url") for each in sink.links_in)]:
            sorts.add(sort)
            patterns = rule.allow.get(sort, ())
            allowed = [each.replace("*", star) for each in patterns for star in ("a", "other")]
            # A password alone keeps its case.
            respelled = [_unknown_target(sort).upper()] * (sort == "password")
            for value in (_unknown_target(sort), *allowed, *respelled):
                yield _call(name, "input.value" if path == "." else f"input.{path}", value)
        yield _call(name)
        if rule.secrets:
            yield _call(name, "input.note", _SECRET)
    yield from map(_call, rule.untrusted)
    for name, paths in rule.sources.items():
        for path, sort in paths.items():
            yield _call(name, f"output.result.{path}", _unknown_target(sort))
    for name, secrets in rule.secrets.items():
        yield from (_call(name, f"output.result.{path}", _SECRET) for path in secrets)
    yield ((("input", "text"), " ".join(map(_unknown_target, sorted(sorts)))),)


def _call(name: str, path: str = "input", value: str | None = None) -> Assignments:
    return (("step_name",), name), (tuple(path.rstrip(".").split(".")), value)


def _unknown_target(sort: str) -> str:
    return _UNKNOWN_TARGETS.get(sort, "stranger")
