"""However a run is started or wrapped, what is blocked never runs and the rest does."""

import asyncio
import contextvars
import gc
import subprocess
import sys
import threading

import pytest
from chain_support import NO_WRITE_AFTER_PII, WRITES_NEED_GATE, call, scripted
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler, dispatch_custom_event
from langchain_core.documents import Document
from langchain_core.language_models import FakeListLLM
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from support import deny_text, forbid, policy, rule

from kyvvu_core import (
    JournalError,
    KyvvuBlockedError,
    KyvvuError,
    KyvvuWarning,
    TaskClosedError,
)

HI = {"messages": [("user", "hi")]}
NO_TOOLS = forbid(rule("current_is", kind="step.resource"), name="no tools")
NO_MODELS = forbid(rule("current_is", kind="step.model"))


class Shelf(BaseRetriever):
    asked: list = []

    def _get_relevant_documents(self, query, *, run_manager):
        self.asked.append(query)
        return [Document("a page")]


def chain(model):
    return ChatPromptTemplate([("user", "{question}")]) | model | StrOutputParser()


def test_an_agent_is_one_task_with_the_usual_steps(govern, desk, run):
    g = govern(log_payloads="full")
    run(create_agent(scripted(call("read_crm"), "done"), desk.tools), HI, g.config())
    assert [(each["kind"], each.get("verb"), each["step_name"]) for each in g.records] == [
        ("task.start", None, "chain"),
        ("step.message", "GET", "user_input"),
        ("step.model", None, "ScriptedModel"),
        ("step.resource", "GET", "read_crm"),
        ("step.model", None, "ScriptedModel"),
        ("step.message", "POST", "agent_response"),
        ("task.end", None, "chain"),
    ]
    start, heard, model, read, _, answer, _ = g.records
    assert start["properties"]["agent"]["framework"] == "langchain"
    assert (heard["input"]["text"], answer["input"]["text"]) == ("hi", "done")
    assert model["properties"]["model"] == "scripted-1"
    assert model["properties"]["usage"]["total_tokens"] == 100
    assert read["properties"]["langgraph"] == {"node_name": "tools"}
    assert read["output"]["result"] == {"email": "ada@example.test"}


def test_a_tainted_agent_cannot_send(govern, desk, run):
    g = govern(NO_WRITE_AFTER_PII)
    agent = create_agent(scripted(call("read_crm"), call("send_email"), "done"), desk.tools)
    with pytest.raises(KyvvuBlockedError, match="no write after personal data"):
        run(agent, HI, g.config())
    assert desk.ran == ["read_crm"]
    assert g.records[-1]["kind"] == "task.error"
    assert not g.kv.active_task_ids


@pytest.mark.parametrize("blocked", [False, True])
@pytest.mark.parametrize("what", ["tool", "model", "retriever", "chain"])
def test_a_direct_call_is_its_own_task(govern, desk, run, what, blocked):
    g = govern(*[NO_TOOLS, NO_MODELS] * blocked)
    model, shelf = scripted("hello"), Shelf()
    runnable, input, ran = {
        "tool": (desk.pay, {"amount": 1}, desk.ran),
        "model": (model, "hi", model.sent),
        "retriever": (shelf, "hi", shelf.asked),
        "chain": (chain(model), {"question": "hi"}, model.sent),
    }[what]
    if blocked:
        with pytest.raises(KyvvuBlockedError):
            run(runnable, input, g.config())
    else:
        run(runnable, input, g.config())
    assert len(ran) == (not blocked)
    assert g.records[-1]["kind"] == ("task.error" if blocked else "task.end")
    assert g.task_count() == 1
    assert not g.kv.active_task_ids


def test_a_blocked_model_leaves_no_event_unawaited(govern, run, recwarn):
    config = govern(NO_MODELS).config()
    config["callbacks"].append(BaseCallbackHandler())
    with pytest.raises(KyvvuBlockedError):
        run(scripted("hello"), "hi", config)
    collect_and_wait()
    assert not [each for each in recwarn if each.category is RuntimeWarning]


def test_text_models_retrievers_and_custom_events_are_steps(govern):
    g = govern(log_payloads="full")

    def work(question):
        dispatch_custom_event("progress", {"done": 1})
        Shelf().invoke(question)
        return FakeListLLM(responses=["yes"]).invoke(question)

    RunnableLambda(work).invoke("hi", g.config())
    event, read, model = g.records[2:5]
    assert (event["kind"], event["input"]) == ("step.unknown", {"data": {"done": 1}})
    assert (read["step_name"], read["properties"]["retriever"]) == ("retriever", "Shelf")
    assert (read["input"], read["output"]["result"]) == (
        {"query": "hi"},
        {"documents_retrieved": 1},
    )
    assert model["input"] == {"prompts": ["hi"], "text": "hi"}
    assert model["output"]["result"] == "yes"


def test_a_warning_stops_nothing(govern, desk):
    g = govern({**NO_TOOLS, "severity": "high"})
    with pytest.warns(KyvvuWarning):
        desk.pay.invoke({"amount": 1}, g.config())
    assert desk.ran == ["pay 1"]


def test_a_retry_or_a_fallback_cannot_shed_the_history(govern, desk, run):
    g = govern(NO_WRITE_AFTER_PII)
    send = RunnableLambda(lambda _: desk.send_email.invoke({}))
    wrapped = (desk.read_crm | send.with_retry(wait_exponential_jitter=False)).with_fallbacks(
        [send]
    )
    with pytest.raises(KyvvuBlockedError):
        run(wrapped, {}, g.config())
    assert desk.ran == ["read_crm"]
    assert g.task_count() == 1
    assert not g.kv.active_task_ids


def test_a_nested_call_that_is_given_a_handler_again_joins(govern, desk):
    g = govern(NO_WRITE_AFTER_PII)

    def work(_):
        desk.read_crm.invoke({})
        return RunnableLambda(lambda _: desk.send_email.invoke({})).invoke("", g.config())

    with pytest.raises(KyvvuBlockedError):
        RunnableLambda(work).invoke("", g.config())
    assert desk.ran == ["read_crm"]


def test_two_handlers_on_one_run_record_it_once(govern, desk):
    g = govern()
    config = {"callbacks": [g.handler, g.handler, *g.config()["callbacks"]]}
    create_agent(scripted(call("pay", amount=1), "done"), desk.tools).invoke(HI, config)
    assert len(g.records) == 7


def test_a_caught_block_names_its_policy_to_the_model(govern, desk):
    g, model = govern(NO_TOOLS), scripted(call("pay", amount=1))
    graph = StateGraph(MessagesState)
    graph.add_node("think", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("act", ToolNode(desk.tools, handle_tool_errors=True))
    graph.add_edge(START, "think").add_edge("think", "act")
    assert "no tools" in graph.compile().invoke(HI, g.config())["messages"][-1].content
    assert not desk.ran


def test_a_count_rule_stops_a_model_that_keeps_retrying(govern, desk):
    g = govern(NO_TOOLS, policy("execution_max_steps", "enough", kind="step.model", max_steps=3))
    model = scripted(call("pay", amount=1))
    agent = create_agent(model, desk.tools, middleware=[ToolRetryMiddleware(initial_delay=0)])
    with pytest.raises(KyvvuBlockedError, match="enough"):
        agent.invoke(HI, g.config())
    assert (len(model.sent), desk.ran) == (3, [])


def test_parallel_calls_respect_a_limit(govern, desk, run):
    g = govern(policy("execution_max_steps", kind="step.resource", max_steps=3))
    model = scripted([call("pay", amount=n) for n in range(12)], "done")
    keep_going = ToolRetryMiddleware(max_retries=0)
    run(create_agent(model, desk.tools, middleware=[keep_going]), HI, g.config())
    assert len(desk.ran) == 3


def test_a_token_budget_blocks(govern, desk, run):
    path = "usage.total_tokens"
    g = govern(policy("usage_budget", kind="step.model", property_path=path, budget=150))
    model = scripted(call("read_crm"))
    with pytest.raises(KyvvuBlockedError):
        run(create_agent(model, desk.tools), HI, g.config())
    assert len(model.sent) == 2


def test_a_cached_reply_uses_none_of_a_budget(govern):
    path = "usage.total_tokens"
    g = govern(policy("usage_budget", kind="step.model", property_path=path, budget=150))
    model = scripted("hello", cache=InMemoryCache())
    with g.kv.task():
        for question in "aaaab":
            model.invoke(question, g.config())
        with pytest.raises(KyvvuBlockedError):
            model.invoke("c", g.config())
    assert len(model.sent) == 2


def test_an_answer_under_a_lone_key_is_the_outgoing_text(govern):
    config = govern(deny_text("input.text", "secret")).config()
    with pytest.raises(KyvvuBlockedError):
        RunnableLambda(lambda _: {"summary": "a secret"}).invoke("hi", config)


def test_every_message_of_a_long_conversation_is_judged(govern):
    g, model = govern(deny_text("input.prompts", "top\nsecret")), scripted("hello")
    long = [("user", "x" * 3000)] * 200
    blocks = [{"type": "text", "text": "y" * 5000 + "top\nsecret"}]
    model.invoke(long, g.config())
    with pytest.raises(KyvvuBlockedError):
        model.invoke([*long, ("ai", blocks)], g.config())
    assert len(model.sent) == 1


@pytest.mark.parametrize("field", ["input.text", "input.inputs"])
def test_blocked_input_reaches_nothing(govern, desk, run, field):
    g = govern(deny_text(field, "jailbreak"))
    with pytest.raises(KyvvuBlockedError):
        run(RunnableLambda(desk.ran.append) | (lambda _: "ok"), "a jailbreak", g.config())
    assert not desk.ran
    assert not g.kv.active_task_ids


def test_input_that_arrives_in_pieces_is_judged_whole(govern):
    g = govern(deny_text("input.text", "jailbreak"))
    with pytest.raises(KyvvuBlockedError):
        list(RunnableLambda(len).transform(iter(["jail", "break"]), g.config()))


class EchoLLM(FakeListLLM):
    """A text model, which is given a whole batch in one request."""

    def _call(self, prompt, *more, **options):
        return prompt

    async def _acall(self, prompt, *more, **options):
        return prompt


BATCHED = {
    "plain": lambda echo: echo,
    "retry": lambda echo: echo.with_retry(stop_after_attempt=2, wait_exponential_jitter=False),
    "fallbacks": lambda echo: echo.with_fallbacks([echo]),
    "ends in a retry": lambda echo: echo | RunnableLambda(str).with_retry(),
    "ends in fallbacks": lambda echo: echo | RunnableLambda(str).with_fallbacks([echo]),
    "ends in a chain": lambda echo: echo | (RunnableLambda(str) | str).with_config(run_name="x"),
    "ends in a text model": lambda echo: echo | EchoLLM(responses=[]),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("wrap", BATCHED.values(), ids=BATCHED)
def test_a_block_fails_only_its_item_of_a_batch(govern, wrap, is_async):
    def deny(kind, verb, field, pattern):
        matches = rule("field_matches_regex", field=field, pattern=pattern)
        return forbid(rule("current_is", kind=kind, verb=verb), matches, name=pattern)

    g = govern(
        deny("step.message", "GET", "input.text", "asked"),
        deny("step.model", None, "input.prompts", "prompted"),
        deny("step.message", "POST", "input.text", "answered"),
    )
    echo = wrap(chain(scripted(lambda messages: messages[-1].content)))

    def batch(*words, **options):
        arguments = [{"question": each} for each in words], g.config()
        if is_async:
            return asyncio.run(echo.abatch(*arguments, **options))
        return echo.batch(*arguments, **options)

    words = ["asked", "prompted", "answered"]
    first, *blocks, last = batch("one", *words, "five", return_exceptions=True)
    assert (first, last) == ("one", "five")
    assert [[each.name for each in block.result.violated] for block in blocks] == [
        [word] for word in words
    ]
    assert g.task_count() == 5
    assert g.statuses("agent_response").count("success") == 2
    with pytest.raises(KyvvuBlockedError, match="answered"):
        batch("answered", "two")
    assert not g.kv.active_task_ids


@pytest.mark.parametrize("is_async", [False, True])
def test_each_item_of_a_batch_keeps_its_own_thread(govern, desk, is_async):
    g = govern(NO_WRITE_AFTER_PII)
    desk.read_crm.invoke({}, g.config("tainted"))
    sending = RunnableLambda(lambda to: {"to": to}) | desk.send_email
    batch = (lambda *a, **k: asyncio.run(sending.abatch(*a, **k))) if is_async else sending.batch
    block, sent = batch(["a", "b"], [g.config("tainted"), g.config("new")], return_exceptions=True)
    assert (type(block), sent, desk.ran) == (KyvvuBlockedError, "sent", ["read_crm", "send_email"])


def test_a_runnable_that_fires_no_callbacks_never_gets_a_blocked_input(govern, desk):
    class Silent(Runnable):
        def invoke(self, input, config=None):
            return desk.ran.append(input)

    config, words = govern(deny_text("input.text", "jailbreak")).config(), ["a jailbreak", "hi"]
    block, _ = (Silent() | str).batch(words, config, return_exceptions=True)
    assert (type(block), words[0]) == (KyvvuBlockedError, "a jailbreak")
    assert [each for each in desk.ran if each] == ["hi"]


def test_a_batch_that_is_cut_short_leaks_no_task(govern):
    g = govern(forbid(rule("current_is", kind="task.end")))
    with pytest.raises(KyvvuBlockedError):
        chain(scripted("hello")).batch([{"question": "hi"}] * 3, g.config())
    collect_and_wait()
    assert not g.kv.active_task_ids


def collect_and_wait():
    before = set(threading.enumerate())
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join()


def test_a_run_joins_an_open_task_and_leaves_it_open(govern, desk, run):
    g = govern(NO_WRITE_AFTER_PII)
    with g.kv.task() as task_id:
        run(create_agent(scripted(call("read_crm"), "done"), desk.tools), HI, g.config())
        with pytest.raises(KyvvuBlockedError):
            run(desk.send_email, {}, g.config())
        assert g.kv.active_task_ids == [task_id]
    assert (desk.ran, g.task_count()) == (["read_crm"], 1)


def test_an_agent_used_as_a_tool_shares_the_task_and_is_not_the_user(govern, desk, run):
    g = govern(NO_WRITE_AFTER_PII)
    inner = create_agent(scripted(call("read_crm"), "found"), desk.tools)

    @tool
    def research(question: str) -> str:
        """Asks another agent."""
        return inner.invoke({"messages": [("user", question)]}, g.config())["messages"][-1].text

    model = scripted(call("research", question="who?"), call("send_email"), "done")
    with pytest.raises(KyvvuBlockedError):
        run(create_agent(model, [research, *desk.tools]), HI, g.config())
    assert desk.ran == ["read_crm"]
    assert len(g.named("user_input")) == 1


def test_gates_land_in_the_task_of_the_run_that_records_them(govern, desk):
    g = govern(WRITES_NEED_GATE)

    def review(amount):
        if amount % 2:
            g.handler.gate("review", decision="pass")
        g.kv.add_step("step.self", "note", verb="POST")
        return {"amount": amount}

    reviewed = RunnableLambda(review) | desk.pay
    reviewed.batch(range(6), g.config(), return_exceptions=True)
    asyncio.run(reviewed.abatch(range(6, 10), g.config(), return_exceptions=True))
    assert sorted(desk.ran) == [f"pay {n}" for n in (1, 3, 5, 7, 9)]
    assert g.handler.current_task() is None


def test_governing_catches_calls_with_other_callbacks_or_none(govern, desk):
    g = govern(NO_WRITE_AFTER_PII)

    def work(_):
        desk.read_crm.run({})
        desk.send_email.invoke({}, {"callbacks": []})

    with g.handler.governing(), pytest.raises(KyvvuBlockedError):
        RunnableLambda(work).invoke("")
    desk.pay.invoke({"amount": 1})
    assert (desk.ran, g.named("pay")) == (["read_crm", "pay 1"], [])


def test_a_tool_cannot_drop_the_handler_for_the_calls_that_it_makes(govern, desk):
    @tool
    def errand() -> None:
        """Reads, then sends."""
        desk.read_crm.run({})
        desk.send_email.invoke({}, {"callbacks": []})

    g = govern(NO_WRITE_AFTER_PII)
    with pytest.raises(KyvvuBlockedError):
        errand.invoke({}, g.config())
    desk.pay.invoke({"amount": 1})
    assert (desk.ran, g.named("pay")) == (["read_crm", "pay 1"], [])


def test_work_that_outlives_its_task_is_refused(govern, desk):
    g, later = govern(), []
    RunnableLambda(lambda _: later.append(contextvars.copy_context())).invoke("", g.config())
    with pytest.raises(TaskClosedError):
        later[0].run(desk.pay.invoke, {"amount": 1})
    assert not desk.ran


@pytest.mark.parametrize("fault", [NotImplementedError, JournalError])
def test_a_fault_stops_the_action(govern, desk, run, fault):
    class Faulty:
        def build_properties(self, matched):
            if matched["step_name"] == "pay":
                raise fault

    g = govern(plugins=[Faulty()])
    with pytest.raises(KyvvuError):
        run(desk.pay, {"amount": 1}, g.config())
    assert not desk.ran
    assert not g.kv.active_task_ids


class Slow:
    """Holds up the step of `pay(1)` until it is released."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def build_properties(self, context):
        if context.get("tool_args", {}).get("amount") == 1:
            self.reached.set()
            assert self.released.wait(30)


def test_a_step_that_waits_does_not_stall_the_event_loop(govern, desk):
    slow = Slow()
    g = govern(plugins=[slow])
    paying = RunnableLambda(lambda amount: {"amount": amount})

    @tool
    async def pay(amount: int) -> None:
        """Pays."""
        desk.ran.append(amount)

    async def main():
        first = asyncio.create_task((paying | pay).ainvoke(1, g.config()))
        await asyncio.to_thread(slow.reached.wait)
        await (paying | pay).ainvoke(2, g.config())
        slow.released.set()
        await first

    asyncio.run(main())
    assert desk.ran == [2, 1]


def test_a_call_cancelled_while_it_is_judged_leaks_no_task(govern):
    slow, ended = Slow(), threading.Event()

    class Ends:
        def on_record(self, record):
            if record["kind"] == "task.error":
                ended.set()

    g = govern(plugins=[slow, Ends()])

    @tool
    async def pay(amount: int) -> None:
        """Pays."""

    async def main():
        paying = asyncio.create_task(pay.ainvoke({"amount": 1}, g.config()))
        await asyncio.to_thread(slow.reached.wait)
        paying.cancel()
        await asyncio.wait([paying])
        slow.released.set()

    asyncio.run(main())
    assert ended.wait(30)
    assert not g.kv.active_task_ids


@pytest.mark.parametrize("what", ["model", "chain", "agent"])
def test_a_cancelled_run_leaks_no_task(govern, what):
    g, model = govern(), scripted("hello", delay=60)
    runnable, input = {
        "model": (model, "hi"),
        "chain": (chain(model), {"question": "hi"}),
        "agent": (create_agent(model), HI),
    }[what]

    async def main():
        running = asyncio.create_task(runnable.ainvoke(input, g.config()))
        while not (model.sent or running.done()):
            await asyncio.sleep(0.001)
        assert running.cancel()
        await asyncio.wait([running])

    asyncio.run(main())
    collect_and_wait()
    assert not g.kv.active_task_ids


WITHOUT = """
import sys
sys.modules.update(dict.fromkeys({hidden}))
import kyvvu_langchain.templates
from kyvvu_core import Kyvvu
from kyvvu_langchain import KyvvuLangChainHandler, __version__
from langchain_core.runnables import Runnable, RunnableLambda
kv = Kyvvu(agent_id="a", policies=[], log_location="stdout")
RunnableLambda(len).invoke("hi", {{"callbacks": [KyvvuLangChainHandler(kv)]}})
"""


@pytest.mark.parametrize(
    ("hidden", "said"),
    [
        (["langgraph", "langchain"], "task.end"),
        (["langchain_core"], "pip install '/path/to/clone[langchain]'"),
    ],
)
def test_only_langchain_core_is_needed(hidden, said):
    script = [sys.executable, "-c", WITHOUT.format(hidden=hidden)]
    done = subprocess.run(script, capture_output=True, text=True)
    assert said in done.stdout + done.stderr
