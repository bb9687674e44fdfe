"""Doing work that may wait for a store, without holding up an event loop."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from kyvvu_core.process import greenlets

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

MAX_WAITING = 256
ResultT = TypeVar("ResultT")

must_not_wait = ContextVar("kyvvu_must_not_wait", default=False)
"""While this is true, a store that is busy raises `WouldWait`."""


class WouldWait(Exception):
    """The store is busy, and nothing was stored. Try again in a thread."""


async def in_thread(
    work: Callable[[], ResultT], undo: Callable[[BaseException], Any] | None = None
) -> ResultT:
    """Do `work` in a thread. That cannot be stopped, so after a cancellation `undo` follows it."""
    import asyncio

    running = _workers().submit(copy_context().run, work)
    try:
        return await asyncio.shield(asyncio.wrap_future(running))
    except asyncio.CancelledError as error:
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
