"""The pages about the whole fleet: the overview, agents, policies and limits."""

from __future__ import annotations

from decimal import Decimal
from itertools import groupby, islice
from typing import Literal

from fastapi import Request, Response

from kyvvu_core.journal.counts import CountFilter, listed_counts
from kyvvu_core.server import search
from kyvvu_core.server.access import service_of
from kyvvu_core.server.overview import PERIODS, overview
from kyvvu_core.server.pages import Name, full_page, people_router
from kyvvu_core.server.roster import roster
from kyvvu_core.server.service import Service
from kyvvu_core.vocabulary.values import JsonObject

COUNTS_A_PAGE = 200
LATEST_ACTS = 5

router = people_router()


@router.get("/")
def overview_page(
    request: Request, period: Literal["24h", "7d", "30d"] = "24h", agent: Name = ""
) -> Response:
    service = service_of(request)
    is_counted = service.tally.refresh()
    return full_page(
        request,
        "overview",
        figures=overview(service.reader.database, period, agent),
        is_counted=is_counted,
        is_empty=not service.reader.database.rows("SELECT 1 FROM kyvvu_tally LIMIT 1"),
        period=period,
        periods=PERIODS,
        agent=agent,
    )


@router.get("/agents")
def agents_page(request: Request) -> Response:
    service = service_of(request)
    service.tally.refresh()
    last_day = overview(service.reader.database, "24h", None)
    agents = roster(service, last_day)
    return full_page(
        request,
        "agents",
        agents=agents,
        since={"from": last_day.starts[0]},
        agent_ids=sorted(agent.id for agent in agents),
        acts=search.acts(service.reader.database, LATEST_ACTS),
    )


@router.get("/in-force")
def policies_page(request: Request) -> Response:
    service = service_of(request)
    service.tally.refresh()
    policies, week = service.source.policies or (), overview(service.reader.database, "7d", None)
    return full_page(
        request,
        "policies",
        manifests=[
            (name, list(each)) for name, each in groupby(policies, lambda p: p.manifest_name)
        ],
        limits=_limit_names(service),
        week=week,
    )


@router.get("/in-use")
def limits_page(request: Request, agent: Name = "", policy: Name = "", per: Name = "") -> Response:
    service = service_of(request)
    wanted = CountFilter(agent.strip() or None, policy.strip() or None, per or None)
    counts = list(islice(listed_counts(service.reader.database, wanted), COUNTS_A_PAGE + 1))
    shares = [(_share_used(count), count) for count in counts[:COUNTS_A_PAGE]]
    return full_page(
        request,
        "limits",
        counts=sorted(shares, key=lambda each: (-each[0], each[1]["policy"])),
        has_more=len(counts) > COUNTS_A_PAGE,
        filters={"agent": agent, "policy": policy, "per": per},
        limits=_limit_names(service),
        agents=service.keys.agent_ids(),
    )


def _share_used(count: JsonObject) -> float:
    used, most = Decimal(count["used"]), Decimal(count["max"])
    return 1.0 if used >= most else float(used / most)


def _limit_names(service: Service) -> list[str]:
    return [policy.name for policy in service.source.policies or () if policy.limit is not None]
