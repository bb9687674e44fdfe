"""Labels: the values from a call's arguments that are plain enough to put on record."""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import groupby

_LONGEST = 80
_LARGEST = 1e12
_AMOUNT = re.compile(r"-?(0|[1-9][0-9]{0,11})(\.[0-9]{1,20})?([eE][+-]?[0-9])?")
_LONG = 1e7
"""From here on a number may be that of a phone or a person, unless it is a round one."""
_MOST_DIGITS_IN_A_NAME = 8
_DATE = re.compile(r"(?<![0-9])20[0-9]{2}(-?)(0[1-9]|1[0-2])\1[0-3][0-9](?![0-9])")
_WORD = re.compile(r"[A-Za-z]{3,}[0-9]{0,2}")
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
        return _is_ordinary(value)
    return value is None


@lru_cache(maxsize=256)
def _is_label_text(text: str) -> bool:
    if not text or _AMOUNT.fullmatch(text):
        return not text or _is_ordinary(float(text))
    if not _NAME.fullmatch(text) or _KEY_OR_ADDRESS.search(text):
        return False
    parts = re.findall("[A-Za-z0-9]+", _DATE.sub("", text))
    return all(map(_PART.fullmatch, parts)) and not _is_code(parts)


def _is_ordinary(number: float) -> bool:
    return abs(number) < _LONG or (abs(number) < _LARGEST and number % 100_000 == 0)


def _is_code(parts: list[str]) -> bool:
    """Keys and account numbers are written in short groups, each of which could be a word."""
    lengths = [len(part) for part in parts]
    in_a_row = (len(list(run)) for length, run in groupby(lengths) if length >= 4)
    return (
        max(in_a_row, default=0) >= 4
        or sum(len(part) for part in parts if part.isdigit()) > _MOST_DIGITS_IN_A_NAME
        or (len(parts) >= 3 and min(lengths) >= 3 and not any(map(_WORD.fullmatch, parts)))
    )


class PrivateName(str):
    """A step's name that a template filled from arguments, and that is no label.

    Rules see all of it. Records and messages show `public`, the name that the event came with.
    """

    public: str

    def __repr__(self) -> str:
        return repr(self.public)


def public_name(step_name: str) -> str:
    return step_name.public if isinstance(step_name, PrivateName) else step_name
