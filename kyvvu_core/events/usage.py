"""The tokens that a model call used: as its provider counted them, or else estimated."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kyvvu_core.events.texts import whole_text
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject, lookup

_CHARACTERS_IN_A_TOKEN = 4
_INPUT_NAMES = ("input_tokens", "prompt_tokens", "prompt_token_count")
_OUTPUT_NAMES = ("output_tokens", "completion_tokens", "candidates_token_count")
_CACHED_NAMES = ("cache_creation_input_tokens", "cache_read_input_tokens")


def token_usage(step: Step, reply: Any, reported: Any) -> JsonObject:
    """`properties.usage` of a model step. `reported` is what its provider counted, if anything."""
    reported = reported or lookup(reply, ("usage",)) or lookup(reply, ("usage_metadata",))
    sent, received = _count(reported, *_INPUT_NAMES), _count(reported, *_OUTPUT_NAMES)
    if not (total := _count(reported, "total_tokens", "total_token_count")):
        # The providers that give no total also count cached input apart from the rest.
        sent += sum(_count(reported, name) for name in _CACHED_NAMES)
        total = sent + received
    if total:
        return {"input_tokens": sent, "output_tokens": received, "total_tokens": total}
    # A step that began in another process has only the size of its input.
    sent = _tokens(whole_text(step.value(("input", "text"))))
    sent = sent or step.input_size // _CHARACTERS_IN_A_TOKEN
    received = _tokens(whole_text(reply))
    estimate = {"input_tokens": sent, "output_tokens": received, "total_tokens": sent + received}
    return {**estimate, "estimated": True}


def _count(reported: Any, *names: str) -> int:
    for name in names:
        count = reported.get(name) if isinstance(reported, Mapping) else getattr(reported, name, 0)
        if isinstance(count, (int, float)) and 0 < count < 2**53:
            return int(count)
    return 0


def _tokens(text: str) -> int:
    """Text outside ASCII takes more tokens, much as it takes more bytes."""
    return -(-len(text.encode()) // _CHARACTERS_IN_A_TOKEN)
