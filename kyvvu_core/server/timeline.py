"""One page of a task's steps. It costs the same wherever in the task it lies.

A page is so many rows, and the notes of approvals are rows too. So pages begin and end at
positions in the chain, never at the numbers of steps.
"""

from __future__ import annotations

from itertools import islice
from typing import NamedTuple

from kyvvu_core.journal.chain import BrokenChain, Chain
from kyvvu_core.journal.record import log_record
from kyvvu_core.server.actions import parsed
from kyvvu_core.vocabulary.values import JsonObject

ROWS_A_PAGE = 100
_LEAD_IN = 10
"""The rows shown before a step that was asked for."""
_LOOK_AHEAD = 5000
"""How far past the page it looks for the outcome of a step on it."""
_BACKWARDS = "SELECT position, body FROM kyvvu_records WHERE task = ? AND position < ?"


class Row(NamedTuple):
    position: int
    record: JsonObject
    is_finished: bool


class Timeline(NamedTuple):
    rows: list[Row]
    has_more: bool
    is_cut_short: bool
    """A step that is not finished here may have its outcome much further on."""
    damage: str | None


def start_before(chain: Chain, position: int, rows: int = ROWS_A_PAGE) -> int:
    """Where a page starts that has so many rows before that position."""
    earlier = chain.database.stream(
        f"{_BACKWARDS} ORDER BY position DESC", chain.number, after=position
    )
    starts = (position - 1 for position, body in earlier if "kind" in parsed(body))
    return next(islice(starts, rows - 1, None), 0)


def start_around(chain: Chain, position: int) -> int:
    """Where a page starts that shows the row at that position, and what led up to it."""
    return start_before(chain, position, _LEAD_IN) if position > ROWS_A_PAGE // 2 else 0


def timeline(chain: Chain, after: int) -> Timeline:
    entries: dict[int, JsonObject] = {}
    running: dict[int, JsonObject] = {}
    has_more, is_cut_short, damage = False, False, None
    try:
        for read, (head, entry, _) in enumerate(chain.entries(chain.head_at(after))):
            if "kind" not in entry:
                running.pop(entry["seq"], {})["outcome"] = entry["outcome"]
            elif len(entries) < ROWS_A_PAGE:
                entries[head.length] = entry
                if "outcome" not in entry:
                    running[entry["seq"]] = entry
            else:
                has_more = True
            is_cut_short = has_more and read >= _LOOK_AHEAD
            if is_cut_short or (has_more and not running):
                break
    except BrokenChain as error:
        damage = str(error)
    rows = [
        Row(position, log_record(chain.agent_id, chain.task_id, entry), "outcome" in entry)
        for position, entry in entries.items()
    ]
    return Timeline(rows, has_more, is_cut_short, damage)
