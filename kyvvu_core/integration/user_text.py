"""Telling the user's own words from an agent's earlier answer that was passed on as input."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable

_ANSWERS_REMEMBERED = 64
# A short answer such as "yes" may well be the user's own, unless it could be a target.
_TELLING = re.compile(r"[@/]|\w\.\w|\d{4}|.{20}", re.DOTALL)


class RecentAnswers:
    """An agent's last answers, in this process and across its tasks."""

    def __init__(self) -> None:
        self._answers: deque[str] = deque(maxlen=_ANSWERS_REMEMBERED)

    def add(self, answer: str) -> None:
        self._answers.append(answer)

    def user_text(self, parts: Iterable[str]) -> str:
        """The parts as one text, without what is a recent answer or quotes one."""
        answers = self._answers.copy()
        identities = set(map(id, answers))
        text = "\n".join(part for part in parts if part and id(part) not in identities)
        quoted = {answer.strip() for answer in answers if len(answer) < 2 * len(text)}
        for answer in sorted(filter(_TELLING.search, quoted), key=len, reverse=True):
            text = text.replace(answer, "\n")
        return text if text.strip() else ""
