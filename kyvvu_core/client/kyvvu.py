"""`Kyvvu`: what an application holds."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from kyvvu_core.approvals.asking import Approver, ApproverPlugin
from kyvvu_core.client.decorator import StepDecorator
from kyvvu_core.client.switch import StopSwitch
from kyvvu_core.client.task_calls import ClientRunner, TaskCalls
from kyvvu_core.engine import REGISTRATION, EvalResult, KyvvuBlockedError
from kyvvu_core.events.describe import plain_step
from kyvvu_core.events.template import default_template, load_template
from kyvvu_core.events.tools import names
from kyvvu_core.integration.user_text import RecentAnswers
from kyvvu_core.journal import Journal, Locations
from kyvvu_core.loading.settings import Settings, absolute_path, read_environment
from kyvvu_core.plugins.manager import installed_plugins, plugin_manager, rule_types
from kyvvu_core.policies.effects import MODES
from kyvvu_core.policies.manifest import BASELINE
from kyvvu_core.policies.source import PolicyList, PolicySource, PolicyStatus
from kyvvu_core.policies.tools import UNCLASSIFIED, Tool
from kyvvu_core.tasks.agent import Agent, registration_text
from kyvvu_core.vocabulary.behavior import (
    TASK_BOUNDARY_KINDS,
    Environment,
    RiskClassification,
    check_no_payload,
    checked_meta,
    checked_pair,
    checked_text,
    declared_properties,
    repaired_text,
)
from kyvvu_core.vocabulary.capture import captured, checked_object
from kyvvu_core.vocabulary.errors import (
    JournalError,
    KyvvuConfigError,
    KyvvuValidationError,
    KyvvuWarning,
)
from kyvvu_core.vocabulary.step import Context
from kyvvu_core.vocabulary.values import JsonObject

if TYPE_CHECKING:
    from kyvvu_core.remote.link import Link

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
Location = str | os.PathLike[str]


class Kyvvu(TaskCalls, StopSwitch):
    """One governed agent. A bad setting or manifest fails here, not in mid-run.

    With `isolated=True`, the environment, `.env` and installed plugins are all ignored.
    """

    def __init__(
        self,
        api_url: str | None = None,
        api_key: str | None = None,
        agent_key: str | None = None,
        agent_id: str | None = None,
        environment: str | None = None,
        risk_classification: str | None = None,
        *,
        policy_file: Location | Sequence[Location] | None = None,
        policies: PolicyList | Callable[[], PolicyList] | None = None,
        mode: str | None = None,
        policy_ttl_seconds: float | None = None,
        declared_tools: Iterable[str] | None = None,
        tools: Mapping[str, Mapping[str, Any]] | None = None,
        read_only_tools: Iterable[str] | None = None,
        write_tools: Iterable[str] | None = None,
        project_root: Location | None = None,
        log_location: Location | Sequence[Location] | None = None,
        log_format: str | None = None,
        log_payloads: str | None = None,
        log_sync: str | None = None,
        memory_key: str | None = None,
        template: object = default_template,
        plugins: Iterable[object] = (),
        approver: Approver | Literal["inbox"] | None = None,
        approval_timeout_seconds: float | None = None,
        agent_version: str | None = None,
        framework: str | None = None,
        isolated: bool = False,
    ) -> None:
        settings = Settings({} if isolated else read_environment())
        self._link = link = _link(settings.get("api_url", api_url), settings, api_key)
        self.agent_key: str | None = settings.get("agent_key", agent_key)
        self.environment = settings.choice("environment", environment, Environment, "production")
        self.risk_classification = settings.choice(
            "risk_classification", risk_classification, RiskClassification, "minimal"
        )
        about = {
            "risk_classification": self.risk_classification,
            "environment": self.environment,
            "version": agent_version,
            "framework": framework,
        }
        self.about_agent = captured({key: each for key, each in about.items() if each is not None})
        self.recent_answers = RecentAnswers()
        self.entered_scope = ContextVar("kyvvu_user", default=None)
        self._given_id = None if agent_id is None else _setting(checked_text, "agent_id", agent_id)

        if not isinstance(tools or {}, Mapping):
            raise KyvvuConfigError(f"tools must map each name to its classification; got {tools!r}")
        self.tools = {name: Tool.checked(name, tool) for name, tool in (tools or {}).items()}
        writing = names("write_tools", write_tools)
        self.read_only_tools = set(names("read_only_tools", read_only_tools)).difference(writing)
        declared = (
            settings.several("declared_tools", None) if declared_tools is None else declared_tools
        )
        self._declared = None if declared is None else names("declared_tools", declared)
        self.plugins = [*(() if isolated else installed_plugins()), *plugins]
        if approver == "inbox":
            if link is None:
                raise KyvvuConfigError(
                    'approver="inbox" needs an api_url, since the inbox is part of `kyvvu serve`. '
                    "Set KV_API_URL to its address, and KV_API_KEY to a key from `kyvvu keys`"
                )
            approver = link.inbox
        if approver is not None:
            if not callable(approver):
                raise KyvvuConfigError(f'approver must be a function or "inbox"; got {approver!r}')
            self.plugins.append(ApproverPlugin(approver))
        self.approval_timeout = settings.seconds(
            "approval_timeout_seconds", approval_timeout_seconds, 600.0
        )

        files = settings.several("policy_file", policy_file)
        if files == [] and policies is None and link is None:
            raise KyvvuConfigError(
                "policy_file names no file. To enforce nothing, pass policies=[]"
            )
        if files is None:
            files = list(BASELINE) if policies is None and link is None else []
        known_rules = rule_types(plugin_manager(self.plugins))
        if link:
            link.fetch_first(self.agent_key, self._given_id)
            self.agent_key = self.agent_key or link.feed.agent_key
        served = link.latest_policies if link else None
        mode = settings.choice("mode", mode, MODES, "enforce")
        listed = () if policies is None else policies
        source = PolicySource(files, listed, known_rules, served, mode)
        source.use_tool_names([*self.tools, *(self._declared or ())])

        settings.choice("log_format", log_format, ("kv", "json"), "json")
        locations = Locations.read(settings.several("log_location", log_location))
        fully = settings.log_fully(log_payloads, log_sync)
        journal = Journal(locations, *fully, settings.get("memory_key", memory_key))
        if link:
            link.attach_outbox(journal, locations)

        root = settings.get("project_root", project_root)
        if not isinstance(root, (str, os.PathLike, type(None))):
            raise KyvvuConfigError(f"project_root must be a path; got {root!r}")
        if template is default_template:
            template = settings.get("template_location", None) or template
        own_files = [*source.paths, *locations.files]
        if isinstance(template, (str, os.PathLike)):
            own_files.append(Path(template))
        context = Context(
            self._given_id or "",
            self.environment,
            self.risk_classification,
            frozenset(self._declared or ()),
            None if root is None else absolute_path(root),
            os.path.realpath,
            own_files=tuple(os.path.realpath(absolute_path(each)) for each in own_files),
        )
        ttl = settings.seconds("policy_ttl_seconds", policy_ttl_seconds, 5.0 if link else 1.0)
        self.agent = Agent(context, source, journal, ttl)

        if isinstance(template, (str, os.PathLike)):
            try:
                template = load_template(template)
            except OSError as error:
                raise KyvvuConfigError(f"Cannot read the template: {error}") from error
        settings.refuse_misspelt()
        self._check_memory_key()
        self.runner = ClientRunner(self, template)
        self.agent.announce_shadow_mode()
        if link:
            link.start(self.agent, ttl)

    def register_agent(
        self,
        name: str | None = None,
        purpose: str | None = None,
        owner_id: str | None = None,
        declared_tools: Iterable[str] | None = None,
        metadata: JsonObject | None = None,
        description: str | None = None,
        store_metadata: bool = False,
        *,
        maintainer_id: str | None = None,
    ) -> JsonObject:
        """Give the agent its identity, and judge it by the `agent_registration` policies."""
        key = self.agent_key or self._given_id or name
        if not key:
            raise KyvvuConfigError("register_agent needs a name, or an agent_key on the client")
        if declared_tools is not None:
            self._declare(declared_tools)
        self.agent_key = key = str(key)
        agent_id = self._given_id or repaired_text("agent_id", key)
        record = {
            "agent_id": agent_id,
            "agent_key": key,
            "name": name,
            "description": description,
            "purpose": purpose,
            "owner_id": owner_id,
            "maintainer_id": maintainer_id,
            "environment": self.environment,
            "risk_classification": self.risk_classification,
            "declared_tools": self._declared,
            "metadata": metadata,
        }
        tools = frozenset(self._declared or ())
        context = replace(self.agent.context, agent_id=agent_id, tools=tools)
        if self._link:
            self._link.stores_metadata = store_metadata
        registration = self.agent.register(context, captured(record))
        self._check_memory_key()  # Some policies apply only to the agent of this id.
        self.agent.announce_shadow_mode()
        self._report(registration)
        return {field: value for field, value in record.items() if value is not None}

    def set_declared_tools(self, tool_names: Iterable[str]) -> None:
        """Replace the tool list. A registered agent is judged again."""
        self.agent.declare_tools(self._declare(tool_names))
        if self.agent.registration:
            self._report(self.agent.registration)

    def _check_memory_key(self) -> None:
        if self.agent.program.has_memory:
            self.agent.journal.check_memory_key(self.agent.program.needs_memory)

    def _declare(self, tool_names: Iterable[str]) -> list[str]:
        declared = names("declared_tools", tool_names)
        self.agent.source.use_tool_names([*self.tools, *declared])
        self._declared = declared
        return declared

    def _report(self, registration: EvalResult) -> None:
        if registration.action == "block":
            raise KyvvuBlockedError(registration, REGISTRATION)
        if registration.action == "warn":
            warnings.warn(registration_text(registration), KyvvuWarning, stacklevel=3)

    def step(
        self,
        kind: str | None = None,
        verb: str | None = None,
        *,
        step_name: str | None = None,
        properties: JsonObject | None = None,
        meta: JsonObject | None = None,
        capture_input: bool = True,
        capture_output: bool = True,
    ) -> Callable[[FunctionT], FunctionT]:
        """Judge each call of a plain or async function before it runs, and record it.

        Policies always see the call. `capture_input=False` and `capture_output=False` keep its
        payloads out of the log, whatever `log_payloads` says.
        """
        if callable(kind):
            raise TypeError("Write @kv.step(...) with parentheses")
        pair = checked_pair(
            *((UNCLASSIFIED[0], verb or UNCLASSIFIED[1]) if kind is None else (kind, verb))
        )
        return StepDecorator(  # type: ignore[return-value]
            self,
            pair,
            None if step_name is None else checked_text("step_name", step_name),
            None if properties is None else declared_properties(properties),
            None if meta is None else checked_meta(meta, pair[0]),
            (("input",),) * (not capture_input) + (("output",),) * (not capture_output),
        )

    def add_step(
        self,
        kind: str,
        step_name: str | None = None,
        *,
        input: Mapping[str, Any] | None = None,
        output: Mapping[str, Any] | None = None,
        verb: str | None = None,
        properties: JsonObject | None = None,
        meta: JsonObject | None = None,
        task_id: str | None = None,
        action_id: str | None = None,
    ) -> None:
        """Judge and record a step at once, with no template."""
        pair = checked_pair(kind, verb)
        check_no_payload(pair[0], input, output)
        for field, value in (("input", input), ("output", output)):
            if value is not None and not isinstance(value, Mapping):
                raise KyvvuValidationError(f"{field} must be a mapping, not {type(value).__name__}")
        name = pair[0] if step_name is None else checked_text("step_name", step_name)
        checked = {} if properties is None else checked_object(properties, "properties")
        meta = None if meta is None else checked_meta(meta, pair[0])
        action_id = None if action_id is None else checked_text("action_id", action_id)
        step = plain_step(pair, name, checked, input, meta=meta, action_id=action_id)
        if pair[0] in TASK_BOUNDARY_KINDS:
            self.runner.lifecycle.begin(self._task(task_id), self.with_user(step))
            return
        call = self.runner.plain_call(self._task(task_id), step, input)
        call.record(None if output is None else dict(output))
        for watch in self.call_watchers:
            watch(call)

    def gate(self, name: str, *, decision: str, kind: str = "human", **properties: Any) -> None:
        """Record a completed gate in the current task. It stays on the path."""
        self.runner.gate(name, decision=decision, kind=kind, **properties)

    def flush(self, timeout: float | None = None) -> bool:
        """Whether every record is written and, with an `api_url`, has reached the server.

        It tries for `timeout` seconds, or with none, once.
        """
        try:
            self.agent.journal.flush()
        except JournalError:
            return False
        return self._link is None or self._link.flush(timeout)

    def policy_status(self) -> PolicyStatus:
        return replace(self.agent.status(), stopped=self._why_stopped())

    @property
    def policy_load_state(self) -> str:
        return self.agent.status().load_state

    @property
    def agent_id(self) -> str | None:
        return self.agent.context.agent_id or None

    @property
    def declared_tools(self) -> list[str] | None:
        return None if self._declared is None else list(self._declared)

    @property
    def registration_result(self) -> EvalResult | None:
        return self.agent.registration


def _link(url: str | None, settings: Settings, api_key: str | None) -> Link | None:
    key = settings.get("api_key", api_key)
    if not url:
        # The variable alone may be another product's, or left from a hosted account.
        if api_key and url is None:
            raise KyvvuConfigError("api_key needs an api_url: the address of your `kyvvu serve`")
        return None
    from kyvvu_core.remote.link import Link

    return Link(url, key)


def _setting(check: Callable[[str, Any], str], name: str, value: Any) -> str:
    try:
        return check(name, value)
    except KyvvuValidationError as error:
        raise KyvvuConfigError(str(error)) from None
