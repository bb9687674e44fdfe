"""Reading what a gate function returned."""

from __future__ import annotations

import enum
import inspect
import json
import re
from contextlib import suppress
from typing import Any

from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.values import JsonObject

_YES = (
    "y yes ok okay true pass passed allow allowed approve approved accept accepted confirm "
    "confirmed safe valid success"
).split()
_NO = (
    "0 n no not non none nope nah nee nein never cannot false deny denied denial reject rejected "
    "decline declined refuse refused block blocked fail failed failure cancel canceled cancelled "
    "abort aborted stop stopped forbidden disapproved unapproved unauthorized unauthorised unsafe "
    "invalid error unknown wait waiting pending expired timeout timed q quit skip later flagged"
).split()
_VERDICT_KEYS = ("decision", "status", "verdict")
_LONGEST_VERDICT = 80
"""Longer text is content that the gate passes on, unless its first word is an answer."""


def gate_decision(result: Any) -> str:
    """A gate that returns nothing, or something true, passes. What may mean no is a denial."""
    with suppress(Exception):
        answers = [result, result.name] if isinstance(result, enum.Enum) else [result]
        if result is None or (
            result and not inspect.isawaitable(result) and all(map(_is_yes, captured(answers)))
        ):
            return "pass"
    return "deny"


def _is_yes(value: Any) -> bool:
    if isinstance(value, str):
        return _text_is_yes(value)
    if isinstance(value, dict):
        return _object_is_yes(value)
    if isinstance(value, list) and value:
        return value[0] is not False and (not isinstance(value[0], str) or _is_yes(value[0]))
    return bool(value)


def _text_is_yes(text: str) -> bool:
    # A model that judges often answers in JSON, and may put a Markdown fence around it.
    with suppress(ValueError):
        if isinstance(parsed := json.loads(text.strip("` \r\n").removeprefix("json")), dict):
            return _object_is_yes(parsed)
    start = re.sub(r"n['\u2019]t\b", " not", text[:_LONGEST_VERDICT].lower())
    words = re.findall(r"[a-z]+|^0$", start)
    if len(text) > _LONGEST_VERDICT:
        words = words[: 2 if words[:1] and words[0] in _VERDICT_KEYS else 1]
    said = (word in _YES for word in words if word in _YES or word in _NO)
    return "false" not in words and next(said, bool(text.strip()))


def _object_is_yes(answer: JsonObject) -> bool:
    fields = {key.lower().removeprefix("is_"): value for key, value in answer.items()}
    verdicts = {key: fields[key] for key in (*_YES, *_VERDICT_KEYS) if key in fields}
    # A status that is a number may be a 403, or an enum's value for no.
    is_coded = any(type(verdicts.get(key)) is int for key in _VERDICT_KEYS)
    if is_coded or any(fields.get(key) for key in _NO):
        return False
    if verdicts:
        return all(map(_is_yes, verdicts.values()))
    # Nothing says which way any other flag points.
    others = [value for key, value in fields.items() if key not in _NO]
    return not any(
        isinstance(value, bool) or (isinstance(value, str) and value.lower() in _NO)
        for value in others
    )
