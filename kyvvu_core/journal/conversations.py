"""How a journal knows a conversation: by digests, since its id may be personal data.

A key is what an integration gives a turn, such as `langgraph:support-7`. The part after the
first colon is the conversation's own id, which is the one that its user knows.
"""

from __future__ import annotations

from collections.abc import Iterator
from hashlib import sha256
from typing import NamedTuple

import orjson

from kyvvu_core.journal.database import Database
from kyvvu_core.vocabulary.values import JsonObject, nested_values

LINK = "thread-link:"
"""Begins the id of a task that has a conversation's key, and names the task with its history."""
_FIRST_RECORDS = """SELECT number, agent_id, task_id, body FROM kyvvu_tasks
    JOIN kyvvu_records ON task = number AND position = 1
    WHERE {whose} number < ? ORDER BY number DESC"""


class ConversationTask(NamedTuple):
    task_id: str
    key_digest: str
    agent_id: str


def key_digest(key: str) -> str:
    return sha256(key.encode(errors="surrogatepass")).hexdigest()


def own_id(key: str) -> str:
    return key.partition(":")[2] or key


def holder_id(task_id: str) -> str:
    """The id of the task that has the history: for a link, the one that it names."""
    return task_id.split(":", 2)[-1] if task_id.startswith(LINK) else task_id


def tasks_of_conversation(
    database: Database, agent_id: str | None, name: str
) -> Iterator[ConversationTask]:
    """Its tasks, newest first. `name` is a key or an own id."""
    digest, whose = key_digest(name), [] if agent_id is None else [agent_id]
    query = _FIRST_RECORDS.format(whose="agent_id = ? AND" * len(whose))
    for _, agent, task_id, body in database.stream(query, *whose, after=2**63 - 1):
        if digest.encode() in body:
            first = orjson.loads(body)
            if digest in (first.get("key"), first.get("own_id")):
                yield ConversationTask(holder_id(task_id), first.get("key"), agent)


def id_on_record(first: JsonObject) -> str | None:
    """A conversation's own id, if its integration put that among the `task.start` properties."""
    values = nested_values(first["properties"]) if "own_id" in first else ()
    texts = (str(each) for each in values if isinstance(each, (str, int)))
    return next((each for each in texts if key_digest(each) == first["own_id"]), None)
