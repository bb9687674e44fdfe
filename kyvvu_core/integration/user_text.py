"""Telling the user's own words from an agent's earlier answer that was passed on as input."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable

from kyvvu_core.vocabulary.resent import Resent

_ANSWERS_REMEMBERED = 64
_LONG_TEXT = 4096
# A short answer such as "yes" may well be the user's own, unless it could be a target.
_TELLING = re.compile(r"[@/]|\w\.\w|\d{4}|.{20}", re.DOTALL)


class RecentAnswers:
    """An agent's last answers, in this process and across its tasks."""

    def __init__(self) -> None:
        self._answers: deque[str] = deque(maxlen=_ANSWERS_REMEMBERED)

    def add(self, answer: str) -> None:
        self._answers.append(answer)

    def user_text(self, parts: Iterable[str], resent: Resent | None = None) -> str:
        """The parts as one text, without what is a recent answer or quotes one."""
        answers = self._answers.copy()
        identities = set(map(id, answers))
        text = "\n".join(part for part in parts if part and id(part) not in identities)
        stripped = (answer.strip() for answer in answers if len(answer) < 2 * len(text))
        telling = set(filter(_TELLING.search, stripped))
        if resent and len(text) > _LONG_TEXT and not _quotes_any(text, telling, resent):
            telling = set()
        for answer in sorted(telling, key=len, reverse=True):
            text = text.replace(answer, "\n")
        return "" if text.isspace() else text


def _quotes_any(text: str, answers: set[str], resent: Resent) -> bool:
    """If the text goes on from the task's last one, only its new end is searched."""
    last, absent = resent.last_search or ("", set())
    searched = len(last) if text.startswith(last) else 0
    for answer in answers:
        if text.find(answer, max(searched - len(answer), 0) if answer in absent else 0) >= 0:
            return True
    resent.last_search = text, answers
    resent.make_room()
    return False
