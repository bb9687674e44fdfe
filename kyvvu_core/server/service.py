"""All that one server process holds, and the work that it does between requests."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

from kyvvu_core.engine import Program
from kyvvu_core.journal import Journal, Locations
from kyvvu_core.journal.reading import JournalReader
from kyvvu_core.journal.sql import SqlStore
from kyvvu_core.journal.stops import StoredStops
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.policies.source import PolicySource, PolicyStatus
from kyvvu_core.server.agents import Agents
from kyvvu_core.server.claims import FleetClaims
from kyvvu_core.server.decisions import Decisions
from kyvvu_core.server.inbox import Inbox
from kyvvu_core.server.keys import Keys
from kyvvu_core.server.outcomes import follow_approved_calls
from kyvvu_core.server.shares import Shares
from kyvvu_core.server.switch import Switch
from kyvvu_core.server.tables import open_database
from kyvvu_core.server.tally import Tally
from kyvvu_core.server.threads import ShortJobs
from kyvvu_core.server.webhook.jobs import Webhook
from kyvvu_core.server.webhook.sender import Receiver
from kyvvu_core.server.wrong_keys import WrongKeys
from kyvvu_core.vocabulary.behavior import repaired_text
from kyvvu_core.vocabulary.errors import KyvvuError
from kyvvu_core.vocabulary.step import Context

logger = logging.getLogger("kyvvu")


def _programs(policies: list[Policy]) -> list[Program]:
    """In `qa`, an agent of no risk class has every policy that is not another agent's."""
    agents = {repaired_text("agent_id", policy.entry.agent_id or "any") for policy in policies}
    return [Program(policies, Context(agent, "qa")) for agent in agents]


class Service:
    def __init__(
        self,
        source: PolicySource,
        locations: Locations,
        shares: Shares,
        full: bool,
        sync: bool,
        memory_key: object,
    ) -> None:
        self.source, self._locations = source, locations
        # Each sort of work has a connection of its own, so a slow page holds up no decision.
        self.keys = Keys(open_database(locations, sync))
        self.keys.keep_revoked()
        self.reader = JournalReader(open_database(locations))
        self.tally = Tally(open_database(locations))
        journal = Journal(locations, full, sync, memory_key)
        if with_memory := [each for each in _programs(source.policies or []) if each.has_memory]:
            journal.check_memory_key(any(each.needs_memory for each in with_memory))
        assert isinstance(journal.store, SqlStore)
        self.database = journal.store.database
        self.inbox = Inbox(self.database, open_database(locations))
        self.agents = Agents(self.database, source, journal)
        self.decisions = Decisions(self.database, self.agents, self.inbox)
        assert isinstance(journal.stops, StoredStops)
        self.switch = Switch(journal.stops)
        self.shown_stops = Switch(StoredStops(self.reader.database))  # It waits for no writer.
        self.claims = FleetClaims(journal.store.ledger, source)
        self.short_jobs = ShortJobs()
        self.shares, self.wrong_keys = shares, WrongKeys()
        self.webhook: Webhook | None = None
        self.stopping = threading.Event()

    def add_webhook(self, receiver: Receiver, public_url: str) -> None:
        self.webhook = Webhook(open_database(self._locations), receiver, public_url)
        self.tally.before_counting = self.webhook.watcher.read_records

    def status(self) -> PolicyStatus:
        return self.source.status(lambda policy: policy.entry.enabled)

    def start_background_jobs(self) -> None:
        webhook_jobs = self.webhook.jobs if self.webhook else ()
        for job in (self._reload, self._tidy, self._follow, self._count, *webhook_jobs):
            threading.Thread(target=self._repeat, args=(job,), daemon=True).start()

    def _repeat(self, job: Callable[[], float]) -> None:
        """Run `job` until the server stops. It returns the seconds until its next run."""
        pause, last_error = 0.0, None
        while not self.stopping.wait(pause):
            try:
                pause, last_error = job(), None
            except Exception as error:
                if str(error) != last_error:
                    logger.error("kyvvu: %s", error, exc_info=not isinstance(error, KyvvuError))
                pause, last_error = 1.0, str(error)

    def _reload(self) -> float:
        if self.source.reload():
            status = self.status()
            logger.warning("kyvvu: the manifests changed: %d policies", status.policy_count)
            if status.shadow_notice:
                logger.warning("kyvvu: %s", status.shadow_notice)
        return 0.1 if self.source.is_settling else 0.5

    def _tidy(self) -> float:
        self.inbox.tidy()
        self.decisions.record_unanswered()
        self.keys.keep_revoked()
        return 1.0

    def _follow(self) -> float:
        follow_approved_calls(self.reader.database)
        return 0.5

    def _count(self) -> float:
        if not self.tally.catch_up(0.1):
            return 0.02
        return 1.0 if self.webhook else 5.0  # A webhook hears of blocks as they are counted.
