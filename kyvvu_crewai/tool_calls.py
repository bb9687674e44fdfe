"""Tool calls: judged with the arguments that the body will get, once for each run of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from crewai.events.stream_context import add_stream_sink, reset_stream_sinks
from crewai.events.types.tool_usage_events import ToolUsageErrorEvent
from crewai.hooks.dispatch import InterceptionPoint
from crewai.tools.base_tool import BaseTool, Tool
from crewai.tools.structured_tool import CrewStructuredTool
from crewai.tools.tool_failure import ToolFailure
from pydantic import BaseModel

from kyvvu_core import KyvvuBlockedError, captured, setting
from kyvvu_crewai.action import MEMORY_READ, MEMORY_WRITE, TOOL, Action, Labels, metadata, spelled
from kyvvu_crewai.errors import Stop
from kyvvu_crewai.kickoff import Admitted, Kickoff, current, entered_kickoff, finish, join
from kyvvu_crewai.wiring import Invocation, around, hook, wrap

# By name, since older versions lack the last. It pages through a long result of an earlier step.
_CREWAI_TOOLS: dict[str, Labels] = {
    "RecallMemoryTool": MEMORY_READ,
    "RememberTool": MEMORY_WRITE,
    "DeferredToolResultReader": ("result_read_started", "step.self", "GET"),
}
_PYDANTICS_OWN = (vars(BaseModel)["model_validate"].__func__, BaseModel.model_dump)
running_tool: ContextVar[ToolCall | None] = ContextVar("kyvvu_tool_call", default=None)


class ToolCall:
    admitted: Admitted = ()
    refusal: Stop | None = None
    error: BaseException | str | None = None
    has_run = False
    undo: tuple[ToolCall | None, Any, ExitStack | None]

    def __init__(self, kickoff: Kickoff, action: Action, context: Any = None) -> None:
        """`context` is that of CrewAI's hook, if an agent makes the call."""
        self.kickoff, self.action, self.context = kickoff, action, context
        # The words of a refusal must not become the crew's answer.
        self.may_go_on = bool(context) and not getattr(context.tool, "result_as_answer", False)

    def admit(self) -> None:
        try:
            self.admitted = self.kickoff.admit(self.action, self.may_go_on)
        except Stop as refusal:
            self.refusal = refusal
            raise

    def before_body(self, arguments: dict[str, Any]) -> None:
        """In text mode, CrewAI runs a failing body up to six times under one hook."""
        if self.refusal:
            raise self.refusal
        is_retry, self.has_run = self.has_run, True
        judged, self.action = self.action, self.action._replace(input=arguments)
        if is_retry or self.kickoff.is_worse(self.action, judged):
            finish(self.admitted, error=self.error or "superseded")
            self.admitted, self.error = (), None
            self.admit()

    def on_event(self, source: Any, event: Any) -> None:
        if type(event) is ToolUsageErrorEvent and running_tool.get() is self:
            self.on_error(event.error)

    def on_error(self, error: BaseException | str) -> None:
        self.error = error
        self.refusal = self.refusal or self.kickoff.take_up(error, self.may_go_on)


def as_step(
    call: Invocation, action: Action, outcome: Callable[[Any], Any] = lambda result: result
) -> Iterator[None]:
    """Around a call that CrewAI makes with no hook: inside a kickoff, it is one step."""
    if not (kickoff := current()):
        yield
        return
    admitted = kickoff.admit(action)
    try:
        with setting(running_tool, ToolCall(kickoff, action)):
            yield
    except BaseException as error:
        finish(admitted, error=error)
        raise
    finish(admitted, outcome(call.result))


@functools.lru_cache(maxsize=256)
def _traits(tool_class: type) -> tuple[Labels, bool]:
    """Its labels, and whether it stands for a tool of an MCP server."""
    is_crewais = tool_class.__module__.startswith("crewai.tools.")
    labels = _CREWAI_TOOLS.get(tool_class.__name__, TOOL) if is_crewais else TOOL
    return labels, hasattr(tool_class, "original_tool_name")


def _as_validated(tool: Any, arguments: dict[str, Any]) -> Any:
    """Coerced, with defaults, without unknown keys. If that fails here, it fails in CrewAI."""
    try:
        schema = tool.args_schema
        if not schema.__pydantic_fields__:
            return arguments.copy()
        if (schema.model_validate.__func__, schema.model_dump) != _PYDANTICS_OWN:
            return schema.model_validate(arguments).model_dump()
        # The same, without the cost of those two methods.
        validated = schema.__pydantic_validator__.validate_python(arguments)
        return schema.__pydantic_serializer__.to_python(validated)
    except Exception:
        return arguments


def _action(tool: Any, name: str, arguments: dict[str, Any], about: dict[str, str]) -> Action:
    # Pydantic is slow to find a private attribute by itself.
    private = getattr(tool, "__pydantic_private__", None)
    original = (private and private.get("_original_tool")) or tool
    labels, is_mcp = _traits(original.__class__)
    if is_mcp:
        about = {**about, "mcp_tool": captured(original.original_tool_name)}
    body = getattr(original, "func", None) or getattr(original, "_run", None)
    # The second of two tools with one name is offered under another, which no policy names.
    name = spelled(getattr(tool, "name", None) or name)
    return Action(labels, name, _as_validated(tool, arguments), about, body)


@around(CrewStructuredTool, "invoke", "ainvoke")
def _run_in_text_mode(call: Invocation) -> Iterator[None]:
    wrap(call.subject, ("func",), _body_in_text_mode)
    yield


def _body_in_text_mode(body: Invocation) -> Iterator[None]:
    call = running_tool.get()
    watched = call and call.context and getattr(call.context.tool, "func", None)
    if not call or getattr(watched, "__wrapped__", None) is not body.function:
        yield
        return
    call.before_body(body.kwargs)
    try:
        yield
    except Exception as error:
        call.on_error(error)
        raise


@around(BaseTool, "run", "arun", unless=running_tool.get)
@around(Tool, "run", "arun", unless=running_tool.get)
def _run_by_code(call: Invocation) -> Iterator[None]:
    """A flow's or a callback's own `tool.run()`. Inside another tool it is part of that one."""
    tool, *positional = call.args
    action = _action(tool, tool.name, call.kwargs, metadata())
    if positional:  # CrewAI validates no such call.
        named = dict(zip(tool.args_schema.model_fields, positional, strict=False))
        action = action._replace(input={**named, **call.kwargs})
    yield from as_step(call, action)


@hook(InterceptionPoint.PRE_TOOL_CALL, "first")
def _note_input(context: Any) -> None:
    """A hook that rebinds `tool_input` changes nothing: the body gets the first object."""
    context.first_tool_input = context.tool_input


@hook(InterceptionPoint.PRE_TOOL_CALL, "last")
def _before_tool(context: Any) -> None:
    arguments = context.tool_input = getattr(context, "first_tool_input", context.tool_input)
    kickoff, stack = entered_kickoff.get(), None
    if not (kickoff := kickoff or join(stack := ExitStack(), context.crew, context.tool)):
        return
    try:
        about = metadata(context.agent, context.task)
        call = ToolCall(
            kickoff, _action(context.tool, context.tool_name, arguments, about), context
        )
    except Exception as error:
        with stack or ExitStack():
            raise kickoff.runs[0].halt(error)  # noqa: B904 (halt sets the cause)
    # Undone by hand after the tool: context managers cost too much on this path.
    call.undo = running_tool.get(), add_stream_sink(call.on_event), stack
    running_tool.set(call)
    call.admit()


@hook(InterceptionPoint.POST_TOOL_CALL, "first")
def _after_tool(context: Any) -> str | None:
    """CrewAI drops what the hook before a tool raises, so a block ends the crew from here."""
    call, refusal = running_tool.get(), None
    # If another hook refused this call before ours saw it, `call` is an enclosing one.
    before = call and call.context
    if call and before and before.tool is context.tool and before.tool_input == context.tool_input:
        result, error, refusal = context.raw_tool_result, call.error, call.refusal
        if ToolFailure in type(result).__mro__:  # Pydantic makes `isinstance` slow.
            error = error or result.message
        finish(call.admitted, result, "Tool not found" if context.tool is None else error)
        outer, sinks, stack = call.undo
        running_tool.set(outer)
        reset_stream_sinks(sinks)
        if stack:
            stack.close()
    if kickoff := entered_kickoff.get() or current():
        kickoff.check(even_if_ended=True)
    if refusal:
        if not isinstance(refusal, KyvvuBlockedError):
            raise refusal
        return f"{refusal} The tool did not run. Do not repeat this call; try another way."
    return None
