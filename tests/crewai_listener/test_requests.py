"""With each real provider class: all that is sent is judged first, and all of it is counted."""

import pytest
from crew_support import NO_SECRET_SENT, Model, call, crew, flow_of
from crewai import LLM
from crewai.llms.providers.openai import completion
from crewai.tools import tool
from pydantic import BaseModel

from kyvvu_core import KyvvuBlockedError

PROVIDERS = ["openai", "responses", "anthropic", "litellm", "bedrock", "gemini", "azure"]
every_provider = pytest.mark.parametrize("provider", PROVIDERS)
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
def test_a_kickoff_counts_tokens_without_a_request(provider, connect, govern):
    llm = connect(provider, model := Model("Done."))
    count = govern().kickoff(flow_of(lambda: llm.get_input_tokens_count("word" * 1000)))
    assert 900 < count < 1100
    assert model.sent + model.others == []
