"""The ways to run a crew, a flow, an agent or a task.

CrewAI's start and end hooks miss replays, resumed flows, interrupts and an agent's guardrail,
so the entry methods themselves are wrapped.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from crewai import Agent, Crew, Task
from crewai.agents.agent_adapters.base_agent_adapter import BaseAgentAdapter
from crewai.flow import Flow, HumanFeedbackPending
from crewai.hooks.dispatch import InterceptionPoint
from crewai.lite_agent import LiteAgent
from crewai.types.streaming import CrewStreamingOutput
from crewai.utilities.agent_utils import is_inside_event_loop

from kyvvu_core import KyvvuConfigError, setting
from kyvvu_crewai import wiring
from kyvvu_crewai.action import metadata, role_of, speaker
from kyvvu_crewai.kickoff import Kickoff, current, current_or_adopted, listeners
from kyvvu_crewai.messages import give, hear
from kyvvu_crewai.wiring import Invocation, around, hook
from kyvvu_crewai.words import said_by_user

if TYPE_CHECKING:
    from kyvvu_crewai.listener import KyvvuCrewAIListener

_KICKOFFS = ("kickoff", "kickoff_async", "akickoff")
_STREAMS = ("stream_events", "astream", "stream_turn")
_RESUMES = ("resume", "resume_async")
_open_at_request: ContextVar[Sequence[KyvvuCrewAIListener]] = ContextVar(
    "kyvvu_stream_listeners", default=()
)
"""Those that were open when the stream being read was asked for. They may have closed since."""


def entry(call: Invocation, listener: KyvvuCrewAIListener | None = None) -> Iterator[None]:
    """Govern a run by `listener` alone, or else as part of the caller's kickoff, or by all."""
    if getattr(call.subject, "is_crewai_internal", False) or gives_coroutine(
        call.subject, call.method
    ):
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


around(Crew, *_KICKOFFS, "replay")(entry)
around(Flow, "kickoff", "kickoff_async", "handle_turn", *_STREAMS, *_RESUMES)(entry)
around(Agent, "kickoff", "kickoff_async", "execute_task", "aexecute_task")(entry)
around(LiteAgent, "kickoff", "kickoff_async")(entry)
around(Task, "_execute_core", "_aexecute_core")(entry)


@around(Crew, "kickoff_for_each_async", "akickoff_for_each")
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
    elif kickoff:
        give(kickoff, result)


def gives_coroutine(subject: Any, method: str) -> bool:
    """In an event loop, `Agent.kickoff` only hands back its async form."""
    return method == "kickoff" and isinstance(subject, Agent) and is_inside_event_loop()


@contextmanager
def _governed(call: Invocation, listener: KyvvuCrewAIListener | None) -> Iterator[Kickoff | None]:
    """Gives the kickoff if this call is the one that starts it."""
    agent, task = _at_work(call)
    outer = current_or_adopted(getattr(agent, "crew", None) if task else None)
    with setting(speaker, (agent, task, metadata(agent, task) if agent else {})):
        if outer and not listener:
            outer.check()
            with outer.entered():
                yield None
            outer.check()
        elif governors := [listener] if listener else _everyone():
            kickoff = Kickoff(call.subject, governors, _key(call), call.method in _RESUMES)
            with kickoff.running():
                _hear_unless_hooked(kickoff, call, task)
                yield kickoff
        else:
            yield None


def _at_work(call: Invocation) -> tuple[Any, Task | None]:
    subject = call.subject
    if isinstance(subject, Task):
        return call.argument(1, "agent") or subject.agent, subject
    if isinstance(subject, (Agent, LiteAgent)):
        return subject, None if "kickoff" in call.method else call.argument(1, "task")
    return None, None


def _key(call: Invocation) -> str | None:
    """By this, a flow that paused for a person finds its task again."""
    if not isinstance(call.subject, Flow):
        return None
    inputs = call.argument(1, "inputs")
    given = inputs.get("id") if isinstance(inputs, dict) else call.kwargs.get("session_id")
    return f"crewai-flow:{given or call.subject.flow_id}"


def _hear_unless_hooked(kickoff: Kickoff, call: Invocation, task: Task | None) -> None:
    if task:
        hear(kickoff, {"description": task.description}, task.description)
    elif call.method in _RESUMES:
        hear(kickoff, {"feedback": (feedback := call.argument(1, "feedback"))}, feedback)
    elif call.method in ("handle_turn", "stream_turn"):
        hear(kickoff, {"message": (message := call.argument(1, "message"))}, message)
    elif call.method == "replay":
        hear(kickoff, inputs := call.argument(2, "inputs"), inputs)
    elif isinstance(call.subject, (Agent, LiteAgent)):
        messages = call.argument(1, "messages")
        hear(kickoff, {"messages": messages}, said_by_user(messages))
    elif not isinstance(call.subject, (Crew, Flow)):
        hear(kickoff, inputs := call.argument(1, "inputs"), inputs)


def _hold_back(stream: Any, governed: Callable[[], AbstractContextManager[Kickoff | None]]) -> None:
    """A stream runs when it is iterated. Its chunks are released once the answer has passed."""
    everyone = _everyone()

    @contextmanager
    def reading() -> Iterator[None]:
        with ExitStack() as stack, setting(_open_at_request, everyone), governed() as kickoff:
            wiring.attach(stream)
            stack.callback(wiring.detach, stream)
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
    if kickoff := current_or_adopted(subject := _subject(context)):
        kickoff.check()
        if not (kickoff.heard or kickoff.is_adopted) and type(subject) is type(kickoff.subject):
            kickoff.subject = subject  # Starting from a checkpoint runs a restored copy.


@hook(InterceptionPoint.INPUT, "last")
def _on_input(context: Any) -> None:
    kickoff = current_or_adopted(subject := _subject(context))
    if kickoff and subject is kickoff.subject and not kickoff.heard:
        hear(kickoff, context.payload, context.payload)


@hook(InterceptionPoint.PRE_STEP, "first")
def _on_step(context: Any) -> None:
    if not (kickoff := current_or_adopted(context.flow)):
        return
    kickoff.check()
    crew = getattr(context.agent, "crew", None)
    for agent in (context.agent, *getattr(crew, "agents", ())):
        if isinstance(agent, BaseAgentAdapter):
            refusal = KyvvuConfigError(
                f"The agent {role_of(agent)!r} is a {type(agent).__name__}, whose model and tools "
                "run outside CrewAI, where they cannot be judged. Call it from a tool instead."
            )
            raise kickoff.runs[0].halt(refusal)


@hook(InterceptionPoint.OUTPUT, "last")
def _on_output(context: Any) -> None:
    subject, answer = _subject(context), context.payload
    if kickoff := current_or_adopted(subject):
        kickoff.check()
        if subject is kickoff.subject:
            if getattr(subject, "is_crewai_internal", False):
                answer = subject.state.current_answer.output  # An agent's payload is a status.
            give(kickoff, answer)


@hook(InterceptionPoint.EXECUTION_END, "last")
def _on_end(context: Any) -> None:
    kickoff = current()
    if kickoff and kickoff.is_adopted and _subject(context) is kickoff.subject:
        kickoff.end(context.error)
        kickoff.check(even_if_ended=True)
