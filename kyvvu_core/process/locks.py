"""Locks that still work after a fork, and after gevent has patched the process."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

_all_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """Use it in place of a lock from `threading` that lives longer than one call.

    Its methods are those of the real lock inside, so `with` costs no more, and Ctrl-C cannot come
    between taking the lock and entering the block.
    """

    # `with` looks for these on the class, and only slots let each instance have its own.
    __slots__ = ("__dict__", "__enter__", "__exit__", "__weakref__")
    __enter__: Any
    __exit__: Any

    def __init__(self, reentrant: bool = False) -> None:
        self._reentrant = reentrant
        self.was_abandoned = False
        """Whether another thread held it at the last fork, and so left its work half done."""
        self._replace()
        _all_locks.add(self)

    def _replace(self) -> None:
        real: Any = threading.RLock() if self._reentrant else threading.Lock()
        self.__enter__, self.__exit__ = real.__enter__, real.__exit__
        self.acquire: Callable[..., bool] = real.acquire
        self.release: Callable[[], None] = real.release


def free_abandoned() -> None:
    """In the child of a fork, the threads that held locks no longer exist to release them."""
    for lock in list(_all_locks):
        lock.was_abandoned = not lock.acquire(blocking=False)
        if lock.was_abandoned:
            lock._replace()
        else:
            lock.release()


def replace_all() -> None:
    """A lock from before gevent's patching takes all greenlets for one thread. It would either
    let them all in, or stop them all, its holder included."""
    for lock in list(_all_locks):
        with lock:
            lock._replace()
