"""Tool calls: judged with the arguments that the body will get, once for each run of it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from crewai.events.stream_context import add_stream_sink, reset_stream_sinks
from crewai.events.types.tool_usage_events import ToolUsageErrorEvent
from crewai.hooks.dispatch import InterceptionPoint
from crewai.tools.base_tool import BaseTool, Tool
from crewai.tools.structured_tool import CrewStructuredTool
from crewai.tools.tool_failure import ToolFailure
from crewai.utilities.string_utils import sanitize_tool_name
from pydantic import BaseModel

from kyvvu_core import KyvvuBlockedError, captured
from kyvvu_crewai.errors import Stop
from kyvvu_crewai.kickoff import (
    Admitted,
    Kickoff,
    current,
    entered_kickoff,
    join,
    metadata,
    private,
    setting,
    speaker,
)
from kyvvu_crewai.run import Action, Run
from kyvvu_crewai.wiring import Invocation, around, definer, hook

Labels = tuple[str, str, str]
"""A step's event, and its default kind and verb."""
TOOL = ("tool_usage_started", "step.resource", "POST")
MEMORY_READ = ("memory_query_started", "step.self", "GET")
MEMORY_WRITE = ("memory_save_started", "step.self", "POST")
# By name, since older versions lack the last. It pages through a long result of an earlier step.
_CREWAI_TOOLS: dict[str, Labels] = {
    "RecallMemoryTool": MEMORY_READ,
    "RememberTool": MEMORY_WRITE,
    "DeferredToolResultReader": ("result_read_started", "step.self", "GET"),
}
running_tool: ContextVar[ToolCall | None] = ContextVar("kyvvu_tool_call", default=None)
running_unhooked = ContextVar("kyvvu_unhooked_tool", default=False)


@functools.lru_cache(maxsize=4096)
def spelled(name: str) -> str:
    """A tool's name as CrewAI offers it. One that this would leave empty stays as written."""
    return sanitize_tool_name(name) or name


@functools.lru_cache(maxsize=256)
def _traits(tool_class: type) -> tuple[Labels, bool]:
    """Its labels, and whether it stands for a tool of an MCP server."""
    is_crewais = tool_class.__module__.startswith("crewai.tools.")
    labels = _CREWAI_TOOLS.get(tool_class.__name__, TOOL) if is_crewais else TOOL
    return labels, hasattr(tool_class, "original_tool_name")


class ToolCall:
    admitted: Admitted = ()
    refusal: Stop | None = None
    error: BaseException | str | None = None
    runs = 0

    def __init__(self, kickoff: Kickoff, context: Any, stack: ExitStack | None) -> None:
        self.kickoff, self.stack = kickoff, stack
        self.tool = tool = context.tool
        self.tool_input = context.tool_input
        # The second of two tools with one name is offered under another, which no policy names.
        self.name = spelled(getattr(tool, "name", None) or context.tool_name)
        self.about = metadata(context.agent, context.task)
        original = private(tool, "_original_tool") or tool
        self.labels, is_mcp = _traits(original.__class__)
        if is_mcp:
            self.about["mcp_tool"] = captured(original.original_tool_name)
        self.body = _body(original)
        self.arguments = _as_validated(tool, self.tool_input)
        # The words of a refusal must not become the crew's answer.
        self.may_go_on = not getattr(tool, "result_as_answer", False)
        # Set by hand, and undone in `finish`: context managers cost too much on this path.
        self._outer = running_tool.get(), speaker.get(), add_stream_sink(self.on_event)
        running_tool.set(self)
        speaker.set((context.agent, context.task))

    def admit(self) -> None:
        action = Action(*self.labels, self.name, self.arguments, self.about, True, self.body)
        try:
            self.admitted = self.kickoff.admit(action, may_go_on=self.may_go_on)
        except Stop as refusal:
            self.refusal = refusal
            raise

    def before_body(self, arguments: dict[str, Any]) -> None:
        """In text mode, CrewAI runs a failing body up to six times under one hook."""
        if self.refusal:
            raise self.refusal
        self.runs += 1
        judged, self.arguments = self.arguments, arguments
        if self.runs > 1 or (arguments != judged and self._is_worse_than(judged)):
            self.kickoff.finish(self.admitted, error=self.error or "superseded")
            self.admitted, self.error = (), None
            self.admit()

    def _is_worse_than(self, judged: dict[str, Any]) -> bool:
        """Whether the body's arguments break a policy that the judged ones do not.

        They may differ harmlessly, as by a generated default, and the call is already counted.
        """
        return any(
            self._blocking(run, self.arguments) - self._blocking(run, judged)
            for run in self.kickoff.runs
        )

    def _blocking(self, run: Run, arguments: dict[str, Any]) -> frozenset[str]:
        step = run.describe(Action(*self.labels, self.name, arguments, self.about, True))
        block = run.listener.check_step(run.task, step)
        return block.call.policies if block and block.call else frozenset()

    def on_event(self, source: Any, event: Any) -> None:
        if type(event) is ToolUsageErrorEvent and running_tool.get() is self:
            self.on_error(event.error)

    def on_error(self, error: BaseException | str) -> None:
        self.error = error
        self.refusal = self.refusal or self.kickoff.take_up(error, self.may_go_on)

    def finish(self, result: Any) -> None:
        if ToolFailure in type(result).__mro__:  # Pydantic makes `isinstance` slow.
            self.error = self.error or result.message
        elif self.tool is None:
            self.error = "Tool not found"
        self.kickoff.finish(self.admitted, result, self.error)
        running_tool.set(self._outer[0])
        speaker.set(self._outer[1])
        reset_stream_sinks(self._outer[2])
        if self.stack:
            self.stack.close()


def _body(tool: Any) -> object:
    return getattr(tool, "func", None) or getattr(tool, "_run", None)


def _as_validated(tool: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Coerced, with defaults, without unknown keys. If that fails here, it fails in CrewAI."""
    try:
        validate, dump = _validation(tool.args_schema)
        return dump(validate(arguments))
    except Exception:
        return arguments


@functools.lru_cache(maxsize=256)
def _validation(schema: Any) -> tuple[Callable[[Any], Any], Callable[[Any], dict[str, Any]]]:
    """Pydantic's core is called directly, unless the schema has its own way."""
    if schema is None or not schema.model_fields:
        return dict, dict
    if {definer(schema, "model_validate"), definer(schema, "model_dump")} != {BaseModel}:
        return schema.model_validate, schema.model_dump
    return schema.__pydantic_validator__.validate_python, schema.__pydantic_serializer__.to_python


@around(CrewStructuredTool, "invoke", "ainvoke")
@contextmanager
def _run_in_text_mode(call: Invocation) -> Iterator[None]:
    if not getattr(body := call.subject.func, "watched_by_kyvvu", False):
        call.subject.func = _watched(call.subject, body)
    yield


def _watched(tool: Any, body: Callable[..., Any]) -> Callable[..., Any]:
    def own_call(arguments: dict[str, Any]) -> ToolCall | None:
        call = running_tool.get()
        if call is None or call.tool is not tool:
            return None
        call.before_body(arguments)
        return call

    def watched(*args: Any, **arguments: Any) -> Any:
        call = own_call(arguments)
        try:
            return body(*args, **arguments)
        except Exception as error:
            if call:
                call.on_error(error)
            raise

    async def watched_async(*args: Any, **arguments: Any) -> Any:
        own_call(arguments)
        return await body(*args, **arguments)

    wrapper = functools.wraps(body)(watched_async if inspect.iscoroutinefunction(body) else watched)
    wrapper.watched_by_kyvvu = True  # type: ignore[attr-defined]
    return wrapper


@around(BaseTool, "run", "arun", unless=running_tool.get)
@around(Tool, "run", "arun", unless=running_tool.get)
@contextmanager
def _run_by_code(call: Invocation) -> Iterator[None]:
    """A flow's or a callback's own `tool.run()`. Inside another tool it is part of that one."""
    tool, kickoff = call.subject, current()
    if not kickoff or running_unhooked.get():
        yield
        return
    positional = dict(zip(tool.args_schema.model_fields, call.args, strict=False))
    # CrewAI validates only a call with no positional arguments.
    arguments = {**positional, **call.kwargs} if call.args else _as_validated(tool, call.kwargs)
    action = Action(*TOOL, spelled(tool.name), arguments, metadata(), True, _body(tool))
    with kickoff.performing(action, lambda: call.result), setting(running_unhooked, True):
        yield


@hook(InterceptionPoint.PRE_TOOL_CALL, "first")
def _note_input(context: Any) -> None:
    """A hook that rebinds `tool_input` changes nothing: the body gets the first object."""
    context.first_tool_input = context.tool_input


@hook(InterceptionPoint.PRE_TOOL_CALL, "last")
def _before_tool(context: Any) -> None:
    context.tool_input = getattr(context, "first_tool_input", context.tool_input)
    kickoff, stack = entered_kickoff(), None
    if not (kickoff := kickoff or join(stack := ExitStack(), context.crew, context.tool)):
        return
    try:
        call = ToolCall(kickoff, context, stack)
    except Exception as error:
        with stack or ExitStack():
            raise kickoff.runs[0].halt(error)  # noqa: B904 (halt sets the cause)
    call.admit()


@hook(InterceptionPoint.POST_TOOL_CALL, "first")
def _after_tool(context: Any) -> str | None:
    """CrewAI drops what the hook before a tool raises, so a block ends the crew from here."""
    call, refusal = running_tool.get(), None
    # If another hook refused this call before ours saw it, `call` is an enclosing one.
    if call and call.tool is context.tool and call.tool_input == context.tool_input:
        call.finish(context.raw_tool_result)
        refusal = call.refusal
    if (kickoff := entered_kickoff() or current()) and (stop := kickoff.stop):
        raise stop
    if refusal:
        if not isinstance(refusal, KyvvuBlockedError):
            raise refusal
        return f"{refusal} The tool did not run. Do not repeat this call; try another way."
    return None
