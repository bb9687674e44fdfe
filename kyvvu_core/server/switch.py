"""The stop switch, as REST and the pages work it."""

from __future__ import annotations

from contextlib import suppress

from kyvvu_core.journal.operator import Act
from kyvvu_core.journal.stops import Stop, StoredStops, Target
from kyvvu_core.server import models
from kyvvu_core.server.keys import Key
from kyvvu_core.vocabulary.errors import TaskClosedError


class Switch:
    def __init__(self, stops: StoredStops) -> None:
        self.stops = stops

    def stop(self, order: models.StopOrder, key: Key) -> models.Stopped:
        """A task that is not found is stopped by its name, as its records may be on their way."""
        found = self.stops.find(order.agent_id, order.task_id)
        target = found or Target(order.agent_id, order.task_id)
        stop = self.stops.stop(target, Act.now(key.name, order.reason))
        is_known = found is not None and self.stops.has_seen(order.agent_id)
        return models.Stopped(**stop.as_json(), is_known=is_known)

    def resume(self, order: models.StopOrder, key: Key) -> models.Resumed:
        for stop in self.stops.look(order.agent_id).stops:
            # A client that shares this journal has yet to send it, which would put it back.
            if stop.server:
                self.stops.stop(stop.target, stop.act)
        lifted = self.stops.resume_named(
            order.agent_id, order.task_id, Act.now(key.name, order.reason)
        )
        return models.Resumed(lifted=_listed(lifted), stops=self.listed(order.agent_id).stops)

    def take(self, sent: models.Stop, key: Key) -> bool:
        """Store a stop that a Python client has made, once. Says whether it is still in force."""
        target = Target(sent.agent_id, sent.task_id, sent.conversation)
        # The name is the client's own word, so the record also says whose key sent it.
        act = Act.now(f"{sent.by} (sent by {key.name})", sent.reason)._replace(id=sent.id)
        with suppress(TaskClosedError):
            found = None if sent.conversation else self.stops.find(sent.agent_id, sent.task_id)
            self.stops.stop(found or target, act)
        return any(stop.act.id == sent.id for stop in self.stops.look(sent.agent_id).stops)

    def of_task(self, agent_id: str, task_id: str) -> list[Stop]:
        """Those that hold for a task: its own, and its agent's."""
        in_force = self.stops.look(agent_id)
        with suppress(TaskClosedError):
            if in_force.stops and (task := self.stops.find(agent_id, task_id)):
                return in_force.on(task, Target(agent_id))
        return []

    def listed(self, agent_id: str | None) -> models.Stops:
        return models.Stops(stops=_listed(self.stops.listed(agent_id)))


def _listed(stops: list[Stop]) -> list[models.Stop]:
    return [models.Stop(**stop.as_json()) for stop in stops]
