"""Reading what a gate function returned."""

from __future__ import annotations

import inspect
import re
from contextlib import suppress
from typing import Any

from kyvvu_core.capture import captured

_YES = "y yes ok okay true pass passed allow allowed approve approved accepted confirmed".split()
_NO = (
    "n no not non none nope nah nee nein never cannot false deny denied denial reject rejected "
    "decline declined refuse refused block blocked fail failed failure cancel canceled cancelled "
    "abort aborted stop stopped forbidden disapproved unapproved unauthorized unauthorised unsafe "
    "invalid error unknown wait waiting pending expired timeout timed"
).split()
_VERDICT_KEYS = ("decision", "approved", "allowed", "passed", "ok", "status")
_LONGEST_VERDICT = 80
"""Longer text is content that the gate passes on, not its answer."""


def gate_decision(result: Any) -> str:
    """A gate that returns nothing, or something true, passes. What may mean no is a denial."""
    with suppress(Exception):
        if result is None or (
            result and not inspect.isawaitable(result) and _is_yes(captured(result))
        ):
            return "pass"
    return "deny"


def _is_yes(value: Any) -> bool:
    if isinstance(value, str) and len(value) <= _LONGEST_VERDICT:
        words = re.findall(r"[a-z]+", re.sub(r"n['\u2019]t\b", " not", value.lower()))
        said = (word in _YES for word in words if word in _YES or word in _NO)
        return next(said, bool(value.strip()))
    if isinstance(value, dict):
        return all(_is_yes(value[key]) for key in _VERDICT_KEYS if key in value)
    if isinstance(value, list) and value:
        return value[0] is not False and (not isinstance(value[0], str) or _is_yes(value[0]))
    return bool(value)
