import asyncio
import itertools
import multiprocessing
import pickle
import sys
from pathlib import Path

import crew_support
import pytest
from chain_support import NO_WRITE_AFTER_PII, WRITES_NEED_GATE, Desk, call, scripted
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from support import client

from kyvvu_core import KyvvuBlockedError
from kyvvu_crewai import KyvvuCrewAIListener
from kyvvu_langchain import KyvvuLangChainHandler, ask_by_interrupt

GO = {"messages": ["Go."]}


def governed(**settings):
    kv = client(WRITES_NEED_GATE, **{"approver": ask_by_interrupt, **settings})
    return kv, {"callbacks": [KyvvuLangChainHandler(kv)], "configurable": {"thread_id": "t"}}


@pytest.fixture(params=["invoke", "ainvoke"])
def run(request):
    if request.param == "invoke":
        return lambda graph, *arguments: graph.invoke(*arguments)
    if sys.version_info < (3, 11):
        pytest.skip("LangGraph cannot interrupt an async run before Python 3.11")
    return lambda graph, *arguments: asyncio.run(graph.ainvoke(*arguments))


def test_a_yes_runs_the_tool_once_and_the_next_call_asks_again(run):
    (kv, config), desk = governed(), Desk()
    model = scripted(call("pay", amount=40), call("pay", amount=40), "Done.")
    graph = create_agent(model, desk.tools, checkpointer=InMemorySaver())
    [question] = run(graph, GO, config)["__interrupt__"]
    assert (question.value["arguments"]["amount"], desk.ran) == (40, [])
    assert "__interrupt__" in run(
        graph, Command(resume={"approved": True, "by": "finance"}), config
    )
    assert desk.ran == ["pay 40"]
    with pytest.raises(KyvvuBlockedError):
        run(graph, Command(resume=False), config)
    assert desk.ran == ["pay 40"]
    assert [
        each["meta"].get("kyvvu.approved_by") for each in kv.records if each["step_name"] == "pay"
    ] == ["finance", None]


def test_approving_one_of_two_parallel_calls_clears_only_that_one(run):
    (_, config), desk = governed(), Desk()
    model = scripted([call("pay", amount=1), call("pay", amount=2)], "Done.")
    graph = create_agent(model, desk.tools, checkpointer=InMemorySaver())
    ids = {
        each.value["arguments"]["amount"]: each.id
        for each in run(graph, GO, config)["__interrupt__"]
    }
    run(graph, Command(resume={ids[2]: True}), config)
    assert desk.ran == ["pay 2"]
    run(graph, Command(resume={ids[1]: True}), config)
    assert desk.ran == ["pay 2", "pay 1"]


def test_a_node_that_starts_over_with_another_call_asks_again(run):
    (kv, config), paid = governed(), []
    amounts = itertools.chain([1], itertools.repeat(9000))
    pay = kv.step("step.resource", "POST", step_name="pay")(lambda amount: paid.append(amount))
    builder = StateGraph(dict).add_node("pay", lambda state: pay(next(amounts)))
    graph = builder.add_edge(START, "pay").compile(checkpointer=InMemorySaver())
    run(graph, {}, config)
    [question] = run(graph, Command(resume=True), config)["__interrupt__"]
    assert (question.value["arguments"], paid) == ({"amount": 9000}, [])
    with pytest.raises(KyvvuBlockedError):
        run(graph, Command(resume="yes please"), config)
    run(graph, {}, config)
    run(graph, Command(resume=True), config)
    assert paid == [9000]


def test_a_tools_own_interrupt_does_not_get_the_approval_for_its_answer():
    (_, config), heard = governed(), []

    @tool
    def pay() -> None:
        """Pays."""
        heard.append(interrupt("Which account?"))

    graph = create_agent(scripted(call("pay"), "Done."), [pay], checkpointer=InMemorySaver())
    graph.invoke(GO, config)
    assert graph.invoke(Command(resume=True), config)["__interrupt__"][0].value == "Which account?"
    graph.invoke(Command(resume="savings"), config)
    assert heard == ["savings"]


def test_with_no_checkpointer_the_block_stands():
    (_, config), desk = governed(), Desk()
    with pytest.raises(KyvvuBlockedError):
        create_agent(scripted(call("pay", amount=1)), desk.tools).invoke(GO, config)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_another_process_resumes():
    def ask():
        saver = InMemorySaver()
        graph = create_agent(scripted(call("pay", amount=40)), Desk().tools, checkpointer=saver)
        graph.invoke(GO, governed(log_location="journal.db")[1])
        saved = {thread: dict(spaces) for thread, spaces in saver.storage.items()}
        Path("saver").write_bytes(pickle.dumps((saved, dict(saver.writes), dict(saver.blobs))))

    asking = multiprocessing.get_context("fork").Process(target=ask)
    asking.start()
    asking.join()
    saver, desk = InMemorySaver(), Desk()
    for held, saved in zip(
        (saver.storage, saver.writes, saver.blobs),
        pickle.loads(Path("saver").read_bytes()),
        strict=True,
    ):
        held.update(saved)
    graph = create_agent(scripted("Done."), desk.tools, checkpointer=saver)
    graph.invoke(Command(resume=True), governed(log_location="journal.db")[1])
    assert desk.ran == ["pay 40"]


def test_a_plain_approver_works_through_the_handler(run):
    (_, config), desk = governed(approver=lambda request: request.arguments["amount"] == 1), Desk()
    with pytest.raises(KyvvuBlockedError):
        run(
            create_agent(scripted(call("pay", amount=1), call("pay", amount=2)), desk.tools),
            GO,
            config,
        )
    assert desk.ran == ["pay 1"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:crewai")
def test_a_crew_started_by_a_tool_joins_the_graphs_task():
    kv, desk, tools = (
        client(NO_WRITE_AFTER_PII, read_only_tools=["delegate"]),
        Desk(),
        crew_support.Tools(),
    )

    @tool
    def delegate() -> None:
        """Hands the job to a crew."""
        listener.kickoff(
            crew_support.crew(
                crew_support.Model(crew_support.call("pay", amount=1), "Done."), tools
            )
        )

    graph = create_agent(
        scripted(call("read_crm"), call("delegate"), "Done."), [*desk.tools, delegate]
    )
    with KyvvuCrewAIListener(kv) as listener, pytest.raises(KyvvuBlockedError, match="read_crm"):
        graph.invoke(GO, {"callbacks": [KyvvuLangChainHandler(kv)]})
    assert tools.paid == []
