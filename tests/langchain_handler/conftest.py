import asyncio
import sys

import pytest
from chain_support import Desk
from support import client

from kyvvu_langchain import KyvvuLangChainHandler


class Governed:
    """A client with these policies. Each config has a new handler, which must not matter."""

    def __init__(self, *policies, **settings):
        self.kv = client(*policies, **settings)
        self.records = self.kv.records
        self.handler = KyvvuLangChainHandler(self.kv)

    def config(self, thread=None, **more):
        threaded = {} if thread is None else {"configurable": {"thread_id": thread}}
        return {"callbacks": [KyvvuLangChainHandler(self.kv)], **threaded, **more}

    def named(self, name):
        return [each for each in self.records if each["step_name"] == name]

    def statuses(self, name):
        return [each["output"]["status"] for each in self.named(name)]

    def task_count(self):
        return len({each["task_id"] for each in self.records})


@pytest.fixture
def govern():
    return Governed


@pytest.fixture
def desk():
    return Desk()


async def _drain(stream):
    return [each async for each in stream]


WAYS = {
    "invoke": lambda it, input, config: it.invoke(input, config),
    "stream": lambda it, input, config: list(it.stream(input, config)),
    "batch": lambda it, input, config: it.batch([input], config),
    "ainvoke": lambda it, input, config: asyncio.run(it.ainvoke(input, config)),
    "astream": lambda it, input, config: asyncio.run(_drain(it.astream(input, config))),
    "abatch": lambda it, input, config: asyncio.run(it.abatch([input], config)),
    "astream_events": lambda it, input, config: asyncio.run(
        _drain(it.astream_events(input, config, version="v2"))
    ),
}


@pytest.fixture(params=WAYS)
def run(request):
    """Each way to run a runnable."""
    return WAYS[request.param]


@pytest.fixture
def run_pausing(run, request):
    """The same, for a graph that calls `interrupt`."""
    if sys.version_info < (3, 11) and request.node.callspec.params["run"].startswith("a"):
        pytest.skip("LangGraph cannot interrupt an async node before Python 3.11")
    return run
