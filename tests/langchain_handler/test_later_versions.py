"""A LangChain with other private names must never make a blocked action run."""

import asyncio

import pytest
from chain_support import NO_WRITE_AFTER_PII, call, scripted
from langchain.agents import create_agent
from langchain_core.callbacks import manager
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.tools import BaseTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel import Pregel
from support import deny_text, forbid, rule

from kyvvu_core import KyvvuBlockedError, KyvvuConfigError

HI = {"messages": [("user", "hi")]}
NO_FIVE = forbid(rule("field_in_list", field="input.amount", values=[5]))


@pytest.fixture
def rename(monkeypatch):
    """Gives a variable of LangChain's own functions another name."""

    def rename(name, *functions):
        for function in functions:
            code = function.__code__
            assert name in (*code.co_varnames, *code.co_cellvars)
            changed = {
                field: tuple("renamed" if each == name else each for each in getattr(code, field))
                for field in ("co_varnames", "co_cellvars")
            }
            monkeypatch.setattr(function, "__code__", code.replace(**changed))

    return rename


def test_a_renamed_dispatcher_still_blocks(govern, desk, monkeypatch):
    dispatcher = manager._ahandle_event_for_handler
    monkeypatch.setattr(dispatcher, "__code__", dispatcher.__code__.replace(co_name="renamed"))
    g, bot = govern(NO_FIVE), create_agent(scripted(call("pay", amount="5")), desk.tools)
    with pytest.raises(KyvvuBlockedError):
        asyncio.run(bot.ainvoke(HI, g.config()))
    assert not desk.ran


@pytest.mark.parametrize("name", ["self", "tool_input"])
def test_a_tool_whose_arguments_cannot_be_read_does_not_run(govern, desk, run, rename, name):
    rename(name, BaseTool.run, BaseTool.arun)
    g = govern(NO_FIVE)
    with pytest.raises(KyvvuConfigError, match="this version of LangChain"):
        run(desk.pay, {"amount": "5"}, g.config())
    assert (desk.ran, g.kv.active_task_ids) == ([], [])


def test_arguments_are_converted_through_a_wrapped_callback_manager(govern, desk, monkeypatch):
    start = manager.CallbackManager.on_tool_start
    monkeypatch.setattr(manager.CallbackManager, "on_tool_start", lambda *a, **k: start(*a, **k))
    with pytest.raises(KyvvuBlockedError):
        desk.pay.invoke({"amount": "5"}, govern(NO_FIVE).config())


def test_a_call_that_other_code_announces_is_judged_as_given(govern):
    announcer = manager.CallbackManager([govern(NO_FIVE).handler])
    announcer.on_tool_start({"name": "pay"}, "", inputs={"amount": 4}).on_tool_end("paid")
    with pytest.raises(KyvvuBlockedError):
        announcer.on_tool_start({"name": "pay"}, "", inputs={"amount": 5})


def test_a_stream_whose_input_cannot_be_read_does_not_start(govern, desk, rename):
    rename("final_input", Runnable._transform_stream_with_config)
    g = govern(deny_text("input.text", "jailbreak"))
    with pytest.raises(KyvvuConfigError, match="this version of LangChain"):
        list(RunnableLambda(desk.ran.append).stream("a jailbreak", g.config()))
    assert (desk.ran, g.kv.active_task_ids) == ([], [])


def test_an_input_that_looks_like_the_placeholder_is_allowed(govern, desk, run):
    run(RunnableLambda(desk.ran.append) | str, {"input": ""}, govern().config())
    assert desk.ran == [{"input": ""}]


def test_a_graph_whose_thread_cannot_be_read_does_not_run(govern, desk, run, rename):
    rename("checkpointer", Pregel.stream, Pregel.astream)
    model = scripted(call("read_crm"), "done")
    bot = create_agent(model, desk.tools, checkpointer=InMemorySaver())
    with pytest.raises(KyvvuConfigError, match="this version of LangChain"):
        run(bot, HI, govern(NO_WRITE_AFTER_PII).config("t"))
    assert not model.sent
