"""Tool calls: judged with the arguments that the body will get, once for each run of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from crewai.events.stream_context import add_stream_sink, reset_stream_sinks
from crewai.events.types.tool_usage_events import ToolUsageErrorEvent
from crewai.hooks.dispatch import InterceptionPoint
from crewai.tools.tool_failure import ToolFailure
from pydantic import BaseModel

from kyvvu_core import KyvvuBlockedError, captured, setting
from kyvvu_crewai.action import (
    MEMORY_READ,
    MEMORY_WRITE,
    TOOL,
    Action,
    Labels,
    metadata_of,
    offered_name,
)
from kyvvu_crewai.errors import Stop
from kyvvu_crewai.hooks import hook
from kyvvu_crewai.kickoff import (
    Calls,
    Kickoff,
    current,
    current_or_adopted,
    entered_kickoff,
    listeners,
)
from kyvvu_crewai.wrapping import Invocation, off_loop, wrap

# By name, since older versions lack the last. It pages through a long result of an earlier step.
_CREWAI_TOOLS: dict[str, Labels] = {
    "RecallMemoryTool": MEMORY_READ,
    "RememberTool": MEMORY_WRITE,
    "DeferredToolResultReader": ("result_read_started", "step.self", "GET"),
}
_PYDANTICS_OWN = (vars(BaseModel)["model_validate"].__func__, BaseModel.model_dump)
running_tool: ContextVar[ToolCall | None] = ContextVar("kyvvu_tool_call", default=None)


class ToolCall(Calls):
    context: Any = None
    """That of CrewAI's hook, if an agent makes the call."""
    refusal: Stop | None = None
    error: BaseException | str | None = None
    mcp_result: Any = None
    may_go_on = has_run = False
    outer_state: tuple[ToolCall | None, Any, ExitStack | None]
    """What the hook after the tool puts back: the running tool, the sinks and the kickoff."""

    def admit_for_agent(self) -> None:
        try:
            self.admit(self.may_go_on)
        except Stop as refusal:
            self.refusal = refusal
            raise

    def before_body(self, arguments: dict[str, Any]) -> None:
        """In text mode, a retry is a step. So are arguments that have changed for the worse."""
        if self.refusal:
            raise self.refusal
        is_retry, self.has_run = self.has_run, True
        judged, self.action = self.action, self.action._replace(input=arguments)
        if is_retry or self.kickoff.is_worse(self.action, judged):
            self.fail(self.error or "superseded")
            self.error = None
            self.admit_for_agent()

    def on_event(self, source: Any, event: Any) -> None:
        if type(event) is ToolUsageErrorEvent and running_tool.get() is self:
            self.on_error(event.error)

    def on_error(self, error: BaseException | str) -> None:
        self.error = error
        self.refusal = self.refusal or self.kickoff.count_clients_block(error, self.may_go_on)

    def end(self, result: Any) -> None:
        if ToolFailure in type(result).__mro__:  # Pydantic makes `isinstance` slow.
            self.error = self.error or result.message
        if self.error is None:
            self.complete(self.mcp_result or result)
        else:
            self.fail(self.error)


async def as_step(
    call: Invocation, action: Action, shown: Callable[[Any], Any] = lambda result: result
) -> Any:
    """Inside a kickoff, a call that has no hook is one step. Policies see `shown(result)`."""
    if not (kickoff := current()):
        return await call.proceed()
    await (step := ToolCall(kickoff, action)).admit_for(call.is_async)
    try:
        with setting(running_tool, step):
            result = await call.proceed()
    except BaseException as error:
        await off_loop(call.is_async, step.fail, error)
        raise
    await off_loop(call.is_async, step.end, shown(result))
    return result


@functools.lru_cache(maxsize=256)
def _labels_and_is_mcp(tool_class: type) -> tuple[Labels, bool]:
    is_crewais = tool_class.__module__.startswith("crewai.tools.")
    labels = _CREWAI_TOOLS.get(tool_class.__name__, TOOL) if is_crewais else TOOL
    return labels, hasattr(tool_class, "original_tool_name")


def _as_validated(tool: Any, arguments: dict[str, Any]) -> Any:
    """CrewAI gives the body its schema's dump, which a serializer may change from the fields."""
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
        return arguments  # CrewAI is about to refuse them too.


def _action(tool: Any, name: str, arguments: dict[str, Any], metadata: dict[str, str]) -> Action:
    # Pydantic is slow to find a private attribute by itself.
    private = getattr(tool, "__pydantic_private__", None)
    original = (private and private.get("_original_tool")) or tool
    labels, is_mcp = _labels_and_is_mcp(original.__class__)
    if is_mcp:
        metadata = {**metadata, "mcp_tool": captured(original.original_tool_name)}
    body = getattr(original, "func", None) or getattr(original, "_run", None)
    # The second of two tools with one name is offered under another, which no policy names.
    name = offered_name(getattr(tool, "name", None) or name)
    return Action(labels, name, _as_validated(tool, arguments), metadata, body)


async def invoke_in_text_mode(call: Invocation) -> Any:
    wrap(call.subject, "func", _body_in_text_mode)
    return await call.proceed()


async def _body_in_text_mode(body: Invocation) -> Any:
    call = running_tool.get()
    watched = call and call.context and getattr(call.context.tool, "func", None)
    if not call or getattr(watched, "__wrapped__", None) is not body.function:
        return await body.proceed()
    call.before_body(body.kwargs)
    try:
        return await body.proceed()
    except Exception as error:
        call.on_error(error)
        raise


async def keep_mcp_result(call: Invocation) -> Any:
    result = await call.proceed()
    if (tool := running_tool.get()) and "mcp_tool" in tool.action.metadata:
        tool.mcp_result = result
    return result


async def run_by_code(call: Invocation) -> Any:
    """A flow's or a callback's own `tool.run()`."""
    tool, *positional = call.args
    action = _action(tool, tool.name, call.kwargs, metadata_of())
    if positional:  # CrewAI validates no such call.
        named = dict(zip(tool.args_schema.model_fields, positional, strict=False))
        action = action._replace(input={**named, **call.kwargs})
    return await as_step(call, action)


@hook(InterceptionPoint.PRE_TOOL_CALL, "first")
def _note_input(context: Any) -> None:
    """A hook that rebinds `tool_input` changes nothing: the body gets the first object."""
    context.first_tool_input = context.tool_input


def _enter_kickoff(context: Any) -> ExitStack:
    """Enter an adopted kickoff. A tool call outside any is one by itself."""
    with ExitStack() as stack:
        if not (kickoff := current_or_adopted(context.crew)) and listeners:
            kickoff = Kickoff(context.tool, list(listeners))
            stack.callback(kickoff.end, None)
            kickoff.open()
        if kickoff:
            stack.enter_context(kickoff.entered())
        return stack.pop_all()


@hook(InterceptionPoint.PRE_TOOL_CALL, "last")
def _before_tool(context: Any) -> None:
    arguments = context.tool_input = getattr(context, "first_tool_input", context.tool_input)
    stack = None if entered_kickoff.get() else _enter_kickoff(context)
    if not (kickoff := entered_kickoff.get()):
        return
    try:
        metadata = metadata_of(context.agent, context.task)
        call = ToolCall(kickoff, _action(context.tool, context.tool_name, arguments, metadata))
    except Exception as error:
        with stack or ExitStack():
            raise kickoff.runs[0].stop(error)  # noqa: B904 (stop sets the cause)
    # The words of a refusal must not become the crew's answer.
    call.context, call.may_go_on = context, not getattr(context.tool, "result_as_answer", False)
    call.outer_state = running_tool.get(), add_stream_sink(call.on_event), stack
    running_tool.set(call)
    call.admit_for_agent()


@hook(InterceptionPoint.POST_TOOL_CALL, "first")
def _after_tool(context: Any) -> str | None:
    """CrewAI drops what the hook before a tool raises, so a block ends the crew from here."""
    call, kickoff, refusal = running_tool.get(), current(), None
    # If another hook refused this call before ours saw it, `call` is an enclosing one.
    before = call and call.context
    if call and before and before.tool is context.tool and before.tool_input == context.tool_input:
        if context.tool is None:
            call.error = "Tool not found"
        call.end(context.raw_tool_result)
        refusal, (outer, sinks, stack) = call.refusal, call.outer_state
        running_tool.set(outer)
        reset_stream_sinks(sinks)
        if stack:
            stack.close()
    if kickoff:
        kickoff.check(even_if_ended=True)
    if isinstance(refusal, KyvvuBlockedError):
        return f"{refusal} The tool did not run. Do not repeat this call; try another way."
    if refusal:
        raise refusal
    return None
