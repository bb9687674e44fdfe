"""Sends a server the stops that its client has made, and learns when they were lifted."""

from __future__ import annotations

from kyvvu_core.journal.stops import Stops
from kyvvu_core.remote.connection import Connection


class StopSender:
    """A stop stays in the client's journal until the server says that it is over. So it holds
    through an outage and a restart, and is sent by whoever next runs as that agent."""

    def __init__(self, connection: Connection, stops: Stops) -> None:
        self._connection, self._stops = connection, stops
        self._confirmed: set[tuple[str, str]] = set()
        """The ids that the server called in force, each with the version of its stops by then."""

    def send(self, agent_id: str) -> None:
        served = self._stops.served()
        known = {stop.act.id for stop in served.stops}
        self._confirmed = {each for each in self._confirmed if each[1] == served.version}
        for stop in self._stops.in_force(agent_id).stops:
            asked = (stop.act.id, served.version)
            if stop.server != self._connection.url or stop.act.id in known:
                continue
            if asked in self._confirmed:
                continue
            if self._connection.call("/stops", stop.as_json())["in_force"]:
                self._confirmed.add(asked)
            else:
                self._stops.change(agent_id, removed=[stop])
