"""An event described as a step: captured, matched against the template, and classified."""

from __future__ import annotations

import time
from typing import Any

from kyvvu_core.engine import Verdict
from kyvvu_core.events.template import BehaviorTemplate
from kyvvu_core.events.tools import Tool, Toolbox
from kyvvu_core.vocabulary.approval import Approval, Call
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS, Pair, checked_pair, repaired_text
from kyvvu_core.vocabulary.capture import TooLarge, capture, captured
from kyvvu_core.vocabulary.errors import KyvvuConfigError, KyvvuValidationError
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.validation import not_one_of
from kyvvu_core.vocabulary.values import JsonObject, deep_merge, shorten


def captured_step(pair: Pair, name: str, properties: JsonObject, input: Any) -> Step:
    """A step with a whole copy of `input`. One past the limits will be blocked, and recorded."""
    step = Step(pair, name, properties, None, time.time())
    if input is not None:
        try:
            step.input, step.input_size = capture(input)
            step.arguments = (input, step.input.copy())
        except TooLarge as error:
            _refuse(step, error)
    return step


def refuse_if_arguments_changed(step: Step) -> None:
    """The caller's objects may have changed while a person was asked, and they are what runs."""
    if step.arguments is not None:
        live, judged = step.arguments
        if repr(captured_step(step.pair, step.step_name, {}, live).input) != repr(judged):
            step.refusal = Verdict.refusal("arguments_changed", "they changed while it waited")


def check_gate_kind(step: Step) -> None:
    """For a gate that the caller described. It is a person's unless it says otherwise."""
    step.properties = {"kind": "human", **step.properties}
    _check_choice("gate kind", step.properties["kind"], ("human", "guardrail"))


def gate_output(given: JsonObject) -> JsonObject:
    """A gate that states no decision has denied."""
    output = {"decision": "deny", **given}
    _check_choice("gate decision", output["decision"], ("pass", "deny"))
    return output


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise KyvvuValidationError(not_one_of(name, value, choices))


def request_note(call: Call, request: str) -> Step:
    return _note("approval_request", call, {"status": "pending"}, request=request)


def answer_note(call: Call, answer: Approval, decision: str, request: str | None) -> Step:
    output = {"decision": decision}
    return _note("approval", call, output, by=answer.by, reason=answer.reason, request=request)


def _note(name: str, call: Call, output: JsonObject, **answer: str | None) -> Step:
    about = {"step_name": call.step_name, "policies": sorted(call.policies)}
    said = {key: shorten(str(text), 500) for key, text in answer.items() if text}
    properties = captured({"kind": "human", "approval": about | said})
    step = captured_step(("step.gate", None), name, properties, None)
    step.output = output
    return step


def _refuse(step: Step, error: TooLarge) -> None:
    step.refusal = Verdict.refusal("input_too_large", f"the input is {error}")
    step.withheld = (("input",),)


def captured_output(step: Step, output: JsonObject, key: str | None = None) -> JsonObject:
    """A copy of `output`, or of its `key` alone. The action has run, so this never fails."""
    try:
        if key is None:
            output, step.output_size = capture(output)
        else:
            output[key], step.output_size = capture(output[key])
    except Exception:
        step.withheld = (*step.withheld, ("output",))
        return {name: output.get(name) for name in ("status", "decision") if _is_text(output, name)}
    return output


def _is_text(output: JsonObject, key: str) -> bool:
    return isinstance(output.get(key), (str, type(None)))


def apply_template(
    step: Step,
    context: JsonObject,
    template: BehaviorTemplate | None,
    unmatched: Pair | None,
    toolbox: Toolbox | None,
    own_tool: Tool | None,
    properties: JsonObject | None,
) -> None:
    """Give `step` its kind, verb, name and properties. A tool's classification wins."""
    name = step.step_name
    if toolbox and not (own_tool or name in toolbox.tools or name in toolbox.read_only):
        toolbox = None
    if toolbox:
        context["kind"], context["verb"] = toolbox.pair(name, step.pair, own_tool)
    try:
        matched = template.match(context) if template else None
    except TooLarge as error:
        matched = None
        _refuse(step, error)
    is_boundary = step.kind in TASK_BOUNDARY_KINDS
    pair = step.pair if is_boundary or matched or not unmatched else unmatched
    if matched:
        pair = matched["kind"], matched.get("verb") or None
        step.properties = matched.get("properties") or {}
        step.step_name = str(matched.get("step_name") or name)
    if properties:
        step.properties = deep_merge(step.properties, properties)
    if toolbox:
        pair = toolbox.pair(name, checked_pair(*pair), own_tool)
        step.properties = toolbox.properties(name, step.properties, own_tool)
    if pair != step.pair:
        if is_boundary or pair[0] in TASK_BOUNDARY_KINDS:
            raise KyvvuConfigError(f"The template turns {step.kind} {name!r} into {pair[0]}")
        step.pair = step.kind, step.verb = checked_pair(*pair)
    step.step_name = repaired_text("step_name", step.step_name)
    if step.kind == "step.gate":
        step.properties = deep_merge({"kind": "human"}, step.properties)


def error_details(error: BaseException | str) -> JsonObject:
    try:
        text = captured(str(error))
    except Exception:
        text = "<unreadable>"
    return {
        "error": text,
        **({} if isinstance(error, str) else {"error_type": type(error).__name__}),
    }


def error_properties(error: BaseException | str) -> JsonObject:
    return {**error_details(error), "task": error_details(error)}
