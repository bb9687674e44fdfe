"""A `@kv.step` function that a framework runs as a tool is one step, not two.

The turn judges the call as the decorator would have described it, and offers it. The decorator
takes that call for its own. If anything is not as announced, it judges the call itself.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from kyvvu_core.integration.call import Call
from kyvvu_core.policies.tools import Tool
from kyvvu_core.vocabulary.capture import TooLarge, captured
from kyvvu_core.vocabulary.step import Copied, Step
from kyvvu_core.vocabulary.values import JsonObject, Path, deep_merge, lookup

MARK = "__kyvvu_step__"
"""The attribute of a decorated function that holds its `Decoration`."""


@dataclass(frozen=True, eq=False)
class Decoration:
    """What `@kv.step` says about a function."""

    client: object
    step_name: str | None
    """Only a name that was given to the decorator."""
    describe: Callable[[Mapping[str, Any]], Step]
    meta: JsonObject | None
    private: tuple[Path, ...]

    @staticmethod
    def of(function: object, client: object) -> Decoration | None:
        """That of `function`, if this client's decorator made one."""
        found = getattr(function, MARK, None)
        return found if isinstance(found, Decoration) and found.client is client else None

    def as_tool(self, arguments: Mapping[str, Any], own: Tool | None) -> tuple[Tool, Copied | None]:
        """The classification of one call, and what its properties have from the arguments.

        How the tool classifies itself is laid over it.
        """
        step = self.describe(arguments)
        properties = deep_merge(step.properties, own.properties if own else {})
        if lookup(properties, ("target", "resource_type")) == "unknown":
            # The framework's template knows better.
            properties["target"] = {**properties["target"]}
            del properties["target"]["resource_type"]
        kind, verb = own.over(step.pair) if own else step.pair
        return Tool.model_construct(kind=kind, verb=verb, properties=properties), step.copied


class Offer:
    """Once admitted, `call` stands for one call of the function with the same arguments."""

    def __init__(self, decoration: Decoration, call: Call, arguments: JsonObject) -> None:
        self._decoration, self._call, self._arguments = decoration, call, arguments
        self._taken = threading.Lock()

    def for_call(self, call: Call) -> Offer:
        return Offer(self._decoration, call, self._arguments)

    def take(self, decoration: Decoration, arguments: JsonObject) -> Call | None:
        if decoration is not self._decoration or not self._call.is_running:
            return None
        # The rest of the arguments are the framework's own, such as `self` or a graph's state.
        shared = self._arguments.keys() & arguments.keys()
        try:
            same = all(captured(arguments[name]) == self._arguments[name] for name in shared)
        except TooLarge:
            return None
        return self._call if same and self._taken.acquire(blocking=False) else None


offered: ContextVar[Offer | None] = ContextVar("kyvvu_offered", default=None)
