"""What an edit to a `limit` does to the counts that the ledger holds already."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from kyvvu_core.expressions.limits import OverLimit
from kyvvu_core.policies.manifest import Policy

_AFRESH = "its count starts afresh, since"


class CountChange(NamedTuple):
    policy: str
    afresh: bool
    """Whether all that was used is forgotten."""
    reason: str


def count_changes(old: list[Policy], new: list[Policy]) -> Iterator[CountChange]:
    """For each limit of `new` that takes the place of one of `old`."""
    olds, news = (
        {limit.terms.name: limit for each in policies if (limit := each.limit) is not None}
        for policies in (old, new)
    )
    gone = [limit for name, limit in olds.items() if name not in news]
    for name, limit in news.items():
        if name in olds:
            if reason := _edit(olds[name], limit):
                yield CountChange(limit.terms.policy, reason.startswith(_AFRESH), reason)
        elif any(_is_successor(limit, each) for each in gone):
            reason = (
                f"{_AFRESH} a count belongs to the policy's `id`, or else to its name and its "
                "manifest's, and that has changed"
            )
            yield CountChange(limit.terms.policy, True, reason)


def _is_successor(new: OverLimit, old: OverLimit) -> bool:
    return new.terms.policy == old.terms.policy or repr(new.sees) == repr(old.sees)


def _edit(old: OverLimit, new: OverLimit) -> str | None:
    if old.terms.scope != new.terms.scope:
        return f"{_AFRESH} its `scope` has changed"
    if repr(old.per) != repr(new.per):
        return f"{_AFRESH} its `per` has changed"
    if repr(old.amount) != repr(new.amount):
        return "its amount has changed, and what was counted the old way stays in its total"
    if (new.terms.window or math.inf) > (old.terms.window or math.inf):
        return (
            "its window is longer, but what had left the old one before the edit may be forgotten"
        )
    if new.terms.window != old.terms.window:
        return "its window is shorter, so room is freed sooner"
    return None
