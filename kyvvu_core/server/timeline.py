"""One page of a task's steps. It costs the same wherever in the task it lies."""

from __future__ import annotations

from itertools import islice
from typing import NamedTuple

from kyvvu_core.journal.chain import BrokenChain, Chain, Head
from kyvvu_core.journal.record import log_records
from kyvvu_core.vocabulary.values import JsonObject

STEPS_A_PAGE = 100
_LOOK_AHEAD = 5000
"""How far past the page it looks for the outcome of a step on it."""


class Timeline(NamedTuple):
    records: list[JsonObject]
    next_after: int | None
    """The position after which the next page begins."""
    damage: str | None


def timeline(chain: Chain, start: Head) -> Timeline:
    entries: list[JsonObject] = []
    running: set[int] = set()
    shown, next_after, damage = 0, None, None
    try:
        for head, entry, _ in islice(chain.entries(start), _LOOK_AHEAD):
            if "kind" not in entry:
                if entry["seq"] in running:
                    running.remove(entry["seq"])
                    entries.append(entry)
            elif shown < STEPS_A_PAGE:
                shown += 1
                entries.append(entry)
                if "outcome" not in entry:
                    running.add(entry["seq"])
            elif next_after is None:
                next_after = head.length - 1
            if next_after and not running:
                break
    except BrokenChain as error:
        damage = str(error)
    return Timeline(list(log_records(chain.agent_id, chain.task_id, entries)), next_after, damage)
