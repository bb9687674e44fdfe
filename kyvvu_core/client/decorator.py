"""`@kv.step`: a function call as a step."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import CoroutineType
from typing import Any

from kyvvu_core.client.binding import binder
from kyvvu_core.client.task_calls import TaskCalls
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.decorated import MARK, Decoration, offered
from kyvvu_core.integration.describer import Details
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS, Pair, checked_pair, checked_text
from kyvvu_core.vocabulary.resent import Resent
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
        body = _body_of(function)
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
        (kind, verb), meta, private = self.pair, self.meta, self.private
        details = Details(
            properties=self.properties, is_tool=True, is_function=True, meta=meta, private=private
        )
        if tool := kyvvu.tools.get(name):
            checked_pair(*tool.over(self.pair))
        details.usual = describer.usual({"kind": kind, "verb": verb, "name": name}, details)

        def describe(arguments: Mapping[str, Any], resent: Resent | None = None) -> Step:
            event = {"kind": kind, "verb": verb, "name": name}
            return describer.step(event, arguments, details, resent)

        decoration = Decoration(kyvvu, self.step_name, describe, meta, private)

        def call_for(arguments: JsonObject) -> Call:
            """One that is running already if a framework has judged it, as its tool."""
            if (offer := offered.get()) and (taken := offer.take(decoration, arguments)):
                return taken
            task = kyvvu.require_task()
            return Call(lifecycle, task, describe(arguments, task.resent), arguments)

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
        kyvvu, runner, kind, bind = self.kyvvu, self.kyvvu.runner, self.pair[0], binder(function)
        lifecycle, current = runner.lifecycle, kyvvu.agent.current

        def before(event: JsonObject) -> Task:
            if kind == "task.start":
                return runner.start_task(None, event, self.properties, self.meta)
            # The body may hold steps of its own, so any other boundary is recorded after it.
            step = runner.describer.boundary(kind, event, self.properties, self.meta)
            Call(lifecycle, task := kyvvu.require_task(), step).record_if_blocked()
            return task

        def after(task: Task, event: JsonObject, error: BaseException | None) -> None:
            if kind == "task.start" and error:
                runner.end_task(task, None, error)
            elif kind != "task.start" and not error:
                step = runner.describer.boundary(kind, event, self.properties, self.meta)
                lifecycle.begin(task, step)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            event = {"name": name, "kwargs": bind(args, kwargs)}
            task = before(event)
            if kind == "task.start":
                current.set(task)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                after(task, event, error)
                raise
            after(task, event, None)
            return result

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            event = {"name": name, "kwargs": bind(args, kwargs)}
            task = await lifecycle.in_thread_if_stored(partial(before, event))
            if kind == "task.start":
                current.set(task)
            try:
                result = await function(*args, **kwargs)
            except BaseException as error:
                await lifecycle.in_thread_if_stored(partial(after, task, event, error))
                raise
            await lifecycle.in_thread_if_stored(partial(after, task, event, None))
            return result

        return async_wrapper if is_async else wrapper


async def _finish(call: Call, is_own: bool, action: Function) -> Any:
    try:
        result = await action()
    except BaseException as error:
        if is_own:
            await call.afail(error)
        raise
    await call.acomplete(result)
    return result


def _body_of(function: Any) -> Function:
    if isinstance(function, partial):
        return _body_of(function.func)
    body: Function = function if inspect.isroutine(function) else function.__call__
    return body
