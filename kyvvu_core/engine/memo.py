"""A bounded cache that is read like a dictionary."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

ValueT = TypeVar("ValueT")


class Memo(dict[Any, ValueT]):
    """It is safe between threads because the answers are pure."""

    def __init__(self, compute: Callable[[Any], ValueT], size: int = 4096) -> None:
        self._compute, self._size = compute, size

    def __missing__(self, key: Any) -> ValueT:
        if len(self) >= self._size:
            self.clear()
        value = self[key] = self._compute(key)
        return value
