"""The agents that the server decides for: their registrations, contexts and open tasks."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from hashlib import sha256

from pydantic import BaseModel

from kyvvu_core.client.policy_engine import EvalContext
from kyvvu_core.engine import EvalResult, Program, judge_registration
from kyvvu_core.integration.lifecycle import Lifecycle
from kyvvu_core.journal import Journal
from kyvvu_core.journal.database import Database
from kyvvu_core.policies.manifest import PolicySet
from kyvvu_core.policies.source import PolicySource
from kyvvu_core.server.models import RegistrationFinding
from kyvvu_core.tasks.agent import Agent, registration_findings
from kyvvu_core.tasks.open_tasks import OpenTasks
from kyvvu_core.vocabulary.behavior import Environment
from kyvvu_core.vocabulary.errors import KyvvuConfigError, KyvvuValidationError
from kyvvu_core.vocabulary.step import Context, Refusal, risk_class
from kyvvu_core.vocabulary.values import JsonObject

_request_context: ContextVar[Context] = ContextVar("kyvvu_request_context")
_STORED_FIELDS = {
    "agent_id",
    "environment",
    "risk_classification",
    "agent_allowed_tools",
    "project_root",
}
_TASK = "agent_id = ? AND task_id = ?"
_KEEP_CONTEXT = f"""INSERT INTO kyvvu_contexts SELECT number, ? FROM kyvvu_tasks WHERE {_TASK}
    ON CONFLICT (task) DO UPDATE SET context = excluded.context"""


def _with_given_fields(base: Context, given: EvalContext) -> Context:
    """`base` with the fields that a request gives. Links and the clock are not the agent's."""
    has_environment = "environment" in given.model_fields_set
    environment = given.environment.lower() if has_environment else base.environment
    risk, tools = given.risk_classification, given.agent_allowed_tools
    return Context(
        base.agent_id,
        # In `qa`, as in any environment that no policy can name, every policy applies.
        environment if environment in Environment.__members__ else "qa",
        base.risk_classification if risk is None else risk_class(risk),
        base.tools if tools is None else frozenset(tools),
        given.project_root or base.project_root,
    )


@lru_cache(maxsize=64)
def _stored_context(base: Context, stored: str) -> Context:
    return _with_given_fields(base, EvalContext.model_validate_json(stored))


def findings_of(verdict: EvalResult) -> list[RegistrationFinding]:
    return [RegistrationFinding(**finding) for finding in registration_findings(verdict)]


class Registration(BaseModel):
    record: JsonObject
    context: EvalContext
    own_findings: list[RegistrationFinding] = []
    """What the agent found by policies that the server does not have. They are only shown."""

    def for_rules(self, agent_id: str) -> Context:
        declared = self.record.get("declared_tools")
        tools = frozenset(map(str, declared if isinstance(declared, list) else ()))
        risk = risk_class(self.record.get("risk_classification"))
        return _with_given_fields(
            Context(agent_id, risk_classification=risk, tools=tools), self.context
        )


class ServedAgent:
    """One agent as the server knows it, and the owner of its tasks."""

    registered: Agent
    digest: str | None = None
    policies: object = None
    """`registered` was made from the registration with that `digest`, and from these."""

    def __init__(self, agent_id: str, journal: Journal, database: Database) -> None:
        self.id, self.journal, self._database = agent_id, journal, database
        self.tasks = OpenTasks(self)
        self.forget = self.tasks.forget
        self.programs: dict[tuple[str, str], Program] = {}

    @property
    def refusal(self) -> Refusal | None:
        return self.registered.refusal

    @property
    def program(self) -> Program:
        context, programs = _request_context.get(), self.programs
        scope = (context.environment, context.risk_classification)
        if scope not in programs:
            programs.setdefault(scope, Program(self.registered.program.offered, context))
        return programs[scope]

    @contextmanager
    def serving(self, task_id: str, given: EvalContext | None) -> Iterator[Lifecycle]:
        """The lifecycle for one request. With no context `given`, it has the task's last one."""
        found = f"SELECT context FROM kyvvu_contexts JOIN kyvvu_tasks ON number = task AND {_TASK}"
        [(last,)] = self._database.rows(found, self.id, task_id) or [(None,)]
        latest = (
            given.model_dump_json(include=_STORED_FIELDS, exclude_unset=True) if given else last
        )
        base = self.registered.context
        context = _stored_context(base, latest) if latest else base
        token = _request_context.set(context)
        try:
            yield Lifecycle(self.tasks, lambda: context)
        finally:
            _request_context.reset(token)
        if latest != last:
            self._database.change(_KEEP_CONTEXT, latest, self.id, task_id)


class Agents:
    def __init__(self, database: Database, source: PolicySource, journal: Journal) -> None:
        self._database, self._source, self._journal = database, source, journal
        self._served: dict[str, ServedAgent] = {}
        self._lock = threading.Lock()

    def of(self, agent_id: str, digest: str | None) -> ServedAgent:
        """The agent, up to date with the policies and with its registration of that `digest`."""
        agent, policies = self._served.get(agent_id), self._source.policies
        if agent and agent.digest == digest and agent.policies is policies:
            return agent
        with self._lock:
            agent = self._served.get(agent_id) or ServedAgent(
                agent_id, self._journal, self._database
            )
            found = "SELECT digest, registration FROM kyvvu_agents WHERE agent_id = ?"
            [(digest, body)] = self._database.rows(found, agent_id) or [(None, None)]
            registered = Agent(Context(agent.id), self._source, self._journal, math.inf)
            if body:
                stored = Registration.model_validate_json(body)
                registered.register(stored.for_rules(agent.id), stored.record)
            if agent.policies is not policies:
                agent.programs = {}
            agent.registered, agent.digest, agent.policies = registered, digest, policies
            self._served[agent.id] = agent
            return agent

    def register(self, agent_id: str, registration: Registration) -> EvalResult:
        """Judge and store it. Every process, this one too, then reads it from the store."""
        try:
            tools = registration.for_rules(agent_id).tools
            if self._source.policies is not None:
                self._source.policies.tools.check_names(sorted(tools))
        except KyvvuConfigError as error:
            raise KyvvuValidationError(str(error)) from None
        result = self._judged(agent_id, registration)
        served = findings_of(result)
        registration.own_findings = [it for it in registration.own_findings if it not in served]
        body = registration.model_dump_json(
            exclude_unset=True, exclude={"context": {"user"}}
        ).encode()
        self._database.change(
            """INSERT INTO kyvvu_agents VALUES (?, ?, ?, ?, ?) ON CONFLICT (agent_id) DO UPDATE
            SET digest = excluded.digest, registered = excluded.registered,
                action = excluded.action, registration = excluded.registration""",
            *(agent_id, sha256(body).hexdigest(), time.time(), result.action.value, body),
        )
        return result

    def listed(self, reader: Database) -> Iterator[tuple[str, float, Registration, EvalResult]]:
        """Each agent, when it registered, and how today's policies judge that."""
        found = "SELECT agent_id, registered, registration FROM kyvvu_agents"
        for agent_id, at, body in reader.rows(found):
            registration = Registration.model_validate_json(body)
            yield agent_id, at, registration, self._judged(agent_id, registration)

    def _judged(self, agent_id: str, registration: Registration) -> EvalResult:
        policies, context = self._source.policies or PolicySet(), registration.for_rules(agent_id)
        return judge_registration(policies, registration.record, context, time.time())
