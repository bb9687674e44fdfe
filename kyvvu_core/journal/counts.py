"""An operator's view of a ledger: what is used, and freeing one count."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from kyvvu_core.expressions.limits import per_text, window_text
from kyvvu_core.expressions.values import Failure
from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.journal.operator import Act
from kyvvu_core.journal.record import timestamp
from kyvvu_core.journal.sql_ledger import Count, SqlLedger
from kyvvu_core.vocabulary.errors import KyvvuValidationError
from kyvvu_core.vocabulary.values import JsonObject

_YEAR_9000 = 221_845_392_000
_ALL_AGENTS = "all-agents"
"""Whose record it is when a count of `scope: all` is reset."""


class CountFilter(NamedTuple):
    agent_id: str | None = None
    """Its own counts, and those that all agents share."""
    policy: str | None = None
    key: str | None = None
    """A value of `per`, as a person types it: text, or JSON."""
    task_id: str | None = None
    """The task that made the last claim."""
    id: str | None = None
    """The beginning of an id."""

    def spellings(self) -> list[str | None]:
        """Of the key: `7` may mean the text or the number."""
        if self.key is None:
            return [None]
        found: list[str | None] = [per_text(self.key)]
        with suppress(ValueError, RecursionError, Failure):
            found.append(per_text(json.loads(self.key)))
        return found

    def wants(self, count: str, agent_id: str, last_task_id: str) -> bool:
        is_agents = not agent_id or self.agent_id in (None, agent_id)
        is_tasks = self.task_id in (None, last_task_id)
        return is_agents and is_tasks and count.startswith(self.id or "")


def listed_counts(database: Database, wanted: CountFilter) -> Iterator[JsonObject]:
    """The counts that have something used."""
    ledger, now = SqlLedger(database), time.time()
    for key in wanted.spellings():
        yield from map(_as_json, ledger.counts(now, wanted.policy, key, wanted.wants))


def reset_count(database: Database, wanted: CountFilter, act: Act) -> JsonObject:
    """Free the one count that is meant, on record. Gives it as it was."""
    if not (wanted.id or wanted.policy):
        raise KyvvuValidationError("Name the count by its id, or by its policy")
    found = list(islice(listed_counts(database, wanted), 2))
    if len(found) != 1:
        cause = "More than one count matches" if found else "No count with anything used matches"
        raise KyvvuValidationError(f"{cause}, so none was reset. `kyvvu limits` shows their ids")
    [count] = found
    agent_id = count["agent_id"] or _ALL_AGENTS
    entry = act.entry("reset_limit", policy=count["policy"], count=count["id"], used=count["used"])

    def free(execute: Execute) -> None:
        if not act.is_stored(execute, agent_id):
            SqlLedger(database).free(count["id"], execute)
            act.store(database, execute, agent_id, entry)

    database.run(free, atomic=True)
    return count


def _as_json(count: Count) -> JsonObject:
    terms = count.terms
    return {
        "id": count.id,
        "policy": terms.policy,
        "manifest": terms.manifest,
        "scope": terms.scope,
        "agent_id": count.agent_id or None,
        "used": f"{count.used:f}",
        "max": f"{terms.max:f}",
        "window": window_text(terms.window) if terms.window else None,
        "frees_at": count.frees_at and timestamp(min(count.frees_at, _YEAR_9000)),
        "last_claim_at": timestamp(count.last_at),
        "last_task_id": count.last_task_id,
    }
