"""Runs agents' requests in threads. A call to the store can wait, and the event loop must not."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from fastapi.concurrency import run_in_threadpool

PAUSE_SECONDS = 0.01
"""The longest that one request holds up the event loop."""
ResultT = TypeVar("ResultT")

# Apart, so that agents that wait for a locked journal leave threads for /health and the pages.
_agents = ThreadPoolExecutor(32, "kyvvu-agents")


async def run_in_agents_pool(function: Callable[..., ResultT], *arguments: Any) -> ResultT:
    return await asyncio.get_running_loop().run_in_executor(_agents, function, *arguments)


class ShortJobs:
    """One thread for short jobs, during which the event loop pauses.

    Threads that run side by side trade the interpreter's lock at each call to SQLite, which costs
    more than a decision. A job that turns out slow is awaited, and others use the pool meanwhile.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[..., Any], tuple[Any, ...]]] = SimpleQueue()
        self._outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._is_busy = False
        threading.Thread(target=self._work, name="kyvvu-short-jobs", daemon=True).start()

    async def run(self, function: Callable[..., ResultT], *arguments: Any) -> ResultT:
        if self._is_busy:
            return await run_in_agents_pool(function, *arguments)
        self._is_busy = True
        self._jobs.put((function, arguments))
        result: ResultT
        try:
            result, error = self._outcomes.get(timeout=PAUSE_SECONDS)
        except Empty:
            result, error = await run_in_threadpool(self._outcomes.get)
        # Not after a cancellation, or the next request would be given this one's outcome.
        self._is_busy = False
        if error is not None:
            raise error
        return result

    def _work(self) -> None:
        while True:
            function, arguments = self._jobs.get()
            try:
                self._outcomes.put((function(*arguments), None))
            except BaseException as error:
                self._outcomes.put((None, error))
