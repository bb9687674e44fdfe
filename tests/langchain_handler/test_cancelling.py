"""A call that nobody waits for any more cannot be approved."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from chain_support import WRITES_NEED_GATE, call, scripted
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from support import LateApprover

from kyvvu_core import TaskClosedError

HI = {"messages": ["hi"]}


def agent(pay):
    return create_agent(scripted(call("pay", amount=1), "ok"), [pay], checkpointer=InMemorySaver())


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("what", ["tool", "agent", "tool in a turn that goes on"])
def test_a_cancelled_call_is_withdrawn(govern, desk, what, is_async):
    approver = LateApprover()
    g = govern(WRITES_NEED_GATE, plugins=[approver])

    @tool("pay")
    async def pay_async(amount: int) -> None:
        """Pays."""
        desk.pay.func(amount)

    async def cancel(work):
        running = asyncio.ensure_future(work)
        await asyncio.to_thread(approver.was_asked.wait, 30)
        running.cancel()
        await asyncio.wait([running])
        await asyncio.to_thread(approver.say_yes)

    pay = pay_async if is_async else desk.pay
    if what == "agent":
        asyncio.run(cancel(agent(pay).ainvoke(HI, g.config("t"))))
    elif what == "tool":
        asyncio.run(cancel(pay.ainvoke({"amount": 1}, g.config())))
    else:
        with g.handler.turn("t"):
            asyncio.run(cancel(pay.ainvoke({"amount": 1}, g.config())))
    assert (approver.was_withdrawn, desk.ran, g.statuses("pay")) == (True, [], ["blocked"])
    (answer,) = g.named("approval")
    assert "withdrawn" in answer["properties"]["approval"]["reason"]


@pytest.mark.parametrize("thread", [None, "t"])
def test_a_call_that_still_waits_when_its_run_ends_is_withdrawn(govern, desk, thread):
    approver, paying = LateApprover(), Future()
    g = govern(WRITES_NEED_GATE, plugins=[approver])

    def leave_waiting(_):
        paying.set_result(pool.submit(desk.pay.invoke, {"amount": 1}))
        approver.was_asked.wait(30)

    with ThreadPoolExecutor() as pool:
        RunnableLambda(leave_waiting).invoke("", g.config(thread))
        approver.say_yes()
    assert isinstance(paying.result().exception(), TaskClosedError)
    assert (approver.was_withdrawn, desk.ran, g.statuses("pay")) == (True, [], ["blocked"])
