"""Keeping objects sound across `fork`. In the child, no other thread exists."""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import ExitStack
from typing import Protocol


class Forkable(Protocol):
    def after_fork(self) -> None:
        """Is called in the child."""


class Pausable(Protocol):
    def before_fork(self) -> None: ...

    def resume(self) -> None:
        """Is called after the fork, in both processes."""


_watching: weakref.WeakSet[Forkable] = weakref.WeakSet()
_pausing: weakref.WeakSet[Pausable] = weakref.WeakSet()
watch = _watching.add
_one_at_a_time = threading.Lock()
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
    for each in list(_watching):
        each.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_resume, after_in_child=_in_child)
