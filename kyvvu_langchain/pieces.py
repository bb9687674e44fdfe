"""The new text in each piece of a model's stream."""

from __future__ import annotations

import json
import re
from typing import Any

from kyvvu_langchain.messages import content_text

_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_FINISHED = re.compile(
    r"""(?: [^\\]+ | \\[^u]
    | \\u(?![dD][89abAB]).{4}
    | \\u.{4}(?:\\u.{4}|(?=[^\\]|\\[^u]))  # The first half of a pair waits for the second.
    )*""",
    re.VERBOSE | re.DOTALL,
)


def token_texts(token: Any, chunk: Any) -> tuple[str, str]:
    """The new text, and the new part of any tool call's arguments."""
    calls = getattr(getattr(chunk, "message", None), "tool_call_chunks", ())
    arguments = "".join(each.get("args") or "" for each in calls)
    return content_text(token) or getattr(chunk, "text", ""), arguments


def event_texts(event: Any) -> tuple[str, str]:
    """The same, for an event of LangChain's content-block protocol."""
    block = event.get("delta") or event.get("content") or {}
    is_new = event.get("event") in ("content-block-start", "content-block-delta")
    sort = block.get("type") if is_new else None
    text = block.get("text", "") if sort in ("text", "text-delta") else ""
    return text, block.get("args", "") if sort == "tool-call-delta" else ""


class Unescaper:
    """Gives streamed JSON as a parser's reader will see it, so that no escape hides a match."""

    _unfinished = ""

    def add(self, piece: str) -> str:
        text = self._unfinished + piece
        finished = _FINISHED.findall(text)[0]
        self._unfinished = text[len(finished) :]
        return _ESCAPES.sub(lambda found: _unescaped(found[0]), finished)


def _unescaped(escapes: str) -> str:
    return str(json.loads(f'"{escapes}"')).encode(errors="replace").decode()
