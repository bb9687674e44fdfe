"""Judges the calls of the tools that run in this process."""

import copy
import inspect
import shlex
from functools import lru_cache, partial
from typing import Any

from agents import FunctionTool, RunConfig
from agents import tool as sdk
from agents.function_schema import function_schema
from agents.tool_context import ToolContext

from kyvvu_core import Call, Decision, KyvvuError, SdkTurn, captured


def govern_tool(tool: Any) -> None:
    """Put ours in the place of what runs a shell, custom or patch tool."""
    if is_governed(tool):
        return
    if getattr(tool, "executor", None):
        tool.executor = GovernedExecutor(tool).shell
    elif isinstance(tool, sdk.CustomTool):
        tool.on_invoke_tool = GovernedExecutor(tool).custom
    elif isinstance(tool, sdk.ApplyPatchTool):
        tool.editor = GovernedEditor(tool)


def is_governed(tool: Any) -> bool:
    runs = getattr(tool, "executor", None) or getattr(tool, "on_invoke_tool", None)
    owner = getattr(tool, "editor", getattr(runs, "__self__", None))
    return isinstance(owner, GovernedFunction | GovernedExecutor | GovernedEditor)


class RunTurn(SdkTurn):
    config: RunConfig
    yes: Decision
    """Stands for each approval in the state that the run was resumed with."""


class GovernedFunction:
    """Has a copy of a function or MCP tool, `tool`, to offer in its place during one turn."""

    def __init__(self, own: FunctionTool, turn: RunTurn, may_go_on: bool) -> None:
        self._own, self._turn, self._may_go_on = own, turn, may_go_on
        self.tool = _with(own, on_invoke_tool=self._invoke)
        if own.needs_approval or turn.pauses_to_ask:
            self.tool.needs_approval = self._needs_approval

    def _call(self, arguments: dict[str, Any] | str) -> Call:
        own, function = self._own, getattr(self._own, "__wrapped__", None)
        schema = _parameters(function) if inspect.isroutine(function) else own.params_json_schema
        details: Any = {"schema": schema, "function": function, "may_go_on": self._may_go_on}
        return self._turn.tool(own.name, arguments, **details)

    async def _needs_approval(self, context: Any, arguments: dict[str, Any], id: str) -> bool:
        call = self._call(arguments)
        return await _pauses(self._turn, call, id, self._own, context, captured(call.arguments))

    async def _invoke(self, ctx: ToolContext[Any], input: str) -> Any:
        turn, call, id = self._turn, self._call(input), ctx.tool_call_id
        answer = turn.yes if ctx.is_tool_approved(self._own.qualified_name, id) else None
        # The SDK turns an error into an ordinary result, so a copy runs that tells us of it.
        body = copy.copy(_with(self._own, strict_json_schema=False))
        sdk.set_function_tool_failure_error_function(body, self._failed)
        try:
            result = await turn.run_tool(call, id, answer, lambda: body.on_invoke_tool(ctx, input))
        except KyvvuError as block:
            # Raising would cancel its siblings midway. A stopped turn raises at its next step.
            return str(block)
        if result is None and self._own._agent_instance:  # That agent has paused.
            await turn.hold(call, id)
        else:
            is_text_block = isinstance(result, dict) and result.keys() == {"type", "text"}
            await call.acomplete([result] if is_text_block else result)
        return result

    async def _failed(self, context: Any, error: Exception) -> Any:
        if isinstance(error, KyvvuError) or not (call := self._turn.running_tool):
            raise error
        await call.afail(error)
        handle = sdk.maybe_invoke_function_tool_failure_error_function
        return await handle(function_tool=self._own, context=context, error=error)


class GovernedExecutor:
    """Runs the calls of a shell or custom tool. Outside a governed run it only passes them on."""

    def __init__(self, tool: Any) -> None:
        self._own, tool.needs_approval = copy.copy(tool), self._needs_approval

    def _call(self, turn: RunTurn, given: Any) -> Call:
        if isinstance(given, str):
            return turn.tool(self._own.name, {"text": given})
        lines = given.commands if hasattr(given, "commands") else [shlex.join(given.command)]
        arguments = {"command": "\n".join(lines)}
        return turn.tool(self._own.name, arguments, event={"tool_type": "shell"})

    async def _needs_approval(self, context: Any, given: Any, id: str) -> bool:
        turn = RunTurn.current()
        return await _pauses(turn, turn and self._call(turn, given), id, self._own, context, given)

    async def shell(self, request: Any) -> Any:
        execute = partial(_awaited, self._own.executor, request)
        return await self._run(
            request.ctx_wrapper, request.data.action, request.data.call_id, execute
        )

    async def custom(self, context: ToolContext[Any], text: str) -> Any:
        execute = partial(_awaited, self._own.on_invoke_tool, context, text)
        return await self._run(context, text, context.tool_call_id, execute)

    async def _run(self, context: Any, given: Any, id: str, execute: Any) -> Any:
        if not (turn := RunTurn.current()):
            return await execute()
        call = self._call(turn, given)
        answer = turn.yes if context.is_tool_approved(self._own.name, id) else None
        try:
            result = await turn.run_tool(call, id, answer, execute)
        except KyvvuError as block:
            return str(block)
        await call.acomplete(result)
        return result


class GovernedEditor:
    """Becomes a patch tool's editor. A block raises, so the SDK drops the rest of the patch."""

    def __init__(self, tool: Any) -> None:
        self._name, self._own = tool.name, tool.editor

    async def create_file(self, operation: Any) -> Any:
        edit = partial(_awaited, getattr(self._own, operation.type), operation)
        if not (turn := RunTurn.current()):
            return await edit()
        arguments = {"path": operation.path, "diff": operation.diff, "new_path": operation.move_to}
        call = turn.tool(self._name, arguments, event={"tool_type": operation.type})
        result = await turn.run_tool(call, "", None, edit)
        if getattr(result, "status", None) == "failed":
            await call.afail("The editor reported a failure", result=result)
        await call.acomplete(result)
        return result

    update_file = delete_file = create_file


class McpErrors:
    """Becomes an MCP server's `custom_data_extractor`, the one hook that is told of an error."""

    def __init__(self, server: Any) -> None:
        self._own, server.custom_data_extractor = server.custom_data_extractor, self

    async def __call__(self, reply: Any) -> Any:
        if reply.is_error and (turn := RunTurn.current()) and (call := turn.running_tool):
            await call.afail("The server reported an error", result=reply.tool_output)
        return self._own and await _awaited(self._own, reply)


async def _pauses(turn: Any, call: Any, id: str, tool: Any, context: Any, given: Any) -> bool:
    """Whether the tool itself wants an approval, or a policy does. One yes answers both."""
    wanted = tool.needs_approval
    wanted = await _awaited(wanted, context, given, id) if callable(wanted) else wanted
    is_asked = turn and (wanted or turn.pauses_to_ask) and await turn.ask_later(call, id)
    return bool(wanted or is_asked)


def _with(tool: FunctionTool, **changes: Any) -> FunctionTool:
    changed = object.__new__(type(tool))  # `copy.copy` would rebuild a strict schema, slowly.
    vars(changed).update(vars(tool), **changes)
    return changed


async def _awaited(function: Any, *arguments: Any) -> Any:
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result


@lru_cache(maxsize=1024)
def _parameters(function: Any) -> Any:
    return function_schema(function, strict_json_schema=False).params_pydantic_model
