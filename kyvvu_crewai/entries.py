"""The ways to run a crew, a flow, an agent or a task, and their messages in and out.

CrewAI's start and end hooks miss replays, resumed flows, interrupts and an agent's guardrail,
so the entry methods themselves are wrapped.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from crewai import Agent, Crew, Task
from crewai.flow import Flow, HumanFeedbackPending
from crewai.hooks.dispatch import InterceptionPoint
from crewai.lite_agent import LiteAgent
from crewai.types.streaming import CrewStreamingOutput
from crewai.utilities.agent_utils import is_inside_event_loop

from kyvvu_crewai import wiring
from kyvvu_crewai.kickoff import Kickoff, current, current_or_adopted, listeners, setting, speaker
from kyvvu_crewai.wiring import Invocation, around, hook
from kyvvu_crewai.words import said_by_user

if TYPE_CHECKING:
    from kyvvu_crewai.listener import KyvvuCrewAIListener

_KICKOFFS = ("kickoff", "kickoff_async", "akickoff")
_STREAMS = ("stream_events", "astream", "stream_turn")
_TURNS = ("handle_turn", "stream_turn")
_RESUMES = ("resume", "resume_async")
_open_at_request: ContextVar[Sequence[KyvvuCrewAIListener]] = ContextVar(
    "kyvvu_stream_listeners", default=()
)
"""Those that were open when the stream being read was asked for. They may have closed since."""


@around(Crew, *_KICKOFFS, "replay")
@around(Flow, "kickoff", "kickoff_async", "handle_turn", *_STREAMS, *_RESUMES)
@around(Agent, "kickoff", "kickoff_async", "execute_task", "aexecute_task")
@around(LiteAgent, "kickoff", "kickoff_async")
@around(Task, "execute_sync", "aexecute_sync")
@contextmanager
def entry(call: Invocation, listener: KyvvuCrewAIListener | None = None) -> Iterator[None]:
    """Govern a run by `listener` alone, or else as part of the caller's kickoff, or by all."""
    if getattr(call.subject, "is_crewai_internal", False) or gives_coroutine(call):
        yield
    elif call.method in _STREAMS or (
        call.method in _KICKOFFS and getattr(call.subject, "stream", False) is True
    ):
        yield
        _hold_back(call.result, lambda: _governed(call, listener))
    else:
        with _governed(call, listener) as kickoff:
            yield
            _settle(kickoff, call.result)


@around(Crew, "kickoff_for_each_async", "akickoff_for_each")
@contextmanager
def _for_each(call: Invocation) -> Iterator[None]:
    """Each input is a kickoff, but their common stream hears the models directly."""
    yield
    if isinstance(call.result, CrewStreamingOutput):
        _hold_back(call.result, nullcontext)


def _everyone() -> list[KyvvuCrewAIListener]:
    return list(dict.fromkeys([*_open_at_request.get(), *listeners]))


def _settle(kickoff: Kickoff | None, result: Any) -> None:
    if kickoff and isinstance(result, HumanFeedbackPending):
        kickoff.paused = True
    elif kickoff and not kickoff.answered:
        kickoff.answer(result)


def gives_coroutine(call: Invocation) -> bool:
    """In an event loop, `Agent.kickoff` only hands back its async form."""
    return call.method == "kickoff" and isinstance(call.subject, Agent) and is_inside_event_loop()


@contextmanager
def _governed(call: Invocation, listener: KyvvuCrewAIListener | None) -> Iterator[Kickoff | None]:
    """Gives the kickoff if this call is the one that starts it."""
    subject, outer = call.subject, current_or_adopted(_crew_of(call))
    if outer and not listener:
        outer.check()
        with outer.entered():
            _note_speaker(call)
            yield None
        outer.check()
    elif governors := [listener] if listener else _everyone():
        with Kickoff(subject, governors, _key(call), call.method in _RESUMES).running() as kickoff:
            _note_speaker(call)
            _hear_unless_hooked(kickoff, call)
            yield kickoff
    else:
        yield None


def _crew_of(call: Invocation) -> Any:
    """The crew that a task is being run for."""
    if call.method in _KICKOFFS:
        return None
    subject = call.subject
    agent = call.argument(0, "agent") or subject.agent if isinstance(subject, Task) else subject
    return agent.crew if isinstance(agent, Agent) else None


def _note_speaker(call: Invocation) -> None:
    if isinstance(call.subject, (Agent, LiteAgent)):
        speaker.set((call.subject, None if call.method in _KICKOFFS else call.argument(0, "task")))


def _key(call: Invocation) -> str | None:
    """By this, a flow that paused for a person finds its task again."""
    if not isinstance(call.subject, Flow):
        return None
    inputs = call.argument(0, "inputs")
    given = inputs.get("id") if isinstance(inputs, dict) else call.kwargs.get("session_id")
    return f"crewai-flow:{given or call.subject.flow_id}"


def _hear_unless_hooked(kickoff: Kickoff, call: Invocation) -> None:
    subject = call.subject
    if call.method in _RESUMES:
        feedback = call.argument(0, "feedback")
        kickoff.hear({"feedback": feedback}, feedback)
    elif call.method == "replay":
        kickoff.hear(inputs := call.argument(1, "inputs"), inputs)
    elif call.method in _TURNS:
        kickoff.hear({"message": (message := call.argument(0, "message"))}, message)
    elif call.method not in (*_KICKOFFS, *_STREAMS):
        task = subject if isinstance(subject, Task) else call.argument(0, "task")
        kickoff.hear({"description": task.description}, task.description)
    elif isinstance(subject, (Agent, LiteAgent)):
        messages = call.argument(0, "messages")
        kickoff.hear({"messages": messages}, said_by_user(messages))
    elif not isinstance(subject, (Crew, Flow)):
        kickoff.hear(inputs := call.argument(0, "inputs"), inputs)


def _hold_back(stream: Any, governed: Callable[[], AbstractContextManager[Kickoff | None]]) -> None:
    """A stream runs when it is iterated. Its chunks are released once the answer has passed."""
    everyone = _everyone()

    @contextmanager
    def reading() -> Iterator[None]:
        with wiring.attached(), setting(_open_at_request, everyone), governed() as kickoff:
            yield
            _settle(kickoff, stream._result)

    def held(chunks: Iterator[Any]) -> Iterator[Any]:
        with reading():
            passed = list(chunks)
        yield from passed

    async def held_async(chunks: AsyncIterator[Any]) -> AsyncIterator[Any]:
        with reading():
            passed = [chunk async for chunk in chunks]
        for chunk in passed:
            yield chunk

    if stream._sync_iterator is not None:
        stream._sync_iterator = held(stream._sync_iterator)
    if stream._async_iterator is not None:
        stream._async_iterator = held_async(stream._async_iterator)


def _subject(context: Any) -> Any:
    return context.flow if context.crew is None else context.crew


@hook(InterceptionPoint.EXECUTION_START, "first")
def _on_start(context: Any) -> None:
    subject = _subject(context)
    if kickoff := current():
        kickoff.check()
        if not (kickoff.heard or kickoff.at_end_hook) and type(subject) is type(kickoff.subject):
            kickoff.subject = subject  # Starting from a checkpoint runs a restored copy.
    elif listeners:
        # Reached through a method that was bound before it was wrapped.
        stack = ExitStack()
        stack.enter_context(Kickoff(subject, list(listeners)).running()).at_end_hook = stack


@hook(InterceptionPoint.INPUT, "last")
def _on_input(context: Any) -> None:
    kickoff = current_or_adopted(subject := _subject(context))
    if kickoff and subject is kickoff.subject and not kickoff.heard:
        kickoff.hear(context.payload, context.payload)


@hook(InterceptionPoint.PRE_STEP, "first")
def _on_step(context: Any) -> None:
    if kickoff := current_or_adopted(context.flow):
        kickoff.check()
        speaker.set((context.agent, context.task))


@hook(InterceptionPoint.OUTPUT, "last")
def _on_output(context: Any) -> None:
    subject, answer = _subject(context), context.payload
    if kickoff := current_or_adopted(subject):
        kickoff.check()
        if subject is kickoff.subject:
            if getattr(subject, "is_crewai_internal", False):
                answer = subject.state.current_answer.output  # An agent's payload is a status.
            kickoff.answer(answer)


@hook(InterceptionPoint.EXECUTION_END, "last")
def _on_end(context: Any) -> None:
    kickoff = current()
    if kickoff and kickoff.at_end_hook and _subject(context) is kickoff.subject:
        error = context.error
        kickoff.at_end_hook.__exit__(type(error) if error else None, error, None)
        if stop := kickoff.stop:
            raise stop
