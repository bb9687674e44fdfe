"""`Turn`: one run of an agent, from the user's message to the answer."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from kyvvu_core.approvals.asking import Decision
from kyvvu_core.engine import KyvvuBlockedError
from kyvvu_core.events.arguments import converted_arguments
from kyvvu_core.events.describe import plain_step
from kyvvu_core.events.texts import text_of
from kyvvu_core.integration import conversations
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.decorated import Decoration, Offer, offered
from kyvvu_core.integration.draft import Draft
from kyvvu_core.integration.runner_base import RunnerBase
from kyvvu_core.integration.turn_calls import CallGroup, TurnCall
from kyvvu_core.integration.user_scope import UserScope
from kyvvu_core.policies.tools import UNCLASSIFIED, Tool
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.approval import AttemptedCall
from kyvvu_core.vocabulary.behavior import Pair, checked_pair
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.errors import TaskClosedError, TaskStateError
from kyvvu_core.vocabulary.step import Copied
from kyvvu_core.vocabulary.values import JsonObject, Path

AnswerT = TypeVar("AnswerT")
_CALL_ID = "kyvvu.call_id"


class Turn(CallGroup):
    """Use it in `with` or `async with`, or call `open` and `close` from a framework's callbacks.

    It joins the caller's task, or goes on with that of its `key`, or has a task of its own.
    `start` is what `task.start` gets if it starts one: `event`, `properties`, `meta`, `task_id`.
    """

    task: Task
    scope: UserScope
    """Has its user: that of the code that made it, or that entered its `with`."""
    is_open = False
    is_joined = False
    """Whether the task is the caller's, who then ends it."""
    is_nested = False
    """Whether a tool started it, so that its incoming text is a model's and not the user's."""
    has_history = False
    """Whether the conversation had earlier turns."""

    def __init__(
        self,
        runner: RunnerBase,
        key: str | None = None,
        text: str | None = None,
        *,
        join: bool = True,
        **start: Any,
    ) -> None:
        super().__init__(runner.blocks_told)
        self.key, self._runner, self._text, self._joins, self._start = (
            key,
            runner,
            text,
            join,
            start,
        )
        self._lifecycle = runner.lifecycle
        self._take_callers_user()

    def _take_callers_user(self) -> None:
        self.scope = UserScope.inside(self._runner.kyvvu.user_scope())

    def open(self, task: Task | None = None) -> Turn:
        """Find or start its task. `task` is one to join, in the place of the caller's."""
        tasks, key = self._lifecycle.tasks, self.key
        task = task or (self._runner.current_task() if self._joins else None)
        self.is_joined, self.has_history = bool(task and task.is_open), False
        if task and self.is_joined:
            self.task = task
            running = {each.step.kind for each in list(task.in_flight.values())}
            self.is_nested = self.is_nested or bool(running - {"step.model", "step.gate"})
            if key is not None:
                conversations.bind(tasks, key, task, self._start_task)
        elif key is None:
            self.task = self._start_task(self._start.get("task_id"))
        else:
            self.task = conversations.history_of(tasks, key, self._start_task)
            self.has_history = self.task.length > 1
        self.is_open = True
        return self

    def _start_task(self, task_id: str | None) -> Task:
        start = {**self._start, "task_id": task_id}
        return self._runner.start_task(**start, key=self.key, scope=self.scope)

    def keep_user(self, key: str, scope: UserScope | None = None) -> None:
        """Note whose work this is, in case it pauses. `key` names the work, for `restore_user`."""
        scope = scope or self.scope
        step = scope.fill(plain_step(("task.idle", None), "acting_for", {}))
        if note := self.task.user_note(key, step):
            self._lifecycle.note(self.task, note)

    def restore_user(self, key: str, scope: UserScope | None = None) -> None:
        """Go on for the user whose work had paused, and not for whoever resumes it."""
        scope = scope or self.scope
        scope.user, scope.lacks_user = self.task.noted_user(key)

    def _scope_of_call(self) -> UserScope:
        current = self._runner.kyvvu.user_scope()
        # A turn that was opened by hand is never current, so a block around its call is beside it.
        if current and current.is_block and current.outer is self.scope.outer:
            return current
        return self.scope.or_inner(current)

    def close(
        self,
        error: BaseException | None = None,
        *,
        paused: bool = False,
        event: JsonObject | None = None,
    ) -> None:
        """End its own task, or let a conversation's gates lapse. Safe to call twice.

        A call that nobody ended is recorded as failed. With `paused`, a conversation's calls and
        gates stay as they are, for the turn that resumes it.
        """
        was_open, self.is_open = self.is_open, False
        if not was_open or (paused and self.key is not None):
            return
        if self.key is None and not self.is_joined:
            event = {**(self._start.get("event") or {}), **(event or {})}
            return self._runner.end_task(self.task, event, error, self.scope)
        self.fail_unfinished()
        if not self.is_joined:
            self.lapse_gates("turn_end", error)

    def lapse_gates(self, name: str, error: BaseException | None = None) -> None:
        """Record the `task.idle` at which gates stop giving permission."""
        properties: JsonObject = {"task": {"reason": "turn_end"}}
        if error:
            properties["error_type"] = type(error).__name__
        event = {**self._runner.turn_events.get("idle", {}), "name": name}
        step = self._runner.describer.boundary("task.idle", event, properties, scope=self.scope)
        with suppress(TaskClosedError):
            self._lifecycle.begin(self.task, step, force=True)

    def __enter__(self) -> Turn:
        self._take_callers_user()
        self._open_for_block()
        try:
            self._make_current()
            if self._text is not None:
                self.incoming(self._text).record()
        except BaseException as error:
            self.__exit__(None, error)
            raise
        return self

    async def __aenter__(self) -> Turn:
        self._take_callers_user()
        await self._lifecycle.patiently(self._open_for_block, undo=self.close)
        try:
            self._make_current()
            if self._text is not None:
                await self.incoming(self._text).arecord()
        except BaseException as error:
            await self.__aexit__(None, error)
            raise
        return self

    def __exit__(self, sort: object, error: BaseException | None, trace: object = None) -> None:
        self._restore_current()
        self._close_block(error)

    async def __aexit__(
        self, sort: object, error: BaseException | None, trace: object = None
    ) -> None:
        self._restore_current()
        await self._lifecycle.patiently(partial(self._close_block, error))

    def _open_for_block(self) -> None:
        if self.open().has_history:
            self.lapse_gates("turn_start")  # The last turn may have been dropped or killed.

    def _make_current(self) -> None:
        task, scope = self._runner.kyvvu.agent.current, self._runner.kyvvu.entered_scope
        self._outer_task, self._outer_scope = task.get(), scope.get()
        task.set(self.task)
        scope.set(self.scope)

    def _restore_current(self) -> None:
        self._runner.kyvvu.agent.current.set(self._outer_task)
        self._runner.kyvvu.entered_scope.set(self._outer_scope)

    def _close_block(self, error: BaseException | None) -> None:
        self.close(error or self.stopped)
        if self.stopped and not error:
            raise self.stopped  # The framework swallowed it.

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
        text = self._runner.kyvvu.recent_answers.user_text(parts)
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
        try:
            yield from filter(None, map(draft.add, pieces))
        except BaseException as error:
            if draft.is_unrecorded(error):
                with suppress(KyvvuBlockedError):
                    self.answer(draft.text)
            raise
        self.answer(draft.text)
        yield from filter(None, [draft.rest])

    async def astream(self, pieces: AsyncIterable[str]) -> AsyncIterator[str]:
        draft = Draft(self.outgoing)
        try:
            async for piece in pieces:
                if released := await draft.aadd(piece):
                    yield released
        except BaseException as error:
            if draft.is_unrecorded(error):
                with suppress(KyvvuBlockedError):
                    await self.aanswer(draft.text)
            raise
        await self.aanswer(draft.text)
        if draft.rest:
            yield draft.rest

    def model(
        self, name: str, messages: Any, input: Mapping[str, Any] | None = None, **details: Any
    ) -> Call:
        """A model call. `messages` is all that will be sent, and `run` gives it to its body.

        Policies find its whole text at `input.text`, beside any more `input`.
        """
        if "event" not in details:
            details["properties"] = {"model": captured(name), **details.get("properties", {})}
        input = {**(input or {}), "text": text_of(messages)}
        call = self._call(("step.model", None), name, input, **details)
        call.positional = (messages,)
        return call

    def tool(
        self,
        name: str,
        arguments: Mapping[str, Any],
        *,
        schema: Any = None,
        function: object = None,
        may_go_on: bool = True,
        **details: Any,
    ) -> Call:
        """A tool call, judged with its arguments as `schema` converts them.

        `function` is what will run: if that is a `@kv.step`, the two are one step. Without
        `may_go_on`, its block is never one of the runner's `blocks_told`.
        """
        arguments = arguments if schema is None else converted_arguments(arguments, schema)
        call = self._tool_call(name, may_go_on, details, arguments, function)
        if function is None:
            call.described_again = partial(self._tool_call, name, may_go_on, details)
        return call

    def _tool_call(
        self,
        name: str,
        may_go_on: bool,
        details: dict[str, Any],
        arguments: Mapping[str, Any],
        function: object,
    ) -> TurnCall:
        details = {"extra_input": {}, **details}
        if decoration := Decoration.of(function, self._runner.kyvvu):
            name = self._runner.tool_name(decoration.step_name or name)
            details["tool"], details["copied"] = decoration.as_tool(arguments, details.get("tool"))
            details["meta"] = {**(decoration.meta or {}), **(details.get("meta") or {})}
            details["private"] = decoration.private + details.get("private", ())
        pair = details.pop("pair", UNCLASSIFIED)
        call = self._call(pair, name, arguments, is_tool=True, **details)
        call.may_go_on = may_go_on
        if decoration and not call.step.refusal:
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
        """Any other step. `docs/plugins.md` lists the `details` that every sort of call takes."""
        return self._call(checked_pair(kind, verb), name, input, **details)

    def _call(
        self,
        pair: Pair,
        name: str,
        input: Mapping[str, Any] | None,
        *,
        event: JsonObject | None = None,
        extra_input: Mapping[str, Any] | None = None,
        properties: JsonObject | None = None,
        is_tool: bool = False,
        tool: Tool | None = None,
        meta: JsonObject | None = None,
        private: tuple[Path, ...] = (),
        run_id: object = "",
        id: str | None = None,
        continues: int | None = None,
        copied: Copied | None = None,
        scope: UserScope | None = None,
    ) -> TurnCall:
        task = self.task
        event = {**(event or {}), "kind": pair[0], "verb": pair[1], "name": name or pair[0]}
        event["task_id"] = task.id
        if id is not None:
            meta = {**(meta or {}), _CALL_ID: captured(str(id))}
        meta, scope = meta or None, scope or self._scope_of_call()
        try:
            step = self._runner.describer.step(
                event,
                input,
                extra_input,
                properties,
                is_tool,
                tool,
                meta,
                private,
                run_id,
                copied,
                scope,
            )
        except Exception as error:
            self.count_block(error, may_go_on=False)
            raise
        call = TurnCall(self._lifecycle, task, step, input)
        call.group = self
        if continues is not None:
            call.handle = task.in_flight.get(continues)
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

    def record_decision(self, step_name: str, answer: Decision) -> None:
        """Put on record what a person, whom the framework asked, said about a tool call."""
        asked = AttemptedCall(self.task.id, "step.resource", None, step_name, None, {})
        self._lifecycle.note_answer(self.task, asked, answer)
