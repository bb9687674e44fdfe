"""Carrying an integration's run into work that another thread does.

Python gives another thread no context, so a call made there would be judged on no history, or not
at all. Nothing is patched until an integration calls `carry_into_threads`.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import Context
from functools import partial, wraps
from types import MethodType
from typing import Any

from kyvvu_core.process.started_threads import StartedThread, wrap_join
from kyvvu_core.process.waiting import Job, current_job

Function = Callable[..., Any]
Enter = Callable[[], AbstractContextManager[Any]]
Carrier = Callable[[StartedThread | None], Enter | None]
"""Called by the code that hands work on, with the thread if the work is a whole new one.

It gives what the work must be done inside, if anything: a block that sets context variables.
"""

_carriers: list[Carrier] = []
_installing = threading.Lock()
_in_pool = threading.local()
_POOL_FUNCTIONS = ("func", "callback", "error_callback", "initializer")
_END = object()


def carry_into_threads(carrier: Carrier) -> None:
    """From now on, ask `carrier` about each pool's job, future's callback and new thread."""
    with _installing:
        if not _carriers:
            _install()
        if carrier not in _carriers:
            _carriers.append(carrier)


def _install() -> None:
    from concurrent.futures import Future, ThreadPoolExecutor
    from multiprocessing.pool import ThreadPool

    pool_methods = ("__init__", "apply_async", "_map_async", "imap", "imap_unordered")
    # Tracing libraries wrap some of these too, before or after us, and must go on working.
    for owner, name, wrap in (
        (ThreadPoolExecutor, "submit", wrap_submit),
        (Future, "add_done_callback", _wrap_add_done_callback),
        (Future, "cancel", _wrap_cancel),
        (threading.Thread, "start", wrap_start),
        (threading.Thread, "join", wrap_join),
        *((ThreadPool, name, _wrap_pool_method) for name in pool_methods),
    ):
        method = getattr(owner, name)
        setattr(owner, name, wraps(method)(wrap(method)))


def _carried(thread: StartedThread | None = None) -> list[Enter]:
    return [enter for carrier in _carriers if (enter := carrier(thread))]


def _call_inside(carried: Sequence[Enter], function: Function, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for enter in carried:
            stack.enter_context(enter())
        return function(*args, **kwargs)


def _call_pool(method: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A worker that a pool starts belongs to no run, as each of its jobs brings its own."""
    _in_pool.now = True
    try:
        return method(*args, **kwargs)
    finally:
        _in_pool.now = False


def _runs_in_own_context(job: Function) -> bool:
    """As those of `asyncio.to_thread` do. It would not see the variables that a carrier sets."""
    function = job.func if type(job) is partial else job
    return type(getattr(function, "__self__", None)) is Context and function.__name__ == "run"


def wrap_submit(submit: Function) -> Function:
    import asyncio
    from concurrent import futures

    other_interpreters = getattr(futures, "InterpreterPoolExecutor", ())

    def carrying(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        has_context = bool(args) and _runs_in_own_context(args[0])
        carried, job = [] if has_context else _carried(), current_job()
        if is_awaited := asyncio._get_running_loop() is not None:
            job = Job()
        if job:
            carried.append(job.running)
        if not (carried or has_context) or isinstance(pool, other_interpreters):
            return submit(pool, *args, **kwargs)
        future = _call_pool(submit, pool, partial(_call_inside, carried), *args, **kwargs)
        if is_awaited:
            future.kyvvu_job = job
        return future

    return carrying


def _wrap_cancel(cancel: Function) -> Function:
    def telling(future: Any) -> Any:
        # All that a cancelled coroutine does about a running job is to try this, in vain.
        if job := getattr(future, "kyvvu_job", None):
            job.abandon()
        return cancel(future)

    return telling


def _wrap_add_done_callback(add: Function) -> Function:
    def carrying(future: Any, fn: Function) -> Any:
        # asyncio's own callback only hands the result to the loop.
        carried = [] if getattr(fn, "__module__", None) == "asyncio.futures" else _carried()
        return add(future, partial(_call_inside, carried, fn) if carried else fn)

    return carrying


def _wrap_pool_method(method: Function) -> Function:
    signature = inspect.signature(method)

    def carrying(*args: Any, **kwargs: Any) -> Any:
        if not (carried := _carried()):
            return method(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        for name in _POOL_FUNCTIONS:
            if given.get(name):
                given[name] = partial(_call_inside, carried, given[name])
        if method.__name__.startswith("imap"):  # One of the pool's threads reads the items.
            read = partial(_call_inside, carried, next, iter(given["iterable"]), _END)
            given["iterable"] = iter(read, _END)
        call_it = partial(method, *call.args, **call.kwargs)
        return _call_pool(call_it) if method.__name__ == "__init__" else call_it()

    return carrying


def wrap_start(start: Function) -> Function:
    def carrying(thread: Any, /) -> None:
        if not getattr(_in_pool, "now", False) and (carried := _carried(StartedThread(thread))):
            own_run = thread.run

            def run(thread: Any) -> Any:
                vars(thread).pop("run", None)  # Or the thread would hold itself, and the client.
                return _call_inside(carried, own_run)

            thread.run = MethodType(run, thread)  # Sentry passes the thread to whatever is here.
        start(thread)

    return carrying
