"""Searches a growing text for patterns, reading each character once.

RE2 cannot go on from where it stopped, and a match may have begun any distance back. So the
patterns become an automaton here. Only their structure is read: RE2 still says what each single
character test and each anchor means.
"""

from __future__ import annotations

import re
from collections import deque
from functools import lru_cache
from typing import NamedTuple

import re2

from kyvvu_core.rules.patterns import CHARACTER_CLASS, pattern_search

_QUOTED = re.compile(r"\\Q(.*?)(?:\\E|\Z)|\\.", re.DOTALL)
_TOKEN = re.compile(
    r"\(\?P?<\w+>|\(\?[imsU-]*[:)]|(?:[*+?]|\{[0-9]+(?:,[0-9]*)?\})\??"
    rf"|{CHARACTER_CLASS}|\\(?:[pPx]\{{.*?\}}|[pP].|x..|[0-7]{{1,3}}|.)|.",
    re.DOTALL,
)
_COUNT = re.compile(r"\{(\d+)(,?)(\d*)\}")
_SHORT_COUNTS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_ANCHORS = ("^", "$", r"\A", r"\z", r"\b", r"\B")
# An anchor tells only these apart: a letter of a word, a line break, and any other character.
_NEIGHBOURS = ("a", "\n", " ")
_WORD_LETTER = re.compile(r"\w", re.ASCII)
_REMEMBERED = 4096


class _Test(NamedTuple):
    """One character or one anchor, as a pattern of its own."""

    pattern: str
    is_anchor: bool


class _Repeat(NamedTuple):
    part: _Part
    least: int
    most: int | None


_Part = _Test | _Repeat | list[list["_Part"]]
"""A list is a group: it holds the parts of each alternative."""


def _group(tokens: deque[str], flags: str) -> _Part:
    """Takes the tokens up to the group's closing bracket."""
    alternatives: list[list[_Part]] = [[]]
    while tokens and (token := tokens.popleft()) != ")":
        parts = alternatives[-1]
        if token == "|":
            alternatives.append([])
        elif token.startswith("(?") and token.endswith(")"):
            flags += token
        elif token.startswith("("):
            parts.append(_group(tokens, f"{flags}{token[:-1]})" if ":" in token else flags))
        elif count := _COUNT.match(_SHORT_COUNTS.get(token[0], token)):
            least, comma, most = count.groups()
            is_endless = comma and not most
            parts[-1] = _Repeat(parts[-1], int(least), None if is_endless else int(most or least))
        else:
            parts.append(_Test(flags + token, token in _ANCHORS))
    return alternatives


def _tokens(pattern: str) -> deque[str]:
    unquoted = _QUOTED.sub(lambda it: it[0] if it[1] is None else re2.escape(it[1]), pattern)
    return deque(_TOKEN.findall(unquoted))


class _Position(NamedTuple):
    """How far a search has come."""

    nodes: frozenset[int]
    last: str
    """Which of the `_NEIGHBOURS` the last character was like. Empty at the start of the text."""
    found: frozenset[int]


class _Automaton:
    """Each node has a test, or none, and the nodes that follow it. Node `n` ends pattern `n`."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._ends = frozenset(range(len(patterns)))
        self._nodes: list[tuple[_Test | None, list[int]]] = [(None, []) for _ in patterns]
        self._starts = [self._add(_group(_tokens(p), ""), end) for end, p in enumerate(patterns)]
        self._tests = tuple({test.pattern for test, _ in self._nodes if test})
        self._tests_passed_by = pattern_search(self._tests)
        self.after = lru_cache(_REMEMBERED)(self._after)
        self.found_before = lru_cache(_REMEMBERED)(self._found_before)
        self._reached = lru_cache(_REMEMBERED)(self._reach)

    def _node(self, test: _Test | None, *following: int) -> int:
        self._nodes.append((test, list(following)))
        return len(self._nodes) - 1

    def _add(self, part: _Part, then: int) -> int:
        """Adds the nodes that match `part` and go on to `then`. Returns the first."""
        if isinstance(part, _Test):
            return self._node(part, then)
        if isinstance(part, list):
            return self._node(None, *(self._add_in_order(parts, then) for parts in part))
        if part.most is None:
            first = self._node(None, then)
            self._nodes[first][1].append(self._add(part.part, first))
        else:
            first = then
            for _ in range(part.most - part.least):
                first = self._node(None, then, self._add(part.part, first))
        return self._add_in_order([part.part] * part.least, first)

    def _add_in_order(self, parts: list[_Part], then: int) -> int:
        for part in reversed(parts):
            then = self._add(part, then)
        return then

    def _reach(self, position: _Position, coming: str) -> frozenset[int]:
        """The nodes that can be reached without taking a character. A match may begin anywhere."""
        reached, pending = set(), [*position.nodes, *self._starts]
        while pending:
            if (node := pending.pop()) not in reached:
                reached.add(node)
                test, following = self._nodes[node]
                if not test or (test.is_anchor and _holds(test.pattern, position.last, coming)):
                    pending += following
        return frozenset(reached)

    def _found_before(self, position: _Position, coming: str) -> frozenset[int]:
        return position.found | self._reached(position, coming) & self._ends

    def _after(self, position: _Position, character: str) -> _Position:
        like = "a" if _WORD_LETTER.match(character) else "\n" if character == "\n" else " "
        passed = {self._tests[index] for index in self._tests_passed_by(character)}
        reached = (self._nodes[node] for node in self._reached(position, like))
        nodes = frozenset(
            following[0]
            for test, following in reached
            if test and not test.is_anchor and test.pattern in passed
        )
        return _Position(nodes, like, self.found_before(position, like))


@lru_cache(maxsize=_REMEMBERED)
def _holds(anchor: str, last: str, coming: str) -> bool:
    between = rf"\A.{{{len(last)}}}(?:{anchor}).{{{len(coming)}}}\z"
    return bool(pattern_search((between,))(last + coming))


_automaton = lru_cache(maxsize=16)(_Automaton)


class PatternStream:
    """Which of the patterns, by index, match a text that is still growing."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._automaton = _automaton(patterns)
        self._position = _Position(frozenset(), "", frozenset())

    def add(self, piece: str) -> None:
        after, position = self._automaton.after, self._position
        for character in piece:
            position = after(position, character)
        self._position = position

    def forget_matches(self) -> None:
        """From here on, only a match that begins later counts."""
        self._position = _Position(frozenset(), self._position.last, frozenset())

    def matching_now(self) -> frozenset[int]:
        """Those that match if the text ends here."""
        return self._automaton.found_before(self._position, "")

    def is_under_way(self) -> bool:
        """Whether a match has begun that more text could finish."""
        return bool(self._position.nodes)

    def matching_for_good(self) -> frozenset[int]:
        """Those that match however it goes on."""
        ways = (self._automaton.found_before(self._position, each) for each in _NEIGHBOURS)
        return self.matching_now().intersection(*ways)
