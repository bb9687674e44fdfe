import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import EXEC_NEEDS_GATE, client

from kyvvu_core import KyvvuBlockedError
from kyvvu_core.otel import OpenTelemetry


def test_each_task_and_step_has_a_span_with_no_payload(monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED")
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    kv = client(EXEC_NEEDS_GATE, plugins=[OpenTelemetry(provider)], log_payloads="full")
    with provider.get_tracer("app").start_as_current_span("request"), kv.task():
        kv.step("step.model", step_name="think")(lambda prompt: prompt)("s3cr3t")
        with pytest.raises(KyvvuBlockedError):
            kv.add_step("step.exec", "run")

    think, run, task, request = spans = exporter.get_finished_spans()
    assert [span.name for span in spans] == ["think", "run", "task tester", "request"]
    assert think.parent == run.parent == task.context
    assert task.parent == request.context
    assert task.start_time <= think.start_time < think.end_time <= task.end_time
    assert (think.status.is_ok, run.status.is_ok) == (True, False)
    assert run.attributes["kyvvu.violated"] == ("exec needs a gate",)
    assert not any("s3cr3t" in span.to_json() for span in spans)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_does_not_wait_for_a_thread_that_was_making_a_span():
    kv = client(EXEC_NEEDS_GATE, plugins=[plugin := OpenTelemetry(TracerProvider())])
    with ThreadPoolExecutor(1) as other:
        other.submit(plugin._lock.acquire).result()
        child = multiprocessing.get_context("fork").Process(target=kv.start_task, daemon=True)
        child.start()
        child.join(20)
    assert child.exitcode == 0
