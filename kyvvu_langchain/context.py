"""Which governed run's code is calling, when the call does not say.

LangChain loses a handler when a call is given other callbacks, or is made in a plain thread.
Its configure hooks put the handler back. For threads, `Thread.start` and
`ThreadPoolExecutor.submit` are wrapped to hand on the calling run, and nothing else of the context.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from functools import partial, wraps
from threading import Thread
from typing import TYPE_CHECKING, Any, cast
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook

from kyvvu_core import KyvvuRunner

if TYPE_CHECKING:
    from kyvvu_langchain.runs import Run

Origin = tuple[Any, UUID]
"""A handler, and the id of one of its runs."""

governor: ContextVar[Any] = ContextVar("kyvvu_governor", default=None)
working: ContextVar[weakref.ref[Run] | None] = ContextVar("kyvvu_working", default=None)
_thread_origin: ContextVar[Origin | None] = ContextVar("kyvvu_thread_origin", default=None)


def working_run() -> Run | None:
    """The node, tool or retriever whose code is calling.

    An end callback may run in another context, so the variable is never reset.
    """
    last = working.get()
    run = last() if last else None
    while run and run.has_ended:
        run = run.outer
    return run


def origins() -> Iterator[Origin]:
    """The runs around the calling code, of any client. They may have ended."""
    manager: Any = (var_child_runnable_config.get() or {}).get("callbacks")
    for handler in getattr(manager, "inheritable_handlers", ()):
        if isinstance(handler, KyvvuRunner) and manager.parent_run_id:
            yield handler, manager.parent_run_id
    run = working_run()
    while run:
        yield run.turn.runner, run.id
        run = run.outer
    if origin := _thread_origin.get():
        yield origin


class _CallersHandler:
    """Stands for a context variable in a configure hook."""

    def get(self) -> Any:
        for handler, run_id in origins():
            return handler.on_behalf_of(run_id)
        return None


def _carrier() -> Callable[..., Any] | None:
    """What calls a function in another thread, governed as the calling code is, if it is."""
    origin, governing = next(origins(), None), governor.get()
    if not (handler := origin[0] if origin else governing):
        return None
    # The task of a run is found through the run. Only one that the user opened is made current.
    run = handler.runs.enclosing()
    task = run.turn.joined if run else handler.current_task()

    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _thread_origin.set(origin)
        governor.set(governing)
        with handler.making_current(task):
            return function(*args, **kwargs)

    return lambda *args, **kwargs: copy_context().run(call, *args, **kwargs)


_start: Callable[..., None] = Thread.start
_submit: Callable[..., Any] = ThreadPoolExecutor.submit


@wraps(_start)
def _start_governed(thread: Any, /) -> None:
    if carrier := _carrier():
        thread.run = partial(carrier, thread.run)
    _start(thread)


@wraps(_submit)
def _submit_governed(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    if carrier := _carrier():
        # In an empty context, since a worker that starts now will serve other callers too.
        return Context().run(_submit, pool, carrier, *args, **kwargs)
    return _submit(pool, *args, **kwargs)


Thread.start = _start_governed  # type: ignore[method-assign, assignment]
ThreadPoolExecutor.submit = _submit_governed  # type: ignore[method-assign]
register_configure_hook(cast(Any, _CallersHandler()), inheritable=True)
register_configure_hook(governor, inheritable=True)
