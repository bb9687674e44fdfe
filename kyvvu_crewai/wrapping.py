"""Runs a handler of ours around one of CrewAI's functions, whether that is plain or async.

A handler is written once, as a coroutine. Around a plain function nothing in it suspends, so
`run_now` finishes it without an event loop.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from kyvvu_core import in_thread
from kyvvu_crewai import hooks
from kyvvu_crewai.compatibility import lacking

Function = Callable[..., Any]
Handler = Callable[["Invocation"], Coroutine[Any, Any, Any]]


@dataclass
class Invocation:
    """One call of a wrapped function, which a handler may change before it proceeds."""

    method: str
    function: Function
    args: list[Any]
    kwargs: dict[str, Any]
    is_async: bool = False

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

    async def proceed(self) -> Any:
        result = self.function(*self.args, **self.kwargs)
        return await result if self.is_async else result


async def off_loop(is_async: bool, work: Function, *arguments: Any) -> Any:
    """Do work that may wait. For an async caller it runs on a thread, so that the loop goes on."""
    return await in_thread(functools.partial(work, *arguments)) if is_async else work(*arguments)


def run_now(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value
    raise RuntimeError("A handler waited for the event loop in a plain function")


def wrap(owner: Any, names: str, handler: Handler, unless: Function = bool) -> None:
    """Wrap these methods of a class, or functions of a module. `unless` lets a call pass by."""
    for name in names.split():
        if not (function := getattr(owner, name, None)):
            raise lacking(f"{owner.__name__}.{name}")
        if not has_handler(function, handler):
            setattr(owner, name, wrapped(name, function, handler, unless))


def has_handler(function: Function, handler: Handler) -> bool:
    return handler in getattr(function, "kyvvu_handlers", ())


def wrapped(name: str, function: Function, handler: Handler, unless: Function = bool) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not hooks.users or unless():
            return function(*args, **kwargs)
        return run_now(handler(Invocation(name, function, list(args), kwargs)))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if not hooks.users or unless():
            return await function(*args, **kwargs)
        return await handler(Invocation(name, function, list(args), kwargs, is_async=True))

    is_async = inspect.iscoroutinefunction(function)
    wrapper: Any = functools.wraps(function)(call_async if is_async else call)
    wrapper.kyvvu_handlers = (*getattr(function, "kyvvu_handlers", ()), handler)
    return wrapper  # type: ignore[no-any-return]
