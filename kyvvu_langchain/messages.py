"""Reading LangChain's messages: the user's words, the answer, and calls that lack a reply."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.prompt_values import PromptValue
from pydantic import BaseModel

from kyvvu_core import text_of
from kyvvu_langchain.langgraph_api import Command

_USER = ("human", "user", "HumanMessageChunk")
_AI = ("ai", "assistant", "AIMessageChunk")
_QUESTION_KEYS = ("input", "question", "query", "text", "message", "prompt", "user_input")
_BACKGROUND_KEYS = ("history", "chat_history", "context")
_SUMMARY_OPENING = "Here is a summary of the conversation to date:"
_ANSWER_KEYS = ("output", "answer", "result", "response", "text")


def content_text(content: Any, separator: str = "") -> str:
    """The text blocks of a message's content: no reasoning, media or tool results."""
    if isinstance(content, str):
        return content
    blocks = content if isinstance(content, list) else ()
    return separator.join(
        block if isinstance(block, str) else str(block.get("text", ""))
        for block in blocks
        if isinstance(block, str) or (isinstance(block, dict) and block.get("type") == "text")
    )


def user_texts(inputs: Any) -> list[str]:
    """What the user said in a run's input, and nothing that a model or a tool did."""
    # A history that was stored as plain roles and texts has lost the mark on its summary.
    return [text.partition(_SUMMARY_OPENING)[0] for text in _human_texts(inputs)]


def _human_texts(inputs: Any) -> Iterator[str]:
    if isinstance(inputs, Command):
        yield from [inputs.resume] if isinstance(inputs.resume, str) else ()
        inputs = inputs.update
    if isinstance(inputs, PromptValue):
        inputs = inputs.to_messages()
    named = None if _role_and_content(inputs) else _fields(inputs)
    if named is None:
        yield from _human_in(inputs, plain=True)
        return
    for key, value in named.items():
        if key == "agent_scratchpad":
            continue  # Some agents write their tools' results there as human messages.
        is_alone = len(named) == 1 and isinstance(value, str) and key not in _BACKGROUND_KEYS
        yield from _human_in(value, plain=is_alone or key == "messages" or key in _QUESTION_KEYS)


def _human_in(value: Any, plain: bool) -> Iterator[str]:
    """With `plain`, text that names no speaker is the user's."""
    is_many = isinstance(value, (list, tuple)) and not (
        isinstance(value, tuple) and _role_and_content(value)
    )
    for item in value if is_many else [value]:
        # Most of a long history is of these two sorts, which need no closer look.
        if (sort := type(item)) is AIMessage and not item.__pydantic_extra__:
            continue
        if sort is HumanMessage and not (item.__pydantic_extra__ or item.additional_kwargs):
            yield content_text(item.content, "\n")
        elif isinstance(item, str):
            yield item if plain else ""
        elif (
            (said := _role_and_content(item)) and said[0] in _USER and not _is_added_by_agent(item)
        ):
            yield content_text(said[1], "\n")


def _is_added_by_agent(message: Any) -> bool:
    """Whether middleware wrote this human message, as a summary or a notice."""
    named = _fields(message) or {}
    return "lc_source" in named or "lc_source" in (named.get("additional_kwargs") or ())


def _role_and_content(item: Any) -> tuple[Any, Any] | None:
    """The role and content of a message, in any of the ways to write one."""
    if isinstance(item, BaseMessage):
        return getattr(item, "role", item.type), item.content
    if isinstance(item, Mapping) and "content" in item and ("role" in item or "type" in item):
        return item.get("role", item.get("type")), item["content"]
    if isinstance(item, (list, tuple)) and len(item) == 2 and isinstance(item[0], str):
        is_role = item[0] in (*_USER, *_AI, "system", "developer", "tool", "function")
        return (item[0], item[1]) if is_role else None
    return None


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, BaseModel):
        return dict(value)
    if is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in fields(value)}
    return value if isinstance(value, Mapping) else None


def answer_text(outputs: Any) -> str | None:
    """The words of a run's answer, if its output has the usual shape."""
    if isinstance(outputs, str):
        return outputs
    if said := _role_and_content(outputs):
        return content_text(said[1])
    if isinstance(outputs, list):
        return answer_text(outputs[-1]) if outputs and _role_and_content(outputs[-1]) else None
    named = _fields(outputs) or {}
    found = map(named.get, named if len(named) == 1 else (*_ANSWER_KEYS, "messages"))
    texts = [answer_text(each) for each in found if isinstance(each, (str, list, BaseMessage))]
    return "\n".join(dict.fromkeys(filter(None, texts))) or None


def reply_in_update(update: Any) -> str:
    """The agent's structured response, or the assistant's message that a node's update ends in."""
    if isinstance(update, list):
        return "".join(map(reply_in_update, update))
    update = update.update if isinstance(update, Command) else update
    if not isinstance(update, Mapping):
        return ""
    if (structured := update.get("structured_response")) is not None:
        return str(text_of(structured))
    messages = update.get("messages")
    said = _role_and_content(messages[-1] if isinstance(messages, list) and messages else messages)
    return content_text(said[1]) if said and said[0] in _AI else ""


def tool_replies(
    messages: Iterable[BaseMessage], reason: object = "The call did not run."
) -> list[ToolMessage]:
    """A reply to every call of the model's last message, to send before a thread's next turn.

    Providers refuse a conversation with an unanswered call, so one that was blocked gets `reason`.
    The others keep their replies, which LangGraph drops when a call beside them raises.
    """
    replies: dict[str | None, ToolMessage] = {}
    for message in messages:
        if isinstance(message, AIMessage):
            refused = partial(ToolMessage, str(reason), status="error")
            calls = message.tool_calls
            replies = {c["id"]: refused(tool_call_id=c["id"], name=c["name"]) for c in calls}
        elif isinstance(message, ToolMessage):
            replies[message.tool_call_id] = message
    return list(replies.values())
