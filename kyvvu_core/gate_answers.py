"""Reading what a gate function returned."""

from __future__ import annotations

import inspect
import re
from contextlib import suppress
from typing import Any

from kyvvu_core.capture import captured

_NO = frozenset(
    "n no not false deny denied reject rejected decline declined refuse refused block blocked "
    "fail failed".split()
)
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
        first_word = re.search(r"[a-z]+", value.lower())
        return bool(value) and not (first_word and first_word[0] in _NO)
    if isinstance(value, dict):
        return all(_is_yes(value[key]) for key in _VERDICT_KEYS if key in value)
    if isinstance(value, list) and value:
        return value[0] is not False and (not isinstance(value[0], str) or _is_yes(value[0]))
    return bool(value)
