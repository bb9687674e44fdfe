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
from typing import Any, Literal

from crewai.hooks.dispatch import (
    InterceptionPoint,
    get_global_hook_list,
    get_scoped_hooks,
    scoped_hooks,
)

from kyvvu_crewai.compatibility import lacking
from kyvvu_crewai.errors import as_stop

Function = Callable[..., Any]
Around = Callable[["Invocation"], Iterator[None]]
"""A generator that yields once, where the wrapped function runs."""

_global_hooks: list[tuple[InterceptionPoint, Function, bool]] = []
_last_hooks: dict[InterceptionPoint, Function] = {}
_declared: list[Callable[[], None]] = []
_users: set[int] = set()
_lock = threading.Lock()


@dataclass
class Invocation:
    """One call of a wrapped function, which an `Around` may change before it is made."""

    method: str
    function: Function
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any = None

    @property
    def subject(self) -> Any:
        return self.argument(0, "self")

    def argument(self, index: int, name: str) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name)

    def replace(self, index: int, name: str, value: Any) -> None:
        if index < len(self.args):
            self.args[index] = value
        else:
            self.kwargs[name] = value

    def make(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def hook(point: InterceptionPoint, place: Literal["first", "last"]) -> Callable[[Function], None]:
    """Declare a hook. One that is `last` sees what all other hooks have rewritten."""

    def declare(function: Function) -> None:
        @functools.wraps(function)
        def failing_closed(context: Any) -> Any:
            try:
                return function(context) if _users else None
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


class _OursLast(list[Function]):
    def append(self, hook: Function) -> None:
        self.insert(-1, hook)


def hooks_last() -> AbstractContextManager[object]:
    """Scoped hooks run after the global ones, and reach agents that copied those long ago."""
    scope = {point: get_scoped_hooks(point) for point in InterceptionPoint}
    for point, ours in _last_hooks.items():
        scope[point] = _OursLast([*(each for each in scope[point] if each is not ours), ours])
    return scoped_hooks(scope)


def around(
    owner: Any, *methods: str, unless: Callable[[], object] = bool
) -> Callable[[Around], Around]:
    """Declare what runs around these methods of a class, or functions of a module."""

    def declare(manager: Around) -> Around:
        _declared.append(lambda: wrap(owner, methods, manager, unless))
        return manager

    return declare


def wrap(
    owner: Any, names: tuple[str, ...], manager: Around, unless: Callable[[], object] = bool
) -> None:
    """Wrappers stay once set, since another library may have wrapped them in turn."""
    for name in names:
        if not (function := getattr(owner, name, None)):
            raise lacking(f"{owner.__name__}.{name}")
        if getattr(function, "kyvvu_around", None) is not manager:
            setattr(owner, name, wrapped(name, function, manager, unless))


def wrapped(
    name: str, function: Function, manager: Around, unless: Callable[[], object] = bool
) -> Function:
    managing = contextmanager(manager)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not _users or unless():
            return function(*args, **kwargs)
        with managing(made := Invocation(name, function, list(args), kwargs)):
            made.result = made.make()
        return made.result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if not _users or unless():
            return await function(*args, **kwargs)
        with managing(made := Invocation(name, function, list(args), kwargs)):
            made.result = await made.make()
        return made.result

    is_async = inspect.iscoroutinefunction(function)
    wrapper = functools.wraps(function)(call_async if is_async else call)
    wrapper.kyvvu_around = manager  # type: ignore[attr-defined]
    return wrapper


def wrap_declared() -> None:
    with _lock:
        for wrap_one in _declared:
            wrap_one()


def attach(user: object) -> None:
    """Keep the hooks registered for a listener or a kickoff, also if someone has cleared them."""
    with _lock:
        _users.add(id(user))
        for point, function, is_first in _global_hooks:
            hooks = get_global_hook_list(point)
            if function not in hooks:
                hooks.insert(0 if is_first else len(hooks), function)


def detach(user: object) -> None:
    with _lock:
        _users.discard(id(user))
        if not _users:
            for point, function, _ in _global_hooks:
                if function in (hooks := get_global_hook_list(point)):
                    hooks.remove(function)
