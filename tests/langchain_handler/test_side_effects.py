"""What the handler changes in the process, and what it says in logs and warnings."""

import subprocess
import sys
import warnings

import pytest
from chain_support import call, scripted
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from support import deny_text, forbid, rule

from kyvvu_core import KyvvuBlockedError, KyvvuWarning

HI = {"messages": [("user", "hi")]}
IMPORTS = """
import gc, logging, threading
from concurrent.futures import Future, ThreadPoolExecutor
import langgraph.callbacks, langgraph.types, langchain_core.tools
from langchain_core.callbacks import manager
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableSequence, RunnableWithFallbacks
from langchain_core.tracers.context import _configure_hooks

def state():
    classes = threading.Thread, Future, ThreadPoolExecutor
    classes += BaseChatModel, Runnable, RunnableSequence, RunnableWithFallbacks
    lists = gc.callbacks, _configure_hooks, manager.logger.filters, logging.root.handlers
    return [dict(vars(each)) for each in classes], [*map(list, lists)], threading.enumerate()

before = state()
from kyvvu_langchain import *
assert state() == before, "importing changed the process"
from kyvvu_core import Kyvvu
kv = Kyvvu(agent_id="a", policies=[], log_location="none")
KyvvuLangChainHandler(kv)
installed = state()
KyvvuLangChainHandler(kv)
assert before != installed == state(), "only the first handler installs anything"
"""


def test_importing_changes_nothing():
    done = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


BLOCKS = {
    "input": deny_text("input.text", "hi"),
    "model": forbid(rule("current_is", kind="step.model")),
    "tool": forbid(rule("current_is", kind="step.resource")),
    "answer": forbid(rule("current_is", kind="step.message", verb="POST")),
}


@pytest.mark.parametrize("policy", BLOCKS.values(), ids=BLOCKS)
def test_a_block_is_not_logged_as_an_error(govern, desk, run, caplog, policy):
    with pytest.raises(KyvvuBlockedError):
        run(create_agent(scripted(call("read_crm"), "ok"), desk.tools), HI, govern(policy).config())
    assert "Error in" not in caplog.text


def test_a_real_error_is_logged(govern, desk, run, caplog):
    class Faulty:
        def build_properties(self):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run(desk.pay, {"amount": 1}, govern(plugins=[Faulty()]).config())
    assert "Error in KyvvuLangChainHandler.on_tool_start" in caplog.text


def test_a_block_that_another_handler_swallows_is_logged(govern, desk, caplog):
    g = govern(forbid(rule("current_is", kind="step.exec")))

    class Other(BaseCallbackHandler):
        def on_tool_start(self, *arguments, **event):
            g.kv.add_step("step.exec", "audit")

    desk.pay.invoke({"amount": 1}, {"callbacks": [g.handler, Other()]})
    assert "Error in Other.on_tool_start" in caplog.text


def test_a_model_that_alone_has_the_handler_warns_when_it_asks_for_a_tool(govern, desk, run):
    model = scripted(call("read_crm"), "done", callbacks=[govern().handler])
    with pytest.warns(KyvvuWarning, match="tools run unjudged"):
        run(create_agent(model, desk.tools), HI, {})


def test_such_a_model_warns_in_a_hand_written_loop_too(govern, run):
    with pytest.warns(KyvvuWarning, match="tools run unjudged"):
        run(scripted(call("read_crm"), callbacks=[govern().handler]), "hi", {})


def test_a_model_whose_tools_are_judged_does_not_warn(govern, desk, run):
    g = govern()

    def model(*replies):
        return scripted(*replies, callbacks=[g.handler])

    with warnings.catch_warnings():
        warnings.simplefilter("error", KyvvuWarning)
        run(model("no tool"), "hi", {})
        run(scripted(call("read_crm")), "hi", g.config())
        run(create_agent(model(call("read_crm"), "done"), desk.tools), HI, g.config())
        with g.handler.governing():
            run(model(call("read_crm")), "hi", {})
    assert g.statuses("read_crm") == ["success"]
