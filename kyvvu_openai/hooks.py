"""Gives an agent the hooks and tools that govern it. Outside a governed run they do nothing.

They go on the agent itself, since one that runs as a tool does not get the run's hooks.
"""

from functools import partial
from typing import Any

from agents import Agent, AgentHooks, ComputerTool, FunctionTool, Handoff, ItemHelpers
from agents.models import get_default_model

from kyvvu_core import KyvvuConfigError, in_thread
from kyvvu_openai.tools import GovernedFunction, McpErrors, RunTurn, govern_tool, is_governed

_HOSTED = {"web_search", "file_search", "code_interpreter", "image_generation", "hosted_mcp"}
_HOSTED_ITEMS = {f"{name}_call": name for name in _HOSTED} | {"shell_call_output": "shell"}


def govern(agent: Any, seen: set[int] | None = None) -> None:
    """Give the hooks to an agent, and to all those that it can hand off to or call as tools."""
    seen = seen or set()
    if agent is None or id(agent) in seen:
        return
    seen.add(id(agent))
    if not isinstance(agent.hooks, _Hooks):
        agent.hooks = _Hooks(agent.hooks or AgentHooks())
    agent.get_all_tools = partial(_tools, agent)
    for tool in agent.tools:
        if isinstance(tool, FunctionTool):
            govern(tool._agent_instance, seen)
        else:
            govern_tool(tool)
    for server in agent.mcp_servers:
        if not isinstance(server.custom_data_extractor, McpErrors):
            McpErrors(server)
    for each in agent.handoffs:
        if isinstance(each, Handoff) and not isinstance(each.on_invoke_handoff, _Handoff):
            each.on_invoke_handoff = _Handoff(each)
        govern(each if isinstance(each, Agent) else each._agent_ref and each._agent_ref(), seen)


async def _tools(agent: Agent[Any], context: Any) -> list[Any]:
    """The tools for one model call, with those of MCP servers and any that were added since."""
    tools, offered = await type(agent).get_all_tools(agent, context), list[Any]()
    if not (turn := RunTurn.current()):
        return tools
    govern(agent)
    may_go_on = agent.tool_use_behavior == "run_llm_again"  # Or a refusal could be the answer.
    for tool in tools:
        is_hosted = tool.name in _HOSTED or getattr(tool, "executor", True) is None
        if isinstance(tool, FunctionTool):
            offered.append(GovernedFunction(tool, turn, may_go_on).tool)
        elif not is_hosted or await turn.may_offer(tool.name):
            offered.append(tool)
    return offered


class _Handoff:
    """Judges a handoff before its callback runs."""

    def __init__(self, handoff: Handoff[Any, Any]) -> None:
        self._handoff, self._invoke = handoff, handoff.on_invoke_handoff

    async def __call__(self, context: Any, input: str) -> Any:
        if turn := RunTurn.current():
            name, schema = self._handoff.tool_name, self._handoff.input_json_schema
            await turn.tool(name, input, schema=schema, may_go_on=False).arecord()
        return await self._invoke(context, input)


class _Hooks(AgentHooks[Any]):
    """Judges model calls, handoffs and the answer, and then calls the agent's `own` hooks."""

    def __init__(self, own: AgentHooks[Any]) -> None:
        self.own = own
        vars(self).update(on_start=own.on_start)  # Nothing to judge.

    async def on_llm_start(self, context: Any, agent: Any, system: str | None, items: Any) -> None:
        if turn := RunTurn.current():
            if not turn.running_tool:
                await turn.end_pauses()
            model = turn.config.model or agent.model or get_default_model()
            name = model if isinstance(model, str) else getattr(model, "model", "unknown")
            await turn.model(str(name), [system, items], id=id(context)).aadmit()
        await self.own.on_llm_start(context, agent, system, items)

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        if turn := RunTurn.current():
            items = response.output
            text = "".join(ItemHelpers.extract_text(item) or "" for item in items)
            await turn.acomplete(str(id(context)), text, usage=response.usage, reply=items)
            for item in items:
                if item.type == "mcp_call":
                    await turn.record_hosted(item.name, item.arguments, item.output)
                elif item.type == "mcp_approval_request":
                    asked = turn.tool(item.name, item.arguments, may_go_on=False)
                    await in_thread(asked.record_if_blocked)
                elif item.type == "computer_call":  # No later hook shows its actions.
                    actions = [each.to_dict() for each in item.actions or [item.action]]
                    await turn.tool(
                        "computer", {"actions": actions}, may_go_on=False, id="computer"
                    ).aadmit()
                elif name := _HOSTED_ITEMS.get(item.type):
                    action = getattr(item, "action", None) or item
                    await turn.record_hosted(name, vars(action), item)
            if turn.is_streamed and not turn.running_tool:
                await turn.end_reply(text)
        await self.own.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        if (turn := RunTurn.current()) and not is_governed(tool):
            if not isinstance(tool, ComputerTool):
                turn.stop(KyvvuConfigError(f"Kyvvu cannot judge the tool {tool.name!r}"))
            if turn.stopped:
                raise turn.stopped
        await self.own.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
        if isinstance(tool, ComputerTool) and (turn := RunTurn.current()):
            await turn.acomplete("computer")
        await self.own.on_tool_end(context, agent, tool, result)

    async def on_handoff(self, context: Any, agent: Any, source: Any) -> None:
        if turn := RunTurn.current():
            govern(agent)
            if any(each is agent for each in source.handoffs):  # It has no `Handoff`.
                await turn.tool(Handoff.default_tool_name(agent), {}, may_go_on=False).arecord()
        await self.own.on_handoff(context, agent, source)

    async def on_end(self, context: Any, agent: Any, output: Any) -> None:
        if (turn := RunTurn.current()) and not turn.running_tool:
            await turn.send(output)
        await self.own.on_end(context, agent, output)
