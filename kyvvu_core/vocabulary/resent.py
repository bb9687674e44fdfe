"""A task's memory of its conversation, all of which is sent again on every turn.

A long list is taken in batches. An earlier copy stands for a batch only if the two are the same
right now, so a message that was edited, trimmed or summarised is worked on anew.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import orjson

from kyvvu_core.vocabulary.capture import LONG_LIST, Capture
from kyvvu_core.vocabulary.conversions import conversion, model_fields

ResultT = TypeVar("ResultT")
MAX_REMEMBERED = 32 * 2**20
"""Characters, in all the tasks of a process. The objects take a few times as many bytes."""
_LEAST_SHARE = 2**17
_DEEPEST_CONVERSATION = 3
_VERSIONS_KEPT = 4
_fields, _extra_fields = attrgetter("__dict__"), attrgetter("__pydantic_extra__")
_written = partial(orjson.dumps, option=orjson.OPT_PASSTHROUGH_SUBCLASS)
_recently_used: dict[weakref.ref[Resent], None] = {}


class Batch:
    """The copy of some items of a long list, and what they add to its two counts."""

    written = b""

    def __init__(self, items: list[Any], parents: tuple[int, ...]) -> None:
        walk = Capture()
        self.copy = walk.at_once(items, parents) or [walk.copy(item, parents) for item in items]
        self.values, self.size = walk.values - 1, walk.size
        self._results: dict[object, Any] = {}

    def result_of(self, work: Callable[[list[Any]], ResultT]) -> ResultT:
        """`work(copy)`, which is done once."""
        if work not in self._results:
            self._results[work] = work(self.copy)
        result: ResultT = self._results[work]
        return result

    def is_copy_of(self, items: list[Any]) -> bool:
        try:
            # `==` takes 1 for True and ignores the order of keys. JSON takes NaN for null.
            return self.copy == items and self.written == _written(items)
        except Exception:
            return False


class Resent:
    """What one task remembers. It needs no lock: a race only loses work that can be done again."""

    size = 0
    is_closed = False
    last_search: tuple[str, set[str]] | None = None
    """The user's last text, and the answers that it did not quote."""

    def __init__(self) -> None:
        self.batches: dict[tuple[int, int], list[Batch]] = {}
        """By their depth and start. A task may send several lists, so each place has a few."""

    def keep(self, place: tuple[int, int], batch: Batch) -> None:
        with suppress(orjson.JSONEncodeError):
            batch.written = _written(batch.copy)
            self.batches[place] = [batch, *self.batches.get(place, ())][:_VERSIONS_KEPT]
            self.size += len(batch.written)

    def make_room(self) -> None:
        """Call it after adding. The tasks that have waited longest forget what does not fit."""
        _recently_used.pop(own := weakref.ref(self), None)
        _recently_used[own] = None
        room = MAX_REMEMBERED
        for reference in reversed(list(_recently_used)):
            each = reference()
            size = each.size + len((each.last_search or [""])[0]) if each else 0
            if each and size and size <= room and not each.is_closed:
                room -= max(size, _LEAST_SHARE)
            else:
                _recently_used.pop(reference, None)
                if each:
                    each.forget()

    def forget(self) -> None:
        self.batches, self.last_search, self.size = {}, None, 0

    def close(self) -> None:
        """Its task has ended, and no payload outlives that."""
        self.is_closed = True
        self.forget()


class ResentCapture(Capture):
    """One walk over a value that may hold a conversation."""

    def __init__(self, resent: Resent) -> None:
        self.resent = resent
        self.batches: dict[int, list[Batch]] = {}
        """Those of each long list, by the id of its copy."""
        self._copies: list[list[Any]] = []

    def at_once(self, items: list[Any], parents: tuple[int, ...]) -> list[Any] | None:
        if len(parents) > _DEEPEST_CONVERSATION:
            return super().at_once(items, parents)
        resent, plain, copy, batches = self.resent, _as_plain(items), list[Any](), []
        try:
            for start in range(0, len(items), LONG_LIST):
                place, now = (len(parents), start), plain[start : start + LONG_LIST]
                for batch in resent.batches.get(place, ()):
                    if batch.is_copy_of(now):
                        break
                else:
                    batch = Batch(items[start : start + LONG_LIST], parents)
                    if len(now) == LONG_LIST:
                        resent.keep(place, batch)
                self.values += batch.values
                self.size += batch.size
                self.check_limits(0)
                copy += batch.copy
                batches.append(batch)
        finally:
            resent.make_room()
        self.batches[id(copy)] = batches
        self._copies.append(copy)  # So that no other list gets its id.
        return copy


def _as_plain(items: list[Any]) -> list[Any]:
    """Messages that are pydantic models are compared by their fields."""
    if any(conversion(sort) is not model_fields for sort in set(map(type, items))):
        return items
    return list(map(model_fields if any(map(_extra_fields, items)) else _fields, items))
