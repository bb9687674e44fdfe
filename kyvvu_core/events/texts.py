"""All the text in a value, such as the messages that are sent to a model."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from kyvvu_core.events.results import result_value
from kyvvu_core.vocabulary.capture import LONG_LIST, TooLarge, capture, captured
from kyvvu_core.vocabulary.resent import Batch, Resent, ResentCapture
from kyvvu_core.vocabulary.values import JsonObject

_LABEL_KEYS = ("role", "type")
_SPECIAL_KEYS = frozenset((*_LABEL_KEYS, "base64", "data"))
_DATA_URL = re.compile(r"data:([\w.+/-]*)(?:;[\w=.-]+)*;base64,(?=[\w+/=-]*\Z)")
_TEXT_MEDIA = re.compile(r"^text/|json|xml|yaml|csv")
# A run of backslashes is read from its first. A pattern that begins with one is found fastest.
_ESCAPE = re.compile(r"\\(?<!\\\\)\\*([nrtf]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})")
Batches = Mapping[int, list[Batch]]
_NO_BATCHES: Batches = {}


def text_sent(value: Any, resent: Resent) -> Any:
    r"""`input.text` of a model call. Lines with escapes come again at the end, as they read.

    A model reads `\n123` in a printed dictionary as a new line, so a pattern must do so too.
    """
    text = resent_text(value, resent)
    return _as_read(text, resent) if isinstance(text, str) else text


def _as_read(text: str, resent: Resent | None) -> str:
    return text + unescaped_lines(text, resent) if "\\" in text else text


def text_of_arguments(arguments: JsonObject, walk: ResentCapture | None) -> str | None:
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
    batches, resent = (walk.batches, walk.resent) if walk else (_NO_BATCHES, None)
    if "text" in arguments and not whole_text({**arguments, "text": None}, batches):
        return None
    return _as_read(whole_text(arguments, batches), resent)


def unescaped_lines(text: str, resent: Resent | None = None) -> str:
    """Each line that has escapes, after a line break, with the characters that they stand for."""
    lines = [line for line in text.split("\n") if "\\" in line]
    return "".join(_for_each(lines, _unescaped, resent) if resent else _unescaped(lines))


def _unescaped(lines: list[str]) -> list[str]:
    return ["\n" + _ESCAPE.sub(_character, line) for line in filter(_ESCAPE.search, lines)]


def _character(escape: re.Match[str]) -> str:
    character: str = captured(f"\\{escape[1]}".encode().decode("unicode_escape"))
    return character


def text_of(value: Any) -> Any:
    """`whole_text` of any value. One past the limits is given back, so that its step is refused."""
    try:
        return whole_text(captured(value))
    except TooLarge:
        return value


def resent_text(value: Any, resent: Resent) -> Any:
    """`text_of` a value that may hold a conversation."""
    walk = ResentCapture(resent)
    try:
        return whole_text(capture(value, walk)[0], walk.batches)
    except TooLarge:
        return value


def resent_texts(messages: list[Any], resent: Resent) -> list[Any]:
    """`text_of([message])` for each message of a conversation."""
    try:
        return _for_each(messages, _text_of_each, resent)
    except TooLarge:
        return [text_of([each]) for each in messages]


def _text_of_each(messages: list[Any]) -> list[str]:
    return messages if _are_plain(messages) else ["\n".join(_texts(each)) for each in messages]


def _for_each(
    items: list[Any], work: Callable[[list[Any]], list[str]], resent: Resent
) -> list[str]:
    """What `work` gives for a copy of `items`, batch by batch."""
    copy, _ = capture(items, walk := ResentCapture(resent))
    if not (batches := walk.batches.get(id(copy))):
        return work(copy)
    return list(chain.from_iterable(batch.result_of(work) for batch in batches))


def whole_text(value: Any, batches: Batches = _NO_BATCHES) -> str:
    """Every text and number in a captured value, one to a line, so that no two words run together.

    Attached text files are decoded. Other media, and the roles and types of messages, are left out.
    """
    is_plain = isinstance(value, str) and "\\" not in value
    return value if is_plain else "\n".join(_texts(value, batches))


def _texts(value: Any, batches: Batches = _NO_BATCHES) -> Iterator[str]:
    if isinstance(value, str):
        if url := _DATA_URL.match(value):
            yield from _attached(url[1], value[url.end() :])
        elif value:
            yield value
            # In JSON text, a pattern would not find what an escape such as `\n` hides.
            if "\\" in value and (parsed := result_value(value)) is not value:
                yield from _texts(parsed)
    elif isinstance(value, list):
        if id(value) in batches:
            for batch in batches[id(value)]:
                yield from batch.result_of(_joined)
        elif len(value) >= LONG_LIST and _are_plain(value):
            yield "\n".join(value)
        else:
            for item in value:
                yield from _texts(item, batches)
    elif isinstance(value, dict):
        yield from _members(value, batches)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _joined(items: list[Any]) -> list[str]:
    """Their `_texts` as one, if they have any."""
    texts = list(_texts(items))
    return ["\n".join(texts)] if texts else []


def _are_plain(items: list[Any]) -> bool:
    """Whether they are texts with nothing to decode or leave out."""
    if set(map(type, items)) != {str} or not all(items):
        return False
    text = "".join(items)
    return "\\" not in text and "data:" not in text


def _members(members: JsonObject, batches: Batches) -> Iterator[str]:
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
            yield from _texts(item, batches)


def _attached(media: str, data: str) -> Iterator[str]:
    with suppress(ValueError):
        content = base64.b64decode(data, validate=True)
        if _TEXT_MEDIA.search(media):
            yield content.decode(errors="replace")
        return
    yield data  # It was not encoded after all.
