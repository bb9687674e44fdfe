"""The figures of the overview page."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from typing import NamedTuple

from kyvvu_core.journal.database import Database
from kyvvu_core.journal.record import timestamp
from kyvvu_core.server.actions import WARNED_TOO, WOULD

PERIODS = {"24h": (1, 24), "7d": (6, 28), "30d": (24, 30)}
"""The hours in one bar, and the number of bars."""


class Series(NamedTuple):
    """Decisions by their action: in all, and in each bar."""

    name: str
    total: Counter[str]
    bars: list[Counter[str]]

    @property
    def peak(self) -> int:
        return max(bar.total() - bar[WARNED_TOO] for bar in self.bars)

    @property
    def decisions(self) -> int:
        return self.total.total() - self.total[WARNED_TOO]

    @property
    def warned(self) -> int:
        """The steps with a warning, whether or not they were also blocked."""
        return self.total["warn"] + self.total[WARNED_TOO]


class Overview(NamedTuple):
    all: Series
    agents: list[Series]
    policies: list[Series]
    """What they did when they were enforced."""
    shadow: list[Series]
    starts: list[str]
    """When each bar begins, to the minute."""


def overview(database: Database, period: str, agent_id: str | None) -> Overview:
    hours, count = PERIODS[period]
    first = (int(time.time() // 3600) // hours + 1 - count) * hours
    whose = [agent_id] if agent_id else []

    def series(column: str, test: str) -> list[Series]:
        bars: dict[str, list[Counter[str]]] = defaultdict(lambda: [Counter() for _ in range(count)])
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for name, bar, action, decisions in database.rows(
            f"""SELECT {column}, (hour - {first}) / {hours}, action, sum(count) FROM kyvvu_tally
            WHERE hour >= ? AND {test}{" AND agent_id = ?" * len(whose)} GROUP BY 1, 2, 3""",
            first,
            *whose,
        ):
            # A client's clock may be ahead.
            bars[name][min(bar, count - 1)][action] += int(decisions)
            totals[name][action] += int(decisions)
        return sorted((Series(name, totals[name], bars[name]) for name in bars), key=_worst_first)

    agents = series("agent_id", "policy = ''")
    bars = [sum((agent.bars[index] for agent in agents), Counter[str]()) for index in range(count)]
    return Overview(
        Series("", sum(bars, Counter()), bars),
        agents,
        series("policy", "policy <> '' AND action IN ('warn', 'block')"),
        series("policy", f"action IN {WOULD}"),
        [timestamp((first + index * hours) * 3600)[:16] for index in range(count)],
    )


def _worst_first(series: Series) -> tuple[int, int, str]:
    return -series.total["block"] - series.total["would_block"], -series.total.total(), series.name
