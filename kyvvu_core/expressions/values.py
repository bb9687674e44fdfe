"""Captured values as CEL takes them, and CEL's values as they can be stored."""

from __future__ import annotations

import math
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import orjson

from kyvvu_core.vocabulary.conversions import MAX_INTEGER, NumberText


class Failure(Exception):
    """An expression could not be evaluated. The text says why, and holds no value of a step."""


class Incomplete(Failure):
    """It failed for a limit or for lost memory, and not for what the data is like."""


def for_cel(value: Any, limit: int) -> Any:
    """A copy in which numbers are doubles, so that `5` and `5.0` behave alike.

    Text with a NUL is refused, since CEL would see only what comes before it.
    """
    left = limit

    def converted(value: Any) -> Any:
        nonlocal left
        sort = type(value)
        if sort is str:
            if "\0" in value:
                raise Failure("it reads text that holds a NUL character")
            return value
        if sort is int:
            return float(value) if -MAX_INTEGER <= value <= MAX_INTEGER else value
        if sort is NumberText:
            return _number(value)
        if sort is not dict and sort is not list:
            return value
        if (left := left - len(value)) < 0:
            raise Failure(f"it reads more than the limit of {limit:,} values")
        if sort is list:
            return [converted(item) for item in value]
        return {converted(key): converted(item) for key, item in value.items()}

    return converted(value)


def _number(text: str) -> Any:
    """A large integer stays exact. What CEL has no number for stays text."""
    number = Decimal(text)
    if not number.is_finite() or not -(2**63) <= number < 2**64:
        return str(text)
    return int(number) if abs(number) > MAX_INTEGER and number == int(number) else float(number)


def storable(value: Any) -> Any:
    """A value of CEL's as JSON. A time becomes the text that `timestamp` or `duration` reads."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, list):
        return [storable(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: storable(item) for key, item in value.items()}
    if isinstance(value, (str, int, type(None))) or (type(value) is float and math.isfinite(value)):
        return value
    raise Failure("it gives a value that is neither JSON, a timestamp nor a duration")


def key_text(key: Any) -> str:
    """One spelling of a key: text, a number, or a list of them. `7.0` is `7`, and not `"7"`."""
    if type(key) is str:
        return f"'{key}"
    parts = key if type(key) is list else [key]
    if not all(type(part) in (str, int, float) for part in parts):
        raise Failure("a key must be text, a number, or a list of them")
    is_whole = [type(part) is float and part.is_integer() and abs(part) < 2**63 for part in parts]
    exact = [int(part) if whole else part for part, whole in zip(parts, is_whole, strict=True)]
    return orjson.dumps(exact if type(key) is list else exact[0]).decode()
