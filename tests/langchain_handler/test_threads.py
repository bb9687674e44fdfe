"""A thread is one task, through turns, blocks, pauses and people's decisions."""

from copy import deepcopy

import pytest
from chain_support import NO_WRITE_AFTER_PII, WRITES_NEED_GATE, call, scripted
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from support import deny_text, forbid, policy, rule

from kyvvu_core import KyvvuBlockedError, KyvvuConfigError
from kyvvu_langchain import tool_replies

HI = {"messages": [("user", "hi")]}
NO_ANSWER = forbid(rule("current_is", kind="step.message", verb="POST"))
ONE_PAYMENT = policy("execution_max_steps", kind="step.resource", max_steps=1)
APPROVE, REJECT = {"type": "approve"}, {"type": "reject"}


def agent(desk, *replies, **options):
    return create_agent(scripted(*replies), desk.tools, checkpointer=InMemorySaver(), **options)


def graph(*nodes, checkpointer=InMemorySaver, **options):
    builder, last = StateGraph(MessagesState), START
    for index, node in enumerate(nodes):
        builder.add_node(f"n{index}", node).add_edge(last, last := f"n{index}")
    return builder.compile(checkpointer=checkpointer and checkpointer(), **options)


def doing(action):
    """A node that does something and changes no state."""
    return lambda state: [action(), {}][1]


def test_a_taint_lasts_into_later_turns_of_that_thread_only(govern, desk, run):
    g = govern(NO_WRITE_AFTER_PII)
    bot = agent(desk, call("read_crm"), "done", call("send_email"), call("send_email"), "done")
    run(bot, HI, g.config(7))
    with pytest.raises(KyvvuBlockedError):
        run(bot, HI, g.config("7"))
    with pytest.raises(KyvvuBlockedError):
        run(bot, None, g.config(7))
    assert desk.ran == ["read_crm"]
    run(bot, HI, g.config("other"))
    assert desk.ran == ["read_crm", "send_email"]
    assert g.records[0]["properties"]["langgraph"] == {"thread_id": 7}


WRAPPERS = {
    "retry": lambda bot: bot.with_retry(stop_after_attempt=1),
    "fallback": lambda bot: bot.with_fallbacks([bot]),
    "sequence": lambda bot: RunnableLambda(lambda input: input) | bot,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_graph_keeps_its_thread(govern, desk, run, wrap):
    g = govern(NO_WRITE_AFTER_PII)
    bot = wrap(agent(desk, call("read_crm"), "done", call("send_email")))
    run(bot, HI, g.config("t"))
    with pytest.raises(KyvvuBlockedError):
        run(bot, HI, g.config("t"))
    assert desk.ran == ["read_crm"]


def test_a_thread_named_inside_a_chain_is_kept(govern, desk):
    g, bot = govern(NO_WRITE_AFTER_PII), agent(desk, call("read_crm"), "done", call("send_email"))
    chat = RunnableLambda(lambda _: bot.invoke(HI, {"configurable": {"thread_id": "t"}}))
    chat.invoke("hi", g.config())
    with pytest.raises(KyvvuBlockedError):
        chat.invoke("hi", g.config())
    assert len(g.kv.active_task_ids) == 1


def test_a_thread_that_is_named_too_late_does_not_lose_its_history(govern, desk):
    g, bot = govern(NO_WRITE_AFTER_PII), agent(desk, call("read_crm"), "done", call("send_email"))

    def chat(_):
        g.kv.add_step("step.self", "note", verb="POST")
        return bot.invoke(HI, {"configurable": {"thread_id": "t"}})

    RunnableLambda(chat).invoke("hi", deepcopy(g.config()))
    with pytest.raises(KyvvuConfigError, match="outermost call"):
        RunnableLambda(chat).invoke("hi", g.config())
    assert desk.ran == ["read_crm"]


def test_a_refused_answer_leaves_the_review_open(govern, desk):
    g, bot = govern(WRITES_NEED_GATE), reviewed(desk, call("pay", amount=1), "ok", mode="per_call")
    bot.invoke(HI, g.config("t"))
    with pytest.raises(ValueError, match="maybe"):
        bot.invoke(Command(resume={"type": "maybe"}), g.config("t"))
    bot.invoke(Command(resume=APPROVE), g.config("t"))
    assert (desk.ran, decisions(g)) == (["pay 1"], ["pass"])


def test_agents_do_not_share_threads(govern, desk):
    agent(desk, call("read_crm"), "done").invoke(HI, govern(NO_WRITE_AFTER_PII).config("t"))
    other, bot = (
        govern(NO_WRITE_AFTER_PII, agent_id="other"),
        agent(desk, "hi", call("pay", amount=1), "ok"),
    )
    bot.invoke(HI, other.config("t"))
    bot.invoke(HI, other.config("t"))
    assert desk.ran == ["read_crm", "pay 1"]


def test_a_thread_whose_checkpoints_are_gone_starts_clean(govern, desk, run):
    one_turn = policy("execution_max_steps", kind="step.message", verb="GET", max_steps=1)
    g = govern(NO_WRITE_AFTER_PII, one_turn)
    bot = agent(desk, call("read_crm"), "done", call("send_email"), "done")
    run(bot, HI, g.config("t"))
    with pytest.raises(KyvvuBlockedError):
        run(bot, HI, g.config("t"))
    bot.checkpointer.delete_thread("t")
    run(bot, HI, g.config("t"))
    assert desk.ran == ["read_crm", "send_email"]
    assert len(g.kv.active_task_ids) == 1


def test_an_entry_point_resets_only_a_fresh_thread(govern, desk):
    g, saver = govern(NO_WRITE_AFTER_PII), InMemorySaver()

    @entrypoint(saver)
    def work(names):
        return [getattr(desk, name).invoke({}) for name in names]

    for names in (["read_crm", "send_email"], ["send_email"]):
        with pytest.raises(KyvvuBlockedError):
            work.invoke(names, g.config("t"))
    saver.delete_thread("t")
    work.invoke(["send_email"], g.config("t"))
    assert desk.ran == ["read_crm", "send_email"]


def test_a_subgraph_or_a_graph_without_checkpoints_resets_nothing(govern, desk):
    g = govern(NO_WRITE_AFTER_PII)
    outer = graph(create_agent(scripted(call("read_crm"), "done", call("send_email")), desk.tools))
    outer.invoke(HI, g.config("t"))
    graph(doing(list), checkpointer=None).invoke(HI, g.config("t"))
    with pytest.raises(KyvvuBlockedError):
        outer.invoke(HI, g.config("t"))
    assert (desk.ran, len(g.kv.active_task_ids)) == (["read_crm"], 1)


def test_end_thread_starts_afresh(govern, desk):
    g = govern(NO_WRITE_AFTER_PII)
    bot = agent(desk, call("read_crm"), "done", call("send_email"), "done")
    bot.invoke(HI, g.config("t"))
    g.handler.end_thread("t")
    g.handler.end_thread("t")
    assert not g.kv.active_task_ids
    bot.invoke(HI, g.config("t"))
    assert desk.ran == ["read_crm", "send_email"]


def test_blocked_input_is_not_saved_in_the_thread(govern, desk):
    g, bot = govern(deny_text("input.text", "jailbreak")), agent(desk, "hello")
    bot.invoke(HI, config := g.config("t"))
    with pytest.raises(KyvvuBlockedError):
        bot.invoke({"messages": ["a jailbreak"]}, config)
    assert len(bot.get_state(config).values["messages"]) == 2


@pytest.mark.parametrize("pauses", [False, True])
def test_a_gate_lapses_with_its_turn(govern, desk, pauses):
    g = govern(WRITES_NEED_GATE)

    def work(state):
        if len(state["messages"]) == 1:
            g.handler.gate("review", decision="pass")
        desk.send_email.invoke({})

    bot = graph(work, doing(lambda: pauses and interrupt("?")))
    bot.invoke(HI, g.config("t"))
    with pytest.raises(KyvvuBlockedError):
        bot.invoke(HI, g.config("t"))
    assert desk.ran == ["send_email"]


@pytest.mark.parametrize("governing", [False, True])
@pytest.mark.parametrize("static", [False, True])
def test_a_pause_keeps_the_history_and_is_no_answer(govern, desk, static, governing):
    g = govern(NO_WRITE_AFTER_PII, NO_ANSWER)
    bot = graph(
        doing(lambda: desk.read_crm.invoke({})),
        doing(lambda: static or interrupt("go on?")),
        doing(lambda: desk.send_email.invoke({})),
        interrupt_before=["n2"] * static,
    )
    with g.handler.governing():
        bot.invoke(HI, {**g.config("t"), **({"callbacks": None} if governing else {})})
    assert g.records.outline()[-1] == ("interrupt", "interrupted")
    with pytest.raises(KyvvuBlockedError, match="personal data"):
        bot.invoke(None if static else Command(resume=True), g.config("t"))
    assert desk.ran == ["read_crm"]


def test_a_gate_and_a_pause_in_the_first_node_survive_the_resume(govern, desk, run_pausing):
    g = govern(WRITES_NEED_GATE)
    gates = [lambda: g.handler.gate("review", decision="pass"), list]
    bot = graph(doing(lambda: [gates.pop(0)(), interrupt("?"), desk.send_email.invoke({})]))
    run_pausing(bot, HI, g.config("t"))
    run_pausing(bot, Command(resume="yes"), g.config("t"))
    assert (desk.ran, g.task_count()) == (["send_email"], 1)


@pytest.mark.parametrize("decorated", [False, True])
def test_a_tool_that_pauses_uses_one_call_and_logs_no_failure(govern, desk, run, decorated):
    g = govern(ONE_PAYMENT)

    def pay(amount: int) -> str:
        """Pays, once confirmed twice."""
        desk.ran.append([interrupt("sure?"), interrupt("really?")])
        return "paid"

    model = scripted(call("pay", amount=1), "done", call("pay", amount=1))
    pay = tool(g.kv.step()(pay) if decorated else pay)
    bot = create_agent(model, [pay], checkpointer=InMemorySaver())
    for input in (HI, None, Command(resume=1), Command(resume=2)):
        run(bot, input, g.config("t"))
    assert (desk.ran, g.statuses("pay")) == ([[1, 2]], ["success"])
    assert "failed" not in dict(g.records.outline()).values()
    with pytest.raises(KyvvuBlockedError):
        run(bot, HI, g.config("t"))


def test_a_paused_tool_that_is_never_resumed_is_ended(govern):
    g = govern()
    ask = tool("ask", description="Asks.")(lambda: interrupt("?"))
    bot = create_agent(scripted(call("ask"), "done"), [ask], checkpointer=InMemorySaver())
    bot.invoke(HI, g.config("t"))
    bot.invoke(HI, g.config("t"))
    assert g.statuses("ask") == ["failed"]


def test_a_command_for_the_parent_graph_is_no_failure(govern):
    g = govern()
    inner = graph(lambda _: Command(graph=Command.PARENT, goto="n1"), checkpointer=None)
    delegate = tool("delegate", description="Hands over.")(lambda: inner.invoke(HI))
    graph(doing(lambda: delegate.invoke({})), doing(list)).invoke(HI, g.config("t"))
    assert g.statuses("delegate") == g.statuses("agent_response") == ["success"]


def test_after_a_block_the_thread_goes_on_with_every_call_answered(govern, desk):
    g = govern(forbid(rule("field_in_list", field="input.amount", values=[2])))
    model = scripted([call("pay", amount=n) for n in (1, 2, 3)], "sorry")
    bot, config = create_agent(model, desk.tools, checkpointer=InMemorySaver()), g.config("t")
    with pytest.raises(KyvvuBlockedError) as block:
        bot.invoke(HI, config)
    replies = tool_replies(bot.get_state(config).values["messages"], block.value)
    bot.invoke({"messages": [*replies, ("user", "go on")]}, config)
    asked = next(each for each in model.sent[-1] if isinstance(each, AIMessage)).tool_calls
    answered = [each.tool_call_id for each in model.sent[-1] if isinstance(each, ToolMessage)]
    assert sorted(answered) == sorted(each["id"] for each in asked)
    assert "pay 2" not in desk.ran


def test_an_approved_block_can_be_tried_again(govern, desk):
    answers = iter([False, True])
    g = govern(WRITES_NEED_GATE, approver=lambda request: next(answers))
    bot = agent(desk, call("pay", amount=1), "done")
    with pytest.raises(KyvvuBlockedError):
        bot.invoke(HI, g.config("t"))
    bot.invoke(None, g.config("t"))
    assert desk.ran == ["pay 1"]


def reviewed(desk, *replies, mode="batched", **options):
    review = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    return agent(desk, *replies, middleware=[review], **options)


def decide(*decisions):
    return Command(resume={"decisions": list(decisions)})


def decisions(g):
    return [each["output"]["decision"] for each in g.named("approval")]


def test_an_approval_clears_that_call_and_no_other(govern, desk, run_pausing):
    g, bot = govern(WRITES_NEED_GATE), reviewed(desk, call("pay", amount=1), call("send_email"))
    run_pausing(bot, HI, g.config("t"))
    with pytest.raises(KyvvuBlockedError, match="send_email"):
        run_pausing(bot, decide({**APPROVE, "by": "ops"}), g.config("t"))
    assert (desk.ran, decisions(g)) == (["pay 1"], ["pass"])
    assert g.named("pay")[0]["meta"]["kyvvu.approved_by"] == "ops"


def test_of_parallel_calls_each_gets_its_own_decision(govern, desk):
    g = govern(WRITES_NEED_GATE)
    bot = reviewed(desk, [call("pay", amount=n) for n in (1, 1, 3)], "done")
    bot.invoke(HI, g.config("t"))
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 30}}}
    bot.invoke(decide(APPROVE, REJECT, edit), g.config("t"))
    assert (sorted(desk.ran), decisions(g)) == (["pay 1", "pay 30"], ["pass", "deny", "pass"])


def test_an_approval_does_not_clear_an_unreviewed_call_beside_it(govern, desk):
    g, bot = govern(WRITES_NEED_GATE), reviewed(desk, [call("pay", amount=1), call("send_email")])
    bot.invoke(HI, g.config("t"))
    with pytest.raises(KyvvuBlockedError, match="send_email"):
        bot.invoke(decide(APPROVE), g.config("t"))
    assert "send_email" not in desk.ran


def test_calls_reviewed_one_by_one(govern, desk):
    g = govern(WRITES_NEED_GATE)
    bot = reviewed(desk, [call("pay", amount=n) for n in (1, 2)], "done", mode="per_call")
    asked = bot.invoke(HI, g.config("t"))["__interrupt__"]
    first = next(each for each in asked if each.value["args"] == {"amount": 1})
    bot.invoke(Command(resume={first.id: APPROVE}), g.config("t"))
    bot.invoke(Command(resume=REJECT), g.config("t"))
    assert (desk.ran, decisions(g)) == (["pay 1"], ["pass", "deny"])


def test_an_approval_waits_through_a_second_pause(govern, desk):
    g = govern(WRITES_NEED_GATE)
    bot = reviewed(desk, call("pay", amount=1), "done", interrupt_before=["tools"])
    for input in (HI, decide(APPROVE), None):
        assert not desk.ran
        bot.invoke(input, g.config("t"))
    assert desk.ran == ["pay 1"]


def test_an_approval_does_not_clear_a_taint(govern, desk):
    g, bot = govern(NO_WRITE_AFTER_PII), reviewed(desk, call("read_crm"), call("pay", amount=1))
    bot.invoke(HI, g.config("t"))
    with pytest.raises(KyvvuBlockedError):
        bot.invoke(decide(APPROVE), g.config("t"))
    assert desk.ran == ["read_crm"]


@pytest.mark.parametrize("answer", [True, "approve", APPROVE, {"decisions": [APPROVE]}])
def test_an_arbitrary_resume_is_no_approval(govern, desk, answer):
    g = govern(WRITES_NEED_GATE)
    bot = graph(doing(lambda: [interrupt("pay?"), desk.pay.invoke({"amount": 1})]))
    bot.invoke(HI, g.config("t"))
    with pytest.raises(KyvvuBlockedError):
        bot.invoke(Command(resume=answer), g.config("t"))
    assert not desk.ran


def test_a_gate_recorded_during_a_pause_is_still_fresh(govern, desk):
    targets = {"target_kinds": ["step.resource"]}
    g = govern(policy("step_directly_preceded_by", required_kind="step.gate", **targets))
    bot = agent(desk, call("pay", amount=1), "done", interrupt_before=["tools"])
    with g.kv.task():
        bot.invoke(HI, g.config("t"))
        g.kv.gate("review", decision="pass")
        bot.invoke(None, g.config("t"))
    assert desk.ran == ["pay 1"]


def test_another_client_of_the_store_takes_over_a_paused_thread(govern, desk):
    def config():
        return govern(WRITES_NEED_GATE, ONE_PAYMENT, log_location="journal.db").config("t")

    @tool
    def pay(amount: int) -> None:
        """Pays, once confirmed."""
        interrupt("sure?")
        desk.ran.append(amount)

    desk.tools = [pay]
    bot = reviewed(desk, call("pay", amount="5"), "done", call("pay", amount=6))
    for input in (HI, decide(APPROVE), Command(resume=True), HI):
        bot.invoke(input, config())
    with pytest.raises(KyvvuBlockedError, match="execution_max_steps"):
        bot.invoke(decide(APPROVE), config())
    assert desk.ran == [5]


@pytest.mark.parametrize("kind", ["reject", "respond"])
def test_a_reason_is_on_record_but_a_reply_in_the_tools_place_is_not(govern, desk, kind):
    g, bot = govern(WRITES_NEED_GATE), reviewed(desk, call("pay", amount=1), "done")
    bot.invoke(HI, g.config("t"))
    bot.invoke(decide({"type": kind, "message": "ask Finance"}), g.config("t"))
    assert decisions(g) == ["deny"]
    assert ("ask Finance" in str(g.named("approval"))) == (kind == "reject")
