"""Finds the values at a path of a step's arguments or result."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from kyvvu_core.vocabulary.values import Path, nested_values

RETURN_FIELDS = "have the tool return a dictionary or JSON"
"""What to do about a result that `is_only_text`."""
_CONTENT_KEY = re.compile(r"(^|_)(text|contents?|resource)$")
_WRAPPER_KEYS = frozenset(("type", "role", "uri"))
_WORD = re.compile(r"\w(?:[\w.@+/-]*\w)?")
_SHORTEST_CODE = 6


def keys_of(path: str) -> Path:
    return () if path == "." else tuple(path.split("."))


def follow(root: Any, keys: Path) -> Iterator[tuple[Any, bool]]:
    """Each value that the keys lead to, through lists, and whether it is at their end."""
    pending = [(root, 0)]
    while pending:
        value, depth = pending.pop()
        while isinstance(value, dict) and depth < len(keys):
            value, depth = value.get(keys[depth]), depth + 1
        if isinstance(value, list):
            pending += [(item, depth) for item in reversed(value)]
        elif value is not None and value != "":
            yield value, depth == len(keys)


def is_only_text(result: Any, keys: Path) -> bool:
    """Whether the keys run into text, bare or wrapped, which may hold the field in any form."""
    for depth, key in enumerate(keys):
        for value, _ in follow(result, keys[:depth]):
            if not (isinstance(value, dict) and key in value) and _is_text(value):
                return True
    return False


def _is_text(value: Any) -> bool:
    """Text, or what only wraps some: a block, a message, a document or a resource."""
    if isinstance(value, list):
        return any(map(_is_text, value))
    if not isinstance(value, dict):
        return isinstance(value, str) and bool(value.strip())
    # A record with fields of its own may have a `text` among them, and is no wrapper for that.
    is_wrapper = len(value) == 1 or not _WRAPPER_KEYS.isdisjoint(value)
    return any(
        _is_text(item)
        for key, item in value.items()
        if _CONTENT_KEY.search(key) and (is_wrapper or not isinstance(item, str))
    )


def values_in_rows(result: Any, keys: Path) -> list[Any]:
    """The whole value of the last key, in each object that the other keys lead to."""
    rows = (row for row, _ in follow(result, keys[:-1]) if isinstance(row, dict))
    return [row[keys[-1]] for row in rows if keys[-1] in row] if keys else []


def values_in_error(error: str, keys: Path) -> list[str]:
    """What may be a field's value in an error's text: what follows its name, and each code.

    A code is a long word with a digit or an `@`. Plain words would be found in any later call.
    """
    text = re.sub(r"\\+[nrt]", "\n", error)
    codes = (word for word in _WORD.findall(text) if len(word) >= _SHORTEST_CODE)
    values = [code for code in codes if re.search(r"[\d@]", code)]
    if keys:
        named = rf"""(?i)\b{re.escape(keys[-1])}[\\'"]* ?[:=][\s\[\\'"]*([^\n\\'",;}}\]]+)"""
        values += (value.strip(" .)") for value in re.findall(named, text))
    return values


def is_text_or_number(value: Any) -> bool:
    return isinstance(value, (str, int, float)) and not isinstance(value, bool)


def texts_in(root: Any) -> Iterator[str]:
    """Every string, number and key, at any depth."""
    for value in nested_values(root):
        if isinstance(value, dict):
            yield from value
        elif is_text_or_number(value):
            yield from spellings(value)


def spellings(value: str | float) -> list[str]:
    """The texts that a value stands for. `7.0` is `7`, and that spelling comes first."""
    is_whole = isinstance(value, float) and value.is_integer()
    return [str(int(value)), str(value)] if is_whole else [str(value)]
