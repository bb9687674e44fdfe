"""Reading a stored journal: its tasks, and each task's steps. Everything streams."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import orjson

from kyvvu_core.journal.chain import BrokenChain, Chain, closing_kind
from kyvvu_core.journal.conversations import id_on_record, tasks_of_conversation
from kyvvu_core.journal.database import Database
from kyvvu_core.journal.entry import policies_named, restored
from kyvvu_core.journal.handle import StepHandle
from kyvvu_core.journal.record import log_records, timestamp
from kyvvu_core.journal.store import Events
from kyvvu_core.vocabulary.errors import KyvvuConfigError
from kyvvu_core.vocabulary.values import JsonObject

_FINDINGS = "FROM kyvvu_records WHERE task = t.number AND action IS NOT NULL"
"""The records with a violation. Their `action` is `allow` if all are in shadow mode."""
_TASKS = f"""SELECT t.number, t.agent_id, t.task_id, t.open_key, t.started, t.ended_by,
        coalesce(r.at, t.started), coalesce(r.steps, 0),
        (SELECT count(*) {_FINDINGS} AND action = 'warn'),
        (SELECT count(*) {_FINDINGS} AND action = 'block'),
        coalesce(r.position, t.pruned_length, 0), coalesce(r.hash, t.pruned_head),
        t.pruned_head IS NOT NULL
    FROM kyvvu_tasks t LEFT JOIN kyvvu_records r ON r.task = t.number
        AND r.position = (SELECT max(position) FROM kyvvu_records WHERE task = t.number)"""
_BEGINS_WITH = "substr(body, 1, CAST(? AS INTEGER)) = ?"
_HAS_USER = f"""EXISTS (SELECT 1 FROM kyvvu_records
    WHERE task = t.number AND ({_BEGINS_WITH} OR {_BEGINS_WITH}))"""
_VERDICTS = {
    "allow": f"NOT EXISTS (SELECT 1 {_FINDINGS} AND action <> 'allow')",
    "warn": f"EXISTS (SELECT 1 {_FINDINGS} AND action = 'warn')",
    "block": f"EXISTS (SELECT 1 {_FINDINGS} AND action = 'block')",
}


class StoredTask(NamedTuple):
    number: int
    agent_id: str
    task_id: str
    open_key: str | None
    started: float
    ended_by: str | None
    last_at: float
    steps: int
    warned: int
    blocked: int
    length: int
    head: bytes | None
    pruned: bool

    def checked(self) -> StoredTask:
        """Raises if a column has the wrong type, which SQLite allows."""
        times = (self.started, self.last_at)
        if not (
            all(isinstance(at, float) and 0 <= at < 2.5e11 for at in times)
            and isinstance(self.steps, int)
            and isinstance(self.length, int)
            and isinstance(self.head, (bytes, type(None)))
            and isinstance(self.agent_id, str)
            and isinstance(self.task_id, str)
        ):
            raise BrokenChain(self.task_id, self.length, "or its task's row has a damaged column")
        return self

    @property
    def state(self) -> str:
        ended = {None: "open", "task.end": "ended", "task.error": "failed"}
        return "pruned" if self.pruned else ended.get(self.ended_by, "ended")

    def as_json(self) -> JsonObject:
        return {
            "task_id": self.task_id,
            "agent_id": self.agent_id,
            "state": self.state,
            "started": timestamp(self.started),
            "last_record": timestamp(self.last_at),
            "steps": self.steps,
            "warned": self.warned,
            "blocked": self.blocked,
        }


class TaskFilter(NamedTuple):
    agent_id: str | None = None
    verdict: str | None = None
    """`warn` or `block`: has such a step. `allow`: has neither."""
    since: float | None = None
    until: float | None = None
    task_id: str | None = None
    with_pruned: bool = False
    user_id: str | None = None
    """Has a step for this user."""
    policy: str | None = None
    """Violated the policy of this name, in shadow mode too, or had a person asked about it."""

    def sql(self, database: Database) -> tuple[str, list[Any]]:
        tests = {
            "t.agent_id = ?": self.agent_id,
            "t.task_id = ?": self.task_id,
            "r.at >= ?": self.since,
            "t.started <= ?": self.until,
        }
        given = {test: value for test, value in tests.items() if value is not None}
        fixed = [_VERDICTS[self.verdict]] if self.verdict else []
        fixed += [] if self.with_pruned else ["t.pruned_head IS NULL"]
        values: list[Any] = list(given.values())
        if self.user_id is not None:
            fixed.append(_HAS_USER)
            # An id may have been text or an integer.
            text = self.user_id.encode(errors="replace")
            for written in (orjson.dumps(text.decode()), text):
                start = b'{"user":{"id":%b},' % written
                values += [len(start), start]
        if self.policy is not None:
            # This only narrows the search, since a payload may hold the same text.
            mentions = f"task = t.number AND {database.body_contains}"
            fixed.append(f"EXISTS (SELECT 1 FROM kyvvu_records WHERE {mentions})")
            values.append(orjson.dumps(self.policy.encode(errors="replace").decode()))
        return "".join(f"{test} AND " for test in [*given, *fixed]), values


class JournalReader:
    def __init__(self, database: Database) -> None:
        self.database = database

    def tasks(
        self,
        wanted: TaskFilter | None = None,
        *,
        newest_first: bool = False,
        after: int | None = None,
    ) -> Iterator[StoredTask]:
        """`after` is the `number` of the last task of the page before."""
        wanted = wanted or TaskFilter()
        tests, values = wanted.sql(self.database)
        beyond, order, first = ("<", "DESC", 2**63 - 1) if newest_first else (">", "", -(2**63))
        sql = f"{_TASKS} WHERE {tests} t.number {beyond} ? ORDER BY t.number {order}"
        for row in self.database.stream(sql, *values, after=first if after is None else after):
            task = StoredTask._make(row).checked()
            if wanted.policy is None or any(
                wanted.policy in policies_named(entry) for entry in self.entries(task)
            ):
                yield task

    def task(self, task_id: str, agent_id: str | None = None) -> StoredTask:
        found = list(self.tasks(TaskFilter(agent_id, task_id=task_id, with_pruned=True)))
        if not found:
            raise KyvvuConfigError(f"The journal at {self.database.shown} has no task {task_id!r}")
        if len(found) > 1:
            agents = ", ".join(task.agent_id for task in found)
            raise KyvvuConfigError(f"Several agents have a task {task_id!r}; name one of: {agents}")
        return found[0]

    def tasks_named(self, name: str, wanted: TaskFilter) -> list[StoredTask]:
        """Those with this id, or else those of the conversation with this id. Newest first."""
        if found := list(self.tasks(wanted._replace(task_id=name), newest_first=True)):
            return found
        parts = tasks_of_conversation(self.database, wanted.agent_id, name)
        return [
            task
            for agent_id, task_id in dict.fromkeys((each.agent_id, each.task_id) for each in parts)
            for task in self.tasks(wanted._replace(agent_id=agent_id, task_id=task_id))
        ]

    def conversation_id(self, task: StoredTask) -> str | None:
        first = "SELECT body FROM kyvvu_records WHERE task = ? AND position = 1"
        for (body,) in self.database.rows(first, task.number):
            with suppress(ValueError, TypeError, KeyError):  # `kyvvu log verify` reports damage.
                return id_on_record(orjson.loads(body))
        return None

    def count(self) -> int:
        return int(self.database.rows("SELECT count(*) FROM kyvvu_tasks")[0][0])

    def chain(self, task: StoredTask) -> Chain:
        return Chain(self.database, task.agent_id, task.task_id, task.number)

    def entries(self, task: StoredTask) -> Iterator[JsonObject]:
        """Raises `BrokenChain` at the first one that was tampered with."""
        broken = partial(BrokenChain, task.task_id)
        length, ended_by = 0, None
        for head, entry, _ in self.chain(task).entries():
            length = head.length
            if task.pruned or ended_by:
                raise broken(length, "comes after the task's end")
            ended_by = closing_kind(entry)
            starts_wrong = length == 1 and head.at != task.started
            ends_wrong = length == task.length and ended_by not in (None, task.ended_by)
            if starts_wrong or ends_wrong:
                raise broken(length, "does not match the task's row")
            yield entry
        if not task.pruned and (not length or (task.ended_by and not ended_by)):
            raise broken(length + 1, "is missing")

    def records(self, task: StoredTask) -> Iterator[JsonObject]:
        return log_records(task.agent_id, task.task_id, self.entries(task))

    def events(self, task: StoredTask) -> Events:
        """The steps as the engine sees them. Each one's stored verdict is in its `decision`."""
        in_flight: dict[int, StepHandle] = {}
        for entry in self.entries(task):
            event, step = restored(entry, in_flight)
            event.track(step, in_flight)
            if step.entry and "kind" not in entry:
                step.entry |= {"outcome": entry["outcome"], "completed_at": entry["at"]}
            yield event, step
