"""What LangChain knows about a run and does not tell its callbacks.

A callback gets no tool object, no config, and for a streamed chain no input. All of them are
in the frame that fired it. This module alone reads that frame. Where a LangChain that it does
not know hides something that a verdict depends on, the run is refused.
"""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, manager
from langchain_core.runnables import RunnableSequence
from langchain_core.tools import BaseTool

from kyvvu_core import KyvvuConfigError

_MANAGER = vars(manager)
_TOOLS = vars(sys.modules[BaseTool.__module__])
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_INVOKING = ("invoke", "ainvoke")
_LASTING = {*_INVOKING, "generate", "agenerate", "_call_with_config", "_acall_with_config"}
_GRAPHS = "langgraph.pregel.main"
_USUAL_TOOL_DEPTH = 5
"""Only a first guess, since each frame that is walked through has to be built."""
_PLACEHOLDER = {"input": ""}
_last_steps: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()
"""By the callback manager of each item in an `abatch`."""


def unreadable(what: str) -> KyvvuConfigError:
    return KyvvuConfigError(
        f"Kyvvu cannot read {what} from this version of LangChain, so the call was not run. "
        "Upgrade Kyvvu, or go back to langchain-core 1.9 and LangGraph 1.3."
    )


class ToolCaller:
    """The `BaseTool.run` that is starting a call. Other code may announce a call with no tool."""

    tool: BaseTool | None = None
    tool_input: Any = None
    """With the arguments that are injected, and hidden from callbacks."""
    is_async = is_unreadable = False
    _frame: FrameType | None = None

    def __init__(self, name: str) -> None:
        frame: FrameType | None
        try:
            frame = sys._getframe(_USUAL_TOOL_DEPTH)
        except ValueError:
            frame = None
        if frame is None or frame.f_globals is not _TOOLS:
            frame = sys._getframe()
            while frame and frame.f_globals is not _TOOLS:
                frame = frame.f_back
        if frame is None:
            self.is_unreadable = Caller().module.startswith(("langchain_core.", "asyncio."))
            return
        held = frame.f_locals
        tool = held.get("self")
        if tool is None or "tool_input" not in held:
            self.is_unreadable = True
        elif tool.name == name:
            self.tool, self.tool_input, self._frame = tool, held["tool_input"], frame
            self.is_async = bool(frame.f_code.co_flags & _ASYNC)

    def tool_result(self, default: Any) -> Any:
        """What the tool returned, before it became the text of a message."""
        return self._frame.f_locals.get("content", default) if self._frame else default


class Caller:
    """The LangChain method that is starting a run. Build it on that method's own stack."""

    def __init__(self) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals is not _MANAGER:
            frame = frame.f_back
        self._firing = frame
        while frame and frame.f_globals is _MANAGER:
            self._firing, frame = frame, frame.f_back
        # Copied, since from Python 3.13 `f_locals` is a live proxy and no dictionary.
        self._locals = dict(frame.f_locals) if frame else {}
        if frame and frame.f_code.co_name == "<listcomp>" and (frame := frame.f_back):
            self._locals = {**frame.f_locals, **self._locals}
        self._frame = frame
        self._method = frame.f_code.co_name if frame else ""
        self.module: str = frame.f_globals.get("__name__", "") if frame else ""

    def real_input(self, given: Any) -> Any:
        """A streamed chain announces a placeholder, and holds its first chunk of input."""
        if not (type(given) is dict and type(given.get("input")) is str and given == _PLACEHOLDER):
            return given
        if "final_input" not in self._locals:
            is_users = any(each is given for each in self._locals.values()) or self.is_batched
            if is_users or not self.module.startswith("langchain_core."):
                return given
            raise unreadable("a streamed chain's input")
        held = self._locals["final_input"]
        if not (type(held).__name__[0] == "_" and type(held).__module__ == self.module):
            return held
        if not hasattr(held, "value"):
            raise unreadable("a streamed chain's input")
        return held.value

    def thread_id(self, metadata: Mapping[str, Any] | None) -> Any:
        config = self._locals.get("config")
        configurable = config.get("configurable") if isinstance(config, dict) else None
        found = configurable.get("thread_id") if configurable else None
        return metadata.get("thread_id") if found is None and metadata else found

    @property
    def is_graph(self) -> bool:
        return self.module == _GRAPHS and self._locals.keys() >= {"config", "checkpointer"}

    @property
    def has_checkpoints(self) -> bool:
        return self.is_graph and self._locals["checkpointer"] not in (None, False)

    @property
    def is_streamed(self) -> bool:
        """Whether its caller sees the output before the run ends."""
        # A graph's `invoke` reads its own stream.
        outer = self._frame.f_back if self._frame and self.is_graph else None
        if outer and outer.f_globals.get("__name__") == _GRAPHS:
            return outer.f_code.co_name not in _INVOKING
        return "stream" in self._method

    @property
    def is_batched(self) -> bool:
        """Whether an error raised now would fail the other items of a batch too."""
        if self._firing and self._frame and self._firing.f_code.co_flags & _ASYNC:
            return not self._frame.f_code.co_flags & _ASYNC  # Gathered, each in its own task.
        return "batch" in self._method

    @property
    def last_step_tag(self) -> str | None:
        """The tag of the run that gives a batched sequence its output."""
        if not self.is_batched:
            return None
        if not (self._firing and self._firing.f_code.co_flags & _ASYNC):
            return _last_step(self._locals)
        # An item's own task has no frame of the `abatch` that waits for it.
        own = self._firing.f_locals.get("self")
        if own not in _last_steps:
            for held in _waiting_batches():
                _last_steps.update(dict.fromkeys(held["callback_managers"], _last_step(held)))
        return _last_steps.get(own)

    @property
    def lifetime(self) -> object | None:
        """An object that is freed only after the run is over, however it ended."""
        holds_it = self.module.startswith("langchain_core.") and self._method in _LASTING
        firing = self._firing if holds_it or self.is_batched else None
        return firing.f_locals.get("self") if firing else None

    def report_pauses_to(self, handler: BaseCallbackHandler) -> None:
        """A graph tells of pauses only to the handlers in its config, which is its own copy."""
        config = self._locals.get("config", {})
        given = config.get("callbacks") or []
        if isinstance(given, BaseCallbackManager):
            config["callbacks"] = given.copy()
            config["callbacks"].add_handler(handler)
        elif handler not in given:
            config["callbacks"] = [*given, handler]


def _last_step(held: Mapping[str, Any]) -> str | None:
    found = held.get("self")
    return f"seq:step:{len(found.steps)}" if isinstance(found, RunnableSequence) else None


def _waiting_batches() -> Iterator[Mapping[str, Any]]:
    for task in asyncio.all_tasks():
        waiting: Any = task.get_coro()
        while frame := getattr(waiting, "cr_frame", None):
            if "callback_managers" in frame.f_code.co_varnames:
                yield {"callback_managers": (), **frame.f_locals}
            waiting = waiting.cr_await


def drop_unsent_events() -> None:
    """A model's start is prepared for every handler at once, and a block leaves the rest unsent.

    Python would warn of each as a coroutine that was never awaited.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals is _MANAGER:
        for held in (each for each in frame.f_locals.values() if type(each) is list):
            for event in filter(inspect.iscoroutine, held):
                is_unsent = inspect.getcoroutinestate(event) == inspect.CORO_CREATED
                if is_unsent and event.__name__ == "ahandle_event":
                    event.close()
        frame = frame.f_back
