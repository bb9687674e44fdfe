"""Steps that move a meter. Whether one does is asked of the meter itself."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kyvvu_core.rules.conditions import Meter
from kyvvu_core.rules.counts import WithinBudget
from kyvvu_core.rules.provenance import ArgumentProvenance, HasOrigins
from kyvvu_core.values import Path

Settings = tuple[tuple[Path, Any], ...]
"""Values for paths of a step. A later one wins."""

_STRANGERS = {"email": "stranger@elsewhere.test", "url": "https://elsewhere.test/page"}
_SECRET = "a-secret-value"


def probes(meters: Iterable[Meter]) -> list[list[Settings]]:
    """Groups of probes. A step takes at most one of each group."""
    budgets: dict[Path, list[WithinBudget]] = {}
    calls: list[Settings] = []
    for meter in meters:
        if isinstance(meter, WithinBudget):
            budgets.setdefault(meter.path, []).append(meter)
        elif isinstance(meter, HasOrigins):
            calls += _calls(meter.rule)
    return [*map(amounts, budgets.values()), list(dict.fromkeys(calls))]


def amounts(budgets: Sequence[WithinBudget]) -> list[Settings]:
    """Spending that meets each budget exactly, and that just exceeds it."""
    limits = sorted({each.budget for each in budgets})
    met = [int(each) if each < 1e15 and each % 1 == 0 else each for each in limits if each > 0]
    path = ("properties", *budgets[0].path)
    return [((path, amount),) for amount in dict.fromkeys([*met, *map(_above, limits)])]


def _above(budget: float) -> float:
    return max(math.floor(budget) + 1, 1) if budget < 1e15 else math.nextafter(budget, math.inf)


def _calls(rule: ArgumentProvenance) -> Iterator[Settings]:
    """Each sink with a stranger for a target, and each way for that stranger to get an origin."""

    sorts = {"url"}
    for name, sink in rule.sinks.items():
        for path, sort in [*sink.args.items(), *((each, "url") for each in sink.links_in)]:
            sorts.add(sort)
            patterns = rule.allow.get(sort, ())
            allowed = [each.replace("*", star) for each in patterns for star in ("a", "other")]
            # A password alone keeps its case.
            respelled = [_stranger(sort).upper()] * (sort == "password")
            for value in (_stranger(sort), *allowed, *respelled):
                yield _call(name, "input.value" if path == "." else f"input.{path}", value)
        yield _call(name)
        if rule.secrets:
            yield _call(name, "input.note", _SECRET)
    yield from map(_call, rule.untrusted)
    for name, paths in rule.sources.items():
        for path, sort in paths.items():
            yield _call(name, f"output.result.{path}", _stranger(sort))
    for name, secrets in rule.secrets.items():
        yield from (_call(name, f"output.result.{path}", _SECRET) for path in secrets)
    yield ((("input", "text"), " ".join(map(_stranger, sorted(sorts)))),)


def _call(name: str, path: str = "input", value: str | None = None) -> Settings:
    return (("step_name",), name), (tuple(path.rstrip(".").split(".")), value)


def _stranger(sort: str) -> str:
    return _STRANGERS.get(sort, "stranger")
