"""`Turn`: one run of an agent, from the user's message to the answer."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from kyvvu_core.approvals.asking import Decision
from kyvvu_core.engine import KyvvuBlockedError
from kyvvu_core.events.arguments import converted_arguments, parsed_arguments
from kyvvu_core.events.texts import resent_text, resent_texts, text_of, text_sent
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.decorated import Decoration, Offer, offered
from kyvvu_core.integration.describer import Details
from kyvvu_core.integration.draft import Draft
from kyvvu_core.integration.turn_base import TurnBase
from kyvvu_core.integration.turn_calls import TurnCall
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.approval import AttemptedCall
from kyvvu_core.vocabulary.behavior import Pair, checked_pair
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.errors import KyvvuError, TaskStateError
from kyvvu_core.vocabulary.values import JsonObject

AnswerT = TypeVar("AnswerT")
_CALL_ID = "kyvvu.call_id"


class Turn(TurnBase):
    """Hands out the calls of one run, and judges the messages at its two ends."""

    def receive(self, text: str) -> None:
        """Begin a new turn of a resumed conversation, with the user's message."""
        if self.has_history:
            self.lapse_gates("turn_start")
        self.incoming(text).record()

    def incoming(
        self, words: str | Iterable[str], input: Mapping[str, Any] | None = None, **details: Any
    ) -> Call:
        """The message that starts the turn, to `record`. `words` are what a user may have written.

        What repeats one of the agent's own answers is left out of them. `input` is any more that
        policies should see, and `details` are those of `call`.
        """
        parts = () if self.is_nested else [words] if isinstance(words, str) else words
        text = self._runner.kyvvu.recent_answers.user_text(parts, self._open_task().resent)
        return self._message("incoming", "GET", "user_input", text or None, input, **details)

    def outgoing(
        self, text: str | None, input: Mapping[str, Any] | None = None, **details: Any
    ) -> Call:
        """The answer as a call, for one who wants to `check` it. `answer` records it."""
        return self._message("answer", "POST", "agent_response", text, input, **details)

    def _message(
        self,
        role: str,
        verb: str,
        name: str,
        text: str | None,
        input: Mapping[str, Any] | None,
        event: JsonObject | None = None,
        **details: Any,
    ) -> Call:
        event = {"name": name, **self._runner.turn_events.get(role, {}), **(event or {})}
        input = {**(input or {}), **({} if text is None else {"text": text})}
        return self.call("step.message", verb, event["name"], input, event=event, **details)

    def answer(self, answer: AnswerT, **details: Any) -> AnswerT:
        """Judge the answer, and give it back if it may be sent.

        `details` are those of `outgoing`. Its `text` is by default all the text in `answer`.
        """
        self._answer_call(answer, details).record()
        return answer

    async def aanswer(self, answer: AnswerT, **details: Any) -> AnswerT:
        await self._answer_call(answer, details).arecord()
        return answer

    def _answer_call(self, answer: Any, details: dict[str, Any]) -> Call:
        text = details.pop("text") if "text" in details else text_of(answer)
        self.remember_answer(text)
        return self.outgoing(text, **details)

    def remember_answer(self, text: str | None) -> None:
        """Keep a model's text from counting as the user's words, if it comes back as input."""
        if text and isinstance(text, str):
            self._runner.kyvvu.recent_answers.add(text)

    def stream(self, pieces: Iterable[str]) -> Iterator[str]:
        """The answer, piece by piece, as far as it may be sent. A block raises."""
        draft = Draft(self.outgoing)
        with self._recording_if_dropped(draft):
            yield from filter(None, map(draft.add, pieces))
        self.answer(draft.text)
        yield from filter(None, [draft.rest])

    async def astream(self, pieces: AsyncIterable[str]) -> AsyncIterator[str]:
        draft = Draft(self.outgoing)
        with self._recording_if_dropped(draft):
            async for piece in pieces:
                if released := await draft.aadd(piece):
                    yield released
        await self.aanswer(draft.text)
        if draft.rest:
            yield draft.rest

    @contextmanager
    def _recording_if_dropped(self, draft: Draft) -> Iterator[None]:
        """If the stream fails or is left, the turn's end puts the text so far on record."""

        def record() -> None:
            with suppress(KyvvuError):
                if draft.text:
                    self.answer(draft.text)

        self._drafts.append(record)
        try:
            yield
        except KyvvuBlockedError:
            self._drafts.remove(record)
            raise
        with suppress(ValueError):  # The turn has ended meanwhile.
            self._drafts.remove(record)

    def text_of(self, value: Any) -> Any:
        """`text_of(value)`, where messages that its task has sent before cost less."""
        return resent_text(value, self._open_task().resent)

    def texts_of(self, messages: list[Any]) -> list[Any]:
        """The same for each message of a conversation."""
        return resent_texts(messages, self._open_task().resent)

    def _open_task(self) -> Task:
        if not hasattr(self, "task"):
            raise TaskStateError("The turn is not open: use `with`, or call `open()` first")
        return self.task

    def model(
        self, name: str, messages: Any, input: Mapping[str, Any] | None = None, **details: Any
    ) -> Call:
        """A model call. `messages` is all that will be sent, and `run` gives it to its body.

        Policies find its whole text at `input.text`, beside any more `input`.
        """
        given = Details(**details)
        if given.event is None:
            given.properties = {"model": captured(name), **(given.properties or {})}
        input = {**(input or {}), "text": text_sent(messages, self._open_task().resent)}
        call = self._call(("step.model", None), name, input, given)
        call.messages = messages
        return call

    def tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | str,
        *,
        schema: Any = None,
        function: object = None,
        may_go_on: bool = True,
        **details: Any,
    ) -> Call:
        """A tool call, judged with its arguments, or their JSON text, as `schema` converts them.

        `function` is what will run: if that is a `@kv.step`, the two are one step. Without
        `may_go_on`, its block is never one of the runner's `blocks_told`.
        """
        given = Details(is_tool=True, **details)
        given.extra_input = given.extra_input or {}
        arguments = parsed_arguments(arguments) if isinstance(arguments, str) else arguments
        arguments = arguments if schema is None else converted_arguments(arguments, schema)
        call = self._tool_call(name, given, arguments, function)
        call.may_go_on, call.describe_again = may_go_on, partial(self._tool_call, name, given)
        return call

    def _tool_call(
        self, name: str, details: Details, arguments: Mapping[str, Any], function: object
    ) -> TurnCall:
        if not (decoration := Decoration.of(function, self._runner.kyvvu)):
            return self._call(details.pair, name, arguments, details)
        tool, copied = decoration.as_tool(arguments, details.tool)
        meta = {**(decoration.meta or {}), **(details.meta or {})}
        private = decoration.private + details.private
        details = replace(details, tool=tool, copied=copied, meta=meta, private=private)
        name = self._runner.tool_name(decoration.step_name or name)
        call = self._call(details.pair, name, arguments, details)
        if not call.step.refusal:
            call.offer = Offer(decoration, call, captured(arguments))
            offered.set(call.offer)
        return call

    def call(
        self,
        kind: str,
        verb: str | None,
        name: str,
        input: Mapping[str, Any] | None = None,
        **details: Any,
    ) -> Call:
        """Any other step. Every sort of call takes the same `Details`, by name."""
        return self._call(checked_pair(kind, verb), name, input, Details(**details))

    def _call(
        self, pair: Pair, name: str, input: Mapping[str, Any] | None, details: Details
    ) -> TurnCall:
        task, (kind, verb) = self._open_task(), pair
        event = {**(details.event or {}), "kind": kind, "verb": verb, "name": name or kind}
        event["task_id"] = task.id
        if details.id is not None:
            details.meta = {**(details.meta or {}), _CALL_ID: captured(str(details.id))}
        details.scope = details.scope or self._scope_of_call()
        try:
            step = self._runner.describer.step(event, input, details, task.resent)
        except Exception as error:
            self.count_block(error, may_go_on=False)
            raise
        call = TurnCall(self._lifecycle, task, step, input)
        call.group = self
        paused = None if details.continues is None else task.in_flight.get(details.continues)
        if paused and paused.step[:3] == step[:3]:  # The same kind, verb and name.
            call.handle = paused
        return call

    def running_calls(self) -> list[Call]:
        """The calls of its task that have not ended, those of earlier turns included."""
        handles = list(self.task.in_flight.values())
        return [Call.running(self._lifecycle, self.task, handle) for handle in handles]

    def complete(
        self,
        id: str,
        result: Any = None,
        *,
        error: BaseException | str | None = None,
        **details: Any,
    ) -> None:
        """End the call that was admitted with this `id`, in any process."""
        for call in self.running_calls():
            if (call.step.meta or {}).get(_CALL_ID) == captured(str(id)):
                if error is None:
                    call.complete(result, **details)
                else:
                    call.fail(error, **details)
                return
        raise TaskStateError(f"Task {self.task.id!r} has no running call with the id {id!r}")

    async def acomplete(self, id: str, result: Any = None, **details: Any) -> None:
        await self._lifecycle.in_thread_if_stored(partial(self.complete, id, result, **details))

    def record_decision(self, step_name: str, answer: Decision) -> None:
        """Put on record what a person, whom the framework asked, said about a tool call."""
        asked = AttemptedCall(self.task.id, "step.resource", None, step_name, None, {})
        self._lifecycle.note_answer(self.task, asked, answer)
