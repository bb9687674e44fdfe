"""Doing work that may wait for a store, without holding up an event loop."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from kyvvu_core.process import greenlets
from kyvvu_core.process.locks import Lock

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

MAX_WAITING = 256
ResultT = TypeVar("ResultT")

must_not_wait = ContextVar("kyvvu_must_not_wait", default=False)
"""While this is true, a store that is busy raises `WouldWait`."""
_this_thread = threading.local()
"""Not a context variable, since a job often runs in a context that was copied before it began."""


class WouldWait(Exception):
    """The store is busy, and nothing was stored. Try again in a thread."""


@contextmanager
def at_once(lock: Lock) -> Iterator[None]:
    """Hold `lock`, or raise `WouldWait` if another thread does."""
    if not lock.acquire(blocking=False):
        raise WouldWait
    try:
        yield
    finally:
        lock.release()


class Job:
    """Work in a thread, which goes on even if the coroutine that awaits it is cancelled."""

    def __init__(self) -> None:
        self._outer = current_job()
        self._is_abandoned = False
        self._callbacks: list[Callable[[], object]] = []

    @property
    def is_abandoned(self) -> bool:
        """Whether nobody waits for it any more, or for the job that it is part of."""
        return self._is_abandoned or bool(self._outer and self._outer.is_abandoned)

    def abandon(self) -> None:
        self._is_abandoned = True
        for callback in self._callbacks:
            callback()

    def when_abandoned(self, callback: Callable[[], object]) -> None:
        """Call `callback` then, or now if it is. It may be called more than once."""
        self._callbacks.append(callback)
        if self._is_abandoned:
            callback()
        elif self._outer:
            self._outer.when_abandoned(callback)

    @contextmanager
    def running(self) -> Iterator[None]:
        outer, _this_thread.job = current_job(), self
        try:
            yield
        finally:
            _this_thread.job = outer


def current_job() -> Job | None:
    return getattr(_this_thread, "job", None)


async def in_thread(
    work: Callable[[], ResultT], undo: Callable[[BaseException], Any] | None = None
) -> ResultT:
    """Do `work` in a thread. That cannot be stopped, so after a cancellation `undo` follows it."""
    import asyncio

    job = Job()
    running = _workers().submit(copy_context().run, job.running()(work))
    try:
        return await asyncio.shield(asyncio.wrap_future(running))
    except asyncio.CancelledError as error:
        job.abandon()
        if undo:
            cancelled = error
            running.add_done_callback(lambda _: undo(cancelled))
        raise


@cache
def _workers() -> ThreadPoolExecutor:
    """Not the loop's own pool, which a few steps that wait would fill."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(MAX_WAITING, "kyvvu")


greenlets.callbacks.append(_workers.cache_clear)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.cache_clear)
