"""CrewAI's prompts and answers as text, and telling the user's own words from the rest."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from kyvvu_core import captured


def answer_text(answer: Any) -> str:
    raw = getattr(answer, "raw", answer)
    return raw if isinstance(raw, str) else orjson.dumps(captured(raw)).decode()


def escaped_in(text: str, answer: Any) -> list[str]:
    """The strings of a structured answer that its JSON `text` may spell otherwise.

    A pattern would not find them there: `\\n` is no space, and joins the word after it.
    """
    if "\\" not in text or isinstance(answer, str):
        return []
    if hasattr(answer, "raw"):
        answer = getattr(answer, "pydantic", None) or getattr(answer, "json_dict", None)
    return [each for each in texts(captured(answer)) if json.dumps(each)[1:-1] != each]


def prompt_text(messages: Any) -> str:
    """All the text that a model is sent, the arguments of its earlier tool calls included."""
    if isinstance(messages, str):
        return messages
    parts = [
        [message.get("content"), message.get("tool_calls")]
        if isinstance(message, Mapping)
        else message
        for message in messages or ()
    ]
    return "\n".join(texts(captured(parts)))


def said_by_user(messages: Any) -> Any:
    """Of a chat history, the user's turns."""
    if not isinstance(messages, list):
        return messages
    return [
        each.get("content")
        for each in messages
        if isinstance(each, Mapping) and each.get("role") == "user"
    ]


def texts(value: Any) -> Iterator[str]:
    """The strings and numbers in plain containers. Objects, such as a `CrewOutput`, give none."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value, (str, int, float)) and not isinstance(value, bool):
            yield value if type(value) is str else str(captured(value))
        elif isinstance(value, (Mapping, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            pending += reversed(list(value.values() if isinstance(value, Mapping) else value))
