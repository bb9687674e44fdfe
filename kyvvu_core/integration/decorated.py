"""A `@kv.step` function that a framework runs as a tool is one step, not two.

The integration judges the call as the decorator would have described it::

    declared = DeclaredStep.of(function, kv)
    step = runner.build_step(context, input, is_tool=True, tool=declared.as_tool(arguments))
    declared.stand_in(step, arguments)
    runner.begin_step(task, step)

The decorator then takes that step for its own, and finishes it with the function's result. If
anything is not as announced, it judges the call itself.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kyvvu_core.events.tools import Tool
from kyvvu_core.vocabulary.capture import TooLarge, captured
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject, deep_merge, lookup

if TYPE_CHECKING:
    from kyvvu_core.client.kyvvu import Kyvvu

_MARK = "__kyvvu_step__"


@dataclass(frozen=True, eq=False)
class DeclaredStep:
    """What `@kv.step` says about a function."""

    kyvvu: Kyvvu
    step_name: str | None
    """Only a name that was given to the decorator."""
    describe: Callable[[JsonObject], Step]
    meta: JsonObject | None
    private: tuple[str, ...]

    @staticmethod
    def of(function: object, kyvvu: Kyvvu) -> DeclaredStep | None:
        """The declaration of `function`, if this client's decorator made one."""
        found = getattr(function, _MARK, None)
        return found if isinstance(found, DeclaredStep) and found.kyvvu is kyvvu else None

    def mark(self, function: Callable[..., Any]) -> Callable[..., Any]:
        setattr(function, _MARK, self)
        return function

    def as_tool(self, arguments: JsonObject, own: Tool | None = None) -> Tool:
        """The classification of one call. How the tool classifies itself is laid over it."""
        step = self.describe(arguments)
        if lookup(step.properties, ("target", "resource_type")) == "unknown":
            # The framework's template knows better.
            target = {**step.properties["target"]}
            del target["resource_type"]
            step.properties = {**step.properties, "target": target}
        kind, verb = own.over(step.pair) if own else step.pair
        properties = deep_merge(step.properties, own.properties if own else {})
        return Tool.model_construct(kind=kind, verb=verb, properties=properties)

    def stand_in(self, step: Step, arguments: JsonObject) -> None:
        """Once begun, `step` stands for one call with these arguments, made from this context."""
        step.private = self.private
        if self.meta:
            step.meta = {**self.meta, **(step.meta or {})}
        if not step.refusal:
            standing_in.set(_Offer(self, step, captured(arguments)))


class _Offer:
    def __init__(self, declared: DeclaredStep, step: Step, arguments: JsonObject) -> None:
        self.declared, self.step, self.arguments = declared, step, arguments
        self.taken = threading.Lock()

    def take(self, declared: DeclaredStep, arguments: JsonObject) -> Step | None:
        step = self.step
        if declared is not self.declared or not step.began or step.output is not None:
            return None
        # The rest of the arguments are the framework's own, such as `self` or a graph's state.
        shared = self.arguments.keys() & arguments.keys()
        try:
            same = all(captured(arguments[name]) == self.arguments[name] for name in shared)
        except TooLarge:
            return None
        return step if same and self.taken.acquire(blocking=False) else None


standing_in: ContextVar[_Offer | None] = ContextVar("kyvvu_standing_in", default=None)
