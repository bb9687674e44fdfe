"""The figures of the overview page."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from typing import NamedTuple

from kyvvu_core.journal.database import Database
from kyvvu_core.journal.record import timestamp

PERIODS = {"24h": (1, 24), "7d": (6, 28), "30d": (24, 30)}
"""The hours in one bar, and the number of bars."""
MOST_ROWS = 50


class Series(NamedTuple):
    """Decisions by their verdict: in all, and in each bar."""

    name: str
    total: Counter[str]
    bars: list[Counter[str]]

    @property
    def peak(self) -> int:
        return max(bar.total() for bar in self.bars)


class Overview(NamedTuple):
    all: Series
    agents: list[Series]
    policies: list[Series]
    labels: list[str]
    """When each bar begins."""


def overview(database: Database, period: str, agent_id: str | None) -> Overview:
    hours, count = PERIODS[period]
    first = (int(time.time() // 3600) // hours + 1 - count) * hours
    whose = [agent_id] if agent_id else []

    def series(column: str, test: str) -> list[Series]:
        bars: dict[str, list[Counter[str]]] = defaultdict(lambda: [Counter() for _ in range(count)])
        for name, bar, action, decisions in database.rows(
            f"""SELECT {column}, (hour - {first}) / {hours}, action, sum(count) FROM kyvvu_tally
            WHERE hour >= ? AND {test}{" AND agent_id = ?" * len(whose)} GROUP BY 1, 2, 3""",
            first,
            *whose,
        ):
            # A client's clock may be ahead.
            bars[name][min(bar, count - 1)][action] += int(decisions)
        found = [Series(name, sum(each, Counter()), each) for name, each in bars.items()]
        return sorted(
            found, key=lambda each: (-each.total["block"], -each.total.total(), each.name)
        )

    agents = series("agent_id", "policy = ''")
    bars = [sum((agent.bars[index] for agent in agents), Counter[str]()) for index in range(count)]
    starts = [timestamp((first + index * hours) * 3600) for index in range(count)]
    return Overview(
        Series("all", sum(bars, Counter()), bars),
        agents[:MOST_ROWS],
        series("policy", "policy <> ''")[:MOST_ROWS],
        [start[5:10] if hours == 24 else f"{start[5:10]} {start[11:16]}" for start in starts],
    )
