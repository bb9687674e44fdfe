"""The built-in rule types. One module holds a family."""

from collections.abc import Iterator

from kyvvu_core.rules import (
    agent,
    compounds,
    counts,
    fields,
    history,
    hosts,
    paths,
    predecessors,
    provenance,
    successor,
)
from kyvvu_core.rules.base import Rule

FAMILIES = (
    fields,
    predecessors,
    history,
    successor,
    counts,
    agent,
    hosts,
    paths,
    compounds,
    provenance,
)


def _declared() -> Iterator[type[Rule]]:
    for family in FAMILIES:
        for value in vars(family).values():
            if isinstance(value, type) and "rule_type" in vars(value) and issubclass(value, Rule):
                yield value


RULE_TYPES = {rule.rule_type: rule for rule in _declared()}
