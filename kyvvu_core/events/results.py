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
    sort = type(result)
    if sort is str:
        return _parsed(result)
    if sort is dict and "content" in result:
        return _of_message(result)
    if sort is list and result and all(map(_is_block, result)) and any(map(_is_text, result)):
        values = [_parsed(block["text"]) if _is_text(block) else block for block in result]
        return values[0] if len(values) == 1 else values
    return result


def _parsed(text: str) -> Any:
    if not (opening := _OPENS_JSON.match(text)):
        return text
    try:
        value = json.loads(text[opening.end() :])
    except (ValueError, RecursionError):
        return text
    return result_value(captured(value))


def _of_message(message: JsonObject) -> Any:
    is_mcp = isinstance(message["content"], list) and not _MCP_KEYS.isdisjoint(message)
    if not is_mcp and "tool_call_id" not in message:
        return message
    content = result_value(message["content"])
    structured = message.get("structuredContent") or message.get("structured_content")
    if not isinstance(structured, dict):
        return content
    # MCP's structured content must be an object, so servers put any other value under `result`.
    is_wrapped = structured.keys() == {"result"} and structured != content
    return result_value(structured["result"]) if is_wrapped else structured


def _is_block(value: Any) -> bool:
    return type(value) is dict and "type" in value


def _is_text(block: JsonObject) -> bool:
    """A record that only looks like a block has fields of its own, which must not be lost."""
    others = block.keys() - {"type", "text", "id", "annotations", "meta", "_meta", "extras"}
    return block["type"] == "text" and isinstance(block.get("text"), str) and not others
