"""Where Kyvvu is attached to CrewAI: at its hooks, and around the methods that have none.

All listeners share one set. It acts only while a listener is open or a kickoff is running.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from crewai.hooks.dispatch import (
    InterceptionPoint,
    get_global_hook_list,
    get_scoped_hooks,
    scoped_hooks,
)

from kyvvu_crewai.compatibility import lacking
from kyvvu_crewai.errors import as_stop

Hook = Callable[[Any], Any]
Around = Callable[["Invocation"], AbstractContextManager[None]]
AroundT = TypeVar("AroundT", bound=Around)

_global_hooks: list[tuple[InterceptionPoint, Hook, bool]] = []
_last_hooks: dict[InterceptionPoint, Hook] = {}
_wrapped: list[tuple[type, str, Around, Callable[[], object]]] = []
_users: set[int] = set()
_lock = threading.Lock()


@dataclass
class Invocation:
    """One call of a wrapped method. Its arguments and result may be replaced."""

    subject: Any
    method: str
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any = None
    owner: type | None = None
    """The class that defines the method."""

    def argument(self, index: int, name: str) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name)

    def replace(self, index: int, name: str, value: Any) -> None:
        if index < len(self.args):
            self.args[index] = value
        else:
            self.kwargs[name] = value


def hook(point: InterceptionPoint, place: Literal["first", "last"]) -> Callable[[Hook], Hook]:
    """Declare a hook. One that is `last` sees what all other hooks have rewritten."""

    def declare(function: Hook) -> Hook:
        @functools.wraps(function)
        def failing_closed(context: Any) -> Any:
            try:
                return function(context) if _users else None
            except Exception as error:
                raise as_stop(error)  # noqa: B904 (as_stop sets the cause)

        def unless_scoped(context: Any) -> Any:
            return None if failing_closed in get_scoped_hooks(point) else failing_closed(context)

        if place == "last":
            _last_hooks[point] = failing_closed
        first = place == "first"
        _global_hooks.append((point, failing_closed if first else unless_scoped, first))
        return function

    return declare


class _OursLast(list[Hook]):
    def append(self, hook: Hook) -> None:
        self.insert(-1, hook)


def hooks_last() -> AbstractContextManager[object]:
    """Scoped hooks run after the global ones, and reach agents that copied those long ago."""
    scope = {point: get_scoped_hooks(point) for point in InterceptionPoint}
    for point, ours in _last_hooks.items():
        scope[point] = _OursLast([*(each for each in scope[point] if each is not ours), ours])
    return scoped_hooks(scope)


def around(
    owner: type, *methods: str, unless: Callable[[], object] = bool
) -> Callable[[AroundT], AroundT]:
    """Declare a context manager that runs around each of these methods."""

    def declare(manager: AroundT) -> AroundT:
        _wrapped.extend((owner, name, manager, unless) for name in methods)
        return manager

    return declare


def wrap(owner: type, name: str, manager: Around, unless: Callable[[], object] = bool) -> None:
    """Wrappers stay once set, since another library may have wrapped them in turn."""
    method = getattr(owner, name, None)
    if method is None:
        raise lacking(f"{owner.__name__}.{name}")
    if getattr(method, "wrapped_by_kyvvu", False):
        return
    owner = definer(owner, name)

    def call(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _users or unless():
            return method(subject, *args, **kwargs)
        made = Invocation(subject, name, list(args), kwargs, owner=owner)
        with manager(made):
            made.result = method(subject, *made.args, **made.kwargs)
        return made.result

    async def call_async(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _users or unless():
            return await method(subject, *args, **kwargs)
        made = Invocation(subject, name, list(args), kwargs, owner=owner)
        with manager(made):
            made.result = await method(subject, *made.args, **made.kwargs)
        return made.result

    wrapper = functools.wraps(method)(call_async if inspect.iscoroutinefunction(method) else call)
    wrapper.wrapped_by_kyvvu = True  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)


def definer(cls: type, name: str) -> type:
    return next(each for each in cls.__mro__ if name in vars(each))


def wrap_declared() -> None:
    with _lock:
        for declared in _wrapped:
            wrap(*declared)


def attach(user: object) -> None:
    """Keep the hooks registered for a listener or a kickoff, also if someone has cleared them."""
    with _lock:
        _users.add(id(user))
        for point, function, first in _global_hooks:
            hooks = get_global_hook_list(point)
            if function not in hooks:
                hooks.insert(0 if first else len(hooks), function)


def detach(user: object) -> None:
    with _lock:
        _users.discard(id(user))
        if not _users:
            for point, function, _ in _global_hooks:
                if function in (hooks := get_global_hook_list(point)):
                    hooks.remove(function)


@contextmanager
def attached() -> Iterator[None]:
    attach(mark := object())
    try:
        yield
    finally:
        detach(mark)
