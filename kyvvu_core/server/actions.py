"""What the policies did to a stored step, in the words that the pages count and search by."""

from __future__ import annotations

from contextlib import suppress

import orjson

from kyvvu_core.journal.entry import policies_named, then_on_record
from kyvvu_core.policies.effects import THENS, effect_of
from kyvvu_core.vocabulary.values import JsonObject, printable, shorten

WHOLE_STEP = ""
"""In the place of a policy's name: the action is the step's verdict."""
WARNED_TOO = "warned_too"
"""Counted beside the verdict of a blocked step, if another policy warned about it."""
WOULD = tuple(f"would_{then}" for then in reversed(THENS))
"""What a policy in shadow mode would have done, the strictest first."""
DAMAGE = (ValueError, TypeError, KeyError, AttributeError)
"""A task's page and `kyvvu log verify` report a damaged record. Here it is passed over."""


def parsed(body: bytes | None) -> JsonObject:
    try:
        entry = orjson.loads(body) if body else {}
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) else {}


def policy_label(name: str) -> str:
    """A client may send any text as a policy's name."""
    return shorten(printable(name), 300) or "?"


def _action_of(violation: JsonObject) -> str:
    if "mode" in violation:
        return f"would_{then_on_record(violation)}"
    return effect_of(violation["severity"]).action.value


def violations(entry: JsonObject) -> set[tuple[str, str]]:
    """Each violated policy's name and action."""
    try:
        return {(policy_label(each["name"]), _action_of(each)) for each in entry["violated"]}
    except DAMAGE:
        return set()


def effects(verdict: str | None, entry: JsonObject) -> list[tuple[str, str]]:
    """The names and actions that one decision counts under."""
    if not verdict:
        return [(WHOLE_STEP, "allow")]
    found = [(WHOLE_STEP, verdict), *violations(entry)]
    if verdict == "block" and any(action == "warn" for _, action in found):
        found.append((WHOLE_STEP, WARNED_TOO))
    return found


def policies_mentioned(entry: JsonObject) -> set[str]:
    """Those that a registration violated, or that a person was asked about."""
    with suppress(*DAMAGE):
        return set(map(policy_label, policies_named({**entry, "violated": ()})))
    return set()
