"""Sending the outbox. The server stores a record once, however often it is sent."""

from __future__ import annotations

import logging
from collections import deque
from contextlib import suppress

from kyvvu_core.journal import policy_sets
from kyvvu_core.journal.chain import BrokenChain
from kyvvu_core.remote.connection import Connection, Refused, Unreachable
from kyvvu_core.remote.outbox import Outbox, UnsentTask
from kyvvu_core.vocabulary.values import JsonObject, printable

logger = logging.getLogger("kyvvu")

BATCH_BYTES = 512 * 2**10
BATCH_TASKS = 200


class RecordsLost(Exception):
    """The server has counted fewer uploads than it confirmed, so the outbox has started over."""


class Shipper:
    def __init__(self, connection: Connection, outbox: Outbox) -> None:
        self._connection, self._outbox = connection, outbox
        self._refused: set[str] = set()
        self._named: set[str | None] = set()
        """The digests of the policy sets that records have named."""
        self._described: set[str | None] = {None}
        """Those of which the server has been told what they hold."""

    def send(self, agent_id: str, everything: bool) -> bool:
        """Send what waits now. False if some of it can never arrive. An outage raises."""
        waiting = self._outbox.waiting(agent_id, everything)
        queue = deque(task for task in waiting if not self._is_stuck(task))
        if everything and not queue:
            # Nothing waits, so a server that cannot say whether it lost any is no failure.
            with suppress(Unreachable, Refused):
                self._upload(agent_id, {}, seconds=3)
        while queue:
            arrived = self._deliver(agent_id, self._next_batch(agent_id, queue))
            unfinished = [
                task._replace(sent=sent) for task, sent in arrived.items() if sent < task.length
            ]
            queue.extendleft(reversed(unfinished))
        self._describe_policy_sets(agent_id)
        is_stuck = any(map(self._is_stuck, waiting))
        return not is_stuck and not self._outbox.left_behind

    def _describe_policy_sets(self, agent_id: str) -> None:
        for digest in filter(None, self._named - self._described):
            if found := policy_sets.find(self._outbox.database, agent_id, digest):
                with suppress(Refused):  # Only reports need it, so it holds up no record.
                    self._upload(agent_id, {}, policy_sets={digest: found.model_dump()})
                self._described.add(digest)

    def _is_stuck(self, task: UnsentTask) -> bool:
        return task.task_id in self._refused and task.pruned_length is None

    def _next_batch(self, agent_id: str, queue: deque[UnsentTask]) -> dict[UnsentTask, JsonObject]:
        batch: dict[UnsentTask, JsonObject] = {}
        room = BATCH_BYTES
        while queue and room > 0 and len(batch) < BATCH_TASKS:
            task = queue.popleft()
            if task.pruned_length is not None:
                if task.sent < task.pruned_length:
                    logger.warning("kyvvu: task %r was pruned before it was sent", task.task_id)
                self._outbox.mark(agent_id, {task: task.length})
                continue
            chain = self._outbox.chain(agent_id, task)
            start = end = chain.head_at(task.sent)
            records = []
            try:
                for end, entry, body in chain.entries(start):  # noqa: B007
                    self._named.add(entry.get("policy_set"))
                    records.append(body.decode())
                    if (room := room - len(body)) <= 0:
                        break
            except BrokenChain as error:
                self._give_up(task, str(error))
                continue
            if not records and start.length < task.length:
                continue  # It was pruned just now.
            batch[task] = {
                "task_id": task.task_id,
                "after": start.length,
                "records": records,
                "head": end.hash.hex(),
            }
        return batch

    def _deliver(self, agent_id: str, batch: dict[UnsentTask, JsonObject]) -> dict[UnsentTask, int]:
        """Upload a batch, and give how many records of each task the server now has."""
        try:
            return self._upload(agent_id, batch) if batch else {}
        except Refused as error:
            if error.status != 413:
                raise
            if len(batch) == 1:
                self._give_up(next(iter(batch)), str(error))
                return {}
            # One task's record is too large, and must not hold up the others.
            alone = (self._deliver(agent_id, {task: part}) for task, part in batch.items())
            return {task: sent for arrived in alone for task, sent in arrived.items()}

    def _upload(
        self,
        agent_id: str,
        batch: dict[UnsentTask, JsonObject],
        seconds: float = 30,
        **more: JsonObject,
    ) -> dict[UnsentTask, int]:
        sender, uploads = self._outbox.sender(agent_id)
        body = {"agent_id": agent_id, "sender": sender, "uploads": uploads, **more}
        answer = self._connection.call(
            "/records", {**body, "tasks": list(batch.values())}, seconds=seconds
        )
        if answer["uploads"] <= uploads:
            logger.warning(
                "kyvvu: %s has lost records, as after a restore from a backup. "
                "All that the local journal still holds are sent again.",
                self._connection.url,
            )
            self._outbox.start_over(agent_id)
            self._described = {None}
            raise RecordsLost
        arrived = {}
        for task, receipt in zip(batch, answer["tasks"], strict=True):
            if receipt["refused"]:
                self._give_up(task, receipt["refused"])
            else:
                arrived[task] = int(receipt["length"])
        self._outbox.mark(agent_id, arrived, answer["uploads"])
        return arrived

    def _give_up(self, task: UnsentTask, cause: str) -> None:
        self._refused.add(task.task_id)
        logger.error(
            "kyvvu: the records of task %r stay in the local journal. %s",
            task.task_id,
            printable(cause),
        )
