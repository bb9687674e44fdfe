"""What LangChain knows about a run and does not tell its callbacks.

A callback gets no tool object, no config, and for a streamed chain no input. All of them are
in the frame that fired it. This module alone reads that frame, and each answer has a default
that leaves the run governed on what the callback itself was given.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, manager
from langchain_core.runnables import RunnableSequence
from langchain_core.tools import BaseTool

_MANAGER = vars(manager)
_TOOLS = BaseTool.__module__
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_INVOKING = ("invoke", "ainvoke")
_LASTING = {*_INVOKING, "generate", "agenerate", "_call_with_config", "_acall_with_config"}


class Caller:
    """The LangChain method that is starting a run. Build it on that method's own stack."""

    def __init__(self) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals is not _MANAGER:
            frame = frame.f_back
        self._firing = frame
        while frame and frame.f_globals is _MANAGER:
            self._firing, frame = frame, frame.f_back
        self._locals: Mapping[str, Any] = frame.f_locals if frame else {}
        if frame and frame.f_code.co_name == "<listcomp>" and (frame := frame.f_back):
            self._locals = {**frame.f_locals, **self._locals}
        self._frame = frame
        self._method = frame.f_code.co_name if frame else ""
        self._module: str = frame.f_globals.get("__name__", "") if frame else ""
        self.tool: BaseTool | None = self._locals.get("self") if self._module == _TOOLS else None

    @property
    def tool_input(self) -> Any:
        """With the arguments that are injected, and hidden from callbacks."""
        return self._locals.get("tool_input")

    @property
    def is_async(self) -> bool:
        return bool(self._frame and self._frame.f_code.co_flags & _ASYNC)

    def tool_result(self, default: Any) -> Any:
        """What the tool returned, before it became the text of a message."""
        return self._frame.f_locals.get("content", default) if self._frame else default

    def real_input(self, given: Any) -> Any:
        """A streamed chain announces a placeholder, and holds its first chunk of input."""
        held = self._locals.get("final_input", given)
        return held.value if type(held).__name__ == "_ChunkAccumulator" else held

    def thread_id(self, metadata: Mapping[str, Any] | None) -> Any:
        config = self._locals.get("config")
        configurable = config.get("configurable") if isinstance(config, dict) else None
        found = configurable.get("thread_id") if configurable else None
        return metadata.get("thread_id") if found is None and metadata else found

    @property
    def is_graph(self) -> bool:
        return self._module == "langgraph.pregel.main"

    @property
    def has_checkpoints(self) -> bool:
        return self._locals.get("checkpointer", True) not in (None, False)

    @property
    def is_streamed(self) -> bool:
        """Whether its caller sees the output before the run ends."""
        # A graph's `invoke` reads its own stream.
        outer = self._frame.f_back if self._frame and self.is_graph else None
        if outer and outer.f_globals.get("__name__") == self._module:
            return outer.f_code.co_name not in _INVOKING
        return "stream" in self._method

    @property
    def is_batched(self) -> bool:
        """Whether an error raised now would fail the other items of a batch too."""
        if self._firing and self._frame and self._firing.f_code.co_flags & _ASYNC:
            return not self.is_async  # Gathered, each in its own task.
        return "batch" in self._method

    @property
    def last_step_tag(self) -> str | None:
        """The tag of the run that gives a batched sequence its output."""
        found = self._locals.get("self") if self.is_batched else None
        return f"seq:step:{len(found.steps)}" if isinstance(found, RunnableSequence) else None

    @property
    def lifetime(self) -> object | None:
        """An object that is freed only after the run is over, however it ended."""
        holds_it = self._module.startswith("langchain_core.") and self._method in _LASTING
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
