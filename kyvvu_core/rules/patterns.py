"""RE2 as rules use it: many patterns in one pass, and no failure that reads as "no match"."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache

import re2

from kyvvu_core.process.forks import watch
from kyvvu_core.vocabulary.values import shorten

_OPTIONS = re2.Options()
_OPTIONS.dot_nl = True
_OPTIONS.never_capture = True
_OPTIONS.log_errors = False

CHARACTER_CLASS = r"\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]"
# What RE2 accepts, and takes for something that no author means. The last lines skip the rest.
_PIECE = re.compile(
    r"(?P<count>\{(?!(?:0|[1-9]\d{0,7})(?:,(?:0|[1-9]\d{0,7})?)?\})(?= *[\d,])[\d, ]+\})"
    r"|(?P<named_class>\[:\^?[a-z]{4,}:\])"
    r"|(?P<group_number>\\[1-7][0-7](?![0-7]))"
    r"|(?P<backspace>\x08)"
    r"|(?P<last_break>\n\Z)"
    r"|\\Q.*?(?:\\E|\Z)|\\x\{\w+\}|\\.|\$"
    rf"|{CHARACTER_CLASS}",
    re.DOTALL | re.ASCII,
)
_MISREADINGS = {
    "count": r"as plain text. Write a count as {0,3}, or a brace as \{",
    "named_class": "as a set of letters. Write a named class as [[:alpha:]]",
    "group_number": r"as a character code. It has no backreferences; write a code as \x0a",
    "backspace": r"as a backspace. Put a pattern with \b in single quotes",
    "last_break": r"as a line break to find. Put the pattern on one line, or write \n",
}
_OTHER_LETTER = r"(?:[^\x00-\x7f\PL]|\\pL|\\p\{L.?\})"
_BOUNDARY_AT_OTHER_LETTER = (
    rf"\\b(?:\((?:\?\w*:)?(?:[^()]*\|)?)?\[?{_OTHER_LETTER}"
    rf"|{_OTHER_LETTER}\]?[+*]?(?:(?:\|[^()]*)?\))?\\b"
)


def checked_pattern(pattern: str) -> str:
    """Refuses what RE2 rejects, and what it would silently fail to find."""
    shown = shorten(repr(pattern))
    try:
        re2.compile(pattern, _OPTIONS)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise ValueError(f"RE2 rejects {shown}: {shorten(cause)}") from None
    for piece in _PIECE.finditer(pattern):
        if piece.lastgroup:
            misread = f"{shorten(repr(piece[0]))} in {shown} {_MISREADINGS[piece.lastgroup]}"
            raise ValueError(f"RE2 reads {misread}")
    has_other_letters = not pattern.isascii() or r"\p" in pattern
    unescaped = pattern.replace(r"\\", "/")
    if has_other_letters and re2.search(_BOUNDARY_AT_OTHER_LETTER, unescaped, _OPTIONS):
        raise ValueError(
            rf"RE2's \b knows only ASCII letters, so {shown} would miss its word. "
            r"Write (^|\PL) before the word, and (\PL|$) after it"
        )
    return pattern


def ignoring_last_newlines(pattern: str) -> str:
    """The pattern, with each `$` also matching before the line breaks that end a text."""
    return _PIECE.sub(lambda piece: r"(?:[\r\n]*$)" if piece[0] == "$" else piece[0], pattern)


@lru_cache(maxsize=256)
def pattern_search(patterns: tuple[str, ...]) -> Callable[[str], list[int]]:
    """One pass over a text that gives the indexes of the patterns found in it."""
    return _Search(patterns).found_in


_Compiled = Callable[[bytes], list[int]]


class _Search:
    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.patterns = patterns
        self.compiled: _Compiled | None = None
        watch(self)

    def found_in(self, text: str) -> list[int]:
        if (search := self.compiled) is None:
            search = self.compiled = _as_one_set(self.patterns)
        return search(text.encode("utf-8", "surrogatepass"))

    def after_fork(self) -> None:
        # RE2 searches without the GIL, under a lock that no thread of the child would release.
        self.compiled = None
        re2.purge()


def _as_one_set(patterns: tuple[str, ...]) -> _Compiled:
    together = re2.Set.SearchSet(_OPTIONS)
    try:
        # A set that runs out of memory reports no match, so one pattern always matches.
        for pattern in (*patterns, r"\A"):
            together.Add(pattern)
        together.Compile()
    except re2.error:
        return _in_halves(patterns)

    def search(text: bytes) -> list[int]:
        found: list[int] | None = together.Match(text)
        if not found:
            return _in_halves(patterns)(text)
        found.remove(len(patterns))
        return found

    return search


def _in_halves(patterns: tuple[str, ...]) -> _Compiled:
    """A pattern on its own cannot run out of memory: RE2 turns to a slower search."""
    if len(patterns) == 1:
        alone = re2.compile(patterns[0], _OPTIONS)
        return lambda text: [0] if alone.search(text) else []
    half = len(patterns) // 2
    first, second = _as_one_set(patterns[:half]), _as_one_set(patterns[half:])
    return lambda text: first(text) + [half + index for index in second(text)]
