"""`KyvvuCapability`: puts a turn around each run, and judges its messages and output functions."""

from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_ai import DeferredToolRequests, ModelRetry, RunContext, ToolFailed
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ModelRequest, UserPromptPart
from pydantic_ai.output import OutputContext

from kyvvu_core import Kyvvu, KyvvuBlockedError, KyvvuConfigError, SdkRunner, SdkTurn, text_of
from kyvvu_pydantic_ai.models import GovernedModel
from kyvvu_pydantic_ai.tools import GovernedToolset, current_turn, finish_deferred, tool_call


class _Runner(SdkRunner):
    template_name, template_package = "pydantic_ai", "kyvvu_pydantic_ai.templates"
    framework = "pydantic-ai"


class KyvvuCapability(AbstractCapability[Any]):
    """Governs each run of an agent. `settings` are `template`, `on_blocked_tool` and `on_ask`."""

    def __init__(self, kyvvu: Kyvvu, **settings: Any) -> None:
        self.runner = _Runner(kyvvu, **settings)

    def end_conversation(self, conversation_id: str) -> None:
        """End the conversation's task. A later run with its messages has no history."""
        self.runner.end_conversation(conversation_id)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")  # To see what the others have rewritten.

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        outer, words = SdkTurn.current(), _words(ctx)
        # A delegate is part of its caller's conversation, whatever id it has.
        key = None if outer and outer.running_tool else ctx.conversation_id
        resumes = words is None and bool(ctx.messages)
        turn = SdkTurn(self.runner, key, words, resumes=resumes, work=ctx.conversation_id)
        async with turn:
            result = await handler()
            turn.is_paused = isinstance(result.output, DeferredToolRequests)
            if not turn.is_paused and result.output is not None:
                await turn.send(result.output)
            return result

    async def after_run(self, ctx: RunContext[Any], *, result: Any) -> Any:
        if (turn := SdkTurn.current()) and turn.failure:
            raise turn.failure  # Another capability's `on_run_error` has made an answer of it.
        return result

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        """Records the results with which a run is resumed, of the calls that had left it."""
        if results := getattr(node, "deferred_tool_results", None):
            for id, result in results.calls.items():
                await finish_deferred(id, result)
        return node

    def get_wrapper_toolset(self, toolset: Any) -> GovernedToolset:
        return GovernedToolset(toolset)

    def get_wrapper_model(self, model: Any) -> GovernedModel:
        return GovernedModel(model, current_turn())

    async def before_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        if not hasattr(AbstractCapability, "get_wrapper_model"):  # Older releases never call it.
            request_context.model = self.get_wrapper_model(request_context.model)
        return request_context

    async def after_tool_validate(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: dict[str, Any]
    ) -> dict[str, Any]:
        """Judges the calls that leave the run before any toolset is called."""
        if not tool_def.defer or ctx.tool_call_approved:
            return args
        turn, id = current_turn(), call.tool_call_id
        assert ctx.tool_manager and ctx.tool_manager.tools
        leaving = tool_call(turn, tool_def.name, args, ctx.tool_manager.tools[tool_def.name])
        if tool_def.kind == "unapproved":
            await turn.ask_later(leaving, id)
            return args
        try:
            await turn.admit_tool(leaving, id)
        except KyvvuBlockedError as block:
            raise ToolFailed(str(block)) from block
        await turn.hold(leaving, id)
        return args

    async def before_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any
    ) -> Any:
        if not output_context.has_function:
            return output
        if ctx.partial_output:
            raise ModelRetry("An output function runs only on whole arguments")
        if not (name := output_context.function_name):
            raise KyvvuConfigError(
                "Kyvvu cannot tell which output function this is: use ToolOutput"
            )
        arguments = _arguments(output_context, output)
        await current_turn().tool(name, arguments, may_go_on=False, id=_id(ctx)).aadmit()
        return output

    async def on_output_process_error(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, error: Exception
    ) -> Any:
        if output_context.has_function:
            await current_turn().acomplete(_id(ctx), error=error)
        raise error

    async def after_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any
    ) -> Any:
        if output_context.has_function:
            await current_turn().acomplete(_id(ctx), output)
        if not ctx.partial_output:
            await current_turn().send(output)  # `run_stream` hands it over before the run ends.
        return output


def _words(ctx: RunContext[Any]) -> str | None:
    """The user's new message: the prompt, or else the one that the history ends in."""
    last = ctx.messages[-1] if ctx.messages else None
    parts = last.parts if isinstance(last, ModelRequest) else ()
    said: Any = ctx.prompt or [part.content for part in parts if isinstance(part, UserPromptPart)]
    return text_of(said) if said else None


def _id(ctx: RunContext[Any]) -> str:
    return f"output {ctx.run_id} {ctx.run_step} {ctx.tool_call_id}"


def _arguments(context: OutputContext, output: Any) -> dict[str, Any]:
    """Hooks get the value alone, if an output function has one parameter."""
    names = (
        list(context.object_def.json_schema.get("properties", ()))
        if context.object_def
        else ["text"]
    )
    if isinstance(output, BaseModel) or is_dataclass(output):
        return vars(output)
    return {names[0]: output} if len(names) == 1 else dict(output)
