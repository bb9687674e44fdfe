"""Labels: the values from a call's arguments that are plain enough to put on record."""

from __future__ import annotations

import re
from functools import lru_cache

_LONGEST = 80
_LARGEST = 1e12
"""A longer number may be that of a card or an account."""
_AMOUNT = re.compile(r"-?[0-9]{1,12}(\.[0-9]{1,20})?([eE][+-]?[0-9])?")
_NAME = re.compile(r"#?[A-Za-z][A-Za-z0-9]*(([-_.:/]{1,2}|@(?=[0-9]+$))[A-Za-z0-9]+)*")
_KEY_OR_ADDRESS = re.compile(
    r"^(sk|pk|rk|gh[a-z]|glpat|xox[a-z]|whsec)[-_]|^[^/]*\.[^/]*/|:/|//", re.IGNORECASE
)
_PART = re.compile(
    r"[A-Za-z0-9]{1,5}"  # 4o, 8x22B
    r"|[0-9]{1,8}"  # 20241022
    r"|[A-Z]{1,15}[0-9]{0,2}"  # OPENAI
    r"|[A-Z]{0,4}[a-z]{2,15}([A-Z][a-z]{2,15}){0,4}[A-Z]{0,3}[0-9]{0,2}"  # llama3, ChatOpenAI
)


def is_label(value: object) -> bool:
    """Whether it is an ordinary number, or a short name made of words such as `gpt-4o`.

    Sentences, addresses, lists, objects and whatever looks like a token are not.
    """
    if isinstance(value, str):
        return len(value) <= _LONGEST and _is_label_text(value)
    if isinstance(value, (int, float)):
        return abs(value) < _LARGEST
    return value is None


@lru_cache(maxsize=256)
def _is_label_text(text: str) -> bool:
    if not text or _AMOUNT.fullmatch(text):
        return True
    if not _NAME.fullmatch(text) or _KEY_OR_ADDRESS.search(text):
        return False
    return all(map(_PART.fullmatch, re.findall("[A-Za-z0-9]+", text)))


class PrivateName(str):
    """A step's name that a template filled from arguments, and that is no label.

    Rules see all of it. Records and messages show `public`, the name that the event came with.
    """

    public: str

    def __repr__(self) -> str:
        return repr(self.public)


def public_name(step_name: str) -> str:
    return step_name.public if isinstance(step_name, PrivateName) else step_name
