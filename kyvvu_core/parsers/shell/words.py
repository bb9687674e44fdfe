"""The words of a command as text, with marks for the parts that only running it would tell."""

from __future__ import annotations

import re

# Unicode keeps these three for a program's own use.
UNKNOWN = "\ufdd0"
"""Any text at all, such as a variable that the command does not set."""
SOME_NAME = "\ufdd1"
"""The name of some file in a known folder, such as one that `find` prints."""
BREAK = "\ufdd2"
"""Where the shell splits a value into several words."""

MAX_WORDS = 1_000
WILDCARD = re.compile(f"[*?[{SOME_NAME}]")
_BRACES = re.compile(r"\{([^{}]*)\}")
_ESCAPE = re.compile(r"\\\n|\\(.)")
_ESCAPE_IN_QUOTES = re.compile(r'\\\n|\\([$`"\\])')
_C_ESCAPE = re.compile(r"\\([0-7]{1,3}|x[0-9a-fA-F]{1,2}|.)")
_C_LETTERS = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}


class Unreadable(Exception):
    """The command cannot be followed any further. The text says why, and quotes none of it."""


def shown(word: str) -> str:
    return word.replace(UNKNOWN, "<unknown>").replace(SOME_NAME, "*")


def unescaped(text: str, in_quotes: bool = False) -> str:
    if "\\" not in text:
        return text
    return (_ESCAPE_IN_QUOTES if in_quotes else _ESCAPE).sub(r"\1", text)


def with_c_escapes(text: str) -> str:
    r"""What `$'...'` and `printf` make of `\n`, `\x41` and the like."""

    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        if code[0] in "01234567":
            return chr(int(code, 8)) if int(code, 8) else UNKNOWN
        if len(code) > 1:
            return chr(int(code[1:], 16)) if 0 < int(code[1:], 16) < 128 else UNKNOWN
        return _C_LETTERS.get(code, UNKNOWN)

    return _C_ESCAPE.sub(character, text)


def split(value: str) -> list[str]:
    return [word for word in value.split(BREAK) if word] if BREAK in value else [value]


def brace_expanded(word: str) -> list[str]:
    """`a{b,c}` is `ab` and `ac`. A range such as `{1..9}` is some name."""
    done: list[str] = []
    pending = [word]
    for _ in range(MAX_WORDS):
        if not pending:
            return done
        word = pending.pop()
        found = next((m for m in _BRACES.finditer(word) if "," in m[1] or ".." in m[1]), None)
        if found is None:
            done.append(word)
            continue
        choices = found[1].split(",") if "," in found[1] else [SOME_NAME]
        if len(choices) * len(word) > 100 * MAX_WORDS:
            break
        pending += [word[: found.start()] + each + word[found.end() :] for each in choices[::-1]]
    raise Unreadable("its braces make too many words")
