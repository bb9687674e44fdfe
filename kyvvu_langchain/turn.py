"""A turn: one root run, the task that it belongs to, and the messages at its two ends."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from kyvvu_core import KyvvuBlockedError, KyvvuRunner, Step, Task, TaskClosedError, captured
from kyvvu_langchain import threads
from kyvvu_langchain.graph_api import Command
from kyvvu_langchain.messages import answer_text, user_texts
from kyvvu_langchain.threads import END, START, thread_key

ERROR = {"event": "on_chain_error", "name": "chain"}
_TURN_END = {"task": {"reason": "turn_end"}}


def is_resuming(inputs: Any) -> bool:
    return inputs is None or isinstance(inputs, Command)


class Turn:
    """It joins the caller's task, or goes on with its thread's, or has a task of its own."""

    task: Task
    inputs: Any = None
    serialized: Any = None
    thread_id: Any = None
    thread: str | None = None
    """The thread whose task this is."""
    speaks = False
    """Whether its input and output are messages. Those of a lone tool call are not."""
    is_nested = False
    """Whether other work started it, so that its input is not the user's."""
    is_late = False
    """Whether that work has ended."""
    is_streamed = False
    resumes = False
    is_paused = False
    has_acted = False
    stopped: BaseException | None = None
    """Why nothing more may start in it."""
    is_open = False
    _has_history = False
    _has_heard = False

    def __init__(self, runner: KyvvuRunner, joined: Task | None) -> None:
        self.runner = runner
        self.joined = joined
        self.run_ids: list[UUID] = []

    def name_thread(self, thread_id: Any) -> None:
        self.thread_id, self.thread = thread_id, str(thread_id)

    def open(self, *, may_be_fresh: bool = False) -> None:
        """With `may_be_fresh`, a graph's first node will tell whether the thread's past counts."""
        if self.joined:
            self.task = self.joined
            # A step that is still running may be the tool that is making this call.
            running = {each.kind for each in list(self.task.in_flight.values())}
            self.is_nested |= bool(running - {"step.model", "step.gate"})
        elif self.thread is None:
            self.task = self._start()
        else:
            self._has_history = True
            self.task = self.runner.task_for(thread_key(self.thread), self._start)
        self.is_open, self._has_heard = True, False
        # A refusal must come now if it can, before the graph saves the input.
        if not (may_be_fresh and self._has_history) or self._is_refused_on_any_path():
            self.hear()

    def _start(self) -> Task:
        self._has_history = False
        about = {"langgraph": {"thread_id": captured(self.thread_id)}}
        return self.runner.open_task(
            {**START, "serialized": self.serialized, "inputs": self.inputs},
            properties=None if self.thread_id is None else about,
            key=None if self.thread is None else thread_key(self.thread),
        )

    def _is_refused_on_any_path(self) -> bool:
        block = self.runner.check_step(self.task, self._incoming())
        return bool(block and any(not each.caused_by for each in block.result.blocking))

    def hear(self) -> None:
        """Begin the turn on record, once."""
        if self._has_heard or not self.speaks:
            return
        self._has_heard = True
        if self._has_history and not self.resumes:
            # The last turn may never have ended: it was paused, dropped or killed.
            self.lapse("turn_start")
        if not self.resumes or any(user_texts(self.inputs)) or getattr(self.inputs, "update", None):
            self.runner.record_step(self.task, self._incoming())

    def hear_rest(self, inputs: Any) -> None:
        """A streamed chain has revealed its whole input, which may have come in pieces."""
        if inputs is not None and inputs is not self.inputs and self.speaks:
            self.inputs = inputs
            self.runner.record_step(self.task, self._incoming())

    def move_to(self, thread_id: Any) -> None:
        """A graph inside has named its thread. Work that is already under way keeps its task."""
        if not (self.joined or self.has_acted or self.thread is not None):
            self.name_thread(thread_id)
            self._start_again()

    def enter_thread(self, thread: str, is_fresh: bool) -> None:
        """A graph is about to run. A fresh thread has no checkpoints, whatever its task holds."""
        if self.joined or thread != self.thread:
            threads.bind(self.runner, thread, self.task, is_fresh)
            return
        if is_fresh and self._has_history and not self.has_acted:
            self._start_again()
        self._follow_link()

    def act(self) -> Task:
        """The task for a step that is about to be recorded."""
        if not self.has_acted:
            self._follow_link()
            self.has_acted = True
        return self.task

    def _follow_link(self) -> None:
        if self.thread is None or self.joined:
            return
        task = threads.holder(self.runner, self.thread, self.task)
        if task is not self.task:
            self.task, self.has_acted, self._has_heard = task, True, False
            self.hear()

    def _start_again(self) -> None:
        self.is_open = False
        with suppress(KyvvuBlockedError):
            self.runner.close_task(self.task, END)
        self.open()

    def step(self, event: str, kind: str, verb: str | None, name: str, **input: Any) -> Step:
        context = {"event": event, "kind": kind, "verb": verb, "name": name}
        given = {key: value for key, value in input.items() if value is not None}
        return self.runner.build_step({**context, "task_id": self.task.id, **given}, given)

    def _incoming(self) -> Step:
        said = () if self.is_nested else user_texts(self.inputs)
        text = self.runner.kyvvu.recent_answers.own_words(said) or None
        return self.step(
            "on_message_in", "step.message", "GET", "user_input", inputs=self.inputs, text=text
        )

    def outgoing(self, outputs: Any) -> Step:
        text = answer_text(outputs)
        return self.step(
            "on_message_out", "step.message", "POST", "agent_response", outputs=outputs, text=text
        )

    def answer(self, outputs: Any) -> None:
        # A chain around a paused graph passes on the graph's state, or makes an answer of it.
        is_state = self.is_paused and (outputs is None or isinstance(outputs, Mapping))
        if self.speaks and not is_state:
            self.runner.record_step(self.task, self.outgoing(outputs))
            if text := answer_text(outputs):
                self.runner.kyvvu.recent_answers.add(text)

    def close(self, outputs: Any, error: BaseException | None) -> None:
        was_open, self.is_open = self.is_open, False
        if not was_open or self.joined:
            return
        if self.thread is None:
            context = ERROR if error else {**END, "outputs": outputs}
            self.runner.close_task(self.task, context, error)
        elif self.speaks and not self.is_paused:
            self.lapse("turn_end", error)

    def lapse(self, name: str, error: BaseException | None = None) -> None:
        """Gates end here."""
        properties = {**_TURN_END, **({"error_type": type(error).__name__} if error else {})}
        context = {"event": "on_turn_end", "name": name}
        step = self.runner.build_boundary("task.idle", context, properties)
        with suppress(TaskClosedError):
            self.runner.record_boundary(self.task, step, force=True)
