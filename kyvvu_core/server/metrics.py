"""What `/metrics` gives Prometheus. Most of it is read from the database at each scrape."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kyvvu_core.server.actions import WARNED_TOO
from kyvvu_core.server.keys import Role
from kyvvu_core.server.service import Service

MAX_AGENTS = 200
MAX_UNKNOWN_POLICIES = 20
"""For each agent. A client's records can name any policy, not only the server's."""
OTHER = "(other)"
_LOAD_STATES = ("enforcing", "shadow", "stale_cache", "none_configured")
# Oldest first, so that a name which has a label keeps it.
_TOTALS = """SELECT agent_id, policy, action, sum(count) FROM kyvvu_tally WHERE action <> ?
    GROUP BY 1, 2, 3 ORDER BY min(hour), 1, 2"""


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        yield from self._decisions()
        yield from self._approvals()
        yield from self._policies()
        yield from self._refusals()
        if webhook := self._service.webhook:
            waiting = webhook.queue.count_waiting()
            yield GaugeMetricFamily("kyvvu_webhooks_waiting", "Events not yet delivered.", waiting)

    def _decisions(self) -> Iterator[Metric]:
        service = self._service
        service.tally.refresh()
        in_force = {policy.name for policy in service.source.policies or ()}
        decisions: Counter[tuple[str, ...]] = Counter()
        violations: Counter[tuple[str, ...]] = Counter()
        agents: set[str] = set()
        unknown: dict[str, set[str]] = defaultdict(set)
        for agent_id, policy, action, count in service.reader.database.rows(_TOTALS, WARNED_TOO):
            agent = _label(agent_id, agents, MAX_AGENTS)
            if not policy:
                decisions[agent, action] += int(count)
                continue
            if policy not in in_force:
                policy = _label(policy, unknown[agent], MAX_UNKNOWN_POLICIES)
            violations[agent, policy, action] += int(count)
        yield _counter("kyvvu_decisions", "Steps judged.", ["agent", "action"], decisions)
        yield _counter(
            "kyvvu_violations",
            "Steps that violated a policy.",
            ["agent", "policy", "action"],
            violations,
        )

    def _approvals(self) -> Iterator[Metric]:
        now = time.time()
        count, oldest = self._service.inbox.waiting()
        yield GaugeMetricFamily("kyvvu_approvals_waiting", "Calls that wait for a person.", count)
        yield GaugeMetricFamily(
            "kyvvu_approvals_oldest_age_seconds",
            "How long the oldest has waited.",
            max(now - (oldest or now), 0),
        )

    def _policies(self) -> Iterator[Metric]:
        status = self._service.status()
        states = GaugeMetricFamily("kyvvu_load_state", "1 for the present state.", labels=["state"])
        for state in _LOAD_STATES:
            states.add_metric([state], state == status.load_state)
        yield states
        yield GaugeMetricFamily("kyvvu_policies", "Policies in force.", status.policy_count)

    def _refusals(self) -> Iterator[Metric]:
        service = self._service
        yield _counter(
            "kyvvu_limited_requests",
            "Requests that this process refused, since their key was over its share.",
            ["role"],
            {(role.value,): service.shares.refused[role.value] for role in Role},
        )
        yield CounterMetricFamily(
            "kyvvu_wrong_keys", "Wrong keys sent to this process.", service.wrong_keys.total
        )


def _label(name: str, named: set[str], most: int) -> str:
    """The first names get a label of their own, and the rest share one."""
    if len(named) < most:
        named.add(name)
    return name if name in named else OTHER


def _counter(
    name: str, meaning: str, labels: list[str], counts: Mapping[tuple[str, ...], int]
) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=labels)
    for values, count in counts.items():
        family.add_metric(values, count)
    return family
