"""How a journal knows a conversation: by digests, since its id may be personal data.

A key is what an integration gives a turn, such as `langgraph:support-7`. The part after the
first colon is the conversation's own id, which is the one that its user knows.
"""

from __future__ import annotations

from collections.abc import Iterator
from hashlib import sha256

import orjson

from kyvvu_core.journal.database import Database

LINK = "thread-link:"
"""Begins the id of a task that has a conversation's key, and names the task with its history."""
_FIRST_RECORDS = """SELECT number, task_id, body FROM kyvvu_tasks
    JOIN kyvvu_records ON task = number AND position = 1
    WHERE agent_id = ? AND number < ? ORDER BY number DESC"""


def key_digest(key: str) -> str:
    return sha256(key.encode(errors="surrogatepass")).hexdigest()


def own_id(key: str) -> str:
    return key.partition(":")[2] or key


def holder_id(task_id: str) -> str:
    """The id of the task that has the history: for a link, the one that it names."""
    return task_id.split(":", 2)[-1] if task_id.startswith(LINK) else task_id


def tasks_of_conversation(
    database: Database, agent_id: str, name: str
) -> Iterator[tuple[str, str]]:
    """Its tasks, newest first, each with the digest of its key. `name` is a key or an own id."""
    digest = key_digest(name)
    for _, task_id, body in database.stream(_FIRST_RECORDS, agent_id, after=2**63 - 1):
        if digest.encode() in body:
            first = orjson.loads(body)
            if digest in (first.get("key"), first.get("own_id")):
                yield holder_id(task_id), first.get("key")
