import asyncio
import itertools
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from chain_support import NO_WRITE_AFTER_PII, WRITES_NEED_GATE, Desk, call, scripted
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt
from support import client, policy

from kyvvu_core import KyvvuBlockedError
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
    with pytest.raises(KyvvuBlockedError, match="Denied by finance: paid already"):
        no = {"approved": False, "by": "finance", "reason": "paid already"}
        run(graph, Command(resume=no), config)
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
    with pytest.raises(KyvvuBlockedError, match="Denied by whoever resumed the graph"):
        run(graph, Command(resume=False), config)
    run(graph, {}, config)
    run(graph, Command(resume=True), config)
    assert paid == [9000]


def one_node(work):
    builder = StateGraph(dict).add_node("work", lambda _: [work(), {}][1])
    return builder.add_edge(START, "work").compile(checkpointer=InMemorySaver())


def say_yes_to_all(run, graph, config):
    """The amounts that a person was asked about."""
    asked, state = [], run(graph, GO, config)
    while "__interrupt__" in state:
        asked.append(state["__interrupt__"][0].value["arguments"]["amount"])
        assert len(asked) < 5
        state = run(graph, Command(resume=True), config)
    return asked


@pytest.mark.parametrize("how", ["tool", "decorated", "decorated, in a tool"])
def test_a_second_question_in_a_node_never_repeats_the_first_payment(run, caplog, how):
    (kv, config), desk = governed(read_only_tools=["errand"]), Desk()
    pay = desk.pay.invoke
    if how != "tool":
        pay = kv.step("step.resource", "POST", step_name="pay")(lambda _: desk.pay.func(**_))

    def errand():
        """Pays twice."""
        return pay({"amount": 1}), pay({"amount": 2})

    graph = one_node((lambda: tool(errand).invoke({})) if "in a tool" in how else errand)
    run(graph, GO, config)
    with pytest.raises(KyvvuBlockedError):
        run(graph, Command(resume=True), config)
    assert desk.ran == ["pay 1"]
    assert "would run 'pay' again" in caplog.text


@pytest.mark.parametrize(("verb", "asked"), [("GET", [1]), ("POST", None)])
@pytest.mark.parametrize("decorated", [True, False])
def test_a_write_that_needed_no_approval_is_not_repeated(run, verb, asked, decorated):
    kv, config = governed()
    desk, notes = Desk(), []

    def note():
        if decorated:
            return kv.step("step.self", verb, step_name="note")(lambda: notes.append(verb))()
        kv.add_step("step.self", "note", verb=verb)
        notes.append(verb)

    graph = one_node(lambda: [note(), desk.pay.invoke({"amount": 1})])
    if asked:
        assert (say_yes_to_all(run, graph, config), desk.ran) == (asked, ["pay 1"])
    else:
        with pytest.raises(KyvvuBlockedError):
            run(graph, GO, config)
        assert (notes, desk.ran) == (["POST"], [])


def paying_and_noting():
    """A payment that needs a person, and a write that needs nobody."""
    needs_gate = policy("step_requires_gate", target_kinds=["step.exec"])
    kv, ran = client(needs_gate, approver=ask_by_interrupt), []
    pay = kv.step("step.exec", step_name="pay")(lambda: ran.append("pay"))
    note = kv.step("step.resource", "POST", step_name="note")(lambda: ran.append("note"))
    config = {"callbacks": [KyvvuLangChainHandler(kv)], "configurable": {"thread_id": "t"}}
    return pay, note, ran, config


def test_a_decorated_write_in_a_pool_is_not_repeated(run):
    pay, note, ran, config = paying_and_noting()

    def node():
        with ThreadPoolExecutor() as pool:
            pool.submit(note).result()
        pay()

    with pytest.raises(KyvvuBlockedError):
        run(one_node(node), {}, config)
    assert ran == ["note"]


def test_a_decorated_write_after_the_pause_waits_with_it(run):
    pay, note, ran, config = paying_and_noting()

    def node():
        try:
            pay()
        finally:
            note()

    graph = one_node(node)
    assert (len(run(graph, {}, config)["__interrupt__"]), ran) == (1, [])
    run(graph, Command(resume=True), config)
    assert ran == ["pay", "note"]


def test_calls_in_tasks_of_their_own_are_each_asked_about_and_run_once(run):
    (_, config), desk = governed(), Desk()

    @task
    def pay(amount):
        return desk.pay.invoke({"amount": amount})

    @entrypoint(InMemorySaver())
    def flow(_):
        return [pay(1).result(), pay(2).result()]

    assert say_yes_to_all(run, flow, config) == [1, 2]
    graph = one_node(lambda: [pay(3).result(), pay(4).result()])
    assert say_yes_to_all(run, graph, config) == [3, 4]
    assert desk.ran == ["pay 1", "pay 2", "pay 3", "pay 4"]


def only_payments_ask():
    asks = policy("step_requires_gate", target_kinds=["step.exec"])
    kv = client(asks, approver=ask_by_interrupt, tools={"pay": {"kind": "step.exec"}})
    return {"callbacks": [KyvvuLangChainHandler(kv)], "configurable": {"thread_id": "t"}}


@pytest.mark.parametrize("nested", [False, True])
def test_a_pause_may_repeat_a_read_but_never_a_write(run, nested):
    desk = Desk()

    def after(first):
        def pay(_=None):
            desk.pay.invoke({"amount": 1})

        inner = StateGraph(dict).add_node(pay).add_edge(START, "pay").compile()
        return one_node(lambda: [first.invoke({}), inner.invoke({}) if nested else pay()])

    assert say_yes_to_all(run, after(desk.read_crm), only_payments_ask()) == [1]
    with pytest.raises(KyvvuBlockedError):
        run(after(desk.send_email), GO, only_payments_ask())
    assert desk.ran == ["read_crm", "read_crm", "pay 1", "send_email"]


@pytest.mark.parametrize("saved", ["with its caller", "nowhere", "in its own thread"])
def test_a_write_in_an_earlier_subgraph_is_never_repeated(run, saved):
    desk = Desk()
    saver, config = {
        "with its caller": (None, None),
        "nowhere": (False, None),
        "in its own thread": (InMemorySaver(), {"configurable": {"thread_id": "own"}}),
    }[saved]
    inner = StateGraph(dict).add_node("send", lambda _: {"said": desk.send_email.invoke({})})
    inner = inner.add_edge(START, "send").compile(saver)
    graph = one_node(lambda: [inner.invoke({}, config), desk.pay.invoke({"amount": 1})])
    with suppress(KyvvuBlockedError):
        say_yes_to_all(run, graph, only_payments_ask())
    assert desk.ran == ["send_email", *["pay 1"] * (saved == "with its caller")]


def test_a_write_beside_a_call_that_has_paused_waits_with_it(run):
    desk = Desk()

    def both():
        # In the order of a `ToolNode`'s threads, when the call that asks is the quicker.
        try:
            desk.pay.invoke({"amount": 1})
        finally:
            desk.send_email.invoke({})

    assert say_yes_to_all(run, one_node(both), only_payments_ask()) == [1]
    assert desk.ran == ["pay 1", "send_email"]


@pytest.mark.parametrize("other", [call("pay", amount=2), call("send_email")])
def test_parallel_calls_in_one_node_never_run_twice(run, other):
    desk, asking = Desk(), AIMessage("", tool_calls=[call("pay", amount=1), other])
    builder = StateGraph(MessagesState).add_node("act", ToolNode(desk.tools))
    builder.add_node("think", lambda _: {"messages": [asking]})
    graph = builder.add_edge(START, "think").add_edge("think", "act")
    # One call's block ends the run, perhaps before the other has taken its yes.
    with suppress(KyvvuBlockedError):
        say_yes_to_all(run, graph.compile(checkpointer=InMemorySaver()), only_payments_ask())
        assert len(desk.ran) == 2
    assert len(desk.ran) == len(set(desk.ran))


def test_an_agent_used_as_a_tool_asks_about_each_of_its_calls(run):
    desk = Desk()
    inner = create_agent(scripted(call("pay", amount=1), call("pay", amount=2), "Ok."), desk.tools)
    delegate = tool("delegate", description="Delegates.")(lambda: str(inner.invoke(GO)))
    model = scripted(call("delegate"), "Done.")
    graph = create_agent(model, [delegate], checkpointer=InMemorySaver())
    assert say_yes_to_all(run, graph, only_payments_ask()) == [1, 2]
    assert desk.ran == ["pay 1", "pay 2"]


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
    import crew_support  # Here, as CrewAI takes seconds to import.

    from kyvvu_crewai import KyvvuCrewAIListener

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


def test_a_question_is_answered_in_a_later_requests_block(run):
    (_, config), desk = governed(), Desk()
    model = scripted(call("pay", amount=40), "Done.")
    graph = create_agent(model, desk.tools, checkpointer=InMemorySaver())
    for input in (GO, Command(resume=True)):
        assert not desk.ran
        with config["callbacks"][0].turn("t"):
            run(graph, input, config)
    assert desk.ran == ["pay 40"]
