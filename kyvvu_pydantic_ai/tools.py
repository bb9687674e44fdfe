"""Judges each call of a function tool, MCP tool or other toolset, with its final arguments."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, RunContext, ToolFailed, ToolReturn
from pydantic_ai.messages import RetryPromptPart
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset

from kyvvu_core import Call, Decision, KyvvuBlockedError, SdkTurn


@dataclass
class GovernedToolset(WrapperToolset[Any]):
    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        turn, id = current_turn(), ctx.tool_call_id or ""
        call, answer = tool_call(turn, name, tool_args, tool), _answer(ctx)
        # A yes to other arguments than these is no answer, so the run asks again.
        may_ask = turn.pauses_to_ask and not (answer and turn.is_paused_at(call, id))
        if may_ask and (request := await turn.ask_later(call, id)):
            raise ApprovalRequired({"kyvvu": request.as_json()})
        body = partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        try:
            result = await turn.run_tool(call, id, answer, body, (ApprovalRequired, CallDeferred))
        except KyvvuBlockedError as block:
            # Raising it would cancel its siblings midway. A stopped turn raises at its next step.
            raise ToolFailed(str(block)) from block
        await call.acomplete(_value(result))
        return result


async def finish_deferred(id: str, result: Any) -> None:
    """End a call that left the run, with the result that the caller has brought."""
    if call := current_turn().held(id):
        has_failed = isinstance(result, Exception | RetryPromptPart)
        await (call.afail(str(result)) if has_failed else call.acomplete(_value(result)))


def _value(result: Any) -> Any:
    return result.return_value if isinstance(result, ToolReturn) else result


def current_turn() -> SdkTurn:
    turn = SdkTurn.current()
    assert turn, "Pydantic AI carries the context of wrap_run into the whole run"
    return turn


def tool_call(turn: SdkTurn, name: str, arguments: dict[str, Any], tool: Any) -> Call:
    """Pydantic AI has converted a function's arguments. Those of other tools go by their schema."""
    try:
        function = getattr(tool, "source_tool", tool).call_func.__self__.function
    except AttributeError:
        function = None
    schema = None if function else tool.tool_def.parameters_json_schema
    return turn.tool(name, arguments, schema=schema, function=function)


def _answer(ctx: RunContext[Any]) -> Decision | None:
    if not ctx.tool_call_approved:
        return None
    said = ctx.tool_call_metadata or {}
    return Decision(True, said.get("by"), said.get("reason"), said.get("groups", ()))
