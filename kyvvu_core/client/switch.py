"""The client's calls that stop and resume its agent, or one task."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from kyvvu_core.integration.client_base import ClientBase
from kyvvu_core.journal.conversations import holder_id, key_digest, own_id
from kyvvu_core.journal.operator import Act
from kyvvu_core.journal.stops import StoredStops, Target
from kyvvu_core.vocabulary.behavior import checked_text
from kyvvu_core.vocabulary.errors import KyvvuConfigError, KyvvuError

if TYPE_CHECKING:
    from kyvvu_core.remote.link import Link

_SEND_SECONDS = 2.0


class StopSwitch(ClientBase):
    _link: Link | None

    def stop(
        self, task_id: str | None = None, *, reason: str | None = None, by: str | None = None
    ) -> None:
        """Block every later step of the agent or, given its id or its conversation's, of one task.

        `by` goes on record with the reason, and is by default the user of this process.
        """
        target = self._target(task_id)
        if target is None and self._link is None:
            raise Target(self.agent.id, task_id).not_found()
        # Another machine of the fleet may have that task.
        self.agent.journal.stops.stop(target or Target(self.agent.id, task_id), Act.now(by, reason))
        if self._link:
            self._link.flush(_SEND_SECONDS)

    def resume(
        self,
        task_id: str | None = None,
        *,
        reason: str | None = None,
        by: str | None = None,
        api_key: str | None = None,
    ) -> bool:
        """Lift the stop of the agent, or that of one task. False if it had none.

        With an `api_url` it takes an approver's `api_key`, whose name goes on record.
        """
        as_named, was_stopped = Target(self.agent.id, task_id), False
        target = self._target(task_id) or as_named
        if self._link:
            if api_key is None:
                raise KyvvuConfigError("An agent cannot resume itself: pass an approver's api_key")
            was_stopped = self._link.resume(as_named, reason, api_key)
        lifted = self.agent.journal.stops.resume(Act.now(by, reason), target, as_named)
        return was_stopped or bool(lifted)

    def _why_stopped(self) -> str | None:
        """None unless the whole agent is known to be stopped."""
        with suppress(KyvvuError):  # It has no id yet, or its journal cannot be read.
            if stop := self.agent.journal.stops.stopping(self.agent.id, "", None):
                return stop.refusal.details
        return None

    def _target(self, name: str | None) -> Target | None:
        agent_id, stops = self.agent.id, self.agent.journal.stops
        if name is None:
            return Target(agent_id)
        checked_text("task", name)
        if isinstance(stops, StoredStops):
            return stops.find(agent_id, name)
        for task in reversed(list(self.agent.tasks.by_id.values())):
            if name in (task.id, task.key, task.key and own_id(task.key)):
                return Target(agent_id, holder_id(task.id), task.key and key_digest(task.key))
        return None
