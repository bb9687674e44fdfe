"""Every agent that the server knows of, whether or not it has registered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kyvvu_core.journal.stops import Stop, Target
from kyvvu_core.policies.effects import effect_of, strongest
from kyvvu_core.server.agents import Registration, findings_of
from kyvvu_core.server.models import RegistrationFinding
from kyvvu_core.server.overview import Overview, Series
from kyvvu_core.server.service import Service


class Listed(NamedTuple):
    id: str
    stops: list[Stop]
    """Those of the whole agent."""
    last_day: Series | None
    registered_at: float | None = None
    registration: Registration | None = None
    findings: Sequence[RegistrationFinding] = ()
    """By the server's policies as they are now. The registration has the agent's own."""

    @property
    def action(self) -> str | None:
        if not self.registration:
            return None
        findings = (*self.findings, *self.registration.own_findings)
        return strongest(effect_of(each.severity, each.mode) for each in findings).action.value


def roster(service: Service, last_day: Overview) -> list[Listed]:
    """Those that are stopped or blocked come first."""
    database = service.reader.database
    registered = {
        agent_id: (at, registration, findings_of(verdict))
        for agent_id, at, registration, verdict in service.agents.listed(database)
    }
    counted = {each.name: each for each in last_day.agents}
    with_tasks = database.rows("SELECT DISTINCT agent_id FROM kyvvu_tally")
    with_keys = (key.agent_id for key in service.keys.all() if key.agent_id and not key.revoked)
    stops = [stop for stop in service.switch.stops.listed(None) if not stop.target.task_id]
    stopped = (stop.target.agent_id for stop in stops)
    agents = [
        Listed(
            id,
            [stop for stop in stops if stop.target == Target(id)],
            counted.get(id),
            *registered.get(id, ()),
        )
        for id in {*registered, *with_keys, *stopped, *(id for (id,) in with_tasks)}
    ]
    return sorted(agents, key=lambda each: (not each.stops, each.action != "block", each.id))
