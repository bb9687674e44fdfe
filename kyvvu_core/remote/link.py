"""Fetches a client's policies and sends its records, in threads, so that no step waits."""

from __future__ import annotations

import atexit
import logging
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any

from kyvvu_core.approvals.asking import ApprovalRequest, Decision
from kyvvu_core.journal import Journal, Locations
from kyvvu_core.journal.stops import Target
from kyvvu_core.policies.source import Fetched
from kyvvu_core.process import forks, greenlets
from kyvvu_core.remote.approver import ask_in_inbox
from kyvvu_core.remote.connection import Connection
from kyvvu_core.remote.ledger import FleetLedger
from kyvvu_core.remote.outbox import Outbox
from kyvvu_core.remote.policies import PolicyFeed
from kyvvu_core.remote.shipping import RecordsLost, Shipper
from kyvvu_core.remote.stops import StopSender
from kyvvu_core.tasks.agent import Agent, registration_findings
from kyvvu_core.vocabulary.behavior import repaired_text
from kyvvu_core.vocabulary.errors import KyvvuConfigError, KyvvuError
from kyvvu_core.vocabulary.values import JsonObject

logger = logging.getLogger("kyvvu")

FIRST_FETCH_SECONDS = 3.0
SEND_EVERY_SECONDS = 0.5
LONGEST_RETRY_SECONDS = 8.0
SWEEP_EVERY_SECONDS = 30.0
"""How often it looks for what other processes of the agent left unsent, or the server lost."""
EXIT_SECONDS = 2.0


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"kyvvu-{work.__name__}", daemon=True)
    thread.start()
    return thread


def _new_queue() -> SimpleQueue[Any]:
    """The class is looked up each time, since gevent may have replaced it."""
    return queue.SimpleQueue()


class Link:
    _flushes: SimpleQueue[SimpleQueue[bool | None]]
    """Each is told whether the server has everything, or None if sending failed."""
    _is_idle: bool
    """Nothing is being sent, and the last try succeeded."""
    _is_down: bool

    def __init__(self, url: object, key: object) -> None:
        self._connection = Connection(url, key)
        self.feed = PolicyFeed(self._connection)
        self.stores_metadata = False
        self._registered: JsonObject | None = None
        self._is_stopping = False

    def fetch_first(self, *names: str | None) -> None:
        """Wait briefly for the first policies. Raises if the key is refused, or another agent's."""
        # In a thread, since no time-out of httpx covers the name's lookup or the whole request.
        self._first_fetch = _start_thread(self.feed.fetch)
        self._first_fetch.join(FIRST_FETCH_SECONDS)
        self._applied = self.feed.latest
        if self.feed.key_refused:
            raise KyvvuConfigError(f"The api_key was refused. {self.feed.latest.failure}")
        owner = self.feed.agent_key
        for name in filter(None, names):
            if owner and repaired_text("agent_id", str(name)) != repaired_text("agent_id", owner):
                raise KyvvuConfigError(f"The api_key is that of the agent {owner!r}, not {name!r}")

    def attach_outbox(self, journal: Journal, locations: Locations) -> None:
        """From now on, the tasks that begin in `journal` are sent to the server, and the server
        has a say in its limits and stops."""
        journal.store = self._outbox = Outbox(journal, locations, self._connection.url)
        self._shipper = Shipper(self._connection, self._outbox)
        journal.fleet_ledger = self._ledger = FleetLedger(self._connection, self._outbox.database)
        stops, feed = journal.stops, self.feed
        stops.may_apply, stops.server, stops.served = True, self._connection.url, lambda: feed.stops
        self._stop_sender = StopSender(self._connection, stops)

    def start(self, agent: Agent, refresh_seconds: float) -> None:
        """Start the threads. They end when the agent is dropped."""
        self._agent, self._refresh_seconds = weakref.ref(agent), max(refresh_seconds, 0.05)
        self._agent_id = repaired_text("agent_id", self.feed.agent_key or "")
        self._start_threads()
        weakref.finalize(agent, self._stop).atexit = False
        _links.add(self)
        forks.watch(self)
        greenlets.watch(self)

    def latest_policies(self) -> Fetched:
        return self.feed.latest

    def inbox(self, request: ApprovalRequest) -> Decision:
        """The approver that `approver="inbox"` stands for."""
        # So that the task is on the server's pages, even if this process dies while it waits.
        self.flush(1.0)
        return ask_in_inbox(self._connection, request)

    def resume(self, target: Target, reason: str | None, approvers_key: str) -> bool:
        """Have the server lift a stop, and learn of that at once. False if there was none."""
        self.flush(None)  # So that the server has any stop that was made here.
        order = {"agent_id": target.agent_id, "task_id": target.task_id, "reason": reason}
        with closing(Connection(self._connection.url, approvers_key)) as connection:
            lifted = connection.call("/resume", order)["lifted"]
        self.feed.fetch()
        return bool(lifted)

    def flush(self, timeout: float | None) -> bool:
        """Whether the server has all that the agent has recorded. With no timeout, one try."""
        deadline, outcome = time.monotonic() + (timeout or 0), _new_queue()
        with suppress(Empty):
            while True:
                self._flushes.put(outcome)
                left = max(deadline - time.monotonic(), 0)
                is_complete = outcome.get(timeout=None if timeout is None else left)
                if is_complete is not None or time.monotonic() + 0.2 > deadline:
                    return bool(is_complete)
                time.sleep(0.2)
        return False

    def after_fork(self) -> None:
        if not self._is_stopping:
            self._connection.open()
            self._start_threads()

    def before_patch(self) -> None:
        self._is_pausing = True
        self._stops.put(None)
        self._flushes.put(_new_queue())
        self._sender.join()
        self._fetcher.join()

    after_patch = after_fork

    def _start_threads(self) -> None:
        self._flushes, self._is_idle, self._is_down = _new_queue(), False, False
        self._stops, self._is_pausing = _new_queue(), False
        self._sender = _start_thread(self._keep_sending)
        self._fetcher = _start_thread(self._keep_fetching)

    def _stop(self) -> None:
        # A finaliser can run inside any lock of any thread, and a SimpleQueue is safe there.
        self._is_stopping = True
        self._stops.put(None)

    def _keep_fetching(self) -> None:
        self._first_fetch.join()
        while not (self._is_stopping or self._is_pausing):
            self._apply_policies()
            # With nothing to enforce every step is blocked, so it asks again soon.
            has_none = self.feed.latest.manifests is None and not self.feed.key_refused
            try:
                self._stops.get(timeout=min(self._refresh_seconds, 1.0 if has_none else 86400))
            except Empty:
                self.feed.fetch()

    def _apply_policies(self) -> None:
        """Compile new policies in this thread, so that no step pays for it."""
        if self.feed.latest != self._applied and (agent := self._agent()):
            self._applied = self.feed.latest
            try:
                agent.refresh(wait=True)
            except Exception:
                logger.exception("kyvvu: policies could not be refreshed")

    def _keep_sending(self) -> None:
        pause, next_sweep, is_last = SEND_EVERY_SECONDS, -math.inf, False
        while not is_last:
            flushes: list[SimpleQueue[bool | None]] = []
            with suppress(Empty):
                while True:
                    flushes.append(self._flushes.get(timeout=0 if flushes else pause))
            if self._is_pausing:
                return
            self._is_idle, is_last, now = False, self._is_stopping, time.monotonic()
            everything = bool(flushes) or self._is_down or now > next_sweep
            try:
                outcome: bool | None = self._send(everything)
                pause = SEND_EVERY_SECONDS
            except Exception as error:
                outcome, pause = None, min(pause * 2, LONGEST_RETRY_SECONDS)
                if not self._is_down:
                    cause = error if isinstance(error, KyvvuError) else repr(error)
                    logger.warning("kyvvu: records wait to be sent. %s", cause)
            if everything:
                next_sweep = now + SWEEP_EVERY_SECONDS
            self._is_idle, self._is_down = outcome is not None, outcome is None
            for flush in flushes:
                flush.put(outcome)
        self._connection.close()

    def _send(self, everything: bool) -> bool:
        registration = self._registration()
        try:
            is_complete = not self._agent_id or self._shipper.send(self._agent_id, everything)
        except RecordsLost:
            self._registered = None
            return self._send(True)
        if self._agent_id:
            self._ledger.send_owed(self._agent_id, everything)
            self._stop_sender.send(self._agent_id)
        if registration:
            self._connection.call("/register_agent", registration)
            self._registered = registration
        return is_complete

    def _registration(self) -> JsonObject | None:
        """The request that records the agent's registration, if the server has not had it."""
        if not (agent := self._agent()):
            return None
        record, context = agent.record, agent.context
        self._agent_id = context.agent_id or self._agent_id
        if record is None:
            return None
        request: JsonObject = {
            "agent_data": record if self.stores_metadata else {**record, "metadata": None},
            "context": {
                "agent_id": context.agent_id,
                "environment": context.environment,
                "risk_classification": context.risk_classification,
                "agent_allowed_tools": sorted(context.tools),
            },
        }
        if agent.registration and (findings := registration_findings(agent.registration)):
            request["findings"] = findings
        return None if request == self._registered else request

    def _before_exit(self, deadline: float) -> None:
        has_work = self._outbox.changed or not self._is_idle or self._registration()
        seconds = max(deadline - time.monotonic(), 0) / (8 if self._is_down else 1)
        if has_work and self._sender.is_alive() and not self.flush(seconds):
            logger.warning("kyvvu: not every record has reached %s", self._connection.url)


_links: weakref.WeakSet[Link] = weakref.WeakSet()


@atexit.register
def _before_exit() -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    for link in list(_links):
        link._before_exit(deadline)
