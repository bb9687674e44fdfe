"""Steps that need no template, because their caller says exactly what they are."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from kyvvu_core.vocabulary.approval import AttemptedCall
from kyvvu_core.vocabulary.behavior import Behavior, Pair, checked_pair
from kyvvu_core.vocabulary.capture import TooLarge, capture, captured
from kyvvu_core.vocabulary.labels import public_name
from kyvvu_core.vocabulary.step import Outcome, Refusal, Step
from kyvvu_core.vocabulary.validation import check_choice
from kyvvu_core.vocabulary.values import JsonObject, shorten


def plain_step(
    pair: Pair,
    name: str,
    properties: JsonObject,
    input: Any = None,
    *,
    at: float | None = None,
    meta: JsonObject | None = None,
    action_id: str | None = None,
) -> Step:
    """A step with a whole copy of `input`. A gate is a person's unless it says otherwise."""
    kind, verb = pair
    if kind == "step.gate":
        properties = {"kind": "human", **properties}
        check_choice("gate kind", properties["kind"], ("human", "guardrail"))
    at = time.time() if at is None else at
    try:
        copy, size = (None, 0) if input is None else capture(input)
    except TooLarge as error:
        step = plain_step(pair, name, properties, at=at, meta=meta, action_id=action_id)
        return refused_as_too_large(step, error)
    return Step(kind, verb, name, properties, copy, at, size, meta=meta, action_id=action_id)


def behavior_step(behavior: Behavior, at: float | None = None) -> Step:
    """The step of a `Behavior`, without its output."""
    return plain_step(
        checked_pair(behavior.kind, behavior.verb),
        behavior.step_name,
        behavior.properties,
        behavior.input,
        at=at,
        meta=behavior.meta,
        action_id=behavior.action_id,
    )


def refused_as_too_large(step: Step, error: TooLarge) -> Step:
    """A step whose input is past the limits. It will be blocked, and recorded."""
    refusal = Refusal("input_too_large", f"the input is {error}", yields_to_shadow=True)
    return step._replace(refusal=refusal, withheld=(("input",),))


def arguments_changed(step: Step, arguments: Mapping[str, Any] | None) -> bool:
    """Whether the caller's own objects, which are what runs, differ from the judged copy."""
    if arguments is None or step.refusal:
        return False
    try:
        return repr(captured(arguments)) != repr(
            step.input if step.arguments is None else step.arguments
        )
    except TooLarge:
        return True


def approval_note(
    name: str,
    call: AttemptedCall,
    output: JsonObject,
    request: str | None,
    groups: Sequence[str] = (),
    **said: str | None,
) -> Step:
    """The record of a question to a person about one call, or of the answer."""
    about = {"step_name": public_name(call.step_name), "policies": sorted(call.policies)}
    if groups:
        about["groups"] = list(groups)
    texts = {
        key: shorten(str(text), 500) for key, text in {**said, "request": request}.items() if text
    }
    properties = captured({"approval": about | texts})
    return plain_step(("step.gate", None), name, properties).ended(Outcome(output))
