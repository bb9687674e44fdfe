"""With the real provider classes: policies see all that is sent, and every token counts."""

import asyncio
import base64
import json
import re

import openai
import pytest
from chain_provider import SENT, WRITTEN, Provider
from chain_support import call, scripted
from langchain.agents import create_agent
from langchain.agents.middleware import ContextEditingMiddleware, SummarizationMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    trim_messages,
)
from langchain_core.output_parsers import JsonOutputKeyToolsParser
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel
from support import deny_text, forbid, policy, rule

from kyvvu_core import KyvvuBlockedError

COUNTED = {"input_tokens": SENT, "output_tokens": WRITTEN, "total_tokens": SENT + WRITTEN}
LONG = "word " * 400


@pytest.fixture(scope="module")
def server():
    with Provider() as provider:
        yield provider
        provider.shutdown()


@pytest.fixture
def provider(server):
    server.reset()
    return server


def chat(provider, **settings):
    return ChatOpenAI(model="m", base_url=provider.url, api_key="k", max_retries=0, **settings)


def responses(provider, **settings):
    return chat(provider, use_responses_api=True, **settings)


def claude(provider, **settings):
    return ChatAnthropic(model="m", base_url=provider.url, api_key="k", max_retries=0, **settings)


@tool(description="MARK_description")
def search(query: str) -> str:
    return query


def text_block(text):
    return {"type": "text", "text": text}


CONVERSATION = [
    SystemMessage([text_block("MARK_system"), text_block("MARK_rule")]),
    HumanMessage([text_block("MARK_first"), text_block("MARK_second")], name="MARK_name"),
    AIMessage("MARK_reply", tool_calls=[{**call("search", query=["MARK_argument"]), "id": "c"}]),
    ToolMessage([text_block("MARK_result")], tool_call_id="c", artifact="UNSENT_artifact"),
]
BROKEN_CALL = AIMessage("", invalid_tool_calls=[{"name": "s", "args": "{MARK_broken", "id": "d"}])
OLD_CALL = AIMessage(
    "", additional_kwargs={"function_call": {"name": "s", "arguments": "MARK_old"}}
)
REASONING = {
    "type": "reasoning",
    "id": "r",
    "summary": [{"type": "summary_text", "text": "MARK_why"}],
}
PLAIN_SOURCE = {"type": "text", "media_type": "text/plain", "data": "MARK_document"}
DOCUMENTS = [
    {"type": "document", "source": PLAIN_SOURCE, "title": "MARK_title", "context": "MARK_context"},
    {"type": "document", "source": {"type": "content", "content": [text_block("MARK_part")]}},
    {"type": "search_result", "source": "MARK_source", "content": [text_block("MARK_hit")]},
    {"type": "text-plain", "mime_type": "text/plain", "text": "MARK_plain"},
    {"type": "image", "url": "https://pictures.test/MARK_picture"},
]
THINKING = {"type": "thinking", "thinking": "MARK_thought", "signature": "s"}
PREDICTION = {"type": "content", "content": "MARK_prediction"}

REQUESTS = {
    "chat": (chat, {}, [BROKEN_CALL, OLD_CALL], {"prediction": PREDICTION}),
    "chat, extra body": (chat, {"extra_body": {"documents": ["MARK_extra"]}}, [], {}),
    "responses": (responses, {}, [AIMessage([REASONING])], {"instructions": "MARK_instructions"}),
    "responses, stored prompt": (
        responses,
        {"model_kwargs": {"prompt": {"id": "p", "variables": {"who": "MARK_variable"}}}},
        [],
        {},
    ),
    "claude": (claude, {}, [AIMessage([THINKING]), HumanMessage(DOCUMENTS)], {}),
    "claude, system": (claude, {}, [], {"system": "MARK_given"}),
    "claude, built in": (claude, {"model_kwargs": {"system": "MARK_built"}}, [], {}),
}


@pytest.mark.parametrize(("make", "settings", "more", "options"), REQUESTS.values(), ids=REQUESTS)
def test_policies_see_all_that_the_request_holds(govern, provider, make, settings, more, options):
    g, model = govern(log_payloads="full"), make(provider, **settings).bind_tools([search])
    headers = {"Authorization": "UNSENT_credential"}
    model.invoke([*CONVERSATION, *more], g.config(), extra_headers=headers, **options)
    sent = set(re.findall(r"MARK_[a-z]+", json.dumps(provider.requests)))
    assert sent >= set(re.findall(r"MARK_[a-z]+", str([settings, more, options])))
    seen = g.named(type(model.bound).__name__)[0]["input"]
    assert sent <= set(re.findall(r"\bMARK_[a-z]+\b", seen["text"]))
    in_prompts = set(re.findall(r"\bMARK_[a-z]+\b", "\n".join(seen["prompts"])))
    assert sent - in_prompts == {"MARK_description"}
    assert "UNSENT" not in str(seen)


@pytest.mark.parametrize("field", ["input.text", "input.prompts"])
def test_an_attached_text_file_is_judged_and_never_sent(govern, provider, field):
    data = base64.b64encode(b"the secret plan").decode()
    file = {"type": "file", "base64": data, "mime_type": "text/csv", "filename": "plan.csv"}
    with pytest.raises(KyvvuBlockedError):
        chat(provider).invoke([HumanMessage([file])], govern(deny_text(field, "secret")).config())
    assert not provider.requests


def usages(g):
    return [each["properties"]["usage"] for each in g.records if each["kind"] == "step.model"]


class Note(BaseModel):
    note: str


CALLS = {
    "chat": lambda provider, config: chat(provider).invoke("hi", config),
    "responses": lambda provider, config: responses(provider).invoke("hi", config),
    "claude": lambda provider, config: claude(provider).invoke("hi", config),
    "three choices": lambda provider, config: chat(provider, n=3).invoke("hi", config),
    "stream": lambda provider, config: list(chat(provider, stream_usage=True).stream("hi", config)),
}


@pytest.mark.parametrize("make_call", CALLS.values(), ids=CALLS)
def test_the_providers_count_is_used(govern, provider, make_call):
    g = govern()
    make_call(provider, g.config())
    assert usages(g) == [COUNTED]


def test_a_reply_that_is_cut_at_its_length_limit_counts(govern, provider):
    g, provider.text, provider.finish = govern(), '{"note": "a', "length"
    with pytest.raises(openai.LengthFinishReasonError):
        chat(provider).with_structured_output(Note).invoke("hi", g.config())
    assert usages(g) == [COUNTED]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_chat", [False, True])
def test_each_request_of_a_batch_counts_once(govern, provider, is_chat, is_async):
    g = govern()
    model = chat(provider) if is_chat else OpenAI(model="m", base_url=provider.url, api_key="k")
    arguments = ["a", "b", "c"], g.config()
    with g.kv.task():
        asyncio.run(model.abatch(*arguments)) if is_async else model.batch(*arguments)
    total = sum(each["total_tokens"] for each in usages(g))
    assert total == len(provider.requests) * COUNTED["total_tokens"]


def test_a_stream_with_no_usage_is_estimated_and_stopped_by_a_budget(govern, provider):
    path, provider.text = "usage.total_tokens", LONG
    g = govern(policy("usage_budget", kind="step.model", property_path=path, budget=1500))
    with g.kv.task(), pytest.raises(KyvvuBlockedError):
        for _ in range(5):
            list(chat(provider).stream(LONG, g.config()))
    assert len(provider.requests) == 2
    assert g.named("ChatOpenAI")[0]["properties"]["usage"]["estimated"]


def broken(provider, config):
    provider.breaks = True
    with pytest.raises(openai.APIError):
        list(chat(provider).stream(LONG, config))


def broken_under_invoke(provider, config):
    provider.breaks = True
    with pytest.raises(openai.APIError):
        chat(provider, streaming=True).invoke(LONG, config)


def closed(provider, config, wrap=lambda model: model):
    stream = wrap(chat(provider)).stream(LONG, config)
    for _ in range(300):
        next(stream)
    stream.close()


def closed_in_a_chain(provider, config):
    closed(provider, config, lambda model: (lambda text: text) | model)


def cancelled(provider, config):
    async def read():
        count = 0
        async for _ in chat(provider).astream(LONG, config):
            if (count := count + 1) == 400:
                asyncio.get_running_loop().call_later(0.05, asyncio.current_task().cancel)

    provider.may_finish.clear()
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(read())
    provider.may_finish.set()


@pytest.mark.parametrize("end", [broken, broken_under_invoke, closed, closed_in_a_chain, cancelled])
def test_a_stream_that_ends_early_counts_what_it_had_written(govern, provider, end):
    g, provider.text = govern(), LONG
    with g.kv.task():
        end(provider, g.config())
    [usage] = usages(g)
    assert (usage["input_tokens"], usage["estimated"]) == (500, True)
    assert 370 <= usage["output_tokens"] <= 510


def test_an_estimate_includes_the_arguments_of_tool_calls(govern):
    g = govern()
    scripted(call("write", text=LONG), usage=None).invoke("hi", g.config())
    assert usages(g)[0]["output_tokens"] >= 500


COUNTS_EARLY = ChatAnthropic.get_num_tokens_from_messages
"""As an agent holds it that was built before any handler."""
COUNTERS = {
    "trimming": lambda model: (
        (lambda state: state["messages"])
        | trim_messages(max_tokens=5000, token_counter=model)
        | model
    ),
    "editing": lambda model: create_agent(
        model, [search], middleware=[ContextEditingMiddleware(token_count_method="model")]
    ),
    "summarising": lambda model: create_agent(
        model,
        middleware=[
            SummarizationMiddleware(
                model, trigger=("tokens", 9000), token_counter=COUNTS_EARLY.__get__(model)
            )
        ],
    ),
}


@pytest.mark.parametrize("make", COUNTERS.values(), ids=COUNTERS)
def test_counting_tokens_sends_nothing_from_a_run(govern, provider, run, make):
    g, model = govern(forbid(rule("current_is", kind="step.model"))), claude(provider)
    with pytest.raises(KyvvuBlockedError):
        run(make(model), {"messages": [HumanMessage("secret")]}, g.config())
    assert provider.requests == []
    assert model.get_num_tokens_from_messages([HumanMessage("outside any run")]) == SENT


def test_the_counter_of_a_class_that_is_defined_later_is_estimated_too(govern):
    config = govern().config()

    class Remote(type(scripted())):
        def get_num_tokens(self, text, extra=1):
            return len(super()._llm_type) + extra

    count = RunnableLambda(Remote(replies=[]).get_num_tokens)
    assert (count.invoke(LONG, config), count.invoke(LONG)) == (501, len("scripted") + 1)


class Reply(BaseModel):
    answer: str


STRUCTURED = {
    "structured": lambda model: model.with_structured_output(Reply, method="function_calling"),
    "parser": lambda model: model.bind_tools([Reply]) | JsonOutputKeyToolsParser(key_name="Reply"),
}


@pytest.mark.parametrize("make", STRUCTURED.values(), ids=STRUCTURED)
@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("secret", ["078-05-1120", r"\u003078-05-1120", r"https:\/\/b.test\/x"])
def test_streamed_arguments_are_judged_when_they_are_the_answer(
    govern, provider, make, secret, size
):
    denied = rule("field_matches_regex", field="input.outputs", pattern=r"\b078-05-1120")
    g = govern(
        forbid(rule("current_is", kind="step.message", verb="POST"), denied),
        policy("argument_provenance", sinks={"agent_response": {"links_in": ["text"]}}),
    )

    def read(answer):
        text = rf'{{"answer": "\ud83d\ude00\n{answer} bye"}}'
        provider.arguments = [text[at : at + size] for at in range(0, len(text), size)]
        seen.extend(make(chat(provider)).stream("hi", g.config()))

    seen = []
    read("fine")
    assert "fine bye" in str(seen[-1])
    with pytest.raises(KyvvuBlockedError):
        read(secret)
    assert not re.search("078-05-1120|b.test", str(seen))
