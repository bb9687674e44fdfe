"""Model calls: judged at CrewAI's hook, and completed when the model's own method returns.

No hook follows a reply that calls a tool, a failure or an `acall`, and none at all comes with a
direct call of a user's own class. So `call` and `acall` of every model class are wrapped.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from crewai.events.stream_context import add_stream_sink, reset_stream_sinks
from crewai.events.types.llm_events import LLMCallCompletedEvent
from crewai.hooks.dispatch import InterceptionPoint
from crewai.hooks.llm_hooks import model_call_hooks_already_dispatched
from crewai.llms.base_llm import BaseLLM
from crewai.types.usage_metrics import UsageMetrics

from kyvvu_core import setting
from kyvvu_crewai.action import MODEL, TOOL, Action, metadata, spelled
from kyvvu_crewai.errors import Stop
from kyvvu_crewai.kickoff import Admitted, Kickoff, current, current_or_adopted, finish, join
from kyvvu_crewai.tool_calls import as_step
from kyvvu_crewai.wiring import Function, Invocation, hook, wrap, wrapped
from kyvvu_crewai.words import prompt_text

_announced: ContextVar[ModelCall | None] = ContextVar("kyvvu_announced_call", default=None)
"""Judged at an agent's hook, and not yet made."""
_running: ContextVar[ModelCall | None] = ContextVar("kyvvu_model_call", default=None)


def hosted_tools(llm: Any) -> list[str]:
    """The tools that a model's provider runs by itself."""
    return [spelled(name) for name in getattr(llm, "builtin_tools", None) or ()]


class ModelCall:
    admitted: Admitted | None = None
    """None until it is judged, and empty once it is complete."""
    is_made = False
    total_before: UsageMetrics | None = None
    """The model object's tokens before the call."""

    def __init__(self, kickoff: Kickoff, llm: Any, messages: Any, about: dict[str, Any]) -> None:
        self.kickoff, self.llm, self.messages, self.about = kickoff, llm, messages, about
        self._hosted: Admitted = ()
        self._reported: list[UsageMetrics] = []

    def admit(self, messages: Any) -> None:
        """Once the request is sent nothing can stop a hosted tool, so each counts as used."""
        name = str(getattr(self.llm, "model", self.llm))
        action = Action(MODEL, name, {"messages": prompt_text(messages)}, self.about)
        try:
            for tool in hosted_tools(self.llm):
                self._hosted = [
                    *self._hosted,
                    *self.kickoff.admit(Action(TOOL, tool, {}, self.about)),
                ]
            self.admitted = self.kickoff.admit(action)
        except Stop as stop:
            finish(self._hosted, error=stop)
            raise

    def is_passed_on_as(self, made: Invocation) -> bool:
        """Whether `made` is this very call, on its way to a base class or another model object."""
        if self.admitted == []:
            return False
        outermost = getattr(type(made.subject), made.method)
        is_super = inspect.unwrap(outermost) is not inspect.unwrap(made.function)
        return made.argument(1, "messages") is self.messages or (
            made.subject is self.llm and is_super
        )

    def on_event(self, source: Any, event: Any) -> None:
        is_ours = type(event) is LLMCallCompletedEvent and _running.get() is self
        if is_ours and (usage := UsageMetrics.from_provider_dict(event.usage)):
            self._reported.append(usage)

    def finish(self, result: Any = None, error: BaseException | None = None) -> None:
        if self.admitted:
            admitted, self.admitted = self.admitted, []
            finish(self._hosted, error=error)
            finish(admitted, result, error, self._usage())

    def _usage(self) -> dict[str, Any] | None:
        used = self._reported
        if not used and self.total_before is not None:
            # A lifetime total: calls that overlap on one model object may count too much.
            used = [self.llm.get_token_usage_summary().delta_since(self.total_before)]
        usage = {
            "input_tokens": sum(each.prompt_tokens for each in used),
            "output_tokens": sum(each.completion_tokens for each in used),
            "total_tokens": sum(each.total_tokens for each in used),
        }
        return {"usage": usage} if usage["total_tokens"] else None

    def governed(self, name: str, function: Function) -> Function:
        """One of `available_functions`, which the model class runs with no hook."""
        if getattr(function, "__module__", None) == "crewai.utilities.reasoning_handler":
            return function  # It only hands an agent's plan back, as the model's reply.

        def step(call: Invocation) -> Iterator[None]:
            self.finish([{"name": name, "arguments": call.kwargs}])
            with setting(_running, None):
                yield from as_step(
                    call, Action(TOOL, spelled(name), call.kwargs, self.about, function)
                )

        return wrapped(name, function, step)


def _model_method(made: Invocation) -> Iterator[None]:
    llm, messages = made.subject, made.argument(1, "messages")
    if (outer := _running.get()) and outer.is_passed_on_as(made):
        yield
        return
    agent, task = made.argument(6, "from_agent"), made.argument(5, "from_task")
    with ExitStack() as stack:
        if not (kickoff := join(stack, getattr(agent, "crew", None), llm)):
            yield
            return
        call = _announced.get()
        if call is None or call.is_made or call.messages is not messages:
            call = ModelCall(kickoff, llm, messages, metadata(agent, task))
            if not _will_fire_hook(llm, made.method):
                call.admit(messages)
        if functions := made.argument(4, "available_functions"):
            governed = {name: call.governed(name, each) for name, each in functions.items()}
            made.replace(4, "available_functions", governed)
        stack.enter_context(setting(_running, call))
        # A sink hears this context's events at once. The bus would pass them on too late.
        stack.callback(reset_stream_sinks, add_stream_sink(call.on_event))
        call.is_made, call.total_before = True, llm.get_token_usage_summary()
        try:
            yield
        except BaseException as error:
            call.finish(error=error)
            raise
        call.finish(made.result)
        kickoff.check(even_if_ended=True)


def _token_count(count: Invocation) -> Iterator[None]:
    """Providers count tokens by sending the text. In a kickoff, an estimate takes its place."""
    if current():
        text = prompt_text(count.argument(1, "messages")) + str(count.argument(2, "tools") or "")
        count.function = lambda *_, **__: len(text.encode()) // 4 + 1
    yield


def _will_fire_hook(llm: Any, method: str) -> bool:
    """CrewAI's own classes do. Judged there, the prompt is as other hooks have left it."""
    is_built_in = getattr(llm, method).__module__.startswith("crewai.")
    return is_built_in and not model_call_hooks_already_dispatched()


def wrap_models() -> None:
    """Wrap the model classes that exist, and each one that is defined later."""
    BaseLLM.__pydantic_init_subclass__ = classmethod(_wrap_family)  # type: ignore[assignment,method-assign]
    for subclass in BaseLLM.__subclasses__():
        _wrap_family(subclass)


def _wrap_family(cls: type[BaseLLM], /, **options: Any) -> None:
    wrap(cls, ("call", "acall"), _model_method)
    if "get_input_tokens_count" in vars(cls):
        wrap(cls, ("get_input_tokens_count",), _token_count)
    for subclass in cls.__subclasses__():
        _wrap_family(subclass)


@hook(InterceptionPoint.PRE_MODEL_CALL, "last")
def _before_model(context: Any) -> None:
    call = _running.get() if context.executor is None else None
    if call and (call.llm is context.llm or call.admitted is not None):
        if call.admitted is None:
            call.admit(context.messages)
        return call.kickoff.check()
    about = metadata(context.agent, context.task)
    if kickoff := current_or_adopted(context.crew):
        call = ModelCall(kickoff, context.llm, context.messages, about)
        call.admit(context.messages)
        _announced.set(call)
    elif context.executor is None:
        # No wrapper is around this call, so it is judged alone and its outcome stays unknown.
        with ExitStack() as stack:
            if kickoff := join(stack, None, context.llm):
                ModelCall(kickoff, context.llm, context.messages, about).admit(context.messages)


@hook(InterceptionPoint.POST_MODEL_CALL, "last")
def _after_model(context: Any) -> None:
    """Completes a call whose model is not of a wrapped class."""
    call = _announced.get()
    if call and not call.is_made and call.llm is context.llm and _running.get() is None:
        _announced.set(None)
        call.finish(context.response)
