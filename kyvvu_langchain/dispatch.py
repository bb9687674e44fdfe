"""One callback for both of LangChain's paths, which never waits on an event loop.

A callback is written as a generator. What comes before its `yield` is quick, and runs on the
stack of the run that fired it. What comes after may wait for a store or a person: under an async
call it goes to a worker thread, and is awaited before any other handler hears of the event.
"""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import Context, copy_context
from functools import wraps
from itertools import islice
from typing import Any

from kyvvu_core import KyvvuError, in_thread
from kyvvu_langchain.frames import drop_unsent_events

Undo = Callable[[BaseException], None]
Work = Iterator[Undo | None]
"""It yields how to end its run: LangChain says no more of it if this raises or is cancelled."""

_AWAITER = "_ahandle_event_for_handler"
_UNSET: Any = object()
_collecting_in: int | None = None


class callback:
    """Makes such a generator a method: a coroutine where LangChain awaits it, or else plain."""

    may_be_collected = False

    def __init__(self, method: Callable[..., Work]) -> None:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> None:
            if _collecting_in and self.may_be_collected:
                outside_collector(_finish, method(*args, **kwargs))
            else:
                _finish(method(*args, **kwargs))

        @wraps(method)
        async def call_async(*args: Any, **kwargs: Any) -> None:
            work = method(*args, **kwargs)
            try:
                quick: list[Undo | None] = []
                _finish(map(quick.append, islice(work, 1)))
                for undo in quick:
                    await _finish_in_thread(work, undo)
            except BaseException:
                drop_unsent_events()
                raise

        self.call, self.call_async = call, call_async

    def __get__(self, handler: object, owner: type | None = None) -> Any:
        # Only this caller awaits a callback. Any other would drop a coroutine's exception.
        # If LangChain renames it, callbacks still block, but they hold up the loop meanwhile.
        is_awaited = asyncio._get_running_loop() and sys._getframe(1).f_code.co_name == _AWAITER
        return (self.call_async if is_awaited else self.call).__get__(handler, owner)


class end_callback(callback):
    """A callback that may also be fired by the garbage collector, for a stream that was dropped."""

    may_be_collected = True


def outside_collector(function: Callable[..., object], *arguments: Any) -> None:
    """The collector may have interrupted this thread while it held a task's lock."""
    if _collecting_in == threading.get_ident():
        threading.Thread(target=function, args=arguments).start()
    else:
        function(*arguments)


def _finish(work: Work, undo: Undo | None = None) -> None:
    try:
        for yielded in work:
            undo = yielded
    except BaseException as error:
        if undo:
            undo(error)
        if isinstance(error, NotImplementedError):
            # LangChain takes this one error for a missing callback, and runs the action.
            raise KyvvuError("A rule, a plugin or the store raised NotImplementedError") from error
        raise


async def _finish_in_thread(work: Work, undo: Undo | None) -> None:
    def finish() -> Context:
        _finish(work, undo)
        return copy_context()

    # What it set is for the action to find, such as the call that a `@kv.step` takes for its own.
    for variable, value in (await in_thread(finish, undo)).items():
        if variable.get(_UNSET) is not value:
            variable.set(value)


def note_collection(phase: str, info: object) -> None:
    global _collecting_in
    _collecting_in = threading.get_ident() if phase == "start" else None
