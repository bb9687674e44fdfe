"""Describes how a step ended. The action has run by then, so nothing here fails on its result."""

from __future__ import annotations

from typing import Any

from kyvvu_core.events.results import unwrapped
from kyvvu_core.vocabulary.capture import capture, captured
from kyvvu_core.vocabulary.step import HAS_MORE_TEXT, Outcome, new_outcome, unfinished_output
from kyvvu_core.vocabulary.validation import check_choice
from kyvvu_core.vocabulary.values import JsonObject

_OUTPUT = (("output",),)


def returned(result: Any, seconds: float) -> Outcome:
    """The outcome of an action that gave `result`."""
    left_out: list[Any] = []
    try:
        value, size = capture(result)
        value = value if value is None else unwrapped(value, left_out)
    except Exception:
        return Outcome({"status": "success"}, withheld=_OUTPUT)
    output = {"status": "success", "result": value, "execution_time_seconds": seconds}
    if left_out:
        output[HAS_MORE_TEXT] = True
    return new_outcome(output, None, size)


def raised(kind: str, error: BaseException | str, seconds: float) -> Outcome:
    """The outcome of an action that failed."""
    details = error_details(error)
    return Outcome(unfinished_output(kind, "failed", **details, execution_time_seconds=seconds))


def reported(output: JsonObject | None, is_gate: bool = False) -> Outcome:
    """The outcome as a caller gave it. A gate that states no decision has denied."""
    output = {"status": "success"} if output is None else output
    if is_gate:
        output = {"decision": "deny", **output}
        check_choice("gate decision", output["decision"], ("pass", "deny"))
    try:
        copy, size = capture(output)
        if "result" in copy:
            left_out: list[Any] = []
            copy["result"] = unwrapped(copy["result"], left_out)
            if left_out:
                copy[HAS_MORE_TEXT] = True
    except Exception:
        labels = {name: output.get(name) for name in ("status", "decision")}
        kept = {name: text for name, text in labels.items() if isinstance(text, (str, type(None)))}
        return Outcome(kept, withheld=_OUTPUT)
    return Outcome(copy, None, size)


def error_details(error: BaseException | str) -> JsonObject:
    try:
        details = {"error": captured(str(error))}
    except Exception:
        details = {"error": "<unreadable>"}
    return details if isinstance(error, str) else {**details, "error_type": type(error).__name__}


def error_properties(error: BaseException | str) -> JsonObject:
    """The properties of the `task.error` that this error leads to."""
    return {**error_details(error), "task": error_details(error)}
