"""The agents that the server decides for: their registrations, programs and open tasks."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

import orjson

from kyvvu_core.agent import Agent
from kyvvu_core.behavior import Environment
from kyvvu_core.capture import captured
from kyvvu_core.engine import EvalResult, Program, Verdict
from kyvvu_core.journal import Journal
from kyvvu_core.journal.database import Database
from kyvvu_core.open_tasks import OpenTasks
from kyvvu_core.policy_engine import EvalContext
from kyvvu_core.policy_source import PolicySource
from kyvvu_core.server.keys import Key
from kyvvu_core.server.tables import change
from kyvvu_core.step import Context, risk_class
from kyvvu_core.task import Task
from kyvvu_core.values import JsonObject

_request_context: ContextVar[Context] = ContextVar("kyvvu_request_context")


def overlaid(base: Context, given: EvalContext) -> Context:
    """`base` with the fields that a request gives. Links and the clock are not the agent's."""
    environment, tools = given.environment.lower(), given.agent_allowed_tools
    if "environment" not in given.model_fields_set:
        environment = base.environment
    risk = given.risk_classification
    return replace(
        base,
        # In `qa`, as in any environment that no policy can name, every policy applies.
        environment=environment if environment in Environment.__members__ else "qa",
        risk_classification=base.risk_classification if risk is None else risk_class(risk),
        tools=base.tools if tools is None else frozenset(tools),
        project_root=given.project_root or base.project_root,
    )


class Registration(NamedTuple):
    agent_id: str
    at: float
    action: str
    record: JsonObject
    context: EvalContext
    violated: list[str]


class ServedAgent:
    """The governor of one agent's tasks. Each request may bring a context of its own."""

    def __init__(self, agent_id: str, source: PolicySource, journal: Journal) -> None:
        self.id, self.journal, self._source = agent_id, journal, source
        self.tasks = OpenTasks(self)
        self.contexts: weakref.WeakKeyDictionary[Task, Context] = weakref.WeakKeyDictionary()
        """The last one that each task was judged in."""
        self.digest: str | None = None
        self._programs: dict[tuple[str, str], Program] = {}
        self.policies = source.policies
        self.registered = Agent(Context(agent_id), source, journal, math.inf)

    def register(self, record: JsonObject | None, given: EvalContext | None) -> None:
        """Judge the record by the policies of now, and enforce those from here on."""
        policies, context = self._source.policies, Context(self.id)
        if record is not None and given is not None:
            declared = record.get("declared_tools")
            tools = frozenset(map(str, declared if isinstance(declared, list) else ()))
            risk = risk_class(record.get("risk_classification"))
            context = overlaid(replace(context, tools=tools, risk_classification=risk), given)
        registered = Agent(context, self._source, self.journal, math.inf)
        if record is not None:
            registered.register(context, record)
        if policies is not self.policies:
            self._programs = {}
        self.registered, self.policies = registered, policies

    @property
    def refusal(self) -> Verdict | None:
        return self.registered.refusal

    @property
    def program(self) -> Program:
        context, programs = _request_context.get(), self._programs
        scope = (context.environment, context.risk_classification)
        if scope not in programs:
            programs.setdefault(scope, Program(self._source.policies or [], context))
        return programs[scope]

    def forget(self, task: Task) -> None:
        self.tasks.forget(task)

    @contextmanager
    def serving(self, task_id: str, given: EvalContext | None) -> Iterator[Context]:
        """A request with no context is judged in the one that its task last had."""
        context = self.registered.context
        if given is not None:
            context = overlaid(context, given)
        elif task := self.tasks.by_id.get(task_id):
            context = self.contexts.get(task, context)
        token = _request_context.set(context)
        try:
            yield context
        finally:
            _request_context.reset(token)
            if given is not None and (task := self.tasks.by_id.get(task_id)):
                self.contexts[task] = context


class Agents:
    def __init__(self, database: Database, source: PolicySource, journal: Journal) -> None:
        self._database, self._source, self._journal = database, source, journal
        self._served: dict[str, ServedAgent] = {}
        self._lock = threading.Lock()

    def of(self, key: Key) -> ServedAgent:
        """The key's agent, up to date with the policies and with its stored registration."""
        assert key.agent_id
        agent = self._served.get(key.agent_id)
        if agent and agent.digest == key.registration and agent.policies is self._source.policies:
            return agent
        with self._lock:
            if not (agent := self._served.get(key.agent_id)):
                agent = ServedAgent(key.agent_id, self._source, self._journal)
            found = "SELECT digest, registration FROM kyvvu_agents WHERE agent_id = ?"
            digest, body = next(iter(self._database.rows(found, agent.id)), (None, None))
            if (digest, self._source.policies) != (agent.digest, agent.policies):
                stored = body and _registration(agent.id, 0, "", body)
                agent.register(stored and stored.record, stored and stored.context)
            agent.digest, self._served[agent.id] = digest, agent
            return agent

    def register(self, key: Key, record: JsonObject, given: EvalContext) -> EvalResult:
        assert key.agent_id
        # Judged apart, so that it takes effect only by way of the store, in every process alike.
        trial = ServedAgent(key.agent_id, self._source, self._journal)
        trial.register(record, given)
        result = trial.registered.registration
        assert result
        violated = [policy.name for policy in result.violated]
        context = given.model_dump(mode="json", exclude_unset=True, exclude={"now"})
        body = orjson.dumps({"record": record, "context": context, "violated": captured(violated)})
        change(
            self._database,
            """INSERT INTO kyvvu_agents VALUES (?, ?, ?, ?, ?) ON CONFLICT (agent_id) DO UPDATE
            SET digest = excluded.digest, registered = excluded.registered,
                action = excluded.action, registration = excluded.registration""",
            *(key.agent_id, sha256(body).hexdigest(), time.time(), result.action.value, body),
        )
        return result


def registrations(database: Database) -> list[Registration]:
    found = "SELECT agent_id, registered, action, registration FROM kyvvu_agents ORDER BY agent_id"
    return [_registration(*row) for row in database.rows(found)]


def _registration(agent_id: str, at: float, action: str, body: bytes) -> Registration:
    stored = orjson.loads(body)
    context = EvalContext(**stored["context"])
    return Registration(agent_id, at, action, stored["record"], context, stored["violated"])
