"""Puts a webhook's parts together."""

from __future__ import annotations

from kyvvu_core.journal.database import Database
from kyvvu_core.server.webhook.events import Events
from kyvvu_core.server.webhook.queue import Queue
from kyvvu_core.server.webhook.sender import Receiver, Sender
from kyvvu_core.server.webhook.watcher import Watcher


class Webhook:
    def __init__(self, database: Database, receiver: Receiver, public_url: str) -> None:
        self.queue = Queue(database)
        self.watcher = Watcher(database, self.queue, Events(public_url))
        self.jobs = (self.watcher.look, Sender(receiver, self.queue).send_next, self.queue.tidy)
        """Each is to be repeated in a thread of its own, and gives the pause until its next run."""
