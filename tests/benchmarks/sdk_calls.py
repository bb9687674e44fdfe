"""What a tool call costs in the OpenAI Agents SDK, Pydantic AI and LangChain, above the same call
with no Kyvvu. All three run the same calls under 100 policies, in alternating rounds.

Stops if any verdict differs.
"""

import argparse
import asyncio
import gc
import json
import logging
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", PYDANTIC_AI_NO_VERSION_CHECK="1")

import agents
import pydantic_ai
import workload
from agents.tool_context import ToolContext
from langchain_calls_worker import TOOLS, governed
from langchain_calls_worker import one_task as langchain_task
from langchain_core.callbacks import BaseCallbackHandler
from openai.types.responses import ResponseOutputMessage
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from side_by_side import write_manifest

from kyvvu_core import KyvvuBlockedError, KyvvuWarning
from kyvvu_openai import KyvvuOpenAIRunner
from kyvvu_pydantic_ai import KyvvuCapability

CALLS, TIMED, TASKS = 64, 60, 8


async def body(text: str, url: str, region: str = "eu") -> str:
    """Does nothing."""
    return "ok"


async def timed(kv, calls, invoke):
    """The CPU seconds of each call, and whether it was blocked."""
    measured = []
    for index, (name, text, url) in enumerate(calls):
        if kv and index % 4 == 0:
            kv.add_step("step.model", "think")
        arguments, began = json.dumps({"text": text, "url": url}), time.process_time()
        is_blocked = await invoke(name, arguments, f"call-{index}")
        measured.append((time.process_time() - began, is_blocked))
    return measured[-TIMED:]


class OpenAI(agents.Model):
    """Makes the calls as the SDK's loop would, from inside the run's one model call."""

    model = "think"
    tools = [agents.function_tool(body, name_override=name) for name in TOOLS]

    def __init__(self, kv):
        self.kv, self.runner = kv, KyvvuOpenAIRunner(kv) if kv else agents.Runner
        self.agent = agents.Agent("bench", model=self, tools=self.tools, hooks=agents.AgentHooks())
        if kv:
            self.runner.blocks_told = CALLS

    async def run(self, calls):
        self.calls = calls
        await self.runner.run(self.agent, "go")
        return self.measured

    async def get_response(self, *, tools, **_):
        offered = {tool.name: tool for tool in tools}

        async def invoke(name, arguments, id):
            context = ToolContext(None, tool_name=name, tool_call_id=id, tool_arguments=arguments)
            await self.agent.hooks.on_tool_start(context, self.agent, offered[name])
            return await offered[name].on_invoke_tool(context, arguments) != "ok"

        self.measured = await timed(self.kv, self.calls, invoke)
        content = [{"type": "output_text", "text": "done", "annotations": []}]
        done = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
        reply = ResponseOutputMessage(**done, content=content)
        return agents.ModelResponse([reply], agents.Usage(), None)

    def stream_response(self, *arguments, **options):
        raise NotImplementedError


class PydanticAI(AbstractCapability):
    """Makes the calls through the run's tool manager, after its one model call."""

    def __init__(self, kv):
        self.kv, governing = kv, KyvvuCapability(kv) if kv else AbstractCapability()
        if kv:
            governing.runner.blocks_told = CALLS
        model = FunctionModel(self.reply, model_name="think")
        tools = [pydantic_ai.Tool(body, name=name) for name in TOOLS]
        self.agent = pydantic_ai.Agent(model, tools=tools, capabilities=[self, governing])

    async def reply(self, messages, info):
        return ModelResponse([TextPart("done")])

    async def run(self, calls):
        self.calls = calls
        await self.agent.run("go")
        return self.measured

    async def before_model_request(self, ctx, request_context):
        async def invoke(name, arguments, id):
            try:
                await ctx.tool_manager.handle_call(ToolCallPart(name, arguments, id))
            except Exception as error:
                assert "blocked" in str(error), error
                return True
            return False

        self.measured = await timed(self.kv, self.calls, invoke)
        return request_context


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore", KyvvuWarning)
    logging.getLogger("kyvvu").setLevel(logging.ERROR)  # These models report no tokens.
    workload.BOUNDARIES += ["chain", "user_input", "agent_response"]
    folder = tempfile.TemporaryDirectory()
    kv, handler, _ = governed("kyvvu_core", write_manifest(Path(folder.name), 100))
    loop = asyncio.new_event_loop()

    def in_sdk(sdk):
        bare, judged = sdk(None), sdk(kv)
        return lambda calls: [loop.run_until_complete(each.run(calls)) for each in (bare, judged)]

    def in_langchain(calls):
        pairs = (None, BaseCallbackHandler()), (kv, handler)
        return [langchain_task(*pair, KyvvuBlockedError, calls, TIMED) for pair in pairs]

    frameworks = {"LangChain": in_langchain}
    frameworks |= {"OpenAI Agents SDK": in_sdk(OpenAI), "Pydantic AI": in_sdk(PydanticAI)}
    costs = {name: [] for name in frameworks}
    for number in range(rounds + 1):  # The first warms up.
        tasks = [list(workload.calls(CALLS, f"{number} {task}")) for task in range(TASKS)]
        verdicts = []
        for name, run in frameworks.items():
            gc.collect()
            pairs = [pair for calls in tasks for pair in zip(*run(calls), strict=True)]
            extra = [judged - bare for (bare, _), (judged, block) in pairs if not block]
            costs[name].append(statistics.mean(extra) * 1e6)
            verdicts.append([bool(block) for _, (_, block) in pairs])
        assert all(each == verdicts[0] for each in verdicts), "The verdicts differ"
    medians = {name: statistics.median(each[1:]) for name, each in costs.items()}
    print("| A tool call in | Costs | Of LangChain's, at most 1 |\n|---|--:|--:|")
    for name, cost in medians.items():
        print(f"| {name} | {cost:.0f} µs | {cost / medians['LangChain']:.2f} |")


if __name__ == "__main__":
    main()
