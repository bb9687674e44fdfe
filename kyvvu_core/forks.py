"""Telling objects that they now live in a forked child, where no other thread exists."""

from __future__ import annotations

import os
import weakref
from typing import Protocol


class Forkable(Protocol):
    def after_fork(self) -> None: ...


_watching: weakref.WeakSet[Forkable] = weakref.WeakSet()
watch = _watching.add


def _after_fork() -> None:
    for each in list(_watching):
        each.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
