"""Judging a model's text as the outgoing message, before each piece of it is released."""

from __future__ import annotations

from typing import Any

from kyvvu_core import Draft, Step
from kyvvu_langchain.messages import content_text
from kyvvu_langchain.turn import Turn

UNSENT = "kyvvu:unsent"
"""The tag of a model whose text the application never shows to anyone."""


class Release:
    """One stream of one model call."""

    def __init__(self, turn: Turn, model: Step | None) -> None:
        self._turn, self._model = turn, model
        self._draft: Draft | None = None
        self._cleared: frozenset[str] = frozenset()

    def add(self, text: str) -> None:
        """Raises, with the block on record, if the text so far could never be sent."""
        turn = self._turn
        if self._draft is None:
            fields = ("text", "outputs")
            self._draft = Draft(turn.runner, turn.task, turn.outgoing(""), fields, self._model)
        blocking = self._draft.add(text)
        if not blocking <= self._cleared:
            turn.runner.record_step(turn.task, turn.outgoing(self._draft.text))
            self._cleared |= blocking  # It did not raise, so somebody has approved it.


def token_text(token: Any, chunk: Any) -> str:
    return content_text(token) or getattr(chunk, "text", "")


def event_text(event: Any) -> str:
    """The new text in an event of LangChain's content-block protocol."""
    block = event.get("delta") or event.get("content") or {}
    is_new = event.get("event") in ("content-block-start", "content-block-delta")
    return block.get("text", "") if is_new and block.get("type") in ("text", "text-delta") else ""
