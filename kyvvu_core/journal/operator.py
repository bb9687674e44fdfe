"""The record of what an operator did: a stop, a resume, or the reset of a count.

Each act is a task of its own, with one record. So it is verified, exported and pruned like any
other, and a server never writes into a task whose chain a client is still adding to.
"""

from __future__ import annotations

import getpass
import time
from collections.abc import Iterable
from typing import NamedTuple
from uuid import uuid4

import orjson

from kyvvu_core.journal.chain import Chain
from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.journal.record import log_record
from kyvvu_core.journal.sinks import Sink
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.values import JsonObject, shorten

ACT_PREFIX = "operator:"
_LONGEST_TEXT = 500


class Act(NamedTuple):
    """Who did something to an agent, when and why."""

    id: str
    at: float
    by: str
    reason: str

    @classmethod
    def now(cls, by: str | None = None, reason: str | None = None) -> Act:
        """With nobody named, it is by the user that this process runs as."""
        return cls(uuid4().hex, time.time(), _storable(by or _login()), _storable(reason or ""))

    @property
    def task_id(self) -> str:
        return ACT_PREFIX + self.id

    def entry(self, name: str, **about: object) -> JsonObject:
        said = {"by": self.by, "reason": self.reason, **about}
        return {
            "seq": 1,
            "at": self.at,
            "kind": "task.end",
            "verb": None,
            "name": name,
            "properties": {"operator": {key: value for key, value in said.items() if value}},
            "policy_set": None,
            "outcome": {},
        }

    def publish(self, sinks: Iterable[Sink], agent_id: str, entry: JsonObject) -> None:
        for sink in sinks:
            sink.add(log_record(agent_id, self.task_id, entry))
            sink.drain()

    def is_stored(self, execute: Execute, agent_id: str) -> bool:
        found = "SELECT 1 FROM kyvvu_tasks WHERE agent_id = ? AND task_id = ?"
        return bool(list(execute(found, (agent_id, self.task_id))))

    def store(self, database: Database, execute: Execute, agent_id: str, entry: JsonObject) -> None:
        """Part of the transaction that carries the act out."""
        chain = Chain(database, agent_id, self.task_id, None)
        chain.append(chain.origin, entry, orjson.dumps(entry), execute)


def _storable(text: str) -> str:
    """PostgreSQL holds no NUL, and neither database a lone surrogate."""
    return shorten(captured(str(text)).replace("\0", ""), _LONGEST_TEXT)


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError, ImportError):  # A container's user may have no name.
        return "unknown"
