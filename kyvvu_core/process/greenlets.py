"""Notices when gevent patches the process after Kyvvu was set up, as in `gunicorn --preload`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from kyvvu_core.process import locks


class Patchable(Protocol):
    def before_patch(self) -> None:
        """End its threads. Waiting for one of them later would stop every greenlet."""

    def after_patch(self) -> None:
        """Start again, with new queues and sockets."""


_watching: weakref.WeakSet[Patchable] = weakref.WeakSet()
watch = _watching.add
callbacks: list[Callable[[], None]] = [locks.replace_all]
"""For what belongs to a module, and not to an object."""


def _on_event(event: object) -> None:
    name = getattr(event, "ENTRY_POINT_NAME", None)
    if name == "gevent.plugins.monkey.will_patch_all":
        for each in list(_watching):
            each.before_patch()
    elif name == "gevent.plugins.monkey.did_patch_all":
        for callback in callbacks:
            callback()
        for each in list(_watching):
            each.after_patch()


# gevent announces its patching through this small package, which is installed with it.
with suppress(ImportError):
    from zope.event import subscribers

    subscribers.append(_on_event)
