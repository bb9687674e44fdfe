"""`@kv.step`: a function call as a step."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kyvvu_core.behavior import TASK_BOUNDARY_KINDS, ActionKind, Pair, checked_text
from kyvvu_core.declared import DeclaredStep, standing_in
from kyvvu_core.runner import KyvvuRunner
from kyvvu_core.step import Step
from kyvvu_core.task import Task
from kyvvu_core.values import JsonObject

if TYPE_CHECKING:
    from kyvvu_core.client import Kyvvu

Function = Callable[..., Any]
Binder = Callable[[tuple[Any, ...], JsonObject], JsonObject]


class DecoratorRunner(KyvvuRunner):
    boundary_contexts = {
        kind: ({"kind": kind.value},) for kind in ActionKind if kind in TASK_BOUNDARY_KINDS
    }
    _finders: tuple[Callable[[], Task | None], ...] = ()

    def find_tasks_with(self, finder: Callable[[], Task | None]) -> None:
        """Ask `finder` for the caller's task when none is current.

        For a framework that knows which run is calling, but has no place to make a task current.
        """
        self._finders = (*self._finders, finder)

    def current_task(self) -> Task | None:
        task = self._agent.current.get()
        if task is None or task.closed_by:
            return next(filter(None, (find() for find in self._finders)), task)
        return task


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
        runner, bind = self.kyvvu.runner, binder(function)
        (kind, verb), properties, meta, private = (
            self.pair,
            self.properties,
            self.meta,
            self.private,
        )

        def describe(arguments: JsonObject) -> Step:
            context = {"kind": kind, "verb": verb, "name": name}
            return runner.build_step(context, arguments, properties=properties, is_tool=True)

        declared = DeclaredStep(self.kyvvu, self.step_name, describe, meta, private)

        def begin(args: tuple[Any, ...], kwargs: JsonObject) -> Step:
            arguments = bind(args, kwargs)
            if (offer := standing_in.get()) and (begun := offer.take(declared, arguments)):
                return begun
            task = runner.require_task()
            step = describe(arguments)
            step.meta, step.private = meta, private
            return runner.begin_step(task, step)

        def fail(step: Step, error: BaseException) -> None:
            # Only a framework can tell its own pauses from failures.
            if not (offer := standing_in.get()) or offer.step is not step:
                runner.fail_step(step, error)

        def finish(step: Step, result: Any) -> Any:
            if step.kind == "step.gate":
                runner.finish_step(step, result, decision=gate_decision(result))
            else:
                runner.finish_step(step, result)
            return result

        def call(*args: Any, **kwargs: Any) -> Any:
            step = begin(args, kwargs)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                fail(step, error)
                raise
            return finish(step, result)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            step = begin(args, kwargs)
            try:
                result = await function(*args, **kwargs)
            except BaseException as error:
                fail(step, error)
                raise
            return finish(step, result)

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


def gate_decision(result: Any) -> str:
    """A gate that returns nothing, or something true, passes. What may mean no is a denial."""
    if result is None:
        return "pass"
    if isinstance(result, dict) and "decision" in result:
        return "pass" if result["decision"] == "pass" else "deny"
    if isinstance(result, tuple) and result and result[0] is False:
        return "deny"
    if inspect.isawaitable(result) or (isinstance(result, str) and result == "deny"):
        return "deny"
    try:
        return "pass" if result else "deny"
    except Exception:
        return "deny"


def binder(function: Function) -> Binder:
    """Gives a call's arguments by parameter name, defaults included."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    names = frozenset(signature.parameters)
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    rest = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)

    def bind_fully(args: tuple[Any, ...], kwargs: JsonObject) -> JsonObject:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        # Extra keywords are arguments like any other, so policies find them at `input.<name>`.
        return {**bound.arguments[rest], **bound.arguments} if rest else dict(bound.arguments)

    def bind(args: tuple[Any, ...], kwargs: JsonObject) -> JsonObject:
        arguments = {}
        if len(args) <= len(positional):
            for index, value in enumerate(args):
                arguments[positional[index]] = value
            arguments |= kwargs
            if len(arguments) == len(args) + len(kwargs) and names.issuperset(kwargs):
                arguments = arguments if len(arguments) == len(names) else defaults | arguments
                if len(arguments) == len(names):
                    return arguments
        return bind_fully(args, kwargs)

    plain = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return bind if all(each.kind in plain for each in parameters) else bind_fully
