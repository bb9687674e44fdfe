"""Context variables that hold for one block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

ValueT = TypeVar("ValueT")


@contextmanager
def setting(variable: ContextVar[ValueT], value: ValueT) -> Iterator[None]:
    """Unlike a token's `reset`, this may be left in another context, as a stream's block is."""
    outer = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(outer)
