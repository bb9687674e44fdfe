"""Finds the values at a path of a step's arguments or result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kyvvu_core.vocabulary.values import Path, nested_values

RETURN_FIELDS = "have the tool return a dictionary or JSON"
"""What to do about a result that `is_only_text`."""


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
    """Whether the keys run into text, or a block of text, which may hold the field in any form."""
    for depth, key in enumerate(keys):
        for value, _ in follow(result, keys[:depth]):
            if isinstance(value, dict) and value.get("type") == "text" and key not in value:
                value = value.get("text")
            if isinstance(value, str) and value.strip():
                return True
    return False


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
