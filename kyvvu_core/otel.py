"""OpenTelemetry: a span for each step, named by the GenAI semantic conventions."""

from __future__ import annotations

from datetime import datetime

from kyvvu_core.version import __version__
from kyvvu_core.vocabulary.errors import missing_extra
from kyvvu_core.vocabulary.labels import is_label
from kyvvu_core.vocabulary.values import JsonObject, lookup

try:
    from opentelemetry.trace import SpanKind, StatusCode, TracerProvider, get_tracer
except ImportError as error:
    raise missing_extra("kyvvu_core.otel", "otel") from error

_TOOL_KINDS = ("step.resource", "step.exec", "step.credential")
_MODEL_ATTRIBUTES = {
    "gen_ai.request.model": ("model",),
    "gen_ai.provider.name": ("provider",),
    "gen_ai.request.temperature": ("model_params", "temperature"),
    "gen_ai.usage.input_tokens": ("usage", "input_tokens"),
    "gen_ai.usage.output_tokens": ("usage", "output_tokens"),
}


class OpenTelemetry:
    """A plugin: `Kyvvu(plugins=[OpenTelemetry()])`. Spans hold no payload.

    A task has no span of its own. It may outlive any request or process, and a span that never
    ends is never exported.
    """

    def __init__(self, tracer_provider: TracerProvider | None = None) -> None:
        self._tracer = get_tracer("kyvvu", __version__, tracer_provider)

    def on_record(self, record: JsonObject) -> None:
        """Runs in the caller's context, so the parent is the caller's current span."""
        verdict, output = record["meta"]["kyvvu.eval"], record.get("output", {})
        name, operation = _operation(record)
        error_type = _error_type(record)
        in_shadow = [each["name"] for each in verdict["policies"] if "mode" in each]
        attributes = {
            **operation,
            "gen_ai.agent.id": record["agent_id"],
            "gen_ai.conversation.id": record["task_id"],
            "error.type": error_type,
            "kyvvu.agent_id": record["agent_id"],
            "kyvvu.task_id": record["task_id"],
            "kyvvu.step_name": record["step_name"],
            "kyvvu.kind": record["kind"],
            "kyvvu.verb": record.get("verb"),
            "kyvvu.seq": record.get("seq"),
            "kyvvu.action": verdict["action"],
            "kyvvu.risk_score": verdict["risk_score"],
            "kyvvu.violated": [each["name"] for each in verdict["policies"] if "mode" not in each],
            "kyvvu.would": verdict.get("would"),
            "kyvvu.shadow_violated": in_shadow or None,
            "kyvvu.status": _label(output.get("status")),
        }
        began = round(datetime.fromisoformat(record["timestamp"][:-1] + "+00:00").timestamp() * 1e9)
        span = self._tracer.start_span(
            name,
            kind=SpanKind.CLIENT if record["kind"] == "step.model" else SpanKind.INTERNAL,
            attributes={key: value for key, value in attributes.items() if value is not None},
            start_time=began,
        )
        if error_type:
            span.set_status(StatusCode.ERROR)
        took = output.get("execution_time_seconds")
        span.end(began + (round(took * 1e9) if isinstance(took, float) else 0))


def _operation(record: JsonObject) -> tuple[str, JsonObject]:
    """The span's name, and the attributes that the conventions ask of such an operation."""
    name, properties = record["step_name"], record["properties"]
    if record["kind"] == "step.model":
        about = {key: _label(lookup(properties, path)) for key, path in _MODEL_ATTRIBUTES.items()}
        model = about["gen_ai.request.model"]
        return f"chat {model}" if model else "chat", {"gen_ai.operation.name": "chat", **about}
    if record["kind"] in _TOOL_KINDS or lookup(properties, ("target", "resource_type")) == "tool":
        about = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        return f"execute_tool {name}", about
    return name, {}


def _error_type(record: JsonObject) -> object:
    if record["meta"]["kyvvu.eval"]["action"] == "block":
        return "KyvvuBlockedError"
    details = record["properties"] if record["kind"] == "task.error" else record.get("output", {})
    if record["kind"] == "task.error" or details.get("status") in ("failed", "abandoned"):
        return details.get("error_type") or details.get("status", "failed")
    return None


def _label(value: object) -> object:
    """With `log_payloads="full"` a record holds whole values, which a span must not."""
    return value if is_label(value) and value not in ("", "unknown") else None
