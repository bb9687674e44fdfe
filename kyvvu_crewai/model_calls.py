"""Model calls: each request is judged as it is about to be sent, and ends with its token usage."""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any

from crewai.events.stream_context import add_stream_sink, reset_stream_sinks
from crewai.events.types.llm_events import LLMCallCompletedEvent
from crewai.hooks.dispatch import InterceptionPoint
from crewai.hooks.llm_hooks import model_call_hooks_already_dispatched
from crewai.types.usage_metrics import UsageMetrics

from kyvvu_core import setting
from kyvvu_crewai.action import MODEL, TOOL, Action, metadata_of, offered_name
from kyvvu_crewai.hooks import has_other_hooks, hook
from kyvvu_crewai.kickoff import Calls, Kickoff, current, current_or_adopted, listeners
from kyvvu_crewai.texts import has_files, prompt
from kyvvu_crewai.tool_calls import as_step
from kyvvu_crewai.wrapping import Function, Invocation, has_handler, off_loop, run_now, wrapped

_running: ContextVar[ModelCall | None] = ContextVar("kyvvu_model_call", default=None)


def hosted_tools(llm: Any) -> list[str]:
    """The tools that a model's provider runs by itself."""
    return [offered_name(name) for name in getattr(llm, "builtin_tools", None) or ()]


class ModelCall:
    calls: Calls | None = None
    """None until it is judged."""
    has_ended = False

    def __init__(self, invocation: Invocation, llm: Any, messages: Any, *offered: Any) -> None:
        """`offered` are the tools and the response model."""
        self.invocation, self.llm, self.messages, self.offered = invocation, llm, messages, offered
        self.agent = invocation.argument(6, "from_agent")
        self.metadata = metadata_of(self.agent, invocation.argument(5, "from_task"))
        self._hosted: list[Calls] = []
        self._reported, self._chunks = UsageMetrics(), list[str]()
        self._total_before = self._lifetime_usage()

    async def make(self, waits_for_hooks: bool = False) -> Any:
        """Make the call in the caller's kickoff. Outside any, it is one by itself."""
        run = partial(self._run, waits_for_hooks)
        if kickoff := current_or_adopted(getattr(self.agent, "crew", None)):
            with kickoff.entered():
                return await run(kickoff)
        if not listeners:
            return await self.invocation.proceed()
        return await Kickoff(self.llm, list(listeners)).run(run, self.invocation.is_async)

    async def _run(self, waits_for_hooks: bool, kickoff: Kickoff) -> Any:
        self.kickoff, invocation = kickoff, self.invocation
        if functions := invocation.argument(4, "available_functions"):
            governed = {name: self._governed(name, each) for name, each in functions.items()}
            invocation.replace(4, "available_functions", governed)
        # A sink gets this context's events at once. The bus would pass them on too late.
        sinks = add_stream_sink(self._on_event)
        try:
            if not waits_for_hooks:
                await self._admit(self._action(self.messages), invocation.is_async)
            with setting(_running, self):
                result = await invocation.proceed()
        except BaseException as error:
            await off_loop(invocation.is_async, self._end, None, error)
            raise
        finally:
            reset_stream_sinks(sinks)
        await off_loop(invocation.is_async, self._end, result)
        kickoff.check(even_if_ended=True)
        return result

    def _action(self, messages: Any) -> Action:
        text = self.kickoff.text_of(prompt(self.llm, messages, *self.offered))
        return Action(MODEL, str(getattr(self.llm, "model", self.llm)), text, self.metadata)

    async def _admit(self, action: Action, is_async: bool) -> None:
        """Once the request is sent nothing can stop a hosted tool, so each counts as used."""
        for name in hosted_tools(self.llm)[len(self._hosted) :]:
            self._hosted.append(Calls(self.kickoff, Action(TOOL, name, {}, self.metadata)))
            await self._hosted[-1].admit_for(is_async)
        self.calls = Calls(self.kickoff, action)
        await self.calls.admit_for(is_async)

    def judge_after_hooks(self, messages: list[Any]) -> None:
        """Other hooks may have rewritten `messages`. Some providers show them no system text."""
        if isinstance(self.messages, list) and not any(map(_is_system, messages)):
            messages = [*filter(_is_system, self.messages), *messages]
        action = self._action(messages)
        if self.calls is None or self.kickoff.is_worse(action, self.calls.action):
            if self.calls:
                self.calls.fail("superseded")
            run_now(self._admit(action, is_async=False))

    def is_passed_on_as(self, call: Invocation) -> bool:
        """Whether `call` is this very call, on its way to a base class or another model object."""
        outermost = getattr(type(call.subject), call.method)
        is_super = inspect.unwrap(outermost) is not inspect.unwrap(call.function)
        is_same = call.argument(1, "messages") is self.messages
        return not self.has_ended and (is_same or (call.subject is self.llm and is_super))

    def _on_event(self, source: Any, event: Any) -> None:
        if _running.get() is not self:
            return
        if type(event) is LLMCallCompletedEvent:
            usage = UsageMetrics.from_provider_dict(event.usage)
            self._reported.add_usage_metrics(usage or UsageMetrics())
        elif hasattr(event, "chunk") and not getattr(event, "tool_call", None):
            self._chunks.append(event.chunk)

    def _end(self, result: Any, error: BaseException | None = None) -> None:
        self.has_ended, streamed = True, "".join(self._chunks)
        usage = self._usage(error or result)
        for calls in self._hosted:
            calls.fail(error) if error else calls.complete()
        if self.calls:
            self.calls.fail(error, usage, streamed) if error else self.calls.complete(result, usage)
        if streamed and self.kickoff.streamed is not None:
            self.kickoff.streamed.append(streamed)
        if isinstance(result, str) and self.agent is None:
            self.kickoff.remember_answer(result)

    def _usage(self, outcome: Any) -> Any:
        """The provider's count, from wherever CrewAI has left it. With none, the core estimates."""
        if self._reported.total_tokens:
            return self._reported
        # The error for a reply that was cut short holds that reply, as a converted output does.
        for name in ("completion", "last_completion", "_raw_response"):
            if usage := getattr(getattr(outcome, name, None), "usage", None):
                return usage
        # Calls that overlap on one model object may count too much here.
        return self._lifetime_usage().delta_since(self._total_before)

    def _lifetime_usage(self) -> UsageMetrics:
        return getattr(self.llm, "get_token_usage_summary", UsageMetrics)()

    def _governed(self, name: str, function: Function) -> Function:
        """One of `available_functions`, which the model class runs with no hook."""
        if getattr(function, "__module__", None) == "crewai.utilities.reasoning_handler":
            return function  # It only hands an agent's plan back, as the model's reply.

        async def run_as_tool(call: Invocation) -> Any:
            self._end([{"name": name, "arguments": call.kwargs}])
            action = Action(TOOL, offered_name(name), call.kwargs, self.metadata, function)
            with setting(_running, None):
                return await as_step(call, action)

        return wrapped(name, function, run_as_tool)


def _is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "system"


async def call_model(call: Invocation) -> Any:
    if (outer := _running.get()) and outer.is_passed_on_as(call):
        return await call.proceed()
    llm, messages = call.subject, call.argument(1, "messages")
    offered = call.argument(2, "tools"), call.argument(7, "response_model")
    return await ModelCall(call, llm, messages, *offered).make(_hooks_may_redact(call, messages))


def _hooks_may_redact(call: Invocation, messages: Any) -> bool:
    """Whether the provider's class lets other hooks rewrite the prompt before it sends anything."""
    return (
        call.function.__module__.startswith("crewai.")
        and has_other_hooks(InterceptionPoint.PRE_MODEL_CALL)
        and not model_call_hooks_already_dispatched()
        and call.subject.llm_type != "gemini"  # Its hooks get a partial copy.
        and not (isinstance(messages, list) and any(map(has_files, messages)))
    )


async def count_tokens(call: Invocation) -> Any:
    """In a kickoff, an estimate takes the place of the request. Outside, it is a model call."""
    request = call.subject, call.argument(1, "messages"), call.argument(2, "tools")
    if kickoff := current():
        return len(str(kickoff.text_of(prompt(*request))).encode()) // 4 + 1
    return await ModelCall(call, *request).make()


async def convert_output(call: Invocation) -> Any:
    converter = call.subject
    return await ModelCall(call, converter.llm, converter.content, None, converter.model).make()


@hook(InterceptionPoint.PRE_MODEL_CALL, "last")
def _before_model(context: Any) -> None:
    llm, running = context.llm, _running.get()
    if context.executor is not None:
        if not has_handler(replaced := llm.call, call_model):

            def call_replaced(_: Any, *args: Any, **kwargs: Any) -> Any:
                return replaced(*args, **kwargs)

            llm.call = MethodType(wrapped("call", call_replaced, call_model), llm)
    elif running and not running.has_ended:
        running.judge_after_hooks(context.messages)
    else:
        # No wrapper is around this call, so it is judged here and its reply stays unknown.
        run_now(ModelCall(Invocation("call", lambda: None, [], {}), llm, context.messages).make())
