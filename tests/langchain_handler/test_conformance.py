"""The core's checks for every integration, on `create_agent`."""

import asyncio
import sys

import pytest
from chain_support import call, scripted
from langchain.agents import create_agent

from kyvvu_core.testing import IntegrationSuite
from kyvvu_langchain import KyvvuLangChainHandler


def prepared(kv, script):
    calls = [[call(name, **arguments) for name, arguments in each] for each in script.calls]
    agent = create_agent(scripted(*calls, script.answer, usage=script.usage), script.tools)
    return agent, {"messages": [script.request]}, {"callbacks": [KyvvuLangChainHandler(kv)]}


class TestSync(IntegrationSuite):
    def run_agent(self, kv, script):
        agent, *arguments = prepared(kv, script)
        return agent.invoke(*arguments)["messages"][-1].text

    def stream_agent(self, kv, script):
        agent, *arguments = prepared(kv, script)
        return (chunk.text for chunk, _ in agent.stream(*arguments, stream_mode="messages"))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Async code gets no config before 3.11")
class TestAsync(IntegrationSuite):
    def run_agent(self, kv, script):
        agent, *arguments = prepared(kv, script)
        return asyncio.run(agent.ainvoke(*arguments))["messages"][-1].text
