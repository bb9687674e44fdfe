"""All the text in a value, such as the messages that are sent to a model."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kyvvu_core.events.results import result_value
from kyvvu_core.vocabulary.capture import TooLarge, captured
from kyvvu_core.vocabulary.values import JsonObject

_LABEL_KEYS = ("role", "type")
_SPECIAL_KEYS = frozenset((*_LABEL_KEYS, "base64", "data"))
_DATA_URL = re.compile(r"data:([\w.+/-]*)(?:;[\w=.-]+)*;base64,(?=[\w+/=-]*\Z)")
_TEXT_MEDIA = re.compile(r"^text/|json|xml|yaml|csv")
_ESCAPE = re.compile(r"(?<!\\)\\+([nrtf]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})")


def text_sent(value: Any) -> Any:
    r"""`input.text` of a model call. Lines with escapes come again at the end, as they read.

    A model reads `\n123` in a printed dictionary as a new line, so a pattern must do so too.
    """
    text = text_of(value)
    return _as_read(text) if isinstance(text, str) else text


def _as_read(text: str) -> str:
    return text + unescaped_lines(text) if "\\" in text else text


def text_of_arguments(arguments: JsonObject) -> str | None:
    """`input.text` of a model function, from its captured arguments. None if `text` is all."""
    if "text" in arguments:
        arguments = {"text": None, **arguments}
    if len(arguments) > 1 and _SPECIAL_KEYS.isdisjoint(arguments):
        # Most calls have a few texts with nothing to decode, and those need no walk.
        for value in arguments.values():
            if type(value) is not str or not value or "\\" in value or value[:5] == "data:":
                break
        else:
            return "\n".join(arguments.values())
    if "text" in arguments and not whole_text({**arguments, "text": None}):
        return None
    return _as_read(whole_text(arguments))


def unescaped_lines(text: str) -> str:
    """Each line that has escapes, after a line break, with the characters that they stand for."""
    lines = filter(_ESCAPE.search, text.split("\n"))
    return "".join("\n" + _ESCAPE.sub(_character, line) for line in lines)


def _character(escape: re.Match[str]) -> str:
    character: str = captured(f"\\{escape[1]}".encode().decode("unicode_escape"))
    return character


def text_of(value: Any) -> Any:
    """`whole_text` of any value. One past the limits is given back, so that its step is refused."""
    try:
        return whole_text(captured(value))
    except TooLarge:
        return value


def whole_text(value: Any) -> str:
    """Every text and number in a captured value, one to a line, so that no two words run together.

    Attached text files are decoded. Other media, and the roles and types of messages, are left out.
    """
    return value if isinstance(value, str) and "\\" not in value else "\n".join(_texts(value))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if url := _DATA_URL.match(value):
            yield from _attached(url[1], value[url.end() :])
        elif value:
            yield value
            # In JSON text, a pattern would not find what an escape such as `\n` hides.
            if "\\" in value and (parsed := result_value(value)) is not value:
                yield from _texts(parsed)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        yield from _members(value)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _members(members: JsonObject) -> Iterator[str]:
    media = members.get("mime_type") or members.get("media_type")
    is_encoded = isinstance(media, str) and members.get("type") not in ("text", "text-plain")
    for key, item in members.items():
        if not key.isidentifier():
            yield key
        if isinstance(item, str) and key in _LABEL_KEYS and item.isidentifier():
            continue
        if isinstance(item, str) and (key == "base64" or (key == "data" and is_encoded)):
            yield from _attached(str(media), item)
        else:
            yield from _texts(item)


def _attached(media: str, data: str) -> Iterator[str]:
    with suppress(ValueError):
        content = base64.b64decode(data, validate=True)
        if _TEXT_MEDIA.search(media):
            yield content.decode(errors="replace")
        return
    yield data  # It was not encoded after all.
