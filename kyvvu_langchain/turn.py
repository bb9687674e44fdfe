"""The turn of an outermost run, and the LangGraph thread that it belongs to."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kyvvu_core import (
    Call,
    Draft,
    HistoryOutOfReach,
    KyvvuBlockedError,
    KyvvuConfigError,
    KyvvuRunner,
    Task,
    Turn,
    captured,
)
from kyvvu_langchain.messages import answer_text, user_texts


def thread_key(thread_id: object) -> str:
    """The key of the thread's conversation."""
    return f"langgraph:{thread_id}"


def with_advice(error: HistoryOutOfReach) -> KyvvuConfigError:
    return KyvvuConfigError(
        f"{error} Give thread_id to the outermost call, and put handler.turn(thread_id) around "
        "each turn in the place of kv.task()."
    )


class RunTurn(Turn):
    """Callbacks reveal a run's thread late, and whether that has a past later still.

    So until the turn has recorded a step, it may start again in another task.
    """

    inputs: Any = None
    given_thread_id: object = None
    """That of its config, even if it is not in that thread's task."""
    has_messages = False
    """Whether its input and output are messages. Those of a lone tool call are not."""
    is_late = False
    """Whether the run that started it has ended."""
    is_streamed = resumes = is_paused = False
    resumed_thread: str | None = None
    """The thread whose last turn it goes on with, for the same user."""
    ends_in_parser = False
    """Whether it is a streamed chain whose last step parses a model's JSON."""
    refusal: BaseException | None = None
    """Why no run may start inside it."""
    _has_acted = _has_recorded_input = False
    _out_of_reach: KyvvuConfigError | None = None

    def __init__(self, runner: KyvvuRunner, joined: Task | None, thread_id: object = None) -> None:
        self.runner, self.joined = runner, joined
        self.model_replies: set[str] = set()
        """Of a streamed turn. Each was judged as it was written, or is never shown."""
        self.start_event: dict[str, Any] = {}
        self._start_properties: dict[str, Any] = {}
        super().__init__(
            runner, join=False, event=self.start_event, properties=self._start_properties
        )
        if thread_id is not None:
            self._name_thread(thread_id)

    def _name_thread(self, thread_id: object) -> None:
        self.key = thread_key(thread_id)
        self._start_properties["langgraph"] = {"thread_id": captured(thread_id)}

    def begin(self, *, may_be_fresh: bool = False) -> None:
        """With `may_be_fresh`, a graph's first node will tell whether the thread's past counts."""
        self.start_event["inputs"] = self.inputs
        self._has_recorded_input, self._out_of_reach = False, None
        try:
            self.open(self.joined)
        except HistoryOutOfReach as error:
            # The thread may prove to be fresh. Until then the input is judged in a task of its own.
            self.key, self._out_of_reach = None, with_advice(error)
            self.open()
        if self.resumed_thread is not None:
            self.restore_user(thread_key(self.resumed_thread))
        # A refusal must come now if it can, before the graph saves the input.
        if not (may_be_fresh and self.has_history) or self._is_refused_on_any_path():
            self.record_input()

    def _is_refused_on_any_path(self) -> bool:
        return any(not each.caused_by for each in self._input_call().check().blocking)

    def _input_call(self) -> Call:
        given = {} if self.inputs is None else {"inputs": self.inputs}
        return self.incoming(user_texts(self.inputs), given, event=given)

    def record_input(self) -> None:
        """Begin the turn on record, once."""
        if self._has_recorded_input or not self.has_messages:
            return
        self._has_recorded_input = True
        if self.has_history and not self.resumes:
            self.lapse_gates("turn_start")  # The last turn may have been paused, dropped or killed.
        if not self.resumes or any(user_texts(self.inputs)) or getattr(self.inputs, "update", None):
            self._input_call().record()

    def record_whole_input(self, inputs: Any) -> None:
        """A streamed chain has revealed its whole input, which may have come in pieces."""
        if inputs is not None and inputs is not self.inputs and self.has_messages:
            self.inputs = inputs
            self._input_call().record()

    def move_to_thread(self, thread_id: object) -> None:
        """A graph inside has named its thread. Work that is already under way keeps its task."""
        if not (self.joined or self._has_acted or self.key):
            self._begin_again(thread_id)

    def _begin_again(self, thread_id: object) -> None:
        with suppress(KyvvuBlockedError):
            self.close()
        self._name_thread(thread_id)
        self.begin()

    def enter_thread(self, thread: str, is_fresh: bool) -> None:
        """A graph is about to run. A fresh thread has no checkpoints, whatever its task holds."""
        is_own = self.key == thread_key(thread)
        if (
            is_fresh
            and not self._has_acted
            and (self._out_of_reach or (is_own and self.has_history))
        ):
            with suppress(KyvvuBlockedError):
                self.runner.end_conversation(thread_key(thread))
            self._begin_again(thread)
        elif not is_own:
            self.link_thread(thread, is_fresh)

    def link_thread(self, thread: str, is_fresh: bool) -> None:
        """The thread goes on in this turn's task, which must have seen all its earlier turns."""
        try:
            Turn(self.runner, thread_key(thread)).open(self.task)
        except HistoryOutOfReach as error:
            if not is_fresh:
                raise with_advice(error) from None
            with suppress(KyvvuBlockedError):
                self.runner.end_conversation(error.key)
            self.link_thread(thread, False)

    def task_for_step(self) -> Task:
        """The task for a step that is about to be recorded. The turn stays in it from now on."""
        if error := self.refusal or self._out_of_reach:
            raise error
        self._has_acted = True
        return self.task

    def answer_call(self, outputs: Any) -> Call:
        given = {} if outputs is None else {"outputs": outputs}
        text = answer_text(outputs)
        return self.outgoing(text, given, event={**given, "text": text})

    def draft(self, writer: Call | None = None) -> Draft:
        """Judges streamed text. A callback can stop a stream, but it cannot delay a piece."""
        return Draft(self.answer_call, ("text", "outputs"), writer, can_hold=False)

    def record_answer(self, outputs: Any) -> None:
        # A chain around a paused graph passes on the graph's state, or makes an answer of it.
        is_state = self.is_paused and (outputs is None or isinstance(outputs, Mapping))
        if self.has_messages and not is_state:
            self.remember_answer(answer_text(outputs))
            self.answer_call(outputs).record()

    def end(self, outputs: Any, error: BaseException | None) -> None:
        """A lone call, like a pause, leaves its thread's gates as they are."""
        keeps_gates = self.is_paused or not self.has_messages
        self.close(error, paused=keeps_gates, event={"outputs": outputs})
