"""Tells objects about a `fork`. In the child, only the thread that forked exists."""

from __future__ import annotations

import os
import weakref
from contextlib import ExitStack
from typing import Protocol

from kyvvu_core.process import locks


class Forkable(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, where every `Lock` is free by now."""


class Pausable(Protocol):
    def before_fork(self) -> None: ...

    def resume(self) -> None:
        """Runs after the fork, in both processes."""


_watching: weakref.WeakSet[Forkable] = weakref.WeakSet()
_pausing: weakref.WeakSet[Pausable] = weakref.WeakSet()
watch = _watching.add
_one_at_a_time = locks.Lock()
_paused = ExitStack()


def pause(each: Pausable) -> None:
    # It waits for a fork that has begun, which would otherwise miss it.
    with _one_at_a_time:
        _pausing.add(each)


def _before_fork() -> None:
    _one_at_a_time.acquire()
    for each in list(_pausing):
        each.before_fork()
        _paused.callback(each.resume)


def _resume() -> None:
    _paused.close()
    _one_at_a_time.release()


def _in_child() -> None:
    _resume()
    locks.free_abandoned()
    for each in list(_watching):
        each.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_resume, after_in_child=_in_child)
