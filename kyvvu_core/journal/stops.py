"""The stop switch: which agents and tasks are stopped, in memory or in a database."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple
from uuid import uuid4

import orjson

from kyvvu_core.journal.conversations import key_digest, own_id, tasks_of_conversation
from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.journal.operator import ACT_PREFIX, Act
from kyvvu_core.journal.sinks import Sink
from kyvvu_core.process import Lock
from kyvvu_core.vocabulary.errors import TaskClosedError, TaskStateError
from kyvvu_core.vocabulary.step import Refusal
from kyvvu_core.vocabulary.values import JsonObject

LOOK_EVERY_SECONDS = 0.25
_WHOLE_AGENT = ""
_VERSIONS = [
    [
        """CREATE TABLE kyvvu_stops (
            agent_id TEXT NOT NULL,
            id TEXT NOT NULL,
            lapses_with TEXT,
            body {bytes} NOT NULL,
            PRIMARY KEY (agent_id, id))""",
        # A random text that each change replaces, so that a look reads one row.
        "CREATE TABLE kyvvu_stop_versions (agent_id TEXT PRIMARY KEY, version TEXT NOT NULL)",
    ]
]
_VERSION = "SELECT version FROM kyvvu_stop_versions WHERE agent_id = ?"
_NEW_VERSION = """INSERT INTO kyvvu_stop_versions VALUES (?, ?)
    ON CONFLICT (agent_id) DO UPDATE SET version = excluded.version"""
_OF_AGENT = "FROM kyvvu_stops WHERE agent_id = ?"
_ADD = "INSERT INTO kyvvu_stops VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
_TASK = """SELECT ended_by, body FROM kyvvu_tasks
    LEFT JOIN kyvvu_records ON task = number AND position = 1 WHERE agent_id = ? AND task_id = ?"""
_HAS_LAPSED = """EXISTS (SELECT 1 FROM kyvvu_tasks t WHERE t.agent_id = kyvvu_stops.agent_id
    AND task_id = lapses_with AND ended_by IS NOT NULL)"""


class Target(NamedTuple):
    """An agent, or with `task_id` one of its tasks."""

    agent_id: str
    task_id: str | None = None
    conversation: str | None = None
    """The digest of the task's key. The stop then holds for the conversation's later tasks too."""

    @property
    def names(self) -> list[str]:
        return [name for name in (self.task_id, self.conversation) if name] or [_WHOLE_AGENT]

    def not_found(self) -> TaskStateError:
        return TaskStateError(f"{self.agent_id} has no task or conversation {self.task_id!r}")

    def __str__(self) -> str:
        return f"task {self.task_id} of {self.agent_id}" if self.task_id else self.agent_id


class Stop(NamedTuple):
    target: Target
    act: Act
    server: str = ""
    """Set by a client with an `api_url`: that server is sent it, and says when it is over."""

    def as_json(self) -> JsonObject:
        return {**self.target._asdict(), **self.act._asdict()}

    @classmethod
    def from_json(cls, stop: JsonObject) -> Stop:
        target, act = ([stop[field] for field in part._fields] for part in (Target, Act))
        return cls(Target(*target), Act(*act), stop.get("server", ""))

    @property
    def lapses_with(self) -> str | None:
        """The task after whose end it has nothing left to stop."""
        return None if self.target.conversation else self.target.task_id

    @property
    def refusal(self) -> Refusal:
        what, act = "task" if self.target.task_id else "agent", self.act
        why = f": {act.reason}" if act.reason else ""
        return Refusal("stopped", f"the {what} was stopped by {act.by}{why}")


class InForce:
    """An agent's stops at one moment, oldest first."""

    def __init__(self, stops: Iterable[Stop] = (), version: str = "") -> None:
        self.stops, self.version = sorted(stops, key=lambda stop: stop.act.at), version
        self._by_name = {name: stop for stop in self.stops for name in stop.target.names}

    def stopping(self, task_id: str, key: str | None) -> Stop | None:
        names = [_WHOLE_AGENT, task_id]
        if key:
            # A server has only the name that it was given, until the task's records arrive.
            names += [key_digest(key), key, own_id(key)]
        return next(filter(None, map(self._by_name.get, names)), None)

    def on(self, *targets: Target) -> list[Stop]:
        """Those of these very targets: a task's are not its agent's."""
        names = {name for target in targets for name in target.names}
        return [stop for stop in self.stops if names.intersection(stop.target.names)]


_NONE = InForce()


class Stops:
    """The stops of a journal with no store. Its `sinks` get the record of an operator's act."""

    may_apply = False
    """False while a step has no need to ask."""
    server = ""
    """The `api_url`, if there is one."""

    def __init__(self, sinks: Sequence[Sink] = ()) -> None:
        self._sinks = sinks
        self.served: Callable[[], InForce] = lambda: _NONE
        """Gives the server's stops of this agent."""
        self._in_force: dict[str, InForce] = {}
        self._lock = Lock(reentrant=True)

    def in_force(self, agent_id: str) -> InForce:
        return self._in_force.get(agent_id, _NONE)

    def stopping(self, agent_id: str, task_id: str, key: str | None) -> Stop | None:
        """The stop that holds for this task, if one does."""
        own, served = self.in_force(agent_id), self.served()
        if not (own.stops or served.stops):
            return None
        return own.stopping(task_id, key) or served.stopping(task_id, key)

    def stop(self, target: Target, act: Act) -> Stop:
        """Stop it for an operator, on record."""
        stop, entry = Stop(target, act, self.server), act.entry("stop", task_id=target.task_id)
        self.change(target.agent_id, added=[stop], on_record=(act, entry))
        act.publish(self._sinks, target.agent_id, entry)
        return stop

    def of_policy(self, policy: str, agent_id: str, task_id: str, key: str | None) -> Stop:
        """The stop that a policy makes. The blocked step is the record of it."""
        target = Target(agent_id, task_id, key and key_digest(key))
        return Stop(target, Act.now(f"the policy {policy!r}"), self.server)

    @contextmanager
    def adding(self, stop: Stop) -> Iterator[Callable[[Execute], None] | None]:
        """Add it along with the record that is stored inside. Gives what to commit with that."""
        yield None
        self.change(stop.target.agent_id, added=[stop])

    def resume(self, act: Act, target: Target, *also_known_as: Target) -> list[Stop]:
        """Lift its stops, on record, and give them."""
        if lifted := self.look(target.agent_id).on(target, *also_known_as):
            entry = act.entry("resume", task_id=lifted[0].target.task_id)
            self.change(target.agent_id, removed=lifted, on_record=(act, entry))
            act.publish(self._sinks, target.agent_id, entry)
        return lifted

    def look(self, agent_id: str) -> InForce:
        """`in_force`, with the very latest changes of other processes."""
        return self.in_force(agent_id)

    def task_ended(self, agent_id: str, task_id: str) -> None:
        stops = self.in_force(agent_id).stops
        if lapsed := [stop for stop in stops if stop.lapses_with == task_id]:
            self.change(agent_id, removed=lapsed)

    def change(
        self,
        agent_id: str,
        added: Iterable[Stop] = (),
        removed: Iterable[Stop] = (),
        on_record: tuple[Act, JsonObject] | None = None,
    ) -> None:
        with self._lock:
            stops = {*self.in_force(agent_id).stops, *added}.difference(removed)
            self._in_force[agent_id], self.may_apply = InForce(stops), True


class StoredStops(Stops):
    """The stops of a database, which any process may change. No table is made until one is."""

    may_apply = True

    def __init__(self, database: Database, sinks: Sequence[Sink] = ()) -> None:
        super().__init__(sinks)
        self.database = database
        self._looked_at: dict[str, float] = {}
        self._has_tables = False

    def in_force(self, agent_id: str) -> InForce:
        if time.monotonic() - self._looked_at.get(agent_id, -math.inf) < LOOK_EVERY_SECONDS:
            return self._in_force[agent_id]
        return self.look(agent_id)

    def look(self, agent_id: str) -> InForce:
        began, found = time.monotonic(), self._in_force.get(agent_id, _NONE)
        rows = self.database.rows(_VERSION, agent_id) if self._is_used() else []
        if (version := rows[0][0] if rows else "") != found.version:
            rows = self.database.rows(f"SELECT body {_OF_AGENT}", agent_id)
            found = InForce((Stop.from_json(orjson.loads(body)) for (body,) in rows), version)
        with self._lock:
            # A slow look must not undo a later one.
            if began >= self._looked_at.get(agent_id, -math.inf):
                self._in_force[agent_id], self._looked_at[agent_id] = found, began
            return self._in_force[agent_id]

    def find(self, agent_id: str, name: str | None) -> Target | None:
        """The task with this id, or else the latest of the conversation with this id.

        With no `name` it is the agent. A task that has ended raises, unless its conversation
        could go on in another.
        """
        if name is None:
            return Target(agent_id)
        for ended_by, first in self.database.rows(_TASK, agent_id, name):
            conversation = orjson.loads(first).get("key") if first else None
            if ended_by and not conversation:
                raise TaskClosedError(f"Task {name!r} has ended")
            return Target(agent_id, name, conversation)
        found = next(tasks_of_conversation(self.database, agent_id, name), None)
        return Target(agent_id, found.task_id, found.key_digest) if found else None

    def resume_named(self, agent_id: str, name: str | None, act: Act) -> list[Stop]:
        """`resume` for a name as `find` takes it, also where the stop knew the task by no more."""
        targets = [Target(agent_id, name)]
        with suppress(TaskClosedError):
            targets += filter(None, [self.find(agent_id, name)])
        return self.resume(act, *targets)

    def has_seen(self, agent_id: str) -> bool:
        """Whether the agent has a task on record, other than its operators' acts."""
        found = "SELECT 1 FROM kyvvu_tasks WHERE agent_id = ? AND task_id NOT LIKE ? LIMIT 1"
        return bool(self.database.rows(found, agent_id, f"{ACT_PREFIX}%"))

    def listed(self, agent_id: str | None, with_lapsed: bool = False) -> list[Stop]:
        """Those of one agent, or of all. One has lapsed if it has nothing left to stop."""
        whose = [] if agent_id is None else [agent_id]
        found = f"SELECT body {_OF_AGENT if whose else 'FROM kyvvu_stops WHERE TRUE'}"
        found += "" if with_lapsed else f" AND NOT {_HAS_LAPSED}"
        rows = self.database.rows(found, *whose) if self._is_used() else []
        stops = (Stop.from_json(orjson.loads(body)) for (body,) in rows)
        return sorted(stops, key=lambda stop: (stop.target.agent_id, stop.act.at))

    def _is_used(self) -> bool:
        if not self._has_tables:
            self._has_tables = bool(self.database.rows(self.database.has_table, "kyvvu_stops"))
        return self._has_tables

    def task_ended(self, agent_id: str, task_id: str) -> None:
        """The next change removes its stops."""

    @contextmanager
    def adding(self, stop: Stop) -> Iterator[Callable[[Execute], None] | None]:
        self.database.ensure_tables("stop", _VERSIONS)
        yield partial(self._write, stop.target.agent_id, [stop], (), None)
        self.look(stop.target.agent_id)

    def change(
        self,
        agent_id: str,
        added: Iterable[Stop] = (),
        removed: Iterable[Stop] = (),
        on_record: tuple[Act, JsonObject] | None = None,
    ) -> None:
        self.database.ensure_tables("stop", _VERSIONS)
        self.database.run(partial(self._write, agent_id, added, removed, on_record), atomic=True)
        self.look(agent_id)

    def _write(
        self,
        agent_id: str,
        added: Iterable[Stop],
        removed: Iterable[Stop],
        on_record: tuple[Act, JsonObject] | None,
        execute: Execute,
    ) -> None:
        execute(_NEW_VERSION, (agent_id, uuid4().hex))  # First, as it makes writers queue.
        if on_record:
            act, entry = on_record
            if act.is_stored(execute, agent_id):
                return  # It was sent again, and may have been resumed since.
            act.store(self.database, execute, agent_id, entry)
        for stop in added:
            body = orjson.dumps({**stop.as_json(), "server": stop.server})
            execute(_ADD, (agent_id, stop.act.id, stop.lapses_with, body))
        for stop in removed:
            execute(f"DELETE {_OF_AGENT} AND id = ?", (agent_id, stop.act.id))
        execute(f"DELETE {_OF_AGENT} AND {_HAS_LAPSED}", (agent_id,))
