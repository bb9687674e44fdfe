import asyncio
import multiprocessing
import threading
from contextlib import suppress

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai
from opentelemetry.trace import SpanKind
from support import EXEC_NEEDS_GATE, client

from kyvvu_core import KyvvuBlockedError
from kyvvu_core.otel import OpenTelemetry


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED")
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    provider.spans = exporter.get_finished_spans
    provider.request = lambda: provider.get_tracer("app").start_as_current_span("request")
    return provider


def test_each_step_has_a_span_by_the_conventions_with_no_payload(provider):
    kv = client(EXEC_NEEDS_GATE, plugins=[OpenTelemetry(provider)], log_payloads="full")

    @kv.step("step.model", properties={"usage": {"input_tokens": 7, "output_tokens": 3}})
    def think(prompt, model, provider, temperature):
        return prompt

    with provider.request(), kv.task():
        think("s3cr3t", "gpt-4o", "openai", 0.5)
        task_id = kv.current_task_id
        with pytest.raises(KyvvuBlockedError):
            kv.add_step("step.exec", "run", input={"command": "s3cr3t"})

    *steps, request = spans = provider.spans()
    names = ["task.start", "chat gpt-4o", "execute_tool run", "task.end"]
    assert [span.name for span in steps] == names
    assert all(span.parent == request.context for span in steps)
    _, chat, run, _ = steps
    assert request.start_time <= chat.start_time < chat.end_time <= request.end_time
    assert (chat.kind, run.kind) == (SpanKind.CLIENT, SpanKind.INTERNAL)
    assert (chat.status.is_ok, run.status.is_ok) == (True, False)
    assert {key: value for key, value in chat.attributes.items() if "kyvvu" not in key} == {
        gen_ai.GEN_AI_OPERATION_NAME: gen_ai.GenAiOperationNameValues.CHAT.value,
        gen_ai.GEN_AI_REQUEST_MODEL: "gpt-4o",
        gen_ai.GEN_AI_PROVIDER_NAME: "openai",
        gen_ai.GEN_AI_REQUEST_TEMPERATURE: 0.5,
        gen_ai.GEN_AI_USAGE_INPUT_TOKENS: 7,
        gen_ai.GEN_AI_USAGE_OUTPUT_TOKENS: 3,
        gen_ai.GEN_AI_AGENT_ID: "tester",
        gen_ai.GEN_AI_CONVERSATION_ID: task_id,
    }
    operation = gen_ai.GenAiOperationNameValues.EXECUTE_TOOL.value
    assert run.attributes[gen_ai.GEN_AI_OPERATION_NAME] == operation
    assert run.attributes[gen_ai.GEN_AI_TOOL_NAME] == "run"
    assert run.attributes["error.type"] == "KyvvuBlockedError"
    assert run.attributes["kyvvu.violated"] == ("exec needs a gate",)
    assert not any("s3cr3t" in span.to_json() for span in spans)


def test_each_turn_of_an_open_task_is_in_its_own_requests_trace(provider, store):
    kv = client(EXEC_NEEDS_GATE, plugins=[OpenTelemetry(provider)], log_location=store)

    @kv.step("step.model")
    async def think(): ...

    kv.start_task()
    requests = []
    for _ in range(2):
        with provider.request() as request:
            asyncio.run(think())
            requests.append(request.get_span_context())
    parents = [span.parent for span in provider.spans() if span.name != "request"]
    assert parents == [None, *requests]


def test_a_model_that_is_no_label_is_in_no_span_even_with_full_payloads(provider):
    kv = client(EXEC_NEEDS_GATE, plugins=[OpenTelemetry(provider)], log_payloads="full")
    with kv.task():
        kv.step("step.model")(lambda model, provider: None)({"api_key": "s3cr3t"}, "sk-s3cr3t")
    assert provider.spans()[1].name == "chat"
    assert not any("s3cr3t" in span.to_json() for span in provider.spans())


def test_a_failure_gives_its_type_and_not_its_text(provider):
    kv = client(EXEC_NEEDS_GATE, plugins=[OpenTelemetry(provider)], log_payloads="full")
    with suppress(ValueError), kv.task():
        kv.step("step.resource", "GET", step_name="parse")(lambda text: int(text))("s3cr3t")
    _, *failed = provider.spans()
    assert [(span.name, span.attributes["error.type"], span.status.is_ok) for span in failed] == [
        ("execute_tool parse", "ValueError", False),
        ("task.error", "ValueError", False),
    ]
    assert not any("s3cr3t" in span.to_json() for span in failed)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_does_not_wait_for_a_thread_that_was_making_a_span(provider):
    began, forked = threading.Event(), threading.Event()

    class Slow(SpanProcessor):
        def on_start(self, span, parent_context=None):
            if not began.is_set():
                began.set()
                forked.wait(60)

    provider.add_span_processor(Slow())
    kv = client(EXEC_NEEDS_GATE, plugins=[OpenTelemetry(provider)])
    threading.Thread(target=kv.start_task).start()
    assert began.wait(60)
    child = multiprocessing.get_context("fork").Process(target=kv.start_task, daemon=True)
    child.start()
    child.join(20)
    forked.set()
    assert child.exitcode == 0
