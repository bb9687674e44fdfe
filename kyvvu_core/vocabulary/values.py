"""JSON values: dot paths, merging, and showing them safely."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

JsonObject = dict[str, Any]
Path = tuple[str, ...]


def lookup(value: Any, path: Path) -> Any:
    """Follow `path` through objects. A path that leads nowhere gives None."""
    for key in path:
        if not isinstance(value, dict) or (value := value.get(key)) is None:
            return None
    return value


def deep_merge(base: JsonObject, over: JsonObject) -> JsonObject:
    """Lay `over` on `base`, changing neither. Objects merge at every depth; all else replaces."""
    merged = {**base, **over}
    if len(merged) < len(base) + len(over):
        for key, value in over.items():
            if isinstance(value, dict) and isinstance(under := base.get(key), dict):
                merged[key] = deep_merge(under, value)
    return merged


def nested_values(value: Any) -> Iterator[Any]:
    """`value` and everything inside it, at any depth."""
    pending = [value]
    while pending:
        item = pending.pop()
        yield item
        if isinstance(item, dict):
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)


def place_text(place: Iterable[str | int]) -> str:
    """A place as users write it: `input.items[2]`."""
    text = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
    return text.removeprefix(".")


def shorten(text: str, width: int = 80) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def printable(text: str) -> str:
    """Escape whatever a terminal would obey instead of show."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
