"""Texts that a pattern probably matches. The real test has the last word on each."""

import re
from collections.abc import Iterator
from functools import lru_cache

import re2

_MOST_SAMPLES = 400
_LONGEST_REPEAT = 10_000
_CHARACTERS = "a0 Z_-./\t9z@:!\né"
_COUNTS = {"*": (0, 1), "+": (1, 2), "?": (0, 1)}
_PIECE = re.compile(
    r"(?P<repeat>[*+?]|\{\d+(?:,\d*)?\})\??"
    r"|\\Q(?P<quoted>.*?)(?:\\E|\Z)"
    r"|\(\?[imsU-]*\)"  # Flags.
    r"|(?P<group>\((?:\?P?<\w+>|\?[imsU-]*:)?)"
    r"|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]"  # A class.
    r"|\\[pPx]\{.*?\}|\\[pP].|\\x..|\\[0-7]{1,3}|\\?.",  # Any other character.
    re.DOTALL,
)


@lru_cache(maxsize=1024)
def samples(pattern: str) -> list[str]:
    """The plainest match first, then others that differ from it in one choice."""
    try:
        return _group(_PIECE.finditer(pattern))
    except RecursionError:
        return []


def _group(pieces: Iterator[re.Match[str]]) -> list[str]:
    """Reads up to the `)` that closes this group. Each branch is a list of its parts' samples."""
    branches: list[list[list[str]]] = [[]]
    for piece in pieces:
        parts = branches[-1]
        if piece[0] == ")":
            break
        if piece[0] == "|":
            branches.append([])
        elif piece["group"]:
            parts.append(_group(pieces))
        elif piece["repeat"]:
            parts.append(_repeated(parts.pop(), piece["repeat"]))
        else:
            parts.append(_characters(piece[0]) if piece["quoted"] is None else [piece["quoted"]])
    texts = list(map(_sequence, branches))
    others = [text for each in texts for text in each[1:]]
    return list(dict.fromkeys([*(each[0] for each in texts), *others]))[:_MOST_SAMPLES]


def _sequence(parts: list[list[str]]) -> list[str]:
    plain = [part[0] for part in parts]
    texts = ["".join(plain)]
    for index, part in enumerate(parts):
        if len(texts) < _MOST_SAMPLES:
            texts += ["".join([*plain[:index], other, *plain[index + 1 :]]) for other in part[1:]]
    return texts


def _repeated(texts: list[str], repeat: str) -> list[str]:
    least, *most = _COUNTS.get(repeat) or map(int, re.findall(r"\d+", repeat))
    counts = [least, least + 1, *most] if "," in repeat else [least, *most]
    plain, *others = texts
    repeats = [plain * count for count in counts if count * len(plain) <= _LONGEST_REPEAT]
    return repeats + [other + plain * (least - 1) for other in others] if repeats else [""]


@lru_cache(maxsize=1024)
def _characters(piece: str) -> list[str]:
    """Some characters that RE2 takes for this piece. An anchor or a flag gives the empty text."""
    compiled = re2.compile(piece)
    found = [char for char in dict.fromkeys(_CHARACTERS + piece) if compiled.fullmatch(char)]
    return found or [compiled.possiblematchrange(4)[0].decode(errors="ignore")]
