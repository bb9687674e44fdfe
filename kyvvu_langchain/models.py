"""A model call: all that it is sent, the pieces that it streams, and the tokens that it uses."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.messages import BaseMessage
from langchain_core.outputs import Generation, LLMResult
from langchain_core.runnables.config import var_child_runnable_config

from kyvvu_core import Call, Draft, KyvvuWarning, Task, text_of
from kyvvu_langchain.pieces import Unescaper
from kyvvu_langchain.turn import RunTurn

UNSENT = "kyvvu:unsent"
"""The tag of a model whose text the application never shows to anyone."""

_TOOLS_UNJUDGED = (
    "A model asked for a tool, but only the model has the Kyvvu handler, so its tools run "
    "unjudged. Pass the handler in the config of the outermost call, or use handler.governing()."
)
_NO_USAGE = {"usage": {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}}
_counted_batch: WeakKeyDictionary[Task, object] = WeakKeyDictionary()
_SCHEMAS = ("tools", "functions", "response_format", "output_format")
_NOT_CONTENT = re.compile(
    r"^(_|ls_)|^(model|model_name|model_kwargs|responses|mcp_servers)$"
    r"|(api_?key|_token|secret|password|credentials|headers|url|endpoint)$"
)
"""Parameters that say where a request goes and who sends it, or hold a fake model's replies."""


def message_text(message: BaseMessage) -> Any:
    """All the text that a message holds for a model, one piece to a line."""
    return text_of([_parts_sent(message)])


def _parts_sent(message: BaseMessage) -> Any:
    # Asking pydantic for an attribute that is not there takes ten times as long as this.
    fields, extra = message.__dict__, message.__pydantic_extra__
    if extra:
        fields = {**fields, **extra}
    calls, invalid = fields.get("tool_calls"), fields.get("invalid_tool_calls")
    if not (calls or invalid or fields.get("name") or fields.get("additional_kwargs")):
        return message.content
    asked = [[each.get("name"), each.get("args")] for each in [*(calls or ()), *(invalid or ())]]
    return [message.content, message.name, asked, message.additional_kwargs]


def described(serialized: Any, event: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The model's class, and what a template is told of it."""
    about, metadata = serialized or {}, event.get("metadata") or {}
    name = about.get("name") or (about.get("id") or ["model"])[-1]
    parameters = event.get("invocation_params") or {}
    model = metadata.get("ls_model_name") or parameters.get("model") or parameters.get("model_name")
    context = {"event": "on_llm_start", "serialized": serialized, "model": model or name}
    return name, {**context, "provider": metadata.get("ls_provider")}


def texts_sent(
    turn: RunTurn, messages: list[Any], parameters: Mapping[str, Any]
) -> tuple[list[Any], list[Any]]:
    """The texts of the messages and of parameters such as `system`; then those and the schemas."""
    is_chat = bool(messages) and not isinstance(messages[0], str)
    prompts = turn.texts_of([_parts_sent(each) for each in messages]) if is_chat else [*messages]
    schemas: list[Any] = []
    for name, value in [*(parameters.get("model_kwargs") or {}).items(), *parameters.items()]:
        is_setting = isinstance(value, (int, float)) or _NOT_CONTENT.search(name)
        if not is_setting and (text := text_of(value)):
            (schemas if name in _SCHEMAS else prompts).append(text)
    return prompts, [*prompts, *schemas]


class ModelCall:
    """An admitted call. `is_alone` says that the model has the handler, and its agent has not."""

    pieces_reported = 0
    """By all the handlers of its client."""

    def __init__(self, turn: RunTurn, call: Call, event: Mapping[str, Any], is_alone: bool) -> None:
        self._turn, self._call, self._is_alone = turn, call, is_alone
        self._is_shown = UNSENT not in (event.get("tags") or ())
        self._batch = event.get("invocation_params") if event.get("batch_size", 1) > 1 else None
        self._pieces: list[str] = []
        self._drafts: dict[str, tuple[Draft, Unescaper]] = {}
        is_structured = "ls_structured_output_format" in (event.get("options") or ())
        is_in_graph = "langgraph_node" in (event.get("metadata") or ())
        self.is_parsed = is_structured or (turn.ends_in_parser and not is_in_graph)
        """Whether its reader gets the values in its JSON, be that text or a call's arguments."""

    def judge_piece(self, source: str, text: str) -> None:
        """Raises, with the block on record, if the text so far could never be sent as the answer.

        A model may report its text as tokens and as events, so each `source` has its own draft.
        """
        self._pieces.append(text)
        if not self._is_shown:
            return
        if source not in self._drafts:
            self._drafts[source] = self._turn.draft(self._call), Unescaper()
        draft, unescaper = self._drafts[source]
        draft.add(unescaper.add(text) if self.is_parsed else text)

    def is_free(self, response: LLMResult) -> bool:
        """Whether the reply came from the cache, or its task has counted its tokens already."""
        usage = _usage(response)
        if usage and self._batch:
            # A text model's batch is one request, and LangChain gives its first item all the usage.
            _counted_batch[self._turn.task] = self._batch
        if not usage and self._batch:
            return _counted_batch.get(self._turn.task) is self._batch
        return isinstance(usage, dict) and usage.get("total_cost") == 0

    def complete(self, response: LLMResult, is_free: bool, is_passed_on: bool) -> str:
        """Record the reply, and give its text. With `is_passed_on`, a reader gets that next."""
        text = "\n".join(each.text for each in _choices(response))
        messages, stated = _messages(response), _NO_USAGE if is_free else None
        written = [*map(message_text, messages)] or text
        self._call.complete(text, usage=_usage(response), reply=written, properties=stated)
        # Its own words may come back as a human message: a summary, or a note to another agent.
        if " " in text and text.strip() not in (self._call.arguments or {})["text"]:
            self._turn.remember_answer(text)
        if self._is_alone and any(getattr(m, "tool_calls", None) for m in messages):
            warnings.warn(_TOOLS_UNJUDGED, KyvvuWarning, stacklevel=1)
        if self._turn.is_streamed:
            self._turn.model_replies.add(text)
        if is_passed_on and not self._pieces:
            calls = [each["args"] for m in messages for each in getattr(m, "tool_calls", ())]
            if shown := text + (json.dumps(calls, default=str) if calls and self.is_parsed else ""):
                self.judge_piece("whole", shown)
        return text

    def fail(self, error: BaseException | str, response: LLMResult | None) -> None:
        """What it had written by then still counts."""
        # OpenAI's error for a reply that was cut at its length limit holds that reply.
        usage = getattr(getattr(error, "completion", None), "usage", None)
        written = "".join(self._pieces)
        if response and (partial := text_of([*map(message_text, _messages(response))])):
            usage, written = usage or _usage(response), partial
        self._call.fail(error, usage=usage, reply=written)


def _choices(response: LLMResult) -> list[Generation]:
    return [each for choices in response.generations for each in choices]


def _messages(response: LLMResult) -> list[BaseMessage]:
    return [each.message for each in _choices(response) if hasattr(each, "message")]


def _usage(response: LLMResult) -> Any:
    """Each choice repeats that of the whole request."""
    about = response.llm_output or {}
    of_choices = (getattr(each, "usage_metadata", None) for each in _messages(response))
    return next(filter(None, of_choices), None) or about.get("token_usage") or about.get("usage")


def is_relayed() -> bool:
    """Whether a handler passes on every model's text, as that of `stream_mode="messages"` does."""
    manager = (var_child_runnable_config.get() or {}).get("callbacks")
    return any(hasattr(each, "tap_output_iter") for each in getattr(manager, "handlers", ()))
