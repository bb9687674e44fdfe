"""OpenTelemetry: a span for each task, and one below it for each step."""

from __future__ import annotations

import threading
from collections import OrderedDict
from datetime import datetime
from typing import Any

from kyvvu_core.process import forks
from kyvvu_core.version import __version__
from kyvvu_core.vocabulary.errors import missing_extra
from kyvvu_core.vocabulary.values import JsonObject

try:
    from opentelemetry import trace
except ImportError as error:
    raise missing_extra("kyvvu_core.otel", "otel") from error

MAX_OPEN_SPANS = 10_000


class OpenTelemetry:
    """A plugin: `Kyvvu(plugins=[OpenTelemetry()])`. Spans hold no payload and no property."""

    def __init__(self, tracer_provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("kyvvu", __version__, tracer_provider)
        self._tasks: OrderedDict[tuple[str, str], trace.Span] = OrderedDict()
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        # Reentrant, since a finaliser that ends a task can run while a span is made.
        self._lock = threading.RLock()

    def on_record(self, record: JsonObject) -> None:
        began = round(datetime.fromisoformat(record["timestamp"][:-1] + "+00:00").timestamp() * 1e9)
        verdict, output = record["meta"]["kyvvu.eval"], record.get("output", {})
        task = self._task_span(record, began)
        is_recorded_boundary = (
            record["kind"] in ("task.start", "task.end", "task.error") and "seq" in record
        )
        if not is_recorded_boundary or verdict["policies"]:
            attributes: dict[str, Any] = {
                **_names(record),
                "kyvvu.kind": record["kind"],
                "kyvvu.verb": record.get("verb"),
                "kyvvu.seq": record.get("seq"),
                "kyvvu.action": verdict["action"],
                "kyvvu.risk_score": verdict["risk_score"],
                "kyvvu.violated": [policy["name"] for policy in verdict["policies"]],
                "kyvvu.status": output.get("status"),
            }
            span = self._tracer.start_span(
                record["step_name"],
                trace.set_span_in_context(task),
                attributes={
                    key: value
                    for key, value in attributes.items()
                    if isinstance(value, (str, int, float, list))
                },
                start_time=began,
            )
            if verdict["action"] == "block" or output.get("status") in ("failed", "abandoned"):
                span.set_status(trace.StatusCode.ERROR)
            took = output.get("execution_time_seconds")
            span.end(began + (round(took * 1e9) if isinstance(took, float) else 0))
        if is_recorded_boundary and record["kind"] != "task.start":
            self._end(record, task)

    def _task_span(self, record: JsonObject, began: int) -> trace.Span:
        """A task that began in another process gets a span from its first step here."""
        key = (record["agent_id"], record["task_id"])
        with self._lock:
            if key not in self._tasks:
                name = f"task {record['agent_id']}"
                self._tasks[key] = self._tracer.start_span(
                    name, attributes=_names(record), start_time=began
                )
                if len(self._tasks) > MAX_OPEN_SPANS:
                    self._tasks.popitem(last=False)[1].end()
            self._tasks.move_to_end(key)
            return self._tasks[key]

    def _end(self, record: JsonObject, span: trace.Span) -> None:
        with self._lock:
            self._tasks.pop((record["agent_id"], record["task_id"]), None)
        if record["kind"] == "task.error":
            span.set_status(trace.StatusCode.ERROR)
        span.end()


def _names(record: JsonObject) -> dict[str, str]:
    return {"kyvvu.agent_id": record["agent_id"], "kyvvu.task_id": record["task_id"]}
