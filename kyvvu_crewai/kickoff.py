"""A kickoff, with all that runs inside it, as one task of each listener that governs it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from crewai.execution import get_execution_uuid

from kyvvu_core import KyvvuBlockedError, Step, TaskClosedError, captured
from kyvvu_crewai import wiring
from kyvvu_crewai.errors import Stop, as_stop
from kyvvu_crewai.run import Action, Run
from kyvvu_crewai.words import answer_text, escaped_in, texts

if TYPE_CHECKING:
    from kyvvu_crewai.listener import KyvvuCrewAIListener

ValueT = TypeVar("ValueT")
Admitted = Sequence[tuple[Run, Step]]

listeners: list[KyvvuCrewAIListener] = []
"""The open ones. They all govern a plain kickoff."""
speaker: ContextVar[tuple[Any, Any]] = ContextVar("kyvvu_speaker", default=(None, None))
"""The CrewAI agent and task at work."""
_current: ContextVar[Kickoff | None] = ContextVar("kyvvu_kickoff", default=None)
_adopted: OrderedDict[str, Kickoff] = OrderedDict()
_adopting = threading.Lock()
_ADOPTED_REMEMBERED = 1000


@contextmanager
def setting(variable: ContextVar[ValueT], value: ValueT) -> Iterator[None]:
    outer = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(outer)


def metadata(agent: Any = None, task: Any = None) -> dict[str, str]:
    """What `properties.crewai` holds, as I-JSON."""
    if agent is None and task is None:
        agent, task = speaker.get()
    about = {}
    if role := getattr(agent, "role", None):
        about["agent_role"] = role if role.isascii() else captured(role)
        if (written := role_of(agent)) != role:
            about["agent_role_template"] = captured(written)
    if description := getattr(task, "description", None):
        about["task_description"] = description if description.isascii() else captured(description)
    return about


def role_of(agent: Any) -> str | None:
    """The role as written. Filled in, it holds inputs, which stay out of the journal."""
    written: str | None = private(agent, "_original_role")
    return written if written and "{" in written else getattr(agent, "role", None)


def private(model: Any, name: str) -> Any:
    """Pydantic is slow to find a private attribute, and slower to miss one."""
    values = getattr(model, "__pydantic_private__", None)
    return values.get(name) if values else None


class Kickoff:
    def __init__(
        self,
        subject: Any,
        governors: Sequence[KyvvuCrewAIListener],
        key: str | None = None,
        resumes: bool = False,
    ) -> None:
        self.subject = subject
        self.heard = self.answered = self.ended = self.paused = False
        self.at_end_hook: ExitStack | None = None
        """Set if no wrapper saw the start, so that CrewAI's end hook must end it."""
        outer = current()
        self.memories: dict[int, Any] = outer.memories if outer else {}
        self.runs: list[Run] = []
        self._own: list[Run] = []
        if outer:
            outer.check()
        name = getattr(subject, "name", None) or role_of(subject)
        try:
            for listener in governors:
                if twin := next((r for r in self.runs if r.listener.judges_like(listener)), None):
                    twin.twins.append(listener)
                    twin.outcome.followers.append(listener.outcomes.start())
                    continue
                run = outer and outer.run_of(listener)
                if not run:
                    run = Run(listener, str(name or type(subject).__name__), key, resumes)
                    self._own.append(run)
                self.runs.append(run)
        except BaseException as error:
            self.end(error)
            raise

    def run_of(self, listener: KyvvuCrewAIListener) -> Run | None:
        return next((run for run in self.runs if listener in (run.listener, *run.twins)), None)

    @property
    def stop(self) -> Stop | None:
        for run in self.runs:
            if run.stop:
                return run.stop
        return None

    def check(self) -> None:
        if stop := self.stop:
            raise stop
        if self.ended:
            # Threads outlive a kickoff that failed or timed out, and must not start afresh.
            raise as_stop(TaskClosedError("The kickoff has ended, so nothing more runs in it"))

    def admit(self, action: Action, *, may_go_on: bool = False) -> Admitted:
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
                stop = self.refuse(run, error, may_go_on)
                self.finish(admitted, error=stop)
                raise stop  # noqa: B904 (refuse sets the cause)
        return admitted

    def refuse(self, run: Run, error: Exception, may_go_on: bool) -> Stop:
        if may_go_on and isinstance(error, KyvvuBlockedError) and not run.stop:
            run.refusals += 1
            if run.refusals <= run.listener.refusals_told:
                run.outcome.keep(None)
                return as_stop(error)
        return run.halt(error)

    def finish(
        self,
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

    @contextmanager
    def performing(self, action: Action, result: Callable[[], Any]) -> Iterator[None]:
        """Run the block as one step."""
        admitted = self.admit(action)
        try:
            yield
        except BaseException as error:
            self.finish(admitted, error=error)
            raise
        self.finish(admitted, result())

    def take_up(self, error: object, may_go_on: bool = False) -> Stop | None:
        """Treat a block of the client's own step, in one of our tasks, like any other."""
        if isinstance(error, KyvvuBlockedError) and error.call:
            for run in self.runs:
                if run.task.id == error.call.task_id:
                    return self.refuse(run, error, may_go_on)
        return None

    def hear(self, inputs: Any, words: Any) -> None:
        """Judge the incoming message. `words` are the part that a user may have written."""
        self.heard = True
        self.check()
        for run in self.runs:
            listener, input = run.listener, {"inputs": inputs} if inputs else {}
            try:
                # Later in a task, the inputs may be made of what a model or a tool gave.
                is_first = run in self._own and run.task.length == 1
                if is_first and (text := listener.kyvvu.recent_answers.own_words(texts(words))):
                    input["text"] = text
                action = Action("on_message_in", "step.message", "GET", "user_input", input)
                listener.record_step(run.task, run.describe(action), {"status": "received"})
            except Exception as error:
                raise run.halt(error)  # noqa: B904 (halt sets the cause)

    def answer(self, answer: Any) -> None:
        """Judge the outgoing message."""
        self.answered = True
        self.wait_for_memory()
        if answer is None:
            return self.check()
        text = answer_text(answer)
        input = {"outputs": "\n".join([text, *escaped_in(text, answer)])}
        action = Action("on_message_out", "step.message", "POST", "crew_output", input)
        self.finish(self.admit(action), text)
        for run in self.runs:
            for part in (answer, *getattr(answer, "tasks_output", ())):
                run.listener.kyvvu.recent_answers.add(answer_text(part))

    def wait_for_memory(self) -> None:
        """Saving calls a model in the background, which would make a fresh gate stale at random."""
        for memory in list(self.memories.values()):
            memory.drain_writes()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Hooks, gates and the client's own steps find this kickoff inside the block."""
        with ExitStack() as stack:
            stack.enter_context(setting(_current, self))
            stack.enter_context(setting(speaker, speaker.get()))
            stack.enter_context(wiring.hooks_last())
            for run in self.runs:
                stack.enter_context(run.listener.making_current(run.task))
            yield

    @contextmanager
    def running(self) -> Iterator[Kickoff]:
        """Enter it, and end it however the block is left. A swallowed block is raised here."""
        try:
            with wiring.attached(), self.entered():
                yield self
        except BaseException as error:
            self.end(self.take_up(error) or self.stop or error)
            if not (self.stop and isinstance(error, Exception)):
                raise
        else:
            self.end(self.stop)
        if stop := self.stop:
            raise stop

    def end(self, error: BaseException | None) -> None:
        self.ended = True
        for run in self._own:
            if error or not self.paused:
                run.close(error or self.stop)


entered_kickoff = _current.get


def current() -> Kickoff | None:
    if (kickoff := _current.get()) or not _adopted:
        return kickoff
    kickoff = _adopted.get(get_execution_uuid() or "")
    return None if kickoff is None or kickoff.ended else kickoff


def current_or_adopted(subject: Any) -> Kickoff | None:
    """The caller's kickoff, also if its crew or flow was running before there was a listener."""
    if kickoff := current():
        return kickoff
    execution = get_execution_uuid()
    if subject is None or execution is None or not listeners:
        return None
    earlier = _adopted.get(execution)
    if earlier and earlier.subject is subject:
        return earlier
    new = Kickoff(subject, list(listeners))
    new.at_end_hook = ExitStack()
    new.at_end_hook.push(lambda _, error, __: new.end(new.stop or error))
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
        if _current.get() is not kickoff:
            stack.enter_context(kickoff.entered())
        return kickoff
    return stack.enter_context(Kickoff(subject, list(listeners)).running()) if listeners else None
