"""A kickoff, with all that runs inside it, as one task of each listener that governs it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from crewai.execution import get_execution_uuid

from kyvvu_core import KyvvuBlockedError, Step, TaskClosedError, setting
from kyvvu_crewai import wiring
from kyvvu_crewai.action import Action, role_of
from kyvvu_crewai.errors import Stop, as_stop
from kyvvu_crewai.run import Run

if TYPE_CHECKING:
    from kyvvu_crewai.listener import KyvvuCrewAIListener

Admitted = Sequence[tuple[Run, Step]]

listeners: list[KyvvuCrewAIListener] = []
"""The open ones. They all govern a plain kickoff."""
entered_kickoff: ContextVar[Kickoff | None] = ContextVar("kyvvu_kickoff", default=None)
_adopted: OrderedDict[str, Kickoff] = OrderedDict()
_adopting = threading.Lock()
_ADOPTED_REMEMBERED = 1000


class Kickoff:
    heard = ended = paused = False
    is_adopted = False
    """No wrapper saw it start, so CrewAI's end hook must end it."""
    answer: Action | None = None
    """The outgoing message, once it has passed."""
    held_writes: list[Callable[[], object]] | None = None
    """A list while CrewAI has an answer in hand that has not passed."""
    held_answer: Action | None = None
    """What those writes hold."""

    def __init__(
        self,
        subject: Any,
        governors: Sequence[KyvvuCrewAIListener],
        key: str | None = None,
        resumes: bool = False,
    ) -> None:
        if outer := current():
            outer.check()
        self.subject = subject
        self.memories: dict[int, Any] = outer.memories if outer else {}
        self.runs: list[Run] = []
        self.own_runs: list[Run] = []
        name = str(getattr(subject, "name", None) or role_of(subject) or type(subject).__name__)
        wiring.attach(self)
        try:
            for listener in governors:
                if shared := self.run_of(listener):
                    shared.outcomes += listener.outcomes.start()
                elif outer and (run := outer.run_of(listener)):
                    self.runs.append(run)
                else:
                    self.runs.append(run := Run(listener, name, key, resumes))
                    self.own_runs.append(run)
        except BaseException as error:
            self.end(error)
            raise

    def run_of(self, listener: KyvvuCrewAIListener) -> Run | None:
        return next((run for run in self.runs if run.listener.judges_like(listener)), None)

    @property
    def stop(self) -> Stop | None:
        return next((run.stop for run in self.runs if run.stop), None)

    def check(self, even_if_ended: bool = False) -> None:
        for run in self.runs:
            if run.stop:
                raise run.stop
        if self.ended and not even_if_ended:
            # Threads outlive a kickoff that failed or timed out, and must not start afresh.
            raise as_stop(TaskClosedError("The kickoff has ended, so nothing more runs in it"))

    def admit(self, action: Action, may_go_on: bool = False) -> Admitted:
        """Judge and reserve. With `may_go_on`, a listener may tell the agent of its block."""
        self.check()
        admitted: list[tuple[Run, Step]] = []
        for run in self.runs:
            try:
                step = run.listener.begin_step(run.task, run.describe(action))
                admitted.append((run, step))
                if step.approved:
                    self.check()  # The kickoff may have been stopped while a person decided.
            except Exception as error:
                stop = run.refuse(error, may_go_on)
                finish(admitted, error=stop)
                raise stop  # noqa: B904 (refuse sets the cause)
        return admitted

    def is_worse(self, action: Action, judged: Action) -> bool:
        """Whether an action that changed since it was judged now breaks a further policy.

        A harmless change, such as a generated default, must not count as a second step.
        """
        return action != judged and any(
            run.blocking(action) - run.blocking(judged) for run in self.runs
        )

    def take_up(self, error: object, may_go_on: bool = False) -> Stop | None:
        """Treat a block of the client's own step, in one of our tasks, like any other."""
        if isinstance(error, KyvvuBlockedError) and error.call:
            for run in self.runs:
                if run.task.id == error.call.task_id:
                    return run.refuse(error, may_go_on)
        return None

    def wait_for_memory(self) -> None:
        """Saving calls a model in the background, which would make a fresh gate stale at random."""
        for memory in list(self.memories.values()):
            memory.drain_writes()
        self.check()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Hooks, gates and the client's own steps find this kickoff inside the block."""
        with setting(entered_kickoff, self), wiring.hooks_last(), ExitStack() as stack:
            for run in self.runs:
                stack.enter_context(run.listener.making_current(run.task))
            yield

    @contextmanager
    def running(self) -> Iterator[Kickoff]:
        """Enter it, and end it however the block is left. A swallowed block is raised here."""
        try:
            with self.entered():
                yield self
        except BaseException as error:
            self.end(error)
            if not (self.stop and isinstance(error, Exception)):
                raise
        else:
            self.end(None)
        self.check(even_if_ended=True)

    def end(self, error: BaseException | None) -> None:
        self.ended = True
        self.take_up(error)
        wiring.detach(self)
        for run in self.own_runs:
            if (cause := self.stop or error) or not self.paused:
                run.close(cause)


def finish(
    admitted: Admitted,
    result: Any = None,
    error: BaseException | str | None = None,
    properties: dict[str, Any] | None = None,
) -> None:
    for run, step in admitted:
        try:
            if error is not None:
                run.listener.fail_step(step, error)
            else:
                run.listener.finish_step(step, result, properties=properties)
        except Exception as fault:
            run.halt(fault)


def current() -> Kickoff | None:
    if (kickoff := entered_kickoff.get()) or not _adopted:
        return kickoff
    kickoff = _adopted.get(get_execution_uuid() or "")
    return None if kickoff is None or kickoff.ended else kickoff


def current_or_adopted(subject: Any) -> Kickoff | None:
    """The caller's kickoff, also if no wrapper saw its crew or flow start.

    It may have been running before there was a listener, or been started by a method bound then.
    """
    if kickoff := current():
        return kickoff
    execution = get_execution_uuid()
    if subject is None or execution is None or not listeners:
        return None
    earlier = _adopted.get(execution)
    if earlier and earlier.subject is subject:
        return earlier
    new = Kickoff(subject, list(listeners))
    new.is_adopted = True
    with _adopting:
        kickoff = _adopted[execution] = current() or new
        if len(_adopted) > _ADOPTED_REMEMBERED:
            _adopted.popitem(last=False)
    if kickoff is not new:
        new.end(None)
    return kickoff


def join(stack: ExitStack, crew: Any, subject: Any) -> Kickoff | None:
    """The caller's kickoff. A call outside any is one by itself, which ends with `stack`."""
    if kickoff := current_or_adopted(crew):
        if entered_kickoff.get() is not kickoff:
            stack.enter_context(kickoff.entered())
        return kickoff
    return stack.enter_context(Kickoff(subject, list(listeners)).running()) if listeners else None
