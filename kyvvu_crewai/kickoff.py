"""A kickoff, with all that runs inside it, as one turn of each listener that governs it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai.execution import get_execution_uuid

from kyvvu_core import (
    Call,
    KyvvuBlockedError,
    KyvvuConfigError,
    StartedThread,
    TaskClosedError,
    UserScope,
    setting,
    text_of,
)
from kyvvu_crewai import hooks
from kyvvu_crewai.action import Action, at_work, written_role
from kyvvu_crewai.errors import Stop, as_stop
from kyvvu_crewai.run import Listener, Run
from kyvvu_crewai.saved_state import SavedState
from kyvvu_crewai.wrapping import off_loop

listeners: list[Listener] = []
"""The open ones. They all govern a plain kickoff."""
entered_kickoff: ContextVar[Kickoff | None] = ContextVar("kyvvu_kickoff", default=None)
_thread_starter: ContextVar[tuple[Kickoff, StartedThread] | None] = ContextVar(
    "kyvvu_thread_starter", default=None
)
_adopted: OrderedDict[str, Kickoff] = OrderedDict()
_adopting = threading.Lock()
_ADOPTED_REMEMBERED = 1000


class Kickoff:
    has_user_message = is_async = is_paused = has_ended = False
    is_adopted = False
    """No wrapper saw it start, so CrewAI's end hook must end it."""
    user_message: Awaitable[None] | None = None
    """The judging of an async kickoff's inputs, which its first task or method waits for."""
    answer: Action | None = None
    """Set once it has passed."""
    streamed: list[str] | None = None
    """If its caller reads a stream: each reply of a model that the stream holds."""

    def __init__(
        self, subject: Any, governors: Sequence[Listener], state: SavedState | None = None
    ) -> None:
        if outer := current():
            outer.check()
        self.subject, self.state = subject, state or SavedState()
        self.memories: dict[int, Any] = outer.memories if outer else {}
        self.held_outputs: dict[int, Any] = {}
        self.runs: list[Run] = []
        self.own_runs: list[Run] = []
        self._lock = threading.Lock()  # A cancelled kickoff may end while it is still opening.
        name = getattr(subject, "name", None) or written_role(subject) or type(subject).__name__
        self._event = {"name": str(name)}
        for listener in governors:
            if shared := self.run_of(listener):
                shared.outcomes += listener.outcomes.start()
            elif outer and (run := outer.run_of(listener)):
                self.runs.append(run)
            else:
                turn = listener.turn(event=self._event)
                self.runs.append(run := Run(listener, turn))
                self.own_runs.append(run)

    def run_of(self, listener: Listener) -> Run | None:
        return next((run for run in self.runs if run.listener.judges_like(listener)), None)

    def open(self) -> None:
        with self._lock:
            self.check()
            hooks.attach(self)
            self.take_in(self.state)

    def take_in(self, state: SavedState) -> None:
        """Open each turn in the task that has the history of `state`, or check that it is in it."""
        for run in self.runs:
            listener, turn = run.listener, run.turn
            try:
                caller = turn.task if turn.is_open else listener.current_task()
                caller = caller if caller and caller.is_open else None
                state.require_history(listener, caller)
                if not turn.is_open:
                    turn.key = None if caller else state.turn_key
                    if turn.open().has_history and not state.resumes:
                        turn.lapse_gates("turn_start")  # The last kickoff may have been killed.
                state.tie_to(listener, turn.task)
                if state.resumes and state is self.state and run in self.own_runs:
                    turn.restore_user(state.key)
            except Exception as error:
                raise run.stop(error)  # noqa: B904 (stop sets the cause)

    def check(self, even_if_ended: bool = False) -> None:
        """Raise why nothing more may run. CrewAI drops what a tool raises, so each hook asks."""
        for run in self.runs:
            if isinstance(error := run.turn.stopped, Exception):
                raise run.stop(error)
        if self.has_ended and not even_if_ended:
            # Threads outlive a kickoff that failed or timed out, and must not start afresh.
            raise as_stop(TaskClosedError("The kickoff has ended, so nothing more runs in it"))

    def is_worse(self, action: Action, judged: Action) -> bool:
        """Whether an action that changed since it was judged now breaks a further policy.

        A harmless change, such as a generated default, must not count as a second step.
        """
        return action != judged and any(
            run.blocking(action) - run.blocking(judged) for run in self.runs
        )

    def count_clients_block(self, error: object, may_go_on: bool = False) -> Stop | None:
        """Treat a blocked `@kv.step` or `add_step`, in one of our tasks, like any other block."""
        if isinstance(error, KyvvuBlockedError) and error.call:
            for run in self.runs:
                if run.turn.is_open and run.turn.task.id == error.call.task_id:
                    run.turn.count_block(error, may_go_on)
                    return run.refusal(error)
        return None

    def remember_answer(self, text: str) -> None:
        """Keep a model's text from counting as the user's words, if it comes back as input."""
        for run in self.runs:
            run.turn.remember_answer(text)

    def text_of(self, prompt: Any) -> Any:
        return self.runs[0].turn.text_of(prompt) if self.runs else text_of(prompt)

    def keep_user(self, state: SavedState) -> None:
        """A flow with this state has paused, and will go on for the same user."""
        for run in self.runs:
            run.turn.keep_user(state.key, run.listener.kyvvu.user_scope())

    def wait_for_memory(self) -> None:
        """Saving calls a model in the background, which would make a fresh gate stale at random."""
        for memory in list(self.memories.values()):
            memory.drain_writes()
        self.check()

    @contextmanager
    def entered(self, state: SavedState | None = None) -> Iterator[None]:
        """Hooks, gates and the client's own steps find this kickoff inside the block.

        If the block resumes a flow with that `state`, they are for the user for whom it paused.
        """
        with setting(entered_kickoff, self), hooks.ours_last(), ExitStack() as stack:
            for run in self.runs:
                stack.enter_context(run.listener.making_current(run.turn.task))
                scope = run.turn.scope
                if state and state.resumes:
                    run.turn.restore_user(state.key, scope := UserScope.inside(scope))
                stack.enter_context(run.listener.entering(scope))
            yield

    async def run(self, body: Callable[[Kickoff], Awaitable[Any]], is_async: bool) -> Any:
        """Open it, run `body` in it, and end it. A block that was swallowed is raised here."""
        self.is_async = is_async
        try:
            await off_loop(is_async, self.open)
            with self.entered(self.state):
                result = await body(self)
        except BaseException as error:
            await off_loop(is_async, self.end, error)
            if isinstance(error, Exception):
                self.check(even_if_ended=True)
            raise
        await off_loop(is_async, self.end, None)
        self.check(even_if_ended=True)
        return result

    def end(self, error: BaseException | None) -> None:
        with self._lock:
            self.has_ended = True
            self.count_clients_block(error)
            hooks.detach(self)
            try:
                self.check(even_if_ended=True)
            except Stop as stop:
                error = stop.__cause__ or stop
            for run in self.own_runs:
                try:
                    self._close(run, error)
                except Exception as refused:
                    run.stop(refused)

    def _close(self, run: Run, error: BaseException | None) -> None:
        listener, turn = run.listener, run.turn
        if not turn.is_open:
            return
        turn.withdraw_waiting()
        if self.is_paused and not error:
            self.state._replace(is_saved=True).tie_to(listener, turn.task)
        elif turn.key is None or self.state.is_saved:
            turn.close(error)
        else:  # It had a key only for a pause, or to find its history.
            listener.end_task(turn.task, self._event, error, turn.scope)
            listener.end_conversation(turn.key)


class Calls:
    """One action, as a call of each listener that governs the kickoff."""

    def __init__(self, kickoff: Kickoff, action: Action) -> None:
        self.kickoff, self.action = kickoff, action
        self.admitted: list[tuple[Run, Call]] = []

    def admit(self, may_go_on: bool = False) -> None:
        self.kickoff.check()
        for run in self.kickoff.runs:
            try:
                (call := run.call_for(self.action, may_go_on)).admit()
                self.admitted.append((run, call))
                if call.step.approved:
                    self.kickoff.check()  # It may have been stopped while a person decided.
            except Exception as error:
                self.fail(refusal := run.refusal(error))
                raise refusal  # noqa: B904 (refusal sets the cause)

    async def admit_for(self, is_async: bool) -> None:
        """`admit`, which for an async caller does not hold up the event loop."""
        if not is_async:
            return self.admit()
        self.kickoff.check()
        for run in self.kickoff.runs:
            try:
                await (call := run.call_for(self.action)).aadmit()
                self.admitted.append((run, call))
                self.kickoff.check()
            except Exception as error:
                await off_loop(True, self.fail, refusal := run.refusal(error))
                raise refusal  # noqa: B904 (refusal sets the cause)

    def complete(self, result: Any = None, usage: Any = None) -> None:
        admitted, self.admitted = self.admitted, []
        for run, call in admitted:
            try:
                call.complete(result, usage=usage)
            except Exception as fault:
                run.stop(fault)

    def fail(self, error: BaseException | str, usage: Any = None, reply: Any = None) -> None:
        admitted, self.admitted = self.admitted, []
        for _, call in admitted:
            call.fail(error, usage=usage, reply=reply)


def current() -> Kickoff | None:
    if kickoff := _certain_kickoff():
        return kickoff
    if (starter := _thread_starter.get()) and not starter[0].has_ended:
        raise KyvvuConfigError(
            "This call was made in a worker that a running kickoff started, so it may be that "
            "kickoff's or another's, and it was not run. Join the thread, use a "
            "ThreadPoolExecutor, or start the worker before any kickoff."
        )
    return None


def _certain_kickoff() -> Kickoff | None:
    if kickoff := entered_kickoff.get():
        return kickoff
    if (starter := _thread_starter.get()) and starter[1].works_for_starter():
        return starter[0]
    kickoff = _adopted.get(get_execution_uuid() or "") if _adopted else None
    return None if kickoff is None or kickoff.has_ended else kickoff


def carry_kickoff(thread: StartedThread | None) -> Callable[[], Any] | None:
    """What a pool's job or a new thread must run inside, to be part of the caller's kickoff."""
    if not (kickoff := _certain_kickoff()):
        starter = _thread_starter.get()
        return partial(setting, _thread_starter, starter) if starter else None
    if thread:
        return partial(setting, _thread_starter, (kickoff, thread))
    worker = at_work.get()
    scopes = {run: run.listener.kyvvu.user_scope() or run.turn.scope for run in kickoff.runs}

    @contextmanager
    def inside() -> Iterator[None]:
        with setting(at_work, worker), kickoff.entered(), ExitStack() as stack:
            for run, scope in scopes.items():
                stack.enter_context(run.listener.entering(scope))
            yield

    return inside


def current_or_adopted(subject: Any) -> Kickoff | None:
    """The caller's kickoff, also if no wrapper saw its crew or flow start.

    It may have been running before there was a listener, or been started by a method bound then.
    """
    if kickoff := current():
        return kickoff
    execution = get_execution_uuid()
    if subject is None or execution is None or not listeners:
        return None
    with _adopting:
        earlier = _adopted.get(execution)
        if earlier and (earlier.subject is subject or not earlier.has_ended):
            return earlier
        kickoff = Kickoff(subject, list(listeners))
        kickoff.is_adopted = True
        try:
            kickoff.open()
        except Stop as stop:
            kickoff.end(stop)
            raise
        _adopted[execution] = kickoff
        if len(_adopted) > _ADOPTED_REMEMBERED:
            _adopted.popitem(last=False)
    return kickoff
