"""Python values copied into I-JSON, whole, within stated limits."""

from __future__ import annotations

import math
import re
from collections import UserString
from collections.abc import Mapping, Sequence, Set
from functools import lru_cache
from typing import Any

from kyvvu_core.vocabulary.conversions import MAX_INTEGER, MAX_VALUES, NumberText, conversion
from kyvvu_core.vocabulary.errors import KyvvuValidationError
from kyvvu_core.vocabulary.values import JsonObject, place_text, shorten

MAX_DEPTH = 200
MAX_SIZE = 64 * 2**20
LONG_LIST = 32
_MANY_VALUES = 10_000
CIRCULAR = "<circular reference>"

# The last range is wider than the noncharacters in it, because few ranges scan fastest.
_SUSPECT = re.compile("[\ud800-\udfff\ufdd0-\ufdef\ufffe\uffff\U0001fffe-\U0010ffff]")


class TooLarge(KyvvuValidationError):
    """A value is past the limits of size or nesting."""


def capture(value: Any, walk: Capture | None = None) -> tuple[Any, int]:
    """Any value as I-JSON, and its size: one per character of text, and one per value."""
    if value is None:
        return None, 1
    if type(value) is dict and len(value) < _MANY_VALUES:
        # Most arguments are a few plain texts and numbers, which need no walk.
        size = 1 + len(value)
        for key, item in value.items():
            sort = type(item)
            if type(key) is not str or not key.isascii():
                break
            if sort is str and item.isascii():
                size += len(key) + len(item)
            elif item is None or sort is bool or (sort is int and abs(item) <= MAX_INTEGER):
                size += len(key)
            else:
                break
        else:
            if size <= MAX_SIZE:
                return value.copy(), size
    elif type(value) is str and value.isascii() and len(value) <= MAX_SIZE:
        return value, len(value) + 1
    return (walk or Capture()).run(value)


def captured(value: Any) -> Any:
    """Any value as policies see it: a whole copy, in I-JSON."""
    return capture(value)[0]


def checked_json(value: Any, name: str) -> Any:
    """A copy of `value`, which must be I-JSON already. The error names the place."""
    try:
        return _Check().run(value)[0]
    except _NotJson as error:
        place = place_text([name, *reversed(error.place)])
        raise KyvvuValidationError(f"{place} is not I-JSON: {error}") from None
    except TooLarge as error:
        raise TooLarge(f"{name} is {error}") from None


def checked_object(value: Any, name: str) -> JsonObject:
    if not isinstance(value, dict):
        raise KyvvuValidationError(f"{name} must be a mapping, not {type(value).__name__}")
    checked: JsonObject = checked_json(value, name)
    return checked


class _NotJson(Exception):
    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.place: list[str | int] = []


@lru_cache(maxsize=1024)
def _has_length(sort: type) -> bool:
    return issubclass(sort, (Mapping, Sequence, Set))


def _replacement(match: re.Match[str]) -> str:
    code = ord(match[0])
    return match[0] if code > 0xFFFF and code & 0xFFFE != 0xFFFE else "\ufffd"


class Capture:
    """One walk over a value."""

    size = 0
    values = 1
    circles = 0
    opened = False
    entering: Any = None

    def run(self, value: Any) -> tuple[Any, int]:
        try:
            copied = self.copy(value, ())
        except RecursionError:
            raise TooLarge("nested too deeply for the call stack") from None
        if self.size > MAX_SIZE:
            self.check_limits(0)
        return copied, self.size + self.values

    def check_limits(self, depth: int) -> None:
        if self.size > MAX_SIZE:
            raise TooLarge(f"larger than the limit of {MAX_SIZE:,} characters")
        if self.values > MAX_VALUES:
            raise TooLarge(f"larger than the limit of {MAX_VALUES:,} values")
        if depth >= MAX_DEPTH:
            raise TooLarge(f"nested deeper than the limit of {MAX_DEPTH} levels")

    def copy(self, value: Any, parents: tuple[int, ...]) -> Any:
        kind = type(value)
        if kind is str:
            self.size += len(value)
            return value if value.isascii() else self.clean(value)
        if (
            value is None
            or kind is bool
            or (kind is int and -MAX_INTEGER <= value <= MAX_INTEGER)
            or (kind is float and math.isfinite(value))
        ):
            return value
        if kind is NumberText:
            self.size += len(value)
            return value
        if id(value) in parents:
            return self.circular()
        if self.values > _MANY_VALUES and self.entering is not value:
            return self.copy_once(value, parents)
        self.entering = None
        inside = (*parents, id(value))
        if kind is not dict and kind is not list:
            value = self.convert(value)
            if type(value) is not dict and type(value) is not list:
                return self.copy(value, inside)
        self.values += len(value)
        if self.values > MAX_VALUES or len(parents) >= MAX_DEPTH:
            self.check_limits(len(parents))
        key: Any = 0
        try:
            if type(value) is list:
                if len(value) >= LONG_LIST and (items := self.at_once(value, inside)):
                    return items
                items = value.copy()
                for key, item in enumerate(items):
                    items[key] = self.copy(item, inside)
                return items
            members: JsonObject = {}
            for key, item in value.items():
                if type(key) is not str or not key.isascii():
                    key = self.free_key(key, value, members)
                self.size += len(key)
                if type(item) is str and item.isascii():
                    self.size += len(item)
                    members[key] = item
                else:
                    members[key] = self.copy(item, inside)
            return members
        except _NotJson as error:
            error.place.append(key if isinstance(key, (str, int)) else repr(key))
            raise

    def at_once(self, items: list[Any], parents: tuple[int, ...]) -> list[Any] | None:
        """The copy of a long list, if that needs no walk."""
        if set(map(type, items)) != {str} or not all(map(str.isascii, items)):
            return None
        self.size += sum(map(len, items))
        return items.copy()

    def copy_once(self, value: Any, parents: tuple[int, ...]) -> Any:
        """Parts that are shared can multiply, so in a large value each is walked only once."""
        seen = self.__dict__.setdefault("seen", {})
        if (known := seen.get(id(value))) and len(parents) <= known[0]:
            _, _, copied, values, size = known
            self.values, self.size = self.values + values, self.size + size
            self.check_limits(0)
            return copied
        values, size, circles, self.entering = self.values, self.size, self.circles, value
        copied = self.copy(value, parents)
        if self.values - values > _MANY_VALUES // 100 and self.circles == circles:
            seen[id(value)] = (len(parents), value, copied, self.values - values, self.size - size)
        return copied

    def clean(self, text: str) -> str:
        self.check_limits(0)
        return _SUSPECT.sub(_replacement, text)

    def circular(self) -> str:
        self.circles += 1
        return CIRCULAR

    def free_key(self, key: Any, source: dict[Any, Any], taken: JsonObject) -> str:
        """The key as text. Keys that would collide (`1` and `"1"`) both keep their value."""
        text = str(self.copy(key, ()))
        while text in taken or (text != key and text in source):
            text = f"{text}#{len(taken)}"
        return text

    def attributes(self, value: Any) -> JsonObject:
        """The public attributes of an object whose `repr` says nothing.

        Such objects inside them stay closed, or a client or session would bring the whole heap.
        """
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        public = [name for name in names if not name.startswith("_") and hasattr(value, name)]
        self.opened = True
        try:
            copied: JsonObject = self.copy({name: getattr(value, name) for name in public}, ())
        finally:
            self.opened = False
        return copied

    def convert(self, value: Any) -> Any:
        """One step from a foreign value towards JSON."""
        self.check_limits(0)
        sort: Any = type(value)
        try:
            if _has_length(sort) and len(value) > MAX_VALUES:
                is_text = isinstance(value, (str, bytes, bytearray, memoryview, UserString))
                if not is_text or len(value) > MAX_SIZE:
                    raise TooLarge(f"larger than the limits: it has {len(value):,} items")
            plain = conversion(sort)(value)
            if type(plain) is str and sort.__repr__ is object.__repr__ and not self.opened:
                return self.attributes(value) or plain
            return plain
        except (TooLarge, RecursionError):
            raise
        except (OverflowError, MemoryError):
            raise TooLarge("larger than the limits") from None
        except Exception:
            return f"<unreadable {type(value).__name__}>"


class _Check(Capture):
    """The same walk, refusing what the other one converts."""

    def clean(self, text: str) -> str:
        if super().clean(text) != text:
            raise _NotJson("it holds a lone surrogate or a noncharacter")
        return text

    def circular(self) -> str:
        raise _NotJson("it holds itself")

    def free_key(self, key: Any, source: dict[Any, Any], taken: JsonObject) -> str:
        if not isinstance(key, str):
            raise _NotJson(f"the key {shorten(repr(key))} is not text")
        return self.clean(str.__str__(key))

    def convert(self, value: Any) -> Any:
        if isinstance(value, int) and abs(value) > MAX_INTEGER:
            raise _NotJson("the integer is beyond ±(2^53 - 1); write it as text")
        if isinstance(value, float) and not math.isfinite(value):
            raise _NotJson("the number is not finite")
        if not isinstance(value, (str, int, float, dict, list)):
            raise _NotJson(f"a {type(value).__name__} is not a JSON value")
        return super().convert(value)
