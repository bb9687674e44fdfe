"""Letting one item of a batch fail alone.

LangChain fires the callbacks of all the items in one loop, so an error from one fails them all.
Its batch methods are wrapped to take that error, and put it in the place of the item's output.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

from langchain_core.runnables.config import RunnableConfig, get_config_list
from langchain_core.utils.uuid import uuid7


@dataclass
class Item:
    config: RunnableConfig
    batch_inputs: list[Any]
    index: int
    error: Exception | None = None

    def withhold_input(self) -> None:
        """Or a `Runnable` that fires no callbacks would still get it."""
        self.batch_inputs[self.index] = ""


items: WeakValueDictionary[UUID, Item] = WeakValueDictionary()
"""By the id of its run, for as long as its batch lasts."""


class _Batch:
    def __init__(self, call: inspect.BoundArguments) -> None:
        self.call, given = call, call.arguments
        given["config"] = get_config_list(given.get("config"), len(given["inputs"]))
        inputs = given["inputs"] = list(given["inputs"])
        self._items = [Item(config, inputs, at) for at, config in enumerate(given["config"])]
        for item in self._items:
            item.config["run_id"] = run_id = item.config.get("run_id") or uuid7()
            items[run_id] = item

    def with_errors(self, outputs: list[Any]) -> list[Any]:
        for item in self._items:
            if item.error and not self.call.arguments.get("return_exceptions"):
                raise item.error
            if item.error:
                outputs[item.index] = item.error
        return outputs


def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
    bind = inspect.signature(method).bind

    def run(*args: Any, **kwargs: Any) -> list[Any]:
        batch = _Batch(bind(*args, **kwargs))
        return batch.with_errors(method(*batch.call.args, **batch.call.kwargs))

    async def run_async(*args: Any, **kwargs: Any) -> list[Any]:
        batch = _Batch(bind(*args, **kwargs))
        return batch.with_errors(await method(*batch.call.args, **batch.call.kwargs))

    return run_async if inspect.iscoroutinefunction(method) else run
