"""A thread whose turns run inside other tasks is never judged without its earlier turns."""

from contextlib import nullcontext

import pytest
from chain_support import NO_WRITE_AFTER_PII, WRITES_NEED_GATE, call, scripted
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from kyvvu_core import KyvvuBlockedError, KyvvuConfigError

HI = {"messages": [("user", "hi")]}
THREAD = {"configurable": {"thread_id": "t"}}


@pytest.fixture
def bot(desk):
    """Reads personal data in its first turn, and sends in its second."""
    model = scripted(call("read_crm"), "done", call("send_email"), "done")
    return create_agent(model, desk.tools, checkpointer=InMemorySaver())


@pytest.mark.parametrize("wrapped", [(True, True), (True, False), (False, True)])
def test_a_turn_that_would_lose_the_history_is_refused(govern, desk, bot, run, wrapped):
    first, second = (govern(NO_WRITE_AFTER_PII, log_location="journal.db") for _ in "12")
    with first.kv.task() if wrapped[0] else nullcontext():
        run(bot, HI, first.config("t"))
    for input in (HI, None):
        around = second.kv.task() if wrapped[1] else nullcontext()
        with pytest.raises(KyvvuConfigError, match="earlier turns"), around:
            run(bot, input, second.config("t"))
    assert desk.ran == ["read_crm"]


@pytest.mark.parametrize("reads", ["before", "inside", "after"])
def test_turns_in_blocks_of_their_own_share_the_threads_history(govern, desk, run, reads):
    first_turn = [call("read_crm")] * (reads == "inside")
    model = scripted(*first_turn, "one", "two", call("send_email"))
    bot = create_agent(model, desk.tools, checkpointer=InMemorySaver())
    first, second = (govern(NO_WRITE_AFTER_PII, log_location="journal.db") for _ in "12")
    with first.handler.turn("t"):
        if reads == "before":
            desk.read_crm.invoke({}, first.config())
        run(bot, HI, first.config("t"))
        if reads == "after":
            desk.read_crm.invoke({}, first.config())
    with second.handler.turn("t"):
        run(bot, HI, second.config("t"))
        with pytest.raises(KyvvuBlockedError):
            second.kv.add_step("step.resource", "send", verb="POST")
    with pytest.raises(KyvvuBlockedError):
        run(bot, HI, first.config("t"))
    assert (desk.ran, len(model.sent)) == (["read_crm"], len(first_turn) + 3)


def test_a_gate_lasts_as_long_as_the_block_of_its_turn(govern, desk):
    g, model = govern(WRITES_NEED_GATE), scripted(call("pay", amount=1), "ok", call("send_email"))
    bot = create_agent(model, desk.tools, checkpointer=InMemorySaver())
    with g.handler.turn("t"):
        g.kv.gate("review", decision="pass")
        bot.invoke(HI, g.config("t"))
    with pytest.raises(KyvvuBlockedError), g.handler.turn("t"):
        bot.invoke(HI, g.config("t"))
    assert (desk.ran, g.task_count()) == (["pay 1"], 1)


def test_a_refused_turn_leaves_the_threads_own_task_as_it_was(govern, bot):
    g = govern(NO_WRITE_AFTER_PII)
    bot.invoke(HI, g.config("t"))
    with pytest.raises(KyvvuConfigError), g.kv.task():
        bot.invoke(HI, g.config("t"))
    with pytest.raises(KyvvuBlockedError):
        bot.invoke(HI, g.config("t"))


@pytest.mark.parametrize("resumed", [False, True])
def test_turns_go_on_in_a_task_that_is_still_open(govern, desk, bot, run, resumed):
    first, second = (govern(NO_WRITE_AFTER_PII, log_location="journal.db") for _ in "12")
    task_id = first.kv.start_task()
    run(bot, HI, first.config("t"))
    around = second.kv.resume_task(task_id) if resumed else nullcontext()
    with pytest.raises(KyvvuBlockedError), around:
        run(bot, HI, second.config("t"))
    assert [each["task_id"] for each in second.named("send_email")] == [task_id]
    assert len(second.named("user_input")) == 1
    first.kv.end_task(task_id)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("how", ["deleted", "ended"])
def test_a_thread_that_ran_in_another_task_can_start_afresh(govern, desk, bot, how, wrapped):
    g = govern(NO_WRITE_AFTER_PII)
    with g.kv.task():
        bot.invoke(HI, g.config("t"))
    (bot.checkpointer.delete_thread if how == "deleted" else g.handler.end_thread)("t")
    with g.kv.task() if wrapped else nullcontext():
        bot.invoke(HI, g.config("t"))
    assert desk.ran == ["read_crm", "send_email"]
    g.handler.end_thread("t")
    assert not g.kv.active_task_ids


def test_a_graph_without_checkpoints_joins_any_task(govern, desk):
    g = govern(NO_WRITE_AFTER_PII)
    bot = create_agent(scripted(call("read_crm"), "done", call("send_email"), "done"), desk.tools)
    for _ in "12":
        with g.kv.task():
            bot.invoke(HI, g.config("t"))
    assert (desk.ran, g.kv.active_task_ids) == (["read_crm", "send_email"], [])


def test_a_blocked_answer_cannot_be_fetched_from_another_task(govern, desk, bot):
    taint = {**NO_WRITE_AFTER_PII["params"], "target_kinds": ["step.message"]}
    g = govern({**NO_WRITE_AFTER_PII, "params": taint})
    with pytest.raises(KyvvuBlockedError), g.kv.task():
        bot.invoke(HI, g.config("t"))
    with pytest.raises(KyvvuConfigError), g.kv.task():
        bot.invoke(None, g.config("t"))


def test_a_lone_call_cannot_use_the_thread_without_its_history(govern, desk, bot):
    g = govern(NO_WRITE_AFTER_PII)
    with g.kv.task():
        bot.invoke(HI, g.config("t"))
    with pytest.raises(KyvvuConfigError):
        desk.send_email.invoke({}, g.config("t"))
    assert desk.ran == ["read_crm"]


@pytest.mark.parametrize("around", ["chain", "tool", "agent"])
def test_a_thread_begun_inside_other_work_does_not_lose_its_history(govern, desk, bot, around):
    g = govern(NO_WRITE_AFTER_PII)

    @tool
    def ask() -> None:
        """Asks an agent that remembers."""
        bot.invoke(HI, THREAD)

    def outer():
        if around == "agent":
            return create_agent(scripted(call("ask"), "done"), [ask]).invoke(HI, g.config())
        first = RunnableLambda(lambda _: g.kv.add_step("step.self", "note", verb="POST"))
        whole = ask if around == "tool" else first | (lambda _: bot.invoke(HI, THREAD))
        return whole.invoke({}, g.config())

    outer()
    for later in (outer, lambda: bot.invoke(HI, g.config("t"))):
        with pytest.raises(KyvvuConfigError):
            later()
    assert desk.ran == ["read_crm"]
