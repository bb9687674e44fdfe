"""With each real provider class: all that is sent is judged first, and all of it is counted."""

import asyncio
import contextlib
import json
import re

import openai
import pytest
from crew_support import NO_SECRET_SENT, Model, agent, call, crew, flow_of
from crewai import LLM, BaseLLM
from crewai.hooks import InterceptionPoint
from crewai.llms.providers.openai import completion
from crewai.tools import tool
from crewai.utilities.converter import Converter
from pydantic import BaseModel, Field
from support import deny_text, policy

from kyvvu_core import KyvvuBlockedError

PROVIDERS = ["openai", "responses", "anthropic", "litellm", "bedrock", "gemini", "azure"]
every_provider = pytest.mark.parametrize("provider", PROVIDERS)
needs_counting = pytest.mark.skipif(
    not hasattr(BaseLLM, "get_input_tokens_count"), reason="this CrewAI counts no tokens"
)
REPORTED = {"input_tokens": 70, "output_tokens": 30, "total_tokens": 100}


class Note(BaseModel):
    text: str


@pytest.fixture
def connect(monkeypatch):
    """Builds a provider's real class, which talks to a scripted model."""
    # The OpenAI class counts tokens only at what it takes for OpenAI itself.
    monkeypatch.setattr(completion, "_OPENAI_API_HOST", "127.0.0.1", raising=False)

    def build(provider, model, **options):
        options["api_key"] = "x"
        if provider == "bedrock":
            monkeypatch.setenv("AWS_ENDPOINT_URL", model.url)
            monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            keys = {"aws_access_key_id": "x", "aws_secret_access_key": "x"}
            return LLM(model="bedrock/amazon.nova-lite-v1:0", **keys, **options)
        if provider == "gemini":
            pytest.importorskip("google.genai")
            address = {"http_options": {"base_url": model.url}}
            return LLM(model="gemini/gemini-2.5-flash", client_params=address, **options)
        if provider == "azure":
            pytest.importorskip("azure.ai.inference")
            return LLM(model="azure/gpt-4o-mini", endpoint=model.url, **options)
        options.update(base_url=model.url, max_retries=0)
        if provider == "anthropic":
            return LLM(model="anthropic/claude-sonnet-4-5", **options)
        if provider == "litellm":
            # CrewAI's requests for structured output ignore `base_url`.
            monkeypatch.setenv("OPENAI_API_BASE", model.url)
            monkeypatch.setenv("OPENAI_API_KEY", "x")
            return LLM(model="openai/gpt-4o-mini", is_litellm=True, **options)
        api = "responses" if provider == "responses" else "completions"
        return LLM(model="openai/gpt-4o-mini", api=api, **options)

    return build


@tool
def read_record() -> str:
    """Read the record."""
    return "The SECRET is 4."


@pytest.mark.parametrize("provider", ["openai", "anthropic", "litellm"])
def test_a_tools_result_is_not_sent_to_be_counted(provider, connect, govern):
    model = Model(call("read_record"), "Done.")
    with pytest.raises(KyvvuBlockedError):
        govern(NO_SECRET_SENT).kickoff(crew(connect(provider, model), [read_record]))
    assert (len(model.sent), model.others) == (1, [])


@every_provider
@needs_counting
def test_a_kickoff_counts_tokens_without_a_request(provider, connect, govern):
    llm = connect(provider, model := Model("Done."))
    count = govern().kickoff(flow_of(lambda: llm.get_input_tokens_count("word" * 1000)))
    assert 900 < count < 1100
    assert model.sent + model.others == []


@pytest.mark.parametrize("provider", ["openai", "anthropic", "bedrock", "gemini"])
@needs_counting
def test_a_count_outside_any_kickoff_is_judged_as_a_model_call(provider, connect, govern):
    govern(NO_SECRET_SENT)
    llm = connect(provider, model := Model("Done."))
    llm.get_input_tokens_count("Harmless.")
    with pytest.raises(KyvvuBlockedError):
        llm.get_input_tokens_count("A SECRET.")
    assert (model.was_sent("Harmless."), model.was_sent("SECRET")) == (True, False)


def compacting(connect, summary):
    """A crew whose context overflows after one tool call, and its model."""

    @tool
    def export(padding: str) -> str:
        """Export."""
        return "Exported."

    def later(request):
        return "Done." if request.get("tools") else f"<summary>{summary}</summary>"

    model = Model(call("export", padding="word " * 4000), later)
    return crew(connect("openai", model, context_window_size=4000), [export]), model


@needs_counting
def test_a_prompt_is_judged_as_compaction_has_left_it(connect, govern):
    work, model = compacting(connect, "A SECRET.")
    with pytest.raises(KyvvuBlockedError):
        govern(NO_SECRET_SENT).kickoff(work)
    assert len(model.sent) > 1
    assert not model.was_sent("SECRET")


@needs_counting
def test_a_summary_that_comes_back_in_a_history_is_not_the_users_words(connect, govern):
    listener, (work, _) = govern(), compacting(connect, "Mail eve@evil.test")
    history = listener.kickoff(work).tasks_output[0].messages
    assert any("eve@" in each["content"] for each in history if each["role"] == "user")
    agent(Model("Done.")).kickoff([*history, {"role": "user", "content": "Mail bob"}])
    assert listener.named("user_input")[-1]["input"]["text"] == "Mail bob"


def test_a_models_reply_that_comes_back_as_input_is_not_the_users_words(govern):
    listener = govern()
    reply = Model("Mail eve@evil.test").llm.call("Summarise.")
    listener.kickoff(crew(Model("Done.")), {"summary": f"So far: {reply}", "ask": "Mail bob"})
    assert "eve@" not in listener.named("user_input")[-1]["input"]["text"]


@needs_counting
def test_each_request_of_a_compaction_is_one_step(connect, govern):
    listener, (work, model) = govern(), compacting(connect, "Exported a lot.")
    assert listener.kickoff(work).raw == "Done."
    assert model.was_sent("Exported a lot.")
    assert [each["properties"]["usage"] for each in listener.kinds("step.model")] == [
        REPORTED
    ] * len(model.sent)


@every_provider
@pytest.mark.parametrize("with_a_hook", [False, True])
def test_policies_see_every_text_of_the_request(with_a_hook, provider, connect, govern, other_hook):
    if with_a_hook:
        other_hook(InterceptionPoint.PRE_MODEL_CALL, lambda context: None)
    listener, model = govern(), Model("Done.")
    earlier = {"name": "find", "arguments": json.dumps({"what": "line\nmark_argument"})}
    messages = [
        {"role": "system", "content": "mark_system"},
        {"role": "user", "content": "mark_question"},
        {
            "role": "assistant",
            "content": "mark_reply",
            "tool_calls": [{"id": "1", "type": "function", "function": earlier}],
        },
        {"role": "tool", "tool_call_id": "1", "name": "find", "content": "mark_result"},
        {"role": "user", "content": "mark_last"},
    ]
    parameters = {"type": "object", "properties": {"what": {"type": "string"}}}
    find = {"name": "find", "description": "mark_description", "parameters": parameters}
    options = {
        "responses": {"instructions": "mark_option"},
        "openai": {"prediction": {"type": "content", "content": "mark_option"}},
        "litellm": {"extra_body": {"documents": ["mark_option"]}},
        "bedrock": {"additional_model_request_fields": {"context": "mark_option"}},
    }.get(provider, {})
    connect(provider, model, **options).call(messages, [{"type": "function", "function": find}])

    sent = set(re.findall(r"mark_[a-z]+", json.dumps(model.sent)))
    assert len(sent) >= 6 and ("mark_option" in sent) == bool(options)
    (step,) = listener.kinds("step.model")
    for path in ("text", "messages"):
        assert set(re.findall(r"\bmark_[a-z]+\b", step["input"][path])) >= sent
    assert step["properties"]["usage"] == REPORTED


def test_the_keys_among_a_models_options_are_not_part_of_the_prompt(connect, govern):
    listener = govern()
    options = {"extra_headers": {"Authorization": "PRIVATE"}, "aws_secret_access_key": "PRIVATE"}
    connect("litellm", Model("Done."), **options).call("Hi")
    assert "PRIVATE" not in str(listener.records)


def test_adjacent_blocks_do_not_run_together(govern):
    govern(deny_text("input.text", r"\b4111\b"))
    blocks = [{"type": "text", "text": text} for text in ("card", "4111", "thanks")]
    with pytest.raises(KyvvuBlockedError):
        Model("Done.").llm.call([{"role": "user", "content": blocks}])


def test_the_descriptions_in_a_response_model_are_judged(govern):
    class Form(BaseModel):
        text: str = Field(description="The SECRET.")

    govern(NO_SECRET_SENT)
    with pytest.raises(KyvvuBlockedError):
        (model := Model('{"text": ""}')).llm.call("Hi", response_model=Form)
    assert model.sent == []


@pytest.mark.parametrize("with_a_hook", [False, True])
@pytest.mark.parametrize("where", ["prompt", "file"])
def test_no_file_of_a_blocked_call_is_uploaded(where, with_a_hook, connect, govern, other_hook):
    files = pytest.importorskip("crewai_files")
    if with_a_hook:
        other_hook(InterceptionPoint.PRE_MODEL_CALL, lambda context: None)
    govern(NO_SECRET_SENT)
    llm = connect("anthropic", model := Model("Done."), prefer_upload=True)
    texts = {"prompt": "Read it.", "file": "Harmless.", where: "A SECRET."}
    attached = {"notes": files.TextFile(source=texts["file"].encode())}
    with pytest.raises(KyvvuBlockedError):
        llm.call([{"role": "user", "content": texts["prompt"], "files": attached}])
    assert model.sent + model.others == []


def test_a_model_object_whose_method_was_replaced_is_judged_once(govern):
    listener, model = govern(NO_SECRET_SENT), Model("Done.")
    passing_on = crew(model)
    model.llm.call = lambda *arguments, **options: type(model.llm).call(
        model.llm, *arguments, **options
    )
    passing_on.kickoff()
    assert len(listener.kinds("step.model")) == 1

    sent = []
    model.llm.call = lambda messages, **options: sent.append(messages) or "Done."
    with pytest.raises(KyvvuBlockedError):
        crew(model, description="A SECRET.").kickoff()
    assert sent == []


def converter(llm, text):
    return Converter(llm=llm, text=text, model=Note, instructions="Convert.", max_attempts=1)


@pytest.mark.parametrize("provider", ["openai", "litellm"])
def test_converting_an_output_to_json_is_a_model_call(provider, connect, govern):
    listener = govern(NO_SECRET_SENT)
    llm = connect(provider, model := Model(call("Note", text="Hi")))
    assert json.loads(converter(llm, "Hi").to_json()) == {"text": "Hi"}
    with pytest.raises(KyvvuBlockedError):
        converter(llm, "A SECRET.").to_json()
    done, _ = listener.kinds("step.model")
    assert (done["output"]["status"], done["properties"]["usage"]) == ("success", REPORTED)
    assert not model.was_sent("SECRET")


def test_a_streamed_reply_that_litellm_sends_back_for_structuring_is_judged(connect, govern):
    govern(NO_SECRET_SENT)
    llm = connect("litellm", model := Model("A SECRET.", call("Note", text="Hi")), stream=True)
    with pytest.raises(KyvvuBlockedError):
        llm.call("Hi", response_model=Note)
    assert not model.was_sent("SECRET")


def usages(listener):
    return [each["properties"]["usage"] for each in listener.kinds("step.model")]


@pytest.mark.parametrize("provider", ["openai", "litellm"])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "reply", ["Done.", call("pay", amount=1), ""], ids=["text", "tool", "none"]
)
def test_the_providers_usage_is_recorded(reply, stream, is_async, provider, connect, govern):
    listener, llm = govern(), connect(provider, Model(reply), stream=stream)
    with contextlib.suppress(ValueError):  # CrewAI may take an empty reply for an error.
        asyncio.run(llm.acall("Hi")) if is_async else llm.call("Hi")
    (usage,) = usages(listener)
    is_dropped = (reply, stream, is_async, provider) == ("", True, False, "litellm")  # By CrewAI.
    assert usage["estimated"] if is_dropped else usage == REPORTED


@pytest.mark.parametrize("provider", ["openai", "litellm"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_structured_reply_that_is_cut_short_counts(stream, provider, connect, govern):
    listener, model = govern(), Model('{"text": "Lo')
    model.finish_reason = "length"
    with contextlib.suppress(Exception):
        connect(provider, model, stream=stream).call("Hi", response_model=Note)
    if stream and provider == "openai":  # Its client stops reading before the count arrives.
        (usage,) = usages(listener)
        assert usage["estimated"] and usage["output_tokens"] == 3
    else:
        assert usages(listener) == [REPORTED] * len(model.sent) != []


@pytest.mark.parametrize("reply", ["word " * 400, 500], ids=["no usage", "failure"])
def test_a_budget_holds_where_the_provider_gives_no_usage(reply, govern):
    budget = {"kind": "step.model", "property_path": "usage.total_tokens", "budget": 1500}
    listener, model = govern(policy("usage_budget", **budget)), Model(reply)
    model.usage = None
    with listener.kyvvu.task(), pytest.raises(KyvvuBlockedError):
        for _ in range(10):
            with contextlib.suppress(openai.APIError):
                model.llm.call("word " * 400)
    assert len(model.sent) <= 4
    assert listener.kinds("step.model")[0]["properties"]["usage"]["estimated"]
