"""A runner's settings and parts: what its turns are built on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from kyvvu_core.events.template import BehaviorTemplate, built_in_template, default_template
from kyvvu_core.events.tools import Toolbox
from kyvvu_core.integration.client_base import ClientBase
from kyvvu_core.integration.describer import Describer
from kyvvu_core.integration.lifecycle import Lifecycle
from kyvvu_core.integration.user_scope import UserScope
from kyvvu_core.plugins.hooks import Hooks
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.behavior import ActionKind, Pair
from kyvvu_core.vocabulary.errors import KyvvuConfigError
from kyvvu_core.vocabulary.step import Context
from kyvvu_core.vocabulary.values import JsonObject, deep_merge, lookup


class RunnerBase:
    """Integrations subclass `KyvvuRunner`, and may set any of these attributes."""

    template_name: ClassVar[str] = "decorator"
    template_package: ClassVar[str] = "kyvvu_core.templates"
    boundary_contexts: ClassVar[Mapping[ActionKind, Sequence[JsonObject]]] = {}
    """Events that a template must turn into these boundaries. A turn uses the first of each."""
    turn_events: ClassVar[Mapping[str, JsonObject]] = {}
    """What the template is told of a turn's `incoming` message, its `answer` and its `idle`."""
    arguments_key: ClassVar[str] = "kwargs"
    """Where templates find a step's captured input."""
    arguments_alias: ClassVar[str | None] = None
    """A key of the event and of `input`, under which a tool's arguments stand again."""
    unmatched_pair: ClassVar[Pair | None] = None
    """What an event with no rule becomes. None keeps the event's own kind and verb."""
    framework: ClassVar[str | None] = None
    tools_run_elsewhere: ClassVar[bool] = False
    """Whether tools run in a folder of their own. Policies then cannot place a relative path."""
    blocks_told: int | None = None
    """With a number, a block stops its whole turn, after that many blocked tool calls that the
    agent may be told of. With None, a block stops only its own call."""

    def __init__(self, kyvvu: ClientBase, template: object = default_template) -> None:
        self.kyvvu, self.template = kyvvu, self._checked(template)
        self._agent = agent = kyvvu.agent
        self._contexts: tuple[Context | None, Context] = (None, agent.context)
        hooks = Hooks([*kyvvu.plugins, self])
        self.lifecycle = Lifecycle(
            agent.tasks, self._context, hooks, kyvvu.approval_timeout, warns=True
        )
        self.describer = Describer(
            self.template,
            Toolbox(kyvvu.tools, kyvvu.read_only_tools, self.tool_name, agent.current_tools),
            kyvvu.user_scope,
            hooks,
            self.boundary_contexts,
            self.arguments_key,
            self.arguments_alias,
            self.unmatched_pair,
        )

    def _checked(self, template: object) -> BehaviorTemplate:
        if template is default_template:
            template = built_in_template(self.template_name, self.template_package)
        if not isinstance(template, BehaviorTemplate):
            raise KyvvuConfigError(f"template must be a BehaviorTemplate; got {template!r}")
        for kind, contexts in self.boundary_contexts.items():
            for context in contexts:
                if lookup(template.match({"kind": kind.value, **context}), ("kind",)) != kind:
                    raise KyvvuConfigError(
                        f"Template {template.name!r} has no rule that makes {kind} of {context}. "
                        f"Add one, or add `extends: {self.template_name}`."
                    )
        return template

    def tool_name(self, name: str) -> str:
        """A tool's name as the framework spells it."""
        return name

    def current_task(self) -> Task | None:
        """The task of the calling code. It may have ended."""
        return self.kyvvu.current_task()

    def start_task(
        self,
        task_id: str | None = None,
        event: JsonObject | None = None,
        properties: JsonObject | None = None,
        meta: JsonObject | None = None,
        key: str | None = None,
        scope: UserScope | None = None,
    ) -> Task:
        """A new task, whose `task.start` says what the agent is and how its registration went."""
        start = self.describer.boundary("task.start", event, properties, meta, scope)
        about = {"framework": self.framework} if self.framework else {}
        properties = deep_merge({"agent": about | self.kyvvu.about_agent}, start.properties)
        start = self._agent.with_registration(start._replace(properties=properties))
        task = self.lifecycle.start_task(start, task_id, key)
        self._agent.announce_if_ungoverned()
        return task

    def end_task(
        self,
        task: Task,
        event: JsonObject | None = None,
        error: BaseException | None = None,
        scope: UserScope | None = None,
    ) -> None:
        """End a task for good, in `task.error` if there is an `error` or its end is blocked."""
        boundary = partial(self.describer.boundary, scope=scope)
        if error is None:
            self.lifecycle.end_task(task, partial(boundary, "task.end", event))
        else:
            self.lifecycle.abort_task(task, error, partial(boundary, "task.error", event))

    def _context(self) -> Context:
        """The agent's context, with its tools as this framework spells them."""
        context = self._agent.current_context()
        source, spelled = self._contexts
        if source is not context:
            tools = frozenset(map(self.tool_name, context.tools))
            spelled = replace(context, tools=tools, tools_run_elsewhere=self.tools_run_elsewhere)
            self._contexts = context, spelled
        return spelled
