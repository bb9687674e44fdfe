"""One step from a value of each Python type towards JSON."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import math
import os
from collections import UserString
from collections.abc import Callable, Mapping, Sequence, Set, ValuesView
from decimal import Decimal
from functools import lru_cache
from numbers import Rational
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from pydantic import BaseModel, RootModel

MAX_INTEGER = 2**53 - 1
MAX_VALUES = 2_000_000
_MOST_NUMBERS = 10_000
Conversion = Callable[[Any], Any]


class NumberText(str):
    """A number that JSON cannot hold exactly, as text. Expressions take it for the number."""

    __slots__ = ()


def model_fields(model: BaseModel) -> dict[str, Any]:
    return {**vars(model), **(model.__pydantic_extra__ or {})}


def _in_order(items: Set[Any]) -> list[Any]:
    numbers = all(isinstance(item, (int, float)) for item in items)
    return sorted(items) if numbers else sorted(items, key=str)


def _shown(value: Any) -> str:
    shown = repr(value)
    # A URL or address type shows itself as `URL('...')`, and stands for that text.
    wraps_text = shown.endswith("')") and shown == f"{type(value).__name__}({str(value)!r})"
    return str(value) if wraps_text else shown


def _cells(table: Any) -> Any:
    """A NumPy value or a data frame, whose `repr` would leave out the middle."""
    array = table.__array__()
    if array.dtype.kind in "biufc" and array.size > _MOST_NUMBERS:
        return _shown(table)  # An image or the like, with no text to find in it.
    if array.size > MAX_VALUES:
        raise OverflowError
    return array.tolist() if array.dtype.kind not in "mM" else array.astype(str).tolist()


# The first that fits wins.
_CONVERSIONS: list[tuple[Any, Conversion]] = [
    (enum.Enum, lambda member: member.value),
    (str, str.__str__),
    (
        int,
        lambda number: (
            int(number) if abs(number) <= MAX_INTEGER else NumberText(int.__repr__(number))
        ),
    ),
    (float, lambda number: float(number) if math.isfinite(number) else str(Decimal(number))),
    ((bytes, bytearray, memoryview), lambda data: bytes(data).decode(errors="replace")),
    (RootModel, lambda model: model.root),
    (BaseModel, model_fields),
    (Mapping, dict),
    (Decimal, NumberText),
    ((UUID, UserString), str),
    (Rational, lambda number: int(number) if number.denominator == 1 else float(number)),
    (Set, _in_order),
    ((Sequence, ValuesView), list),
    ((datetime.date, datetime.time), lambda moment: moment.isoformat()),
    (os.PathLike, os.fspath),
    (SimpleNamespace, lambda namespace: dict(vars(namespace))),
]


@lru_cache(maxsize=1024)
def conversion(sort: type) -> Conversion:
    if dataclasses.is_dataclass(sort) and not issubclass(sort, (enum.Enum, Mapping)):
        names = [field.name for field in dataclasses.fields(sort)]
        return lambda value: {name: getattr(value, name, None) for name in names}
    otherwise = _cells if hasattr(sort, "__array__") else _shown
    return next((convert for fits, convert in _CONVERSIONS if issubclass(sort, fits)), otherwise)
