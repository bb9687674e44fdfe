"""Registers our functions at CrewAI's hooks. All listeners share one set."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

from crewai.hooks.dispatch import (
    InterceptionPoint,
    get_global_hook_list,
    get_scoped_hooks,
    scoped_hooks,
)

from kyvvu_crewai.errors import as_stop

Hook = Callable[[Any], Any]

users: set[int] = set()
"""The ids of the open listeners and running kickoffs. With none, hooks and patches do nothing."""
_global_hooks: list[tuple[InterceptionPoint, Hook, bool]] = []
_last_hooks: dict[InterceptionPoint, Hook] = {}
_lock = threading.Lock()


def hook(point: InterceptionPoint, place: Literal["first", "last"]) -> Callable[[Hook], None]:
    """Declare a hook. One that is `last` sees what all other hooks have rewritten."""

    def declare(function: Hook) -> None:
        @functools.wraps(function)
        def failing_closed(context: Any) -> Any:
            try:
                return function(context) if users else None
            except Exception as error:
                raise as_stop(error)  # noqa: B904 (as_stop sets the cause)

        def unless_scoped(context: Any) -> Any:
            return None if failing_closed in get_scoped_hooks(point) else failing_closed(context)

        if place == "first":
            _global_hooks.append((point, failing_closed, True))
        else:
            _global_hooks.append((point, unless_scoped, False))
            _last_hooks[point] = failing_closed

    return declare


def has_other_hooks(point: InterceptionPoint) -> bool:
    found = [*get_global_hook_list(point), *get_scoped_hooks(point)]
    return any(not getattr(each, "__module__", "").startswith("kyvvu_crewai.") for each in found)


class _OursLast(list[Hook]):
    def append(self, hook: Hook) -> None:
        self.insert(-1, hook)


def ours_last() -> AbstractContextManager[object]:
    """Scoped hooks run after the global ones, and reach agents that copied those long ago."""
    scope = {point: get_scoped_hooks(point) for point in InterceptionPoint}
    for point, ours in _last_hooks.items():
        scope[point] = _OursLast([*(each for each in scope[point] if each is not ours), ours])
    return scoped_hooks(scope)


def attach(user: object) -> None:
    """Keep the hooks registered for a listener or a kickoff, also if someone has cleared them."""
    with _lock:
        users.add(id(user))
        for point, function, is_first in _global_hooks:
            hooks = get_global_hook_list(point)
            if function not in hooks:
                hooks.insert(0 if is_first else len(hooks), function)


def detach(user: object) -> None:
    with _lock:
        users.discard(id(user))
        if not users:
            for point, function, _ in _global_hooks:
                if function in (hooks := get_global_hook_list(point)):
                    hooks.remove(function)
