"""Which governed run's code is calling, when the call does not say.

LangChain loses a handler when a call is given other callbacks, or is made in a plain thread.
Its configure hooks put the handler back. For threads, `Thread.start` and
`ThreadPoolExecutor.submit` are wrapped to hand on the calling run, and nothing else of the context.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache, wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, cast
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook

from kyvvu_core import KyvvuRunner, setting

if TYPE_CHECKING:
    from kyvvu_langchain.runs import Run, Runs
    from kyvvu_langchain.turn import Turn

Origin = tuple[Any, UUID | None]
"""A handler, and the id of one of its runs, or None for its `governing` block."""

working: ContextVar[weakref.ref[Run] | None] = ContextVar("kyvvu_working", default=None)
outer_origins: ContextVar[Sequence[Origin]] = ContextVar("kyvvu_origins", default=())
"""Those that LangChain does not know of: `governing` blocks, and what started this thread."""
turn_block: ContextVar[Turn | None] = ContextVar("kyvvu_turn", default=None)
"""The `handler.turn` block that the calling code began in. It may have been left since."""


def working_run() -> Run | None:
    """The node, tool or retriever whose code is calling.

    An end callback may run in another context, so the variable is never reset.
    """
    last = working.get()
    run = last() if last else None
    while run and run.has_ended:
        run = run.outer
    return run


def origins() -> list[Origin]:
    """The runs around the calling code, of any client, from the inside. They may have ended."""
    found: list[Origin] = []
    manager: Any = (var_child_runnable_config.get() or {}).get("callbacks")
    for handler in getattr(manager, "inheritable_handlers", ()):
        if isinstance(handler, KyvvuRunner) and manager.parent_run_id:
            found.append((handler, manager.parent_run_id))
    run = working_run()
    while run:
        found.append((run.turn.runner, run.id))
        run = run.outer
    found += outer_origins.get()
    return found


def nearest_origins() -> list[Origin]:
    """One for each client that governs the calling code."""
    if len(found := origins()) < 2:
        return found
    nearest: dict[Runs, Origin] = {}
    for origin in found:
        nearest.setdefault(origin[0].runs, origin)
    return list(nearest.values())


class _CallersHandler:
    """Stands for a context variable in a configure hook, which can add only one handler."""

    def __init__(self, position: int) -> None:
        self._position = position

    def get(self) -> Any:
        found, position = nearest_origins(), self._position
        if len(found) <= position:
            return None
        if len(found) > position + 1:
            _add_hook(position + 1)  # LangChain is reading its hooks, and will get to it.
        handler, run_id = found[position]
        return handler.on_behalf_of(run_id)


@cache
def _add_hook(position: int) -> None:
    register_configure_hook(cast(Any, _CallersHandler(position)), inheritable=True)


def _carrier() -> Callable[..., Any] | None:
    """What calls a function in another thread, governed as the calling code is, if it is."""
    if not (carried := nearest_origins()):
        return None
    block, tasks = turn_block.get(), []
    for handler, _ in carried:
        # The task of a run is found through the run. Only one that the user opened is made current.
        run = handler.runs.enclosing()
        tasks.append((handler, run.turn.joined if run else handler.current_task()))

    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with setting(outer_origins, carried), setting(turn_block, block), ExitStack() as stack:
            for handler, task in tasks:
                stack.enter_context(handler.making_current(task))
            return function(*args, **kwargs)

    return call


# Tracing libraries wrap these two as well, before or after us, and must go on working.
_start: Callable[..., None] = threading.Thread.start
_submit: Callable[..., Any] = ThreadPoolExecutor.submit
_submitting = threading.local()


@wraps(_start)
def _start_governed(thread: Any, /) -> None:
    # A pool's worker will serve other callers too.
    if not getattr(_submitting, "now", False) and (carrier := _carrier()):
        own_run = thread.run

        def run(thread: Any) -> Any:
            vars(thread).pop("run", None)  # Or the thread would hold itself, and the client.
            return carrier(own_run)

        thread.run = MethodType(run, thread)  # Sentry passes the thread to whatever is here.
    _start(thread)


@wraps(_submit)
def _submit_governed(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (carrier := _carrier()):
        return _submit(pool, *args, **kwargs)
    _submitting.now = True
    try:
        return _submit(pool, carrier, *args, **kwargs)
    finally:
        _submitting.now = False


threading.Thread.start = _start_governed  # type: ignore[method-assign, assignment]
ThreadPoolExecutor.submit = _submit_governed  # type: ignore[method-assign]
_add_hook(0)
