"""The tokens that a model call used: as its provider counted them, or else estimated."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from kyvvu_core.events.texts import unescaped_lines, whole_text
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject, lookup

_CHARACTERS_IN_A_TOKEN = 4
_INPUT_NAMES = ("input_tokens", "prompt_tokens", "prompt_token_count")
_OUTPUT_NAMES = ("output_tokens", "completion_tokens", "candidates_token_count")
_LIMIT_NAMES = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_CACHED_NAMES = ("cache_creation_input_tokens", "cache_read_input_tokens")


def token_usage(step: Step, reply: Any, reported: Any) -> JsonObject:
    """`properties.usage` of a model step. `reported` is what its provider counted, if anything."""
    reported = reported or lookup(reply, ("usage",)) or lookup(reply, ("usage_metadata",))
    sent, received = _count(reported, *_INPUT_NAMES), _count(reported, *_OUTPUT_NAMES)
    if not (total := _count(reported, "total_tokens", "total_token_count")):
        # The providers that give no total also count cached input apart from the rest.
        sent += sum(_count(reported, name) for name in _CACHED_NAMES)
    if total <= sent + received:  # A larger total has counted the side that it does not name.
        # An embedding has a total and no output, not even 0.
        has_output = not total or any(_field(reported, name) == 0 for name in _OUTPUT_NAMES)
        counted = sent + received
        sent = sent or _tokens_sent(step)
        received = received or (_tokens_received(step, reply) if has_output else 0)
        if sent + received > counted or not counted:
            return {**_usage(sent, received, sent + received), "estimated": True}
    return _usage(sent, received, total or sent + received)


def is_stream(result: Any) -> bool:
    """Whether a model's reply is still to be read, by a loop or in a `with` block."""
    return _is_stream_type(type(result))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _is_stream_type(sort: type) -> bool:
    return any(hasattr(sort, name) for name in ("__next__", "__anext__", "__enter__", "__aenter__"))


def _usage(sent: int, received: int, total: int) -> JsonObject:
    return {"input_tokens": sent, "output_tokens": received, "total_tokens": total}


def _field(reported: Any, name: str) -> Any:
    return reported.get(name) if isinstance(reported, Mapping) else getattr(reported, name, None)


def _count(reported: Any, *names: str) -> int:
    for name in names if reported else ():
        count = _field(reported, name)
        if isinstance(count, (int, float)) and 0 < count < 2**53:
            return int(count)
    return 0


def _tokens_sent(step: Step) -> int:
    text = step.value(("input", "text"))
    if not isinstance(text, str):
        text = whole_text(text)
    elif "\\" in text:
        text = text.removesuffix(unescaped_lines(text))  # Only policies get those twice.
    # A step that began in another process has only the size of its input.
    return _tokens(text) or step.input_size // _CHARACTERS_IN_A_TOKEN


def _tokens_received(step: Step, reply: Any) -> int:
    """A stream counts as the most that the call lets it hold."""
    return _count(step.input, *_LIMIT_NAMES) if is_stream(reply) else _tokens(whole_text(reply))


def _tokens(text: str) -> int:
    """Text outside ASCII takes more tokens, much as it takes more bytes."""
    return -(-len(text.encode()) // _CHARACTERS_IN_A_TOKEN)
