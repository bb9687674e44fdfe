"""A client's tie to its server. All waiting for the network is done by its two threads."""

from __future__ import annotations

import atexit
import logging
import math
import threading
import time
import weakref
from typing import TYPE_CHECKING

import kyvvu_core.forks as forks
from kyvvu_core.asking import ApprovalRequest, Decision
from kyvvu_core.behavior import repaired_text
from kyvvu_core.errors import KyvvuConfigError, KyvvuError
from kyvvu_core.journal import Journal, Locations
from kyvvu_core.policy_source import Fetched
from kyvvu_core.remote.connection import Connection
from kyvvu_core.remote.inbox import ask_in_inbox
from kyvvu_core.remote.outbox import Outbox
from kyvvu_core.remote.policies import PolicyFeed
from kyvvu_core.remote.shipping import Shipper
from kyvvu_core.values import JsonObject

if TYPE_CHECKING:
    from kyvvu_core.agent import Agent

logger = logging.getLogger("kyvvu")

FIRST_FETCH_SECONDS = 3.0
SEND_EVERY_SECONDS = 0.5
LONGEST_RETRY_SECONDS = 8.0
SWEEP_EVERY_SECONDS = 30.0
"""How often it looks for what other processes of the agent left unsent."""
EXIT_SECONDS = 2.0


class Link:
    _asked: int
    """Flushes asked for so far. `_served` says how many a finished round of sending covers."""
    _is_complete: bool
    _has_ended: bool

    def __init__(self, url: object, key: object) -> None:
        self._connection = Connection(url, key)
        self.feed = PolicyFeed(self._connection)
        self.stores_metadata = False
        self._registered: object = None
        self._is_stopping = False

    def greet(self, *names: str | None) -> None:
        """The one fetch that is waited for. It raises if the key is not that of these names."""
        self.feed.fetch(FIRST_FETCH_SECONDS)
        if self.feed.key_refused:
            raise KyvvuConfigError(f"The api_key was refused. {self.feed.latest.failure}")
        owner = self.feed.agent_key
        for name in filter(None, names):
            if owner and repaired_text("agent_id", str(name)) != repaired_text("agent_id", owner):
                raise KyvvuConfigError(f"The api_key is that of the agent {owner!r}, not {name!r}")

    def take_over(self, journal: Journal, locations: Locations) -> None:
        """From now on, the tasks that begin in `journal` travel."""
        journal.store = self._outbox = Outbox(journal, locations, self._connection.url)
        self._shipper = Shipper(self._connection, self._outbox)

    def start(self, agent: Agent, refresh_seconds: float) -> None:
        """The threads end when the agent is dropped."""
        self._agent, self._refresh_seconds = weakref.ref(agent), max(refresh_seconds, 0.05)
        self._agent_id = repaired_text("agent_id", self.feed.agent_key or "")
        self._start_threads()
        weakref.finalize(agent, self._stop).atexit = False
        _links.add(self)
        forks.watch(self)

    def served(self) -> Fetched:
        return self.feed.latest

    def inbox(self, request: ApprovalRequest) -> Decision:
        return ask_in_inbox(self._connection, request)

    def flush(self, timeout: float | None) -> bool:
        """Whether the server has all that the agent has recorded. With no timeout, one try."""
        deadline = time.monotonic() + (timeout or 0)
        while True:
            with self._progress:
                self._asked = asked = self._asked + 1
                self._wake.set()
                left = None if timeout is None else deadline - time.monotonic()
                if not self._progress.wait_for(lambda: self._served >= asked, left):  # noqa: B023
                    return False
                if self._failure is None:
                    return self._is_complete
            if (left := deadline - time.monotonic()) <= 0:
                return False
            time.sleep(min(left, 0.2))

    def _start_threads(self) -> None:
        self._progress, self._wake = threading.Condition(), threading.Event()
        self._asked = self._served = 0
        self._failure: str | None = None
        self._is_complete = self._is_sending = self._has_swept = self._has_ended = False
        for work in (self._keep_fetching, self._keep_sending):
            threading.Thread(target=work, name=f"kyvvu{work.__name__}", daemon=True).start()

    def _stop(self) -> None:
        # Only a flag: a finaliser can run inside any lock of any thread.
        self._is_stopping = True

    def _keep_fetching(self) -> None:
        while True:
            # With nothing to enforce every step is blocked, so it asks again soon.
            has_none = self.feed.latest.manifests is None and not self.feed.key_refused
            time.sleep(min(self._refresh_seconds, 1.0 if has_none else 86400))
            if self._is_stopping:
                return
            try:
                self._refresh()
            except Exception:
                if not self._is_stopping:
                    logger.exception("kyvvu: policies could not be refreshed")

    def _refresh(self) -> None:
        before = self.feed.latest
        self.feed.fetch(10.0)
        if self.feed.latest != before and (agent := self._agent()):
            # Compiled here, so that no step pays for it.
            agent.refresh(wait=True)

    def _keep_sending(self) -> None:
        pause, swept = SEND_EVERY_SECONDS, -math.inf
        while True:
            self._wake.wait(pause)
            self._wake.clear()
            asked, is_last, now = self._asked, self._is_stopping, time.monotonic()
            everything = asked > self._served or now - swept > SWEEP_EVERY_SECONDS
            self._is_sending, failure, is_complete = True, None, False
            try:
                is_complete = self._send(everything)
                pause, swept = SEND_EVERY_SECONDS, now if everything else swept
            except Exception as error:
                failure = str(error) if isinstance(error, KyvvuError) else repr(error)
                pause, swept = min(pause * 2, LONGEST_RETRY_SECONDS), -math.inf
                if self._failure is None:
                    logger.warning("kyvvu: records wait to be sent. %s", failure)
            with self._progress:
                self._served, self._failure, self._is_complete = asked, failure, is_complete
                self._is_sending, self._has_swept, self._has_ended = False, True, is_last
                self._progress.notify_all()
            if is_last:
                return self._connection.close()

    def _send(self, everything: bool) -> bool:
        registration, request = self._look_at_agent()
        is_complete = not self._agent_id or self._shipper.send(self._agent_id, everything)
        if request:
            self._connection.call("/register_agent", request)
            self._registered = registration
        return is_complete

    def _look_at_agent(self) -> tuple[object, JsonObject | None]:
        """Its registration, and the request that records it if the server has not had it."""
        if not (agent := self._agent()):
            return None, None
        registration, record, context = agent.registration, agent.record, agent.context
        self._agent_id = context.agent_id or self._agent_id
        if record is None or registration is self._registered:
            return None, None
        return registration, {
            "agent_data": record if self.stores_metadata else {**record, "metadata": None},
            "context": {
                "agent_id": context.agent_id,
                "environment": context.environment,
                "risk_classification": context.risk_classification,
                "agent_allowed_tools": sorted(context.tools),
            },
        }

    def _before_exit(self, deadline: float) -> None:
        has_work = self._outbox.changed or self._is_sending or self._failure
        if self._has_ended or (self._has_swept and not has_work and not self._look_at_agent()[1]):
            return
        is_down = self._failure is not None
        if not self.flush(max(deadline - time.monotonic(), 0) / (8 if is_down else 1)):
            logger.warning("kyvvu: not every record has reached %s", self._connection.url)

    def after_fork(self) -> None:
        if not self._is_stopping:
            self._connection.open()
            self._start_threads()


_links: weakref.WeakSet[Link] = weakref.WeakSet()


@atexit.register
def _before_exit() -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    for link in list(_links):
        link._before_exit(deadline)
