"""Whether a plain thread does the work of the code that started it, or may be serving others.

A worker that serves a queue makes its calls from inside a loop, and nobody waits for it to end.
"""

from __future__ import annotations

import dis
import sys
import threading
import time
import weakref
from bisect import bisect
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_SECONDS_TO_JOIN = 0.25
"""A thread may make its first call before its starter has got as far as `join`."""
_FRAMEWORKS = ("kyvvu_", "langchain_core.", "langchain.", "langgraph.", "crewai.")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NEVER_GO_ON = ("JUMP_BACKWARD", "JUMP_FORWARD", "JUMP_ABS", "RETURN_V", "RETURN_C", "RERAISE")
_joins: weakref.WeakValueDictionary[object, threading.Event] = weakref.WeakValueDictionary()


class StartedThread:
    """Make it in the code that starts `thread`."""

    def __init__(self, thread: Any) -> None:
        self._thread, self._starter = weakref.ref(thread), threading.get_ident()
        self._join_by = time.monotonic() + _SECONDS_TO_JOIN
        # Threads that run one function are joined one by one, so a join speaks for them all.
        code = getattr(getattr(thread, "_target", None), "__code__", None)
        joined = threading.Event()
        self._joined = _joins.setdefault((self._starter, code), joined) if code else joined
        thread.kyvvu_started = self

    def works_for_starter(self) -> bool:
        """Whether the calling code does: the thread was made for this one job, or is joined."""
        if threading.current_thread() is self._thread() and not _is_called_in_a_loop():
            return True
        return self._joined.wait(max(self._join_by - time.monotonic(), 0))


def wrap_join(join: Callable[..., None]) -> Callable[..., None]:
    def noting(thread: Any, /, *args: Any, **kwargs: Any) -> None:
        started = getattr(thread, "kyvvu_started", None)
        if not started or started._starter != threading.get_ident():
            return join(thread, *args, **kwargs)
        started._joined.set()
        try:
            return join(thread, *args, **kwargs)
        finally:
            if thread.is_alive():
                started._joined.clear()

    return noting


def _is_called_in_a_loop() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        is_applications = not frame.f_globals.get("__name__", "").startswith(_FRAMEWORKS)
        if is_applications and _may_run_again(frame.f_code, frame.f_lasti):
            return True
        frame = frame.f_back
    return False


@lru_cache(maxsize=1024)
def _may_run_again(code: CodeType, offset: int) -> bool:
    """Whether control can come back to `offset`. A jump backward alone is no loop: since
    Python 3.12, handlers stand at the end of a function and jump back into it."""
    instructions = list(dis.get_instructions(code))
    offsets = [each.offset for each in instructions]
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())
    start = bisect(offsets, offset) - 1
    pending, seen = [start], set[int]()
    while pending:
        each = instructions[at := pending.pop()]
        targets = [one.target for one in handlers if one.start <= each.offset < one.end]
        if each.opcode in _JUMPS:
            targets.append(each.argval)
        if not each.opname.startswith(_NEVER_GO_ON):
            targets += offsets[at + 1 : at + 2]
        reached = {bisect(offsets, target) - 1 for target in targets} - seen
        seen |= reached
        pending += reached
    return start in seen
