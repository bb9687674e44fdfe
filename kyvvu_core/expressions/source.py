"""What can be read from an expression's text alone: its names, paths and constants."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from kyvvu_core.vocabulary.values import Path

_TOKEN = re.compile(
    r"""(?P<skipped>\s+|//[^\n]*)
    |(?P<text>[rR](?:"{3}.*?"{3}|'{3}.*?'{3}|"[^"\n]*"|'[^'\n]*')
        |"{3}(?:\\.|.)*?"{3}|'{3}(?:\\.|.)*?'{3}|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')
    |(?P<number>-?0[xX][0-9a-fA-F]+[uU]?|-?\d*\.?\d+(?:[eE][+-]?\d+)?[uU]?)
    |(?P<name>[A-Za-z_]\w*|`[^`]*`)
    |(?P<mark>\.\?|[=!<>]=|&&|\|\||.)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_PLAIN_TEXT = re.compile(r""""[^"\\]*"|'[^'\\]*'""")
_BEFORE_AN_OPERAND = ("", "(", "[", ",", "?", ":", "&&", "||")
_AFTER_AN_OPERAND = ("", ")", "]", "}", ",", "?", ":", "&&", "||")
INPUT_SEARCHES = ("finds", "files")


class Token(NamedTuple):
    sort: str
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def literal_type(self) -> type | None:
        if self.text in ("true", "false"):
            return bool
        return {"text": str, "number": float}.get(self.sort)


_NOTHING = Token("mark", "", 0)


class Use(NamedTuple):
    """A name that stands by itself, with the keys that are read from it: `input.order.id`."""

    path: Path
    first: int
    last: int
    """The indexes of its tokens."""


class Comparison(NamedTuple):
    """A path that is compared with constants of one type: `input.force == true`."""

    use: Use
    operator: str
    constants: list[Token]


class Source:
    def __init__(self, text: str) -> None:
        self.text = text
        found = (each for each in _TOKEN.finditer(text) if each.lastgroup != "skipped")
        self.tokens = [Token(str(each.lastgroup), each[0], each.start()) for each in found]

    def at(self, index: int) -> Token:
        return self.tokens[index] if 0 <= index < len(self.tokens) else _NOTHING

    @cached_property
    def uses(self) -> list[Use]:
        return [
            self._use_from(index)
            for index, token in enumerate(self.tokens)
            if token.sort == "name" and self.at(index - 1).text not in (".", ".?")
        ]

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(use.path[0] for use in self.uses)

    def _use_from(self, first: int) -> Use:
        path, last = [self.tokens[first].text], first
        while True:
            mark, key, after = self.at(last + 1).text, self.at(last + 2), self.at(last + 3).text
            if mark in (".", ".?") and key.sort == "name" and after != "(":  # Not a method.
                path.append(key.text.strip("`"))
                last += 2
            elif mark == "[" and after == "]" and _PLAIN_TEXT.fullmatch(key.text):
                if path == ["in"]:
                    break  # The brackets are a list.
                path.append(key.text[1:-1])
                last += 3
            else:
                break
        return Use(tuple(path), first, last)

    def path_text(self, use: Use) -> str:
        """As it was written, with `.` for `.?`."""
        return "".join(
            "." if each.text == ".?" else each.text
            for each in self.tokens[use.first : use.last + 1]
        )

    def repeated_calls(self, functions: Collection[str]) -> list[list[Use]]:
        """Calls that are written more than once, with no argument or one from `input`."""
        by_text: dict[str, list[Use]] = {}
        for use, following in zip(self.uses, [*self.uses[1:], None], strict=True):
            if use.path[0] in functions and self.at(use.first + 1).text == "(":
                last = use.first + 2
                if following and following.first == last and following.path[0] == "input":
                    last = following.last + 1
                if self.at(last).text == ")":
                    text = "".join(token.text for token in self.tokens[use.first : last + 1])
                    by_text.setdefault(text, []).append(use._replace(last=last))
        return [calls for calls in by_text.values() if len(calls) > 1]

    def calls_of(self, functions: Collection[str]) -> Iterator[Use]:
        for use in self.uses:
            if use.path[0] in functions and self.at(use.first + 1).text == "(":
                yield use

    @cached_property
    def input_searches(self) -> list[Use]:
        """Each `finds(input,` and `files(input,`, which need no copy of the input."""
        calls = (use._replace(last=use.first + 3) for use in self.calls_of(INPUT_SEARCHES))
        return [
            c for c in calls if (self.at(c.last - 1).text, self.at(c.last).text) == ("input", ",")
        ]

    def last_text_argument(self, use: Use) -> Token | None:
        """The last of a call's several arguments, if it is written out as text."""
        end = self._after_call(use).first
        is_text = self.at(end - 1).sort == "text" and self.at(end - 2).text == ","
        return self.at(end - 1) if is_text else None

    def call_text(self, use: Use) -> str:
        """A call that begins at `use`, with the keys that are read from its result."""
        return self.text[self.tokens[use.first].start : self.tokens[self._after_call(use).last].end]

    def keys_after_call(self, use: Use) -> Path:
        return self._after_call(use).path[1:]

    def _after_call(self, use: Use) -> Use:
        """From the closing bracket on."""
        depth, last = 0, use.last
        for last in range(use.last + 1, len(self.tokens)):
            depth += {"(": 1, ")": -1}.get(self.tokens[last].text, 0)
            if not depth and self.tokens[last].text == ")":
                break
        return self._use_from(last)

    def patterns(self) -> Iterator[Token]:
        """The regular expressions that are written out, as the last argument of `matches`."""
        for index, token in enumerate(self.tokens):
            if token.text == "matches" and self.at(index + 1).text == "(":
                inside = self.tokens[index + 2 :]
                end = next((at for at, each in enumerate(inside) if each.text in ("(", ")")), 0)
                is_alone = end == 1 or (end > 1 and inside[end - 2].text == ",")
                if is_alone and inside[end].text == ")" and inside[end - 1].sort == "text":
                    yield inside[end - 1]

    def constant_calls(self) -> Iterator[tuple[str, Token]]:
        """Each function whose one argument is written out as text: `duration("1h")`."""
        for index, token in enumerate(self.tokens):
            if token.sort == "text" and self.at(index - 1).text + self.at(index + 1).text == "()":
                yield self.at(index - 2).text, token

    def comparisons(self) -> Iterator[Comparison]:
        for use in self.uses:
            before, after = self.at(use.first - 1).text, self.at(use.last + 1).text
            if before in _BEFORE_AN_OPERAND and after in ("==", "!=", "<", "<=", ">", ">=", "in"):
                operator, (constants, end) = (
                    after,
                    self._constants_from(use.last + 2, after == "in"),
                )
                is_whole = self.at(end).text in _AFTER_AN_OPERAND
            elif before in ("==", "!=") and after in _AFTER_AN_OPERAND:
                operator, constants = before, [self.at(use.first - 2)]
                is_whole = self.at(use.first - 3).text in _BEFORE_AN_OPERAND
            else:
                continue
            types = {each.literal_type for each in constants}
            if is_whole and len(types) == 1 and None not in types:
                yield Comparison(use, operator, constants)

    def _constants_from(self, index: int, is_list: bool) -> tuple[list[Token], int]:
        if not is_list:
            return [self.at(index)], index + 1
        end = index + 1
        while self.at(index).text == "[" and self.at(end).text not in ("]", ""):
            end += 1
        return [each for each in self.tokens[index + 1 : end] if each.text != ","], end + 1

    def rewritten(self, changes: dict[Use, Callable[[str], str]]) -> str:
        """The text with each of these uses replaced by what its function makes of it."""
        pieces, done = [], 0
        for use in sorted(changes, key=lambda each: each.first):
            start, end = self.tokens[use.first].start, self.tokens[use.last].end
            pieces += [self.text[done:start], changes[use](self.text[start:end])]
            done = end
        return "".join([*pieces, self.text[done:]])


def on_one_line(tokens: list[Token]) -> str:
    """These tokens as they were written, with no comment or line break between them."""
    pieces, end = [], 0
    for token in tokens:
        pieces.append(" " * (0 < end < token.start) + token.text)
        end = token.end
    return "".join(pieces)


def wanted_keys(sources: list[Source], name: str) -> Any:
    """The keys of `name` that these expressions read, or None if they may read any."""
    paths = [
        use.path
        for source in sources
        for use in source.uses
        if use.path[0] == name and all(use.first != each.last - 1 for each in source.input_searches)
    ]
    return None if (name,) in paths else frozenset(path[1] for path in paths)
