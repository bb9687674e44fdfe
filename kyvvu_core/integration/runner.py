"""`KyvvuRunner`: a framework's event, through the template and the hooks, into a task."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from kyvvu_core.approvals.asking import ApprovalRequest
from kyvvu_core.events.describe import (
    apply_template,
    captured_output,
    captured_step,
    check_gate_kind,
    error_properties,
    gate_output,
)
from kyvvu_core.events.gate_answers import gate_decision
from kyvvu_core.events.template import BehaviorTemplate, bundled_template, default_template
from kyvvu_core.events.tools import Tool, Toolbox
from kyvvu_core.integration.lifecycle import Desk, running_time
from kyvvu_core.plugins.hooks import Hooks
from kyvvu_core.process.context_variables import setting
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.approval import Approval, Call
from kyvvu_core.vocabulary.behavior import (
    ActionKind,
    Pair,
    checked_meta,
    checked_pair,
    checked_text,
)
from kyvvu_core.vocabulary.capture import captured, checked_object
from kyvvu_core.vocabulary.errors import (
    JournalError,
    KyvvuBlockedError,
    KyvvuConfigError,
    TaskClosedError,
    TaskStateError,
)
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject, deep_merge, lookup

if TYPE_CHECKING:
    from kyvvu_core.client.kyvvu import Kyvvu

logger = logging.getLogger("kyvvu")
MethodT = TypeVar("MethodT", bound=Callable[..., Any])
GATE: Pair = ("step.gate", None)


def not_a_hook(method: MethodT) -> MethodT:
    """Keeps a default out of the hook calls, so that hooks cost nothing until one is written."""
    method.not_a_hook = True  # type: ignore[attr-defined]
    return method


class KyvvuRunner:
    """The base of every integration. It is itself a plugin: override a hook to take part."""

    template_name: ClassVar[str] = "decorator"
    template_package: ClassVar[str] = "kyvvu_core.templates"
    boundary_contexts: ClassVar[Mapping[ActionKind, Sequence[JsonObject]]] = {}
    """Events that a template must turn into these boundaries."""
    arguments_key: ClassVar[str] = "kwargs"
    """Where templates find a step's captured input."""
    unmatched_pair: ClassVar[Pair | None] = None
    """What an event with no rule becomes. None keeps the event's own kind and verb."""
    framework: ClassVar[str | None] = None

    def __init__(self, kyvvu: Kyvvu, template: object = default_template) -> None:
        if template is default_template:
            template = bundled_template(self.template_name, self.template_package)
        if not isinstance(template, BehaviorTemplate):
            raise KyvvuConfigError(f"template must be a BehaviorTemplate; got {template!r}")
        for kind, contexts in self.boundary_contexts.items():
            for context in contexts:
                if lookup(template.match({"kind": kind.value, **context}), ("kind",)) != kind:
                    raise KyvvuConfigError(
                        f"Template {template.name!r} has no rule that makes {kind} of {context}. "
                        f"Add one, or add `extends: {self.template_name}`."
                    )
        self.kyvvu = kyvvu
        self.template = template
        self._agent = kyvvu.agent
        self._toolbox = Toolbox(kyvvu.tools, kyvvu.read_only_tools, self.tool_name)
        self._hooks = Hooks([*kyvvu.plugins, self])
        self._desk = Desk(self._agent, self._hooks, self.tool_name, kyvvu.approval_timeout)
        self.may_wait = bool(self._desk.approvers) or self._agent.journal.store.is_remote
        """Whether a step can wait for a person or a network, and so belongs off an event loop."""

    @not_a_hook
    def build_properties(
        self, matched: JsonObject, context: JsonObject, step_run_id: str
    ) -> JsonObject | None:
        return {}

    @not_a_hook
    def on_block(self, task_id: str, exc: KyvvuBlockedError) -> None: ...

    @not_a_hook
    def on_gate(
        self, task_id: str, name: str, decision: str, kind: str, properties: JsonObject
    ) -> JsonObject | None:
        return {}

    @not_a_hook
    def ask(self, request: ApprovalRequest) -> Any: ...

    @not_a_hook
    def on_record(self, record: JsonObject) -> None: ...

    def tool_name(self, name: str) -> str:
        """A tool's name as the framework spells it."""
        return name

    def current_task(self) -> Task | None:
        """The task of the calling code."""
        task = self._agent.current.get()
        if task is None or task.closed_by:
            return next(filter(None, (find() for find in self.kyvvu.task_finders)), task)
        return task

    def find_tasks_with(self, finder: Callable[[], Task | None]) -> None:
        """All of the client's runners ask `finder` for the caller's task when none is current.

        For a framework that knows which run is calling, but has no place to make a task current.
        """
        self.kyvvu.task_finders = (*self.kyvvu.task_finders, finder)

    def watch_decorated_steps(self, watcher: Callable[[Step], None]) -> None:
        """Tell `watcher`, in the caller's context, of each admitted `@kv.step` and `add_step`."""
        self.kyvvu.step_watchers = (*self.kyvvu.step_watchers, watcher)

    def making_current(self, task: Task | None) -> AbstractContextManager[None]:
        """Steps of the same client join `task` inside this block."""
        return setting(self._agent.current, task)

    def require_task(self) -> Task:
        task = self.current_task()
        if task is None:
            raise KyvvuConfigError(
                "No task is running in this thread or coroutine. Use `with kv.task():`, or "
                "`with kv.resume_task(task_id):` in a thread that you started."
            )
        return task

    def build_step(
        self,
        context: JsonObject,
        input: Mapping[str, Any] | None = None,
        *,
        properties: JsonObject | None = None,
        is_tool: bool = False,
        tool: Tool | None = None,
        step_run_id: object = "",
    ) -> Step:
        """Describe an event. `context` has its `name`, default `kind` and `verb`, and any more.

        `properties` must be I-JSON. `tool` is how a tool classifies itself, if it does.
        """
        pair = checked_pair(context["kind"], context.get("verb"))
        step = captured_step(pair, context.setdefault("name", pair[0]) or pair[0], {}, input)
        if input is not None:
            context[self.arguments_key] = step.input
        toolbox = self._toolbox if is_tool else None
        apply_template(step, context, self.template, self.unmatched_pair, toolbox, tool, properties)
        if self._hooks.builds_properties:
            self._hooks.add_properties(step, context, str(step_run_id))
        return step

    def begin_step(self, task: Task, step: Step) -> Step:
        """Judge and reserve. Unless this raises, run the action, then finish or fail the step."""
        self._desk.submit(task, step)
        step.began = time.perf_counter()
        return step

    async def begin_step_async(self, task: Task, step: Step) -> Step:
        """`begin_step` that waits for a person or a database without holding up the event loop."""
        await self._desk.submit_async(task, step)
        step.began = time.perf_counter()
        return step

    async def off_loop(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call something that writes to the journal, in a thread if that is across a network."""
        return await self._desk.off_loop(function, *arguments)

    def finish_step(
        self,
        step: Step,
        result: Any = None,
        *,
        properties: JsonObject | None = None,
        decision: str | None = None,
    ) -> None:
        """The action returned. `properties` are those that only its outcome revealed."""
        took = running_time(step)
        output = {"status": "success", "result": result, "execution_time_seconds": took}
        if step.kind == "step.gate":
            output["decision"] = decision = decision or gate_decision(result)
            try:
                properties = deep_merge(
                    properties or {}, self._hooks.gate_properties(step.task.id, step, decision)
                )
            except BaseException as error:
                self.fail_step(step, error)
                raise
        if properties:
            step.late_properties = captured(properties)
        step.task.complete(step, captured_output(step, output, "result"), self._desk.stored)

    def fail_step(self, step: Step, error: BaseException | str) -> None:
        """The action raised."""
        self._desk.fail(step, error)

    def record_step(self, task: Task, step: Step, output: JsonObject | None = None) -> Step:
        """Judge and record, in one act, a step whose outcome is known."""
        output = {"status": "success"} if output is None else output
        self._desk.submit(task, step, captured_output(step, output))
        self._agent.journal.flush()
        return step

    def check_step(self, task: Task, step: Step) -> KyvvuBlockedError | None:
        """The block that `begin_step` would raise now. Records and reserves nothing."""
        return task.check(step, self._desk.context())

    def record_boundary(self, task: Task, step: Step, *, force: bool = False) -> None:
        """Judge and record a boundary. With `force` it is recorded whatever its verdict."""
        self._desk.submit(task, step, force=force)

    def open_task(
        self,
        context: JsonObject,
        task_id: str | None = None,
        *,
        properties: JsonObject | None = None,
        meta: JsonObject | None = None,
        key: str | None = None,
    ) -> Task:
        """Start a task. A blocked start is recorded, and closed with `task.error`."""
        start = self.build_boundary("task.start", context, properties, meta)
        start.properties = deep_merge(self.kyvvu.start_properties(self.framework), start.properties)
        if registration := self._agent.registration:
            violated = [policy.name for policy in registration.violated]
            verdict = {"action": registration.action.value, "violated": violated}
            start.meta = {**(start.meta or {}), "kyvvu.registration": verdict}
        task = self._agent.tasks.new(task_id, key)
        try:
            self._desk.submit(task, start)
            self._agent.journal.flush()
        except (JournalError, TaskStateError):
            self._agent.forget(task)
            raise
        except BaseException as error:
            self.abort_task(task, error)
            raise
        self._agent.announce_if_ungoverned()
        return task

    def keyed_task(self, key: str) -> Task | None:
        """The agent's open task for `key`, such as a conversation's id."""
        with self._agent.tasks.starting(key):
            return self._agent.tasks.find_keyed(key)

    def task_for(self, key: str, start: Callable[[], Task]) -> Task:
        """`keyed_task`, or else a new one.

        `start` calls `open_task` with that key. Once the task ends, the key is free again.
        """
        with self._agent.tasks.starting(key):
            try:
                return self.keyed_task(key) or start()
            except TaskStateError:
                # Another process started it first.
                if task := self.keyed_task(key):
                    return task
                raise

    def close_task(
        self, task: Task, context: JsonObject, error: BaseException | None = None
    ) -> None:
        """End a task for good, as a framework does when a run is over. Safe to call twice.

        A blocked `task.end` raises, and the task ends in `task.error` instead.
        """
        if not task.is_open:
            return
        if error is not None:
            return self.abort_task(task, error, context)
        try:
            self._desk.submit(task, self.build_boundary("task.end", context))
        except TaskClosedError:
            return
        except BaseException as stopped:
            self.abort_task(task, stopped)
            raise

    def abort_task(
        self, task: Task, error: BaseException, context: JsonObject | None = None
    ) -> None:
        """End in `task.error` whatever its verdict. Never raises, so that `error` is not hidden."""
        try:
            if context is None:
                context = next(iter(self.boundary_contexts.get(ActionKind.task_error, ())), {})
            step = self.build_boundary("task.error", context, error_properties(error))
        except Exception:
            logger.exception("kyvvu: could not describe the end of task %s", task.id)
            step = captured_step(("task.error", None), "task.error", error_properties(error), None)
        try:
            task.begin(step, self._desk.context(), self._desk.stored, force=True)
        except TaskClosedError:
            pass
        except Exception as failure:
            logger.error("kyvvu: the end of task %s was not stored. %s", task.id, failure)
            task.close("task.error")

    def build_boundary(
        self,
        kind: str,
        context: JsonObject | None = None,
        properties: JsonObject | None = None,
        meta: JsonObject | None = None,
    ) -> Step:
        checked = None if properties is None else checked_object(properties, "properties")
        step = self.build_step({**(context or {}), "kind": kind, "verb": None}, properties=checked)
        step.meta = None if meta is None else checked_meta(meta, kind)
        return step

    def gate(self, name: str, *, decision: str, kind: str = "human", **properties: Any) -> None:
        """Record a completed `step.gate` in the caller's task. A denial stops nothing by itself."""
        checked = checked_object({**properties, "kind": kind}, "properties")
        step = captured_step(GATE, checked_text("step_name", name), checked, None)
        self.add_step(self.require_task(), step, {"decision": decision})

    def add_step(self, task: Task, step: Step, output: JsonObject | None) -> None:
        """`record_step` for a step that the caller described, with the hooks and gate checks."""
        if self._hooks.builds_properties:
            context = {"kind": step.kind, "verb": step.verb, "name": step.step_name}
            self._hooks.add_properties(step, {**context, self.arguments_key: step.input}, "")
        if step.kind == "step.gate":
            output = gate_output({"status": "success"} if output is None else output)
            check_gate_kind(step)
            extras = self._hooks.gate_properties(task.id, step, output["decision"])
            step.properties = deep_merge(step.properties, extras)
        self.record_step(task, step, output)

    def note_decision(self, task: Task, call: Call, approval: Approval, decision: str) -> None:
        """Put a person's answer about one call on record, as a gate that no rule sees."""
        self._desk.note_decision(task, call, approval, decision)
