"""`@kv.step`: a function call as a step."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from kyvvu_core.client.binding import binder
from kyvvu_core.integration.decorated import DeclaredStep, standing_in
from kyvvu_core.integration.runner import KyvvuRunner
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.behavior import (
    TASK_BOUNDARY_KINDS,
    ActionKind,
    Pair,
    checked_pair,
    checked_text,
)
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject

if TYPE_CHECKING:
    from kyvvu_core.client.kyvvu import Kyvvu

Function = Callable[..., Any]


class DecoratorRunner(KyvvuRunner):
    boundary_contexts = {
        kind: ({"kind": kind.value},) for kind in ActionKind if kind in TASK_BOUNDARY_KINDS
    }


@dataclass(frozen=True)
class StepDecorator:
    kyvvu: Kyvvu
    pair: Pair
    step_name: str | None
    properties: JsonObject | None
    meta: JsonObject | None
    private: tuple[str, ...]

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
        kyvvu, runner, bind = self.kyvvu, self.kyvvu.runner, binder(function)
        kind, verb = self.pair
        properties, meta, private = self.properties, self.meta, self.private

        def describe(arguments: JsonObject) -> Step:
            context = {"kind": kind, "verb": verb, "name": name}
            return runner.build_step(context, arguments, properties=properties, is_tool=True)

        if tool := kyvvu.tools.get(name):
            checked_pair(*tool.over(self.pair))
        declared = DeclaredStep(kyvvu, self.step_name, describe, meta, private)

        def prepare(args: tuple[Any, ...], kwargs: JsonObject) -> tuple[Task | None, Step]:
            """With no task, the step has begun: a framework judged this call as its tool."""
            arguments = bind(args, kwargs)
            if (offer := standing_in.get()) and (begun := offer.take(declared, arguments)):
                return None, begun
            task = runner.require_task()
            step = describe(arguments)
            step.meta, step.private = meta, private
            return task, step

        def fail(step: Step, error: BaseException) -> None:
            # Only a framework can tell its own pauses from failures.
            if not (offer := standing_in.get()) or offer.step is not step:
                runner.fail_step(step, error)

        def finish(step: Step, result: Any) -> Any:
            runner.finish_step(step, result)
            return result

        async def finish_when_done(step: Step, run: Callable[[], Awaitable[Any]]) -> Any:
            try:
                result = await run()
            except BaseException as error:
                await runner.off_loop(fail, step, error)
                raise
            return (
                await runner.off_loop(finish, step, result)
                if runner.may_wait
                else finish(step, result)
            )

        def call(*args: Any, **kwargs: Any) -> Any:
            task, step = prepare(args, kwargs)
            if task:
                runner.begin_step(task, step)
                for watch in kyvvu.step_watchers:
                    watch(step)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                fail(step, error)
                raise
            if type(result) is CoroutineType:
                # An async function behind a plain wrapper: its body is still to run.
                return finish_when_done(step, lambda: result)
            return finish(step, result)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            task, step = prepare(args, kwargs)
            if task:
                if runner.may_wait:
                    await runner.begin_step_async(task, step)
                else:
                    runner.begin_step(task, step)
                for watch in kyvvu.step_watchers:
                    watch(step)
            return await finish_when_done(step, lambda: function(*args, **kwargs))

        return declared.mark(call_async if is_async else call)

    def _boundary(self, function: Function, name: str, is_async: bool) -> Function:
        kyvvu, kind, bind = self.kyvvu, self.pair[0], binder(function)

        @contextmanager
        def crossing(args: tuple[Any, ...], kwargs: JsonObject) -> Iterator[None]:
            context = {"name": name, "kwargs": bind(args, kwargs)}
            details: Any = {"context": context, "properties": self.properties, "meta": self.meta}
            if kind == "task.start":
                kyvvu.start_task(**details)
                task = kyvvu.runner.require_task()
                try:
                    yield
                except BaseException as error:
                    kyvvu.runner.abort_task(task, error)
                    raise
                return
            # The body may hold steps of its own, so the boundary is recorded after it.
            task = kyvvu.runner.require_task()
            step = kyvvu.runner.build_boundary(kind, context, self.properties, self.meta)
            if kyvvu.runner.check_step(task, step):
                kyvvu.runner.record_boundary(task, step)
            yield
            end = {"task.end": kyvvu.end_task, "task.idle": kyvvu.idle_task}
            end.get(kind, kyvvu.error_task)(task.id, **details)

        def call(*args: Any, **kwargs: Any) -> Any:
            with crossing(args, kwargs):
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with crossing(args, kwargs):
                return await function(*args, **kwargs)

        return call_async if is_async else call


def _body_of(function: Any) -> Function:
    body: Function = function.func if isinstance(function, functools.partial) else function.__call__
    return body
