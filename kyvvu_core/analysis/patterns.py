"""Texts that a pattern probably matches. The real test has the last word on each."""

from __future__ import annotations

import re
import sys
import warnings
from functools import lru_cache
from importlib import import_module
from typing import Any

_parser = import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

_MOST_SAMPLES = 400
_CHARACTERS = "a0 Z_-./\t9z@:!\n"
_NAMED_CLASSES = {"digit": "0-9", "xdigit": "0-9a-f", "space": " ", "blank": " ", "upper": "A-Z"}
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
# RE2's own spellings, as something that Python's parser reads.
_RESPELLINGS: list[tuple[str, Any]] = [
    (r"\\\\", r"\\x5c"),
    (r"\\Q(.*?)(?:\\E|$)", lambda found: re.escape(found[1])),
    (r"\\x\{(\w+)\}", lambda found: f"\\U{int(found[1], 16):08x}"),
    (r"\\z", ""),
    (r"\\[pP](?:\{[^}]*\}|\w)", r"\\w"),
    (r"\[:(\w+):\]", lambda found: _NAMED_CLASSES.get(found[1], "a-z")),
    (r"(?<!\\)\(\?[imsU-]+\)", ""),
    (r"(?<!\\)\(\?(?:[imsU-]+:|P?<\w+>)", "(?:"),
]


@lru_cache(maxsize=1024)
def samples(pattern: str) -> list[str]:
    """The plainest match first, then others that differ from it in one choice."""
    try:
        for spelling, python in _RESPELLINGS:
            pattern = re.sub(spelling, python, pattern)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _sequence(_parser.parse(pattern))
    except (re.error, ValueError, RecursionError):
        return []


def _sequence(nodes: Any) -> list[str]:
    parts = [_node(str(name), argument) or [""] for name, argument in nodes]
    plain = [part[0] for part in parts]
    texts = ["".join(plain)]
    for index, part in enumerate(parts):
        if len(part) > 1 and len(texts) < _MOST_SAMPLES:
            before, after = "".join(plain[:index]), "".join(plain[index + 1 :])
            texts += [before + other + after for other in part[1:]]
    return list(dict.fromkeys(texts))[:_MOST_SAMPLES]


def _node(name: str, argument: Any) -> list[str]:
    if name == "LITERAL":
        return [chr(argument)]
    if name in ("ANY", "NOT_LITERAL"):
        return [each for each in _CHARACTERS if ord(each) != argument]
    if name == "IN":
        return _members([(str(sort), value) for sort, value in argument])
    if name == "SUBPATTERN":
        return _sequence(argument[-1])
    if name == "BRANCH":
        branches = [_sequence(branch) for branch in argument[1]]
        return [texts[0] for texts in branches] + [each for texts in branches for each in texts[1:]]
    if name.endswith("REPEAT"):
        least, most, inner = argument
        plain, *others = _sequence(inner)
        counts = [n for n in (least, least + 1, most) if n <= most and n * len(plain) <= 10_000]
        repeats = [plain * count for count in counts if count <= 1000]
        return repeats + [other + plain * (least - 1) for other in others]
    return [""]


def _members(items: list[tuple[str, Any]]) -> list[str]:
    ranges = [
        (v, v) if sort == "LITERAL" else v for sort, v in items if sort in ("LITERAL", "RANGE")
    ]
    categories = [str(value) for sort, value in items if sort == "CATEGORY"]

    def is_listed(char: str) -> bool:
        return any(low <= ord(char) <= high for low, high in ranges) or any(
            bool(re.match(_CATEGORIES[each.rpartition("_")[2]], char, re.ASCII)) != ("NOT" in each)
            for each in categories
        )

    named = [chr(end) for ends in ranges for end in ends if not 0xD800 <= end <= 0xDFFF]
    wanted = items[0][0] != "NEGATE"
    return [
        char for char in dict.fromkeys([*named, *_CHARACTERS, "é"]) if is_listed(char) == wanted
    ]
