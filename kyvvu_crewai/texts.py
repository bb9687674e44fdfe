"""The text of CrewAI's prompts and answers, and the user's own words among its inputs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import orjson

from kyvvu_core import captured, text_of

_OPTIONS_SENT = ("instructions", "additional_model_request_fields")
_CONNECTION_OPTION = re.compile("key|secret|token|credential|password|auth|header|client|^api_")
_MEDIA = ("image/", "audio/", "video/", "application/pdf")
_WRITTEN_BY_CREWAI = ("<summary>", "\nCurrent Task: ", "### Previous attempt failed")
"""CrewAI gives these the user's role, though they hold a model's summary or earlier outputs."""


def raw_text(answer: Any) -> str:
    raw = getattr(answer, "raw", answer)
    return raw if isinstance(raw, str) else orjson.dumps(captured(raw)).decode()


def answer_text(answer: Any, streamed: Iterable[str] = ()) -> Any:
    """All that the caller gets: the raw text, its structured form, and what else was streamed."""
    raw, structured = raw_text(answer), None
    if hasattr(answer, "raw"):
        structured = getattr(answer, "pydantic", None) or getattr(answer, "json_dict", None)
    return text_of([raw, structured, *(reply for reply in streamed if reply not in raw)])


def prompt(llm: Any, messages: Any, tools: Any = None, response_model: Any = None) -> list[Any]:
    """All that a request sends: the model object's options, the messages, and what is offered."""
    extra = getattr(llm, "additional_params", {})
    options = [getattr(llm, name, None) for name in _OPTIONS_SENT]
    options += [value for name, value in extra.items() if not _CONNECTION_OPTION.search(name)]
    if isinstance(messages, list):
        messages = [_with_files_read(each) if has_files(each) else each for each in messages]
    form: Any = response_model or getattr(llm, "response_format", None)
    schema = form.model_json_schema() if hasattr(form, "model_json_schema") else form
    return [options, messages, tools, schema]


def has_files(message: Any) -> bool:
    return isinstance(message, (dict, Mapping)) and bool(message.get("files"))  # dict is quicker.


def _with_files_read(message: Mapping[str, Any]) -> dict[str, Any]:
    """A file at an address stands as that address, since reading it would be a request."""
    texts = [
        getattr(file.source, "url", None)
        or (None if file.content_type.startswith(_MEDIA) else file.read().decode(errors="replace"))
        for file in message["files"].values()
    ]
    return {**message, "files": [*message["files"], *texts]}


def user_turns(messages: Any) -> Any:
    """Of a chat history, what the user wrote."""
    if not isinstance(messages, list):
        return messages
    turns = (each for each in messages if isinstance(each, Mapping) and each.get("role") == "user")
    texts = (text_of(turn.get("content")) for turn in turns)
    return [text for text in texts if not any(mark in text for mark in _WRITTEN_BY_CREWAI)]


def plain_texts(value: Any) -> Iterator[str]:
    """The strings and numbers in plain containers. Objects, such as a `CrewOutput`, give none."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value, (str, int, float)) and not isinstance(value, bool):
            yield value if type(value) is str else str(captured(value))
        elif isinstance(value, (Mapping, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            pending += reversed(list(value.values() if isinstance(value, Mapping) else value))
