"""CrewAI's prompts and answers as text, and telling the user's own words from the rest."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from kyvvu_core import captured

_ANSWERS_REMEMBERED = 64
_SHORTEST_QUOTE = 20


def answer_text(answer: Any) -> str:
    raw = getattr(answer, "raw", answer)
    return raw if isinstance(raw, str) else orjson.dumps(captured(raw)).decode()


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
    return "\n".join(_texts(captured(parts)))


def said_by_user(messages: Any) -> Any:
    """Of a chat history, the user's turns."""
    if not isinstance(messages, list):
        return messages
    return [
        each.get("content")
        for each in messages
        if isinstance(each, Mapping) and each.get("role") == "user"
    ]


def _texts(value: Any) -> Iterator[str]:
    """The strings and numbers in plain containers. Objects, such as a `CrewOutput`, give none."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value, (str, int, float)) and not isinstance(value, bool):
            yield value if type(value) is str else str(captured(value))
        elif isinstance(value, (Mapping, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            pending += reversed(list(value.values() if isinstance(value, Mapping) else value))


class RecentAnswers:
    """The last answers given, so that one passed on as a string is not taken for the user's."""

    def __init__(self) -> None:
        self._answers: deque[str] = deque(maxlen=_ANSWERS_REMEMBERED)

    def add(self, answer: Any) -> None:
        parts = [answer, *getattr(answer, "tasks_output", ())]
        self._answers.extend({answer_text(part).strip() for part in parts})

    def own_words(self, inputs: Any) -> str:
        answers = set(self._answers.copy())
        text = "\n".join(each for each in _texts(inputs) if each.strip() not in answers)
        for answer in sorted(answers, key=len, reverse=True):
            if len(answer) >= _SHORTEST_QUOTE:
                text = text.replace(answer, "\n")
        return text
