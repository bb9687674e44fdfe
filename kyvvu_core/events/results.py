"""Unwraps a result to its value, so that policies find its fields wherever it came from."""

from __future__ import annotations

import json
import re
from typing import Any

from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.values import JsonObject

_OPENS_JSON = re.compile(r"[\ufeff \t\r\n]*(?=[{\[])")
_MCP_KEYS = frozenset(("structuredContent", "structured_content", "isError", "is_error"))


def result_value(result: Any) -> Any:
    """The value in a captured result: in JSON text, content blocks, or an MCP or tool message."""
    return unwrapped(result, [])


def unwrapped(result: Any, left_out: list[Any]) -> Any:
    """As `result_value`. Content that says something else than the value joins `left_out`."""
    sort = type(result)
    if sort is str:
        return _parsed(result, left_out)
    if sort is dict and "content" in result:
        return _of_message(result, left_out)
    if sort is list and _are_blocks(result):
        values = [_parsed(each["text"], left_out) if _is_text(each) else each for each in result]
        return values[0] if len(values) == 1 else values
    return result


def _parsed(text: str, left_out: list[Any]) -> Any:
    if not (opening := _OPENS_JSON.match(text)):
        return text
    try:
        value = json.loads(text[opening.end() :])
    except (ValueError, RecursionError):
        return text
    return unwrapped(captured(value), left_out)


def _of_message(message: JsonObject, left_out: list[Any]) -> Any:
    given = message["content"]
    is_mcp = isinstance(given, list) and (
        not _MCP_KEYS.isdisjoint(message) or (len(message) == 1 and _are_blocks(given))
    )
    if not is_mcp and "tool_call_id" not in message:
        return message
    content = unwrapped(given, left_out)
    structured = message.get("structuredContent") or message.get("structured_content")
    if not isinstance(structured, dict):
        return content
    # MCP's structured content must be an object, so servers put any other value under `result`.
    is_wrapped = structured.keys() == {"result"} and structured != content
    value = unwrapped(structured["result"], left_out) if is_wrapped else structured
    if content and _as_sent(content) != _as_sent(value):
        left_out.append(content)
    return value


def _as_sent(value: Any) -> list[Any]:
    """Servers repeat a value as text: a block for each item of a list, and a number as JSON."""
    items = value if isinstance(value, list) else [value]
    return [each if isinstance(each, (dict, list, str)) else json.dumps(each) for each in items]


def _are_blocks(items: list[Any]) -> bool:
    return all(map(_is_block, items)) and any(map(_is_text, items))


def _is_block(value: Any) -> bool:
    return type(value) is dict and "type" in value


def _is_text(block: JsonObject) -> bool:
    """A record that only looks like a block has fields of its own, which must not be lost."""
    others = block.keys() - {"type", "text", "id", "annotations", "meta", "_meta", "extras"}
    return block["type"] == "text" and isinstance(block.get("text"), str) and not others
