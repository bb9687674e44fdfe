"""The ways to run a crew, a flow, an agent or a task, and the user's message that starts one."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from crewai import Agent, Crew, Task
from crewai.agents.agent_adapters.base_agent_adapter import BaseAgentAdapter
from crewai.flow import Flow, HumanFeedbackPending
from crewai.hooks.dispatch import InterceptionPoint
from crewai.lite_agent import LiteAgent
from crewai.types.streaming import CrewStreamingOutput
from crewai.utilities.agent_utils import is_inside_event_loop

from kyvvu_core import KyvvuConfigError, setting
from kyvvu_crewai import answers, hooks
from kyvvu_crewai.action import at_work, metadata_of, written_role
from kyvvu_crewai.hooks import hook
from kyvvu_crewai.kickoff import Kickoff, current, current_or_adopted, listeners
from kyvvu_crewai.run import Listener
from kyvvu_crewai.saved_state import RESUMES, TURNS, flow_key, state_of
from kyvvu_crewai.texts import plain_texts, user_turns
from kyvvu_crewai.wrapping import Handler, Invocation, off_loop, run_now

_KICKOFFS = ("kickoff", "kickoff_async", "akickoff")
_STREAMS = ("stream_events", "astream", "stream_turn")
_stream_listeners: ContextVar[Sequence[Listener]] = ContextVar("kyvvu_streaming", default=())
"""While a stream is read: the listeners that were open when it was asked for."""


async def govern(call: Invocation, listener: Listener | None = None) -> Any:
    """Govern a run by `listener` alone, or else as part of the caller's kickoff, or by all."""
    subject, method = call.subject, call.method
    if getattr(subject, "is_crewai_internal", False) or returns_coroutine(subject, method):
        return await call.proceed()
    if method in _STREAMS or (method in _KICKOFFS and getattr(subject, "stream", False) is True):
        return _held_back(await call.proceed(), call, partial(_run, listener=listener))
    return await _run(call, listener)


async def govern_each(call: Invocation) -> Any:
    """Each input is a kickoff, but their common stream gets its chunks straight from the models."""
    result = await call.proceed()
    is_stream = isinstance(result, CrewStreamingOutput)
    return _held_back(result, call, Invocation.proceed) if is_stream else result


def returns_coroutine(subject: Any, method: str) -> bool:
    """In an event loop, `Agent.kickoff` only hands back its async form."""
    return method == "kickoff" and isinstance(subject, Agent) and is_inside_event_loop()


def _all_listeners() -> list[Listener]:
    return list(dict.fromkeys([*_stream_listeners.get(), *listeners]))


async def _run(call: Invocation, listener: Listener | None) -> Any:
    if any(getattr(each, "restore_from", None) for each in (*call.args, *call.kwargs.values())):
        return (
            await call.proceed()
        )  # CrewAI runs a copy from that checkpoint, which comes here too.
    agent, task = _agent_and_task(call)
    outer = current_or_adopted(getattr(agent, "crew", None) if task else None)
    with setting(at_work, (agent, task, metadata_of(agent, task) if agent else {})):
        if outer and not listener:
            return await _run_inside(outer, call)
        if not (governors := [listener] if listener else _all_listeners()):
            return await call.proceed()
        state = await off_loop(call.is_async, state_of, call, outer.state.key if outer else "")
        kickoff = Kickoff(call.subject, governors, state)
        kickoff.streamed = [] if _stream_listeners.get() else None
        return await kickoff.run(partial(_run_with_messages, call, task), call.is_async)


async def _run_inside(outer: Kickoff, call: Invocation) -> Any:
    outer.check()
    state = None
    if call.subject is not outer.subject:
        state = await off_loop(call.is_async, state_of, call, outer.state.key)
        await off_loop(call.is_async, outer.take_in, state)
    with outer.entered(state):
        result = await call.proceed()
        if state and isinstance(result, HumanFeedbackPending):
            await off_loop(call.is_async, outer.keep_user, state)
    outer.check()
    return result


async def _run_with_messages(call: Invocation, task: Task | None, kickoff: Kickoff) -> Any:
    if message := _unhooked_message(call, task):
        await _record_user_message(kickoff, *message, call.is_async)
    result = await call.proceed()
    if isinstance(result, HumanFeedbackPending):
        kickoff.is_paused = True
        await off_loop(call.is_async, kickoff.keep_user, kickoff.state)
        await off_loop(call.is_async, answers.deliver_drafts, kickoff)
    else:
        await answers.judge_answer(kickoff, result, call.is_async)
    return result


def _agent_and_task(call: Invocation) -> tuple[Any, Task | None]:
    subject = call.subject
    if isinstance(subject, Task):
        return call.argument(1, "agent") or subject.agent, subject
    if isinstance(subject, (Agent, LiteAgent)):
        return subject, None if "kickoff" in call.method else call.argument(1, "task")
    return None, None


def _unhooked_message(call: Invocation, task: Task | None) -> tuple[Any, Any] | None:
    """The inputs, and the user's part of them, unless CrewAI's input hook will bring them."""
    if task:
        return {"description": task.description}, task.description
    if call.method in (*RESUMES, *TURNS):
        name = "feedback" if call.method in RESUMES else "message"
        return {name: call.argument(1, name)}, call.argument(1, name)
    if isinstance(call.subject, (Agent, LiteAgent)):
        return {"messages": (messages := call.argument(1, "messages"))}, user_turns(messages)
    if call.method == "replay" or not isinstance(call.subject, (Crew, Flow)):
        inputs = call.argument(2 if call.method == "replay" else 1, "inputs")
        return inputs, inputs
    return None


async def _record_user_message(kickoff: Kickoff, inputs: Any, words: Any, is_async: bool) -> None:
    kickoff.has_user_message = True
    for run in kickoff.runs:
        turn, received = run.turn, {"status": "received"}
        # Later in a caller's task, the inputs may be made of what a model or a tool gave.
        is_users = run in kickoff.own_runs and (not turn.is_joined or turn.task.length == 1)
        try:
            texts = plain_texts(words if is_users else None)
            message = turn.incoming(texts, {"inputs": inputs} if inputs else None)
            await message.arecord(received) if is_async else message.record(received)
        except Exception as error:
            raise run.stop(error)  # noqa: B904 (stop sets the cause)


async def after_user_message(call: Invocation) -> Any:
    """Runs a crew's tasks or a flow method once the inputs of its async kickoff have passed."""
    if (kickoff := current()) and kickoff.user_message:
        await kickoff.user_message
    return await call.proceed()


def _held_back(stream: Any, call: Invocation, handler: Handler) -> Any:
    """A stream runs when it is read. It is read to its end, and only then gives its chunks."""
    open_listeners, chunks = _all_listeners(), list[Any]()

    @contextmanager
    def reading(read: Callable[..., Any], is_async: bool) -> Iterator[Invocation]:
        hooks.attach(stream)
        try:
            with setting(_stream_listeners, open_listeners):
                yield replace(call, function=read, is_async=is_async)
        finally:
            hooks.detach(stream)

    def held(source: Iterator[Any]) -> Iterator[Any]:
        def read(*_: Any, **__: Any) -> Any:
            chunks.extend(source)
            return stream._result

        with reading(read, False) as invocation:
            run_now(handler(invocation))
        yield from chunks

    async def held_async(source: AsyncIterator[Any]) -> AsyncIterator[Any]:
        async def read(*_: Any, **__: Any) -> Any:
            chunks.extend([chunk async for chunk in source])
            return stream._result

        with reading(read, True) as invocation:
            await handler(invocation)
        for chunk in chunks:
            yield chunk

    if stream._sync_iterator is not None:
        stream._sync_iterator = held(stream._sync_iterator)
    if stream._async_iterator is not None:
        stream._async_iterator = held_async(stream._async_iterator)
    return stream


def _subject(context: Any) -> Any:
    return context.flow if context.crew is None else context.crew


@hook(InterceptionPoint.EXECUTION_START, "first")
def _on_start(context: Any) -> None:
    if kickoff := current_or_adopted(_subject(context)):
        kickoff.check()


@hook(InterceptionPoint.INPUT, "last")
def _on_input(context: Any) -> None:
    kickoff, inputs = current_or_adopted(subject := _subject(context)), context.payload
    if not kickoff or subject is not kickoff.subject:
        return
    given_id = isinstance(subject, Flow) and isinstance(inputs, dict) and inputs.get("id")
    if given_id and flow_key(given_id) != kickoff.state.key:  # A hook has changed what is restored.
        kickoff.take_in(state_of(Invocation("kickoff", subject.kickoff, [subject, inputs], {})))
    if kickoff.has_user_message:
        return
    # Planning and saving knowledge come before the first task, and cannot await anything.
    has_setup = getattr(subject, "planning", False) or any(
        agent.knowledge_sources for agent in getattr(subject, "agents", ())
    )
    if kickoff.is_async and is_inside_event_loop() and not has_setup:
        recording = _record_user_message(kickoff, inputs, inputs, is_async=True)
        kickoff.user_message = asyncio.ensure_future(recording)
    else:
        run_now(_record_user_message(kickoff, inputs, inputs, is_async=False))


@hook(InterceptionPoint.PRE_STEP, "first")
def _on_step(context: Any) -> None:
    if not (kickoff := current_or_adopted(context.flow)):
        return
    kickoff.check()
    crew = getattr(context.agent, "crew", None)
    for agent in (context.agent, *getattr(crew, "agents", ())):
        if isinstance(agent, BaseAgentAdapter):
            refusal = KyvvuConfigError(
                f"The agent {written_role(agent)!r} is a {type(agent).__name__}, whose model and "
                "tools run outside CrewAI, where they cannot be judged. Call it from a tool."
            )
            raise kickoff.runs[0].stop(refusal)


@hook(InterceptionPoint.OUTPUT, "last")
def _on_output(context: Any) -> None:
    subject, answer = _subject(context), context.payload
    if kickoff := current_or_adopted(subject):
        kickoff.check()
        if subject is kickoff.subject:
            if getattr(subject, "is_crewai_internal", False):
                answer = subject.state.current_answer.output  # An agent's payload is a status.
            answers.judge_at_hook(kickoff, answer)


@hook(InterceptionPoint.EXECUTION_END, "last")
def _on_end(context: Any) -> None:
    kickoff = current()
    if kickoff and kickoff.is_adopted and _subject(context) is kickoff.subject:
        kickoff.end(context.error)
        kickoff.check(even_if_ended=True)
