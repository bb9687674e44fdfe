"""All that the handler does by ways that LangChain does not offer, and why.

The first handler that is made calls `install`. Importing changes nothing.

Patched here:

- Threads, thread pools and futures hand on the calling run (`kyvvu_core.carry_into_threads`).
  Python gives another thread no context, so a tool called there would run unjudged.
- LangChain's batch methods keep each item's block apart (`batches.py`). They fire the callbacks of
  all the items in one loop, where one error would fail them all.
- A model's own `stream_events` gives its reader each event only after the callbacks have seen it.
  LangChain does it the other way round, so the piece that is blocked would be out.
- A model's token counters give an estimate in a governed run (`token_counts.py`). Providers count
  by sending the text, and no callback comes before that.

Hooked here, through documented hooks that last as long as the process:

- A configure hook adds the handler to a call that was given other callbacks, or none.
- A logging filter drops LangChain's "Error in ... callback" for a block, which is no error.
- A garbage collector callback notes when the collector is at work (`dispatch.py`). It may close a
  dropped stream while this thread holds the task's lock, so that task is ended in another thread.

Read from LangChain's call frames (`frames.py`), as callbacks are not told of them:

- A tool's schema and injected arguments, and its result before that became a message's text.
- A run's `thread_id`, a streamed chain's input, and whether a graph has checkpoints or is streamed.
- Whether a streamed chain ends in a parser, which makes an answer of a model's JSON.
- A graph's config, since LangGraph reports pauses only to handlers that are named there.
- A node's update, to withhold it from a stream if it holds a blocked answer.
- Whether a callback will be awaited. LangChain's own worker thread would hide all of the above,
  and would let other handlers send out a token before it is judged.
- The callback manager, which is freed when a run is cut short without any callback.
- The events that a block leaves unsent, which Python would warn of as never awaited.
"""

from __future__ import annotations

import gc
import logging
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache, partial, wraps
from typing import Any, cast

from langchain_core.callbacks import manager
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableSequence, RunnableWithFallbacks
from langchain_core.tracers.context import register_configure_hook

from kyvvu_core import KyvvuBlockedError, StartedThread, carry_into_threads, setting
from kyvvu_langchain import batches, dispatch, token_counts
from kyvvu_langchain.langgraph_api import GraphInterrupt
from kyvvu_langchain.origins import (
    handed_over,
    nearest_origins,
    only_handler,
    outer_origins,
)

Function = Callable[..., Any]

_handler_names: set[str] = set()
_installing = threading.Lock()


def install(handler: object) -> None:
    with _installing:
        if not _handler_names:
            _install_once()
        _handler_names.add(type(handler).__name__)


def _install_once() -> None:
    carry_into_threads(_carry_origins)
    for owner, name, wrap in (
        (RunnableSequence, "batch", batches.wrap),
        (RunnableSequence, "abatch", batches.wrap),
        (RunnableWithFallbacks, "batch", batches.wrap),
        (RunnableWithFallbacks, "abatch", batches.wrap),
        (Runnable, "_batch_with_config", batches.wrap),
        (Runnable, "_abatch_with_config", batches.wrap),
        (BaseChatModel, "_iter_v2_events", _wrap_events),
        (BaseChatModel, "_aiter_v2_events", _wrap_async_events),
    ):
        if method := vars(owner).get(name):
            setattr(owner, name, wraps(method)(wrap(method)))
    token_counts.install()
    _add_configure_hook(0)
    logging.getLogger(manager.__name__).addFilter(_is_worth_logging)
    gc.callbacks.append(dispatch.note_collection)


def _carry_origins(thread: StartedThread | None) -> Function | None:
    handed = handed_over(thread)
    return partial(setting, outer_origins, handed) if handed else None


class _Muted:
    """Stands for a model's stream, and passes on no event."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return (lambda event: None) if name == "dispatch" else getattr(self._stream, name)


def _wrap_events(events: Function) -> Function:
    def judged_first(*args: Any, stream: Any, **kwargs: Any) -> Iterator[Any]:
        for event in events(*args, stream=_Muted(stream), **kwargs):
            stream.dispatch(event)
            yield event

    return judged_first


def _wrap_async_events(events: Function) -> Function:
    async def judged_first(*args: Any, stream: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async for event in events(*args, stream=_Muted(stream), **kwargs):
            stream.dispatch(event)
            yield event

    return judged_first


class _CallersHandler:
    """Stands for the context variable of a configure hook. Each hook adds one client's handler."""

    def __init__(self, position: int) -> None:
        self._position = position

    def get(self) -> Any:
        if handler := only_handler():
            return handler
        found, position = nearest_origins(), self._position
        if len(found) <= position:
            return None
        if len(found) > position + 1:
            _add_configure_hook(position + 1)  # LangChain is reading its hooks, and will get to it.
        return found[position].handler.on_behalf_of(found[position])


@cache
def _add_configure_hook(position: int) -> None:
    register_configure_hook(cast(Any, _CallersHandler(position)), inheritable=True)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """LangChain logs a callback's exception while it handles it, with the handler's name first."""
    is_intended = isinstance(sys.exc_info()[1], (KyvvuBlockedError, GraphInterrupt))
    is_ours = isinstance(record.args, tuple) and not _handler_names.isdisjoint(record.args[:1])
    return not (is_intended and is_ours)
