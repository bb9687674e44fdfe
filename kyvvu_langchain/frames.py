"""What LangChain knows about a run and does not tell its callbacks.

A callback gets no tool object, no config, and for a streamed chain no input. All of them are
in the frame that fired it. Where a LangChain that it does
not know hides something that a verdict depends on, the run is refused.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from langchain_core.callbacks import BaseCallbackManager, manager
from langchain_core.output_parsers import BaseCumulativeTransformOutputParser
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool

from kyvvu_core import KyvvuConfigError
from kyvvu_langchain import batches

_MANAGER = vars(manager)
_TOOLS = vars(sys.modules[BaseTool.__module__])
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_INVOKING = ("invoke", "ainvoke")
_LASTING = {*_INVOKING, "generate", "agenerate", "_call_with_config", "_acall_with_config"}
_GRAPHS = "langgraph.pregel.main"
_PACKAGES = ("langchain", "langgraph")
_OWN_FRAMES = 3
"""Skipped in the search for a tool, since each frame that is walked through has to be built."""
_PLACEHOLDER = {"input": ""}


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

    def __init__(self, name: str, text: str, event: Mapping[str, Any]) -> None:
        self.name, self.given, self.id = name, event.get("inputs"), event.get("tool_call_id")
        self.input = text if self.given is None else self.given
        frame: FrameType | None = sys._getframe(_OWN_FRAMES)
        while frame and frame.f_globals is not _TOOLS:
            frame = frame.f_back
        if frame is None:
            self.is_unreadable = Caller(event).module.startswith(("langchain_core.", "asyncio."))
            return
        held = frame.f_locals
        tool = held.get("self")
        if tool is None or "tool_input" not in held:
            self.is_unreadable = True
        elif tool.name == name:
            self.tool, self.tool_input, self._frame = tool, held["tool_input"], frame
            self.is_async = _is_async(frame)

    def returned(self, output: Any) -> tuple[Any, Any]:
        """The tool's result and artifact, before LangChain made `output` of them."""
        held = self._frame.f_locals if self._frame else {}
        return held.get("content", output), held.get("artifact")


class Caller:
    """The LangChain method that is starting a run. Build it on that method's own stack."""

    def __init__(self, event: Mapping[str, Any]) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals is not _MANAGER:
            frame = frame.f_back
        self._firing = frame
        while frame and frame.f_globals is _MANAGER:
            self._firing, frame = frame, frame.f_back
        if frame and frame.f_code.co_name == "<listcomp>":
            frame = frame.f_back
        self._frame, self._item = frame, batches.items.get(event["run_id"])
        self._locals = frame.f_locals if frame else {}
        self._method = frame.f_code.co_name if frame else ""
        self.module: str = frame.f_globals.get("__name__", "") if frame else ""
        self.is_graph = self.module == _GRAPHS and {"config", "checkpointer"} <= {*self._locals}
        self.thread_id = _thread_id(self._item.config if self._item else _config_in(frame))
        if self.thread_id is None:
            self.thread_id = (event.get("metadata") or {}).get("thread_id")

    @property
    def own_thread_id(self) -> Any:
        """The `thread_id`, unless it was only inherited from the run around."""
        is_inherited = self.thread_id == _thread_id(var_child_runnable_config.get())
        return None if is_inherited else self.thread_id

    def passes_on(self, handler: object) -> bool:
        """Whether the handler is in the call's config, and not just in its runnable."""
        firing = self._firing.f_locals.get("self") if self._firing else None
        return handler in getattr(firing, "inheritable_handlers", [handler])

    def real_input(self, given: Any) -> Any:
        """A streamed chain announces a placeholder, and holds its first chunk of input."""
        if not (type(given) is dict and type(given.get("input")) is str and given == _PLACEHOLDER):
            return given
        if "final_input" not in self._locals:
            is_users = any(each is given for each in self._locals.values()) or self._item
            if is_users or not self.module.startswith("langchain_core."):
                return given
            raise unreadable("a streamed chain's input")
        held = self._locals["final_input"]
        if not (type(held).__name__[0] == "_" and type(held).__module__ == self.module):
            return held
        if not hasattr(held, "value"):
            raise unreadable("a streamed chain's input")
        return held.value

    @property
    def checkpointed_thread(self) -> str | None:
        has_checkpoints = self.is_graph and self._locals["checkpointer"] not in (None, False)
        return str(self.thread_id) if has_checkpoints and self.thread_id is not None else None

    @property
    def is_streamed(self) -> bool:
        """Whether its caller sees the output before the run ends."""
        # A graph's `invoke` reads its own stream.
        outer = self._frame.f_back if self._frame and self.is_graph else None
        if outer and outer.f_globals.get("__name__") == _GRAPHS:
            return outer.f_code.co_name not in _INVOKING
        return "stream" in self._method

    @property
    def ends_in_parser(self) -> bool:
        """Whether it is a sequence whose last step streams the values in a model's JSON."""
        last = getattr(self._locals.get("self"), "last", None)
        return isinstance(last, BaseCumulativeTransformOutputParser)

    @property
    def lifetime(self) -> object | None:
        """An object that is freed only after the run is over, however it ended."""
        if self._item or not (self._firing and self._frame):
            return self._item
        is_gathered = _is_async(self._firing) and not _is_async(self._frame)
        holds_it = self.module.startswith("langchain_core.") and self._method in _LASTING
        return self._firing.f_locals.get("self") if holds_it or is_gathered else None

    def node_writes(self) -> Any:
        """The list in which LangGraph gathers a node's update."""
        configurable = (self._locals.get("config") or {}).get("configurable") or {}
        return getattr(configurable.get("__pregel_send"), "__self__", [])

    def report_pauses_to(self, handler: Any) -> None:
        """A graph tells of pauses only to the handlers in its config, which is its own copy."""
        config = self._locals.get("config", {})
        given = config.get("callbacks") or []
        if isinstance(given, BaseCallbackManager):
            config["callbacks"] = given.copy()
            config["callbacks"].add_handler(handler)
        elif handler not in given:
            config["callbacks"] = [*given, handler]


def _config_in(frame: FrameType | None) -> Any:
    """A model's `generate` is not given the config, which stays in the `invoke` that called it."""
    while frame and "config" not in frame.f_locals and "generate" in frame.f_code.co_name:
        frame = frame.f_back
    is_langchains = frame and frame.f_globals.get("__name__", "").startswith(_PACKAGES)
    return frame.f_locals.get("config") if frame and is_langchains else None


def _thread_id(config: Any) -> Any:
    configurable = config.get("configurable") if isinstance(config, dict) else None
    return (configurable or {}).get("thread_id")


def _is_async(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _ASYNC)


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
