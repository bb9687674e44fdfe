"""`@kv.step`: a function call as a step."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

from kyvvu_core.client.binding import binder
from kyvvu_core.client.task_calls import TaskCalls
from kyvvu_core.events.texts import text_of
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.decorated import MARK, Decoration, offered
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS, Pair, checked_pair, checked_text
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject, Path

Function = Callable[..., Any]


@dataclass(frozen=True)
class StepDecorator:
    kyvvu: TaskCalls
    pair: Pair
    step_name: str | None
    properties: JsonObject | None
    meta: JsonObject | None
    private: tuple[Path, ...]

    def __call__(self, function: Function) -> Function:
        if isinstance(function, (staticmethod, classmethod)):
            return type(function)(self(function.__func__))
        body = function if inspect.isroutine(function) else _body_of(function)
        name = self.step_name or getattr(function, "__name__", None) or body.__name__
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
            raise TypeError(f"{name} is a generator, so its body would run after its step ended")
        name = checked_text("step_name", name)
        wrap = self._boundary if self.pair[0] in TASK_BOUNDARY_KINDS else self._step
        wrapper = wrap(function, name, inspect.iscoroutinefunction(body))
        own = dict(vars(wrapper))
        vars(functools.update_wrapper(wrapper, function)).update(own)
        return wrapper

    def _step(self, function: Function, name: str, is_async: bool) -> Function:
        kyvvu, bind = self.kyvvu, binder(function)
        lifecycle, describer = kyvvu.runner.lifecycle, kyvvu.runner.describer
        (kind, verb), properties, meta, private = (
            self.pair,
            self.properties,
            self.meta,
            self.private,
        )
        if tool := kyvvu.tools.get(name):
            checked_pair(*tool.over(self.pair))

        def describe(arguments: Mapping[str, Any]) -> Step:
            event = {"kind": kind, "verb": verb, "name": name}
            tool = describer.toolbox.find(name)
            is_model = ((tool and tool.kind) or kind) == "step.model"
            extra = {"text": text_of(arguments)} if is_model and "text" not in arguments else None
            return describer.step(event, arguments, extra, properties, True, None, meta, private)

        decoration = Decoration(kyvvu, self.step_name, describe, meta, private)

        def call_for(arguments: JsonObject) -> Call:
            """One that is running already if a framework has judged it, as its tool."""
            taken = (offer := offered.get()) and offer.take(decoration, arguments)
            return taken or Call(lifecycle, kyvvu.require_task(), describe(arguments), arguments)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            call = call_for(bind(args, kwargs))
            if is_own := call.handle is None:
                call.admit()
            try:
                for watch in kyvvu.call_watchers if is_own else ():
                    watch(call)
                result = function(*args, **kwargs)
            except BaseException as error:
                if is_own:  # Only a framework can tell its own pauses from failures.
                    call.fail(error)
                raise
            if type(result) is CoroutineType:
                # An async function behind a plain wrapper: its body is still to run.
                return _finish(call, is_own, lambda: result)
            call.complete(result)
            return result

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            def watched() -> Any:
                for watch in kyvvu.call_watchers if is_own else ():
                    watch(call)
                return function(*args, **kwargs)

            call = call_for(bind(args, kwargs))
            if is_own := call.handle is None:
                await call.aadmit()
            return await _finish(call, is_own, watched)

        chosen = async_wrapper if is_async else wrapper
        setattr(chosen, MARK, decoration)
        return chosen

    def _boundary(self, function: Function, name: str, is_async: bool) -> Function:
        kyvvu, kind, bind = self.kyvvu, self.pair[0], binder(function)

        @contextmanager
        def crossing(args: tuple[Any, ...], kwargs: JsonObject) -> Iterator[None]:
            context = {"name": name, "kwargs": bind(args, kwargs)}
            details: Any = {"context": context, "properties": self.properties, "meta": self.meta}
            if kind == "task.start":
                kyvvu.start_task(**details)
                task = kyvvu.require_task()
                try:
                    yield
                except BaseException as error:
                    kyvvu.runner.end_task(task, None, error)
                    raise
                return
            # The body may hold steps of its own, so the boundary is recorded after it.
            task, lifecycle = kyvvu.require_task(), kyvvu.runner.lifecycle
            step = kyvvu.runner.describer.boundary(kind, context, self.properties, self.meta)
            if (boundary := Call(lifecycle, task, step)).check().action == "block":
                boundary.admit()
            yield
            end = {"task.end": kyvvu.end_task, "task.idle": kyvvu.idle_task}
            end.get(kind, kyvvu.error_task)(task.id, **details)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with crossing(args, kwargs):
                return function(*args, **kwargs)

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            with crossing(args, kwargs):
                return await function(*args, **kwargs)

        return async_wrapper if is_async else wrapper


async def _finish(call: Call, is_own: bool, action: Function) -> Any:
    if is_own:
        return await call.afinish_with(action)
    result = await action()
    await call.acomplete(result)
    return result


def _body_of(function: Any) -> Function:
    body: Function = function.func if isinstance(function, functools.partial) else function.__call__
    return body
