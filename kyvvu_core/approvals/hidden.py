"""Finds the characters that would deceive a person who reads a text.

Those are the ones that show as nothing, reorder their neighbours, or pose as another script's
letters. Some of them are also how a language is written, so their neighbours decide.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby

_SPACES = "\u00a0\u2002\u2003\u2007\u2009\u202f\u3000"
"""No-break, thin and wide ones, as in `1 250,00 €`."""
_JOINERS = "\u200c\u200d"
_DIRECTION_MARKS = "\u200e\u200f\u061c"
_SELECTOR = re.compile("[\u180b-\u180d\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef]")
"""Chooses a shape for the character before it."""
_BLANKS = "\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0"
"""Python calls these printable, but they draw nothing."""
_JOINING_SCRIPT = re.compile("[\u0620-\u065f\u066e-\u06d5\u0700-\u0dff\u1000-\u109f\u1780-\u18af]")
"""Arabic, Syriac, the scripts of India, Myanmar, Khmer and Mongolian."""
_EMOJI = re.compile("[\u2190-\u2bff\ufe0f\U0001f000-\U0001faff]")
_FLAGS = re.compile(
    "|".join(
        "\U0001f3f4" + "".join(chr(0xE0000 + ord(char)) for char in f"{country}\x7f")
        for country in ("gbeng", "gbsct", "gbwls")
    )
)
"""The only ordinary use of tag characters, which can otherwise spell a whole hidden message."""
_NOT_PLAIN = re.compile(rf"{_FLAGS.pattern}|[^ -~\w]|[{_BLANKS}]")
_WORD = re.compile(r"\\u[0-9a-f]{4}|\\[bfnrt]|[^\W\d_]+")
"""An escape of JSON's is no part of the word after it."""
_LATIN = re.compile("[A-Za-z]")
_LIKE_LATIN = re.compile(
    "[\u0400-\u052f"  # Cyrillic, and the Greek letters that are not symbols of units.
    "\u0391\u0392\u0395-\u0397\u0399\u039a\u039c\u039d\u039f\u03a1\u03a4\u03a5\u03a7"
    "\u03b9\u03bd\u03bf\u03c1\u03c5\u03f2\u03f3]"
)
_NEARBY = 12
"""How far from a direction mark its words are looked for."""


def split_hidden(text: str, with_look_alikes: bool = True) -> Iterator[tuple[str, bool]]:
    """The text in pieces, each with whether its characters must be shown by their codes."""
    start = 0
    look_alikes = _look_alike_places(text) if with_look_alikes else ()
    places = sorted({*_hidden_places(text), *look_alikes})
    for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0]):
        adjacent = [place for _, place in run]
        if adjacent[0] > start:
            yield text[start : adjacent[0]], False
        start = adjacent[-1] + 1
        yield text[adjacent[0] : start], True
    if start < len(text):
        yield text[start:], False


def escape_hidden(text: str, with_look_alikes: bool = False) -> str:
    """For plain text: what would deceive becomes an escape, such as `\\u202e`."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(
        "".join(map(_escape, piece)) if is_hidden else piece
        for piece, is_hidden in split_hidden(text, with_look_alikes)
    )


def reads_right_to_left(line: str) -> bool:
    """Whether its first word does, or most of them: a Hebrew sentence may begin with a name."""
    if line.isascii():
        return False
    words = [_is_right_to_left(word[0]) for word in _WORD.findall(line)]
    return bool(words) and (words[0] or sum(words) * 2 > len(words))


def _escape(char: str) -> str:
    return f"\\u{ord(char):04x}" if _LATIN.match(char) else ascii(char)[1:-1]


def _is_right_to_left(char: str) -> bool:
    return char.isalpha() and unicodedata.bidirectional(char) in ("R", "AL")


def _hidden_places(text: str) -> Iterator[int]:
    for found in _NOT_PLAIN.finditer(text):
        if len(found[0]) == 1 and not _is_ordinary(text, found.start()):
            yield found.start()


def _is_ordinary(text: str, at: int) -> bool:
    char, before, after = text[at], text[max(at - 1, 0) : at], text[at + 1 : at + 2]
    if char in _JOINERS:
        if _EMOJI.match(before) and _EMOJI.match(after):
            return char == "\u200d"
        is_in_word = _JOINING_SCRIPT.match(before) or _JOINING_SCRIPT.match(after)
        return bool(is_in_word) and (before + after).isprintable()
    if char in _DIRECTION_MARKS:
        return _is_beside_right_to_left(text, at)
    if _SELECTOR.match(char):
        is_keycap = char + after == "\ufe0f\u20e3"
        has_shapes = not before.isascii() and before.isprintable() and not _SELECTOR.match(before)
        return is_keycap or has_shapes
    return char in _SPACES or (char.isprintable() and char not in _BLANKS)


def _is_beside_right_to_left(text: str, at: int) -> bool:
    """There a direction mark places punctuation. Between numbers or Latin words it swaps them."""
    sides = (reversed(text[max(at - _NEARBY, 0) : at]), text[at + 1 : at + 1 + _NEARBY])
    return any(_is_right_to_left(next(filter(str.isalnum, side), "")) for side in sides)


def _look_alike_places(text: str) -> Iterator[int]:
    """In a word that mixes Latin letters with Cyrillic or Greek ones, those of the rarer kind."""
    for word in _WORD.finditer(text) if _LIKE_LATIN.search(text) else ():
        kinds = (
            [letter.start() for letter in kind.finditer(text, *word.span())]
            for kind in (_LIKE_LATIN, _LATIN)
        )
        yield from min(kinds, key=len)
