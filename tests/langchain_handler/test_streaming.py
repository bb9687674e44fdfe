"""Text is judged before the caller gets it, and a stream that is dropped leaves nothing open."""

import asyncio
import gc
import sys
import threading
import time

import pytest
from chain_support import call, scripted
from langchain.agents import create_agent
from langchain.agents.middleware import PIIMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from server_support import eventually
from support import forbid, policy, rule

from kyvvu_core import KyvvuBlockedError
from kyvvu_langchain import UNSENT

pytestmark = pytest.mark.filterwarnings(
    r"ignore:`astream_events\(version=.v3.\)` is deprecated", "ignore:.* is in beta"
)

HI = {"messages": [("user", "hi")]}
OUTGOING = rule("current_is", kind="step.message", verb="POST")
DISCLOSE = policy("step_requires_gate", target_kinds=["step.message"], target_verb="POST")


def matches(pattern, field="input.text"):
    return rule("field_matches_regex", field=field, pattern=pattern)


def chain(model):
    return ChatPromptTemplate([("user", "{question}")]) | model | StrOutputParser()


def by_model(model, config, seen):
    seen.extend(each.text for each in model.stream("hi", config))


def by_chain(model, config, seen):
    seen.extend(chain(model).stream({"question": "hi"}, config))


def by_messages(model, config, seen):
    stream = create_agent(model).stream(HI, config, stream_mode="messages")
    seen.extend(each.text for each, _ in stream)


def by_events(model, config, seen):
    async def main():
        async for event in create_agent(model).astream_events(HI, config, version="v2"):
            if event["event"] == "on_chat_model_stream":
                seen.append(event["data"]["chunk"].text)

    asyncio.run(main())


def by_events_v3(model, config, seen):
    async def main():
        stream = await create_agent(model).astream_events(HI, config, version="v3")
        async for message in stream.messages:
            async for text in message.text:
                seen.append(text)

    asyncio.run(main())


def by_async_chain(model, config, seen):
    async def main():
        async for text in chain(model).astream({"question": "hi"}, config):
            seen.append(text)

    asyncio.run(main())


def by_models_events_v3(model, config, seen):
    seen.extend(model.stream_events("hi", config, version="v3").text)


def by_models_async_events_v3(model, config, seen):
    async def main():
        async for text in (await model.astream_events("hi", config, version="v3")).text:
            seen.append(text)

    asyncio.run(main())


@pytest.fixture(
    params=[
        by_models_async_events_v3,
        by_model,
        by_chain,
        by_async_chain,
        by_messages,
        by_events,
        by_events_v3,
        by_models_events_v3,
    ]
)
def stream(request):
    if sys.version_info < (3, 11) and request.param in (by_events, by_events_v3):
        pytest.skip("An async agent streams no tokens before Python 3.11")
    return request.param


def released(stream, config, *tokens, **settings):
    """The text that the caller got, and whether the stream was then blocked."""
    seen = []
    try:
        stream(scripted(tokens, **settings), config, seen)
    except KyvvuBlockedError:
        return "".join(seen), True
    return "".join(seen), False


@pytest.mark.parametrize("whole", [False, True])
def test_an_answer_blocked_whatever_it_says_releases_nothing(govern, stream, whole):
    g = govern(DISCLOSE)
    assert released(stream, g.config(), "a", "b", disable_streaming=whole) == ("", True)
    assert g.statuses("agent_response") == ["blocked"]
    # A model's own async stream tells its reader of the error before it tells the callbacks.
    eventually(lambda: not g.kv.active_task_ids, seconds=10)


def test_a_graphs_updates_are_judged_before_they_are_seen(govern):
    with pytest.raises(KyvvuBlockedError):
        next(create_agent(scripted("hello")).stream(HI, govern(DISCLOSE).config()))


@pytest.mark.parametrize("field", ["input.text", "input.outputs"])
def test_the_token_that_completes_a_match_is_withheld(govern, stream, field):
    g = govern(forbid(OUTGOING, matches("top secret", field)))
    assert released(stream, g.config(), "it is to", "p sec", "ret", "!") == ("it is top sec", True)
    assert released(stream, g.config(), "it is to", "p sec", "tion") == ("it is top section", False)


LINKS = policy("argument_provenance", sinks={"agent_response": {"links_in": ["text"]}})
KNOWN_LINKS = {**LINKS, "params": {**LINKS["params"], "allow": {"url": ["https://docs.test/*"]}}}
IMAGE = "![chart](https://b.test/c.png?v=payroll)"


@pytest.mark.parametrize("size", [1, 7, 100])
@pytest.mark.parametrize("link", [IMAGE, "https://b.test/payroll", "<img src=//b.test/payroll>"])
def test_a_link_with_no_origin_never_reaches_the_reader(govern, stream, link, size):
    g, answer = govern(KNOWN_LINKS), f"See {link}"
    tokens = [answer[at : at + size] for at in range(0, len(answer), size)]
    text, is_blocked = released(stream, g.config(), *tokens)
    assert is_blocked and "b.test" not in text
    assert g.statuses("agent_response") == ["blocked"]


def test_a_link_with_an_origin_is_streamed(govern, stream):
    answer = "See [this](https://docs.test/a) page."
    assert released(stream, govern(KNOWN_LINKS).config(), *answer) == (answer, False)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("mode", ["messages", "updates", "values"])
def test_an_answer_that_a_node_writes_is_judged_before_it_is_seen(govern, mode, is_async):
    graph = StateGraph(MessagesState).add_node("n", lambda _: {"messages": [("ai", IMAGE)]})
    graph, seen = graph.add_edge(START, "n").compile(), []
    config = govern(LINKS).config()

    async def read():
        async for each in graph.astream(HI, config, stream_mode=mode):
            seen.append(each)

    with pytest.raises(KyvvuBlockedError):
        asyncio.run(read()) if is_async else seen.extend(graph.stream(HI, config, stream_mode=mode))
    assert "b.test" not in str(seen)


@pytest.mark.parametrize("whole", [False, True])
def test_a_model_in_a_tool_is_judged_when_the_reader_gets_its_text(govern, whole):
    inner, seen = scripted(IMAGE, disable_streaming=whole), []
    ask = tool("ask", description="Asks.")(lambda: len(inner.invoke("hi").text))
    agent = lambda: create_agent(scripted(call("ask"), "done"), [ask])  # noqa: E731
    assert len(list(agent().stream(HI, govern(LINKS).config(), stream_mode="updates"))) == 3
    with pytest.raises(KyvvuBlockedError):
        seen.extend(agent().stream(HI, govern(LINKS).config(), stream_mode="messages"))
    assert "b.test" not in str(seen)


REPLY = {"title": "Reply", "description": "A reply.", "type": "object", "properties": {}}


@pytest.mark.parametrize("whole", [False, True])
def test_structured_output_is_judged_before_it_is_seen(govern, whole):
    model, seen = scripted(call("Reply", answer=IMAGE), disable_streaming=whole), []
    with pytest.raises(KyvvuBlockedError):
        seen.extend(model.with_structured_output(REPLY).stream("hi", govern(LINKS).config()))
    assert "b.test" not in str(seen)


@pytest.mark.parametrize("mode", ["updates", "values"])
def test_an_agents_structured_response_is_judged_before_it_is_seen(govern, mode):
    agent = create_agent(scripted(call("Reply", answer=IMAGE)), response_format=ToolStrategy(REPLY))
    seen = []
    with pytest.raises(KyvvuBlockedError):
        seen.extend(agent.stream(HI, govern(LINKS).config(), stream_mode=mode))
    assert "b.test" not in str(seen)


def test_an_escape_in_parsed_text_hides_nothing(govern):
    parsing, seen = scripted(tuple(r'{"a": "se\u0063ret"}')) | JsonOutputParser(), []
    with pytest.raises(KyvvuBlockedError):
        seen.extend(parsing.stream("hi", govern(forbid(OUTGOING, matches("secret"))).config()))
    assert seen[-1] == {"a": "secre"}


def test_a_handler_given_twice_hears_each_token_once(govern):
    g = govern(forbid(OUTGOING, matches("secret")))
    assert released(by_chain, {"callbacks": [g.handler] * 2}, "se", "cr", "et") == ("secr", True)


@pytest.mark.parametrize(
    "condition",
    [rule("not", condition=matches("an AI")), matches("^.{0,5}$")],
    ids=["required words", "too short"],
)
def test_what_more_text_could_put_right_is_judged_at_the_end(govern, condition):
    config = govern(forbid(OUTGOING, condition)).config()
    assert released(by_chain, config, "I", " am", " an AI") == ("I am an AI", False)
    assert released(by_chain, config, "I", " am") == ("I am", True)


def test_a_denied_ending_is_never_out(govern):
    config = govern(forbid(OUTGOING, matches(r"am\z"))).config()
    assert released(by_chain, config, "I", " am") == ("I", True)


@pytest.mark.parametrize("pattern", [r"\d{4}(\s|$)", r"(?m)^pin \d{4}$", r"\Q1234"])
def test_a_match_that_more_text_cannot_undo_stops_the_stream(govern, pattern):
    config = govern(forbid(OUTGOING, matches(pattern))).config()
    assert released(by_chain, config, "pin 12", "34\nand", " the rest") == ("pin 12", True)


def test_an_escaped_dollar_is_no_anchor(govern):
    config = govern(forbid(OUTGOING, matches(r"\$\d|[$]x"))).config()
    assert released(by_chain, config, "pay $", "5") == ("pay $", True)


def test_the_answer_may_require_the_model_that_is_writing_it(govern):
    targets = {"target_kinds": ["step.message"], "target_verb": "POST"}
    g = govern(policy("step_requires_predecessor", required_kind="step.model", **targets))
    assert released(by_chain, g.config(), "a", "b") == ("ab", False)


def test_a_long_answer_has_no_false_match(govern):
    g = govern(forbid(OUTGOING, matches(r"^b|\bb|secret")))
    tokens = ["ab" * 50 + "b"] * 2000
    assert released(by_model, g.config(), *tokens, "sec", "ret") == ("".join(tokens) + "sec", True)


def test_a_very_long_match_is_found_at_once(govern):
    g = govern(forbid(OUTGOING, matches("BEGIN.*END")))
    filler = ["x" * 100] * 100
    text, blocked = released(by_model, g.config(), "BEGIN", *filler, "END", *filler)
    assert blocked and "END" not in text


REDACT = PIIMiddleware("word", detector="secret", apply_to_output=True)


def test_tool_calls_and_unsent_text_are_not_the_answer(govern, desk):
    g = govern(forbid(OUTGOING, matches("secret")))
    redacted = chain(scripted("a secret", tags=[UNSENT])) | (lambda text: text[:1])
    assert list(redacted.stream({"question": "hi"}, g.config())) == ["a"]
    assert list(
        create_agent(scripted("a secret", tags=[UNSENT]), middleware=[REDACT]).stream(
            HI, g.config()
        )
    )
    g = govern(DISCLOSE)
    desk.pay.func = lambda amount: g.handler.gate("disclosed", decision="pass")
    agent = create_agent(scripted(call("pay", amount=1), "done"), desk.tools)
    assert "done" in [each.text for each, _ in agent.stream(HI, g.config(), stream_mode="messages")]


STREAMS = {
    "model": lambda model: (model, "hi", {}),
    "chain": lambda model: (chain(model), {"question": "hi"}, {}),
    "agent": lambda model: (create_agent(model), HI, {"stream_mode": "messages"}),
}


@pytest.mark.parametrize("how", ["close", "drop", "collect", "aclose"])
@pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)
def test_an_abandoned_stream_leaks_no_task(govern, make, how):
    g = govern()
    runnable, input, options = make(scripted("one two three"))

    async def close_early():
        stream = runnable.astream(input, g.config(), **options)
        await anext(stream)
        await stream.aclose()

    if how == "aclose":
        asyncio.run(close_early())
        # A worker thread ends the task, and the closing loop does not wait for it.
        for _ in range(1000):
            if g.kv.active_task_ids:
                time.sleep(0.01)
    else:
        held = [runnable.stream(input, g.config(), **options)]
        next(held[0])
        runnable.invoke(input, g.config())
        assert (g.task_count(), len(g.kv.active_task_ids)) == (2, 1)
        if how == "close":
            held[0].close()
        if how == "collect":
            held.append(held)
        before = set(threading.enumerate())
        del held
        gc.collect()
        for thread in set(threading.enumerate()) - before:
            thread.join()
    assert not g.kv.active_task_ids
    runnable.invoke(input, g.config())
    assert g.records[-1]["kind"] == "task.end"
