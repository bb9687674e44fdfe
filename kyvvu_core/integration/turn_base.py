"""Finds or starts the task of a turn, makes it current, and ends it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from kyvvu_core.events.describe import plain_step
from kyvvu_core.integration import conversations
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.runner_base import RunnerBase
from kyvvu_core.integration.turn_calls import CallGroup
from kyvvu_core.integration.user_scope import UserScope
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.errors import KyvvuConfigError, TaskClosedError
from kyvvu_core.vocabulary.values import JsonObject

TurnT = TypeVar("TurnT", bound="TurnBase")
_entered: ContextVar[TurnBase | None] = ContextVar("kyvvu_turn", default=None)
"""The innermost `with` of a turn that has a task of its own or of its conversation."""


class TurnBase(CallGroup):
    """Use it in `with` or `async with`, or call `open` and `close` from a framework's callbacks.

    It joins the caller's task, or goes on with that of its `key`, or has a task of its own.
    The arguments after `join` are for the `task.start`, if it starts one.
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
        join: bool | None = None,
        task_id: str | None = None,
        event: JsonObject | None = None,
        properties: JsonObject | None = None,
        meta: JsonObject | None = None,
    ) -> None:
        super().__init__(runner.blocks_told)
        self.key, self._text, self._joins = key, text, join
        self._runner, self._lifecycle = runner, runner.lifecycle
        self._task_id, self._start_event = task_id, event
        self._start = partial(runner.start_task, event=event, properties=properties, meta=meta)
        self._drafts: list[Callable[[], object]] = []
        """Each puts on record what a stream that is still open has released."""
        self._take_callers_user()

    def _take_callers_user(self) -> None:
        self.scope = UserScope.inside(self._runner.kyvvu.user_scope())

    def open(self: TurnT, task: Task | None = None) -> TurnT:
        """Find or start its task. `task` is one to join, in the place of the caller's."""
        tasks, key = self._lifecycle.tasks, self.key
        task = task or (self._runner.current_task() if self._joins is not False else None)
        self.is_joined, self.has_history = bool(task and task.is_open), False
        if task and self.is_joined:
            self.task = task
            self.is_nested = self.is_nested or _is_running_a_tool(task)
            if key is not None:
                conversations.bind(tasks, key, task, self._start_task)
        elif key is None:
            self.task = self._start_task(self._task_id)
        else:
            self.task = conversations.history_of(tasks, key, self._start_task)
            self.has_history = self.task.length > 1
        self.is_open, self.has_ended = True, False
        return self

    def _start_task(self, task_id: str | None) -> Task:
        return self._start(task_id, key=self.key, scope=self.scope)

    def keep_user(self, key: str, scope: UserScope | None = None) -> None:
        """Note whose work this is, in case it pauses. `key` names the work, for `restore_user`."""
        scope = scope or self.scope
        step = scope.fill(plain_step(("task.idle", None), "acting_for", {}))
        reads_user = self._runner.kyvvu.agent.program.reads_user
        if note := self.task.user_notes.news(key, step, reads_user):
            self._lifecycle.note(self.task, note)

    def restore_user(self, key: str, scope: UserScope | None = None) -> None:
        """Go on for the user whose work had paused, and not for whoever resumes it."""
        scope = scope or self.scope
        scope.user, scope.lacks_user = self.task.user_notes.user_of(key)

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
        while self._drafts:
            self._drafts.pop()()
        was_open, self.is_open = self.is_open, False
        self.withdraw_waiting()
        if not was_open or (paused and self.key is not None):
            return
        if self.key is None and not self.is_joined:
            event = {**(self._start_event or {}), **(event or {})}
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

    def __enter__(self: TurnT) -> TurnT:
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

    async def __aenter__(self: TurnT) -> TurnT:
        self._take_callers_user()
        await self._lifecycle.in_thread_if_stored(self._open_for_block, undo=self.close)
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
        await self._lifecycle.in_thread_if_stored(partial(self._close_block, error))

    @abstractmethod
    def incoming(self, words: str) -> Call: ...

    def _open_for_block(self) -> None:
        # A turn in a generator is still current while the reader goes on to other work.
        outer = _entered.get()
        if outer and self._joins is None and outer.task is self._runner.current_task():
            is_same = self.key is not None and self.key == outer.key
            if not outer.is_open:
                self._joins = False
            elif not (is_same or _is_running_a_tool(outer.task)):
                raise KyvvuConfigError(
                    "A turn began inside another, and not from one of its tools. Pass join=True "
                    "to share its history, or join=False if it is another conversation."
                )
        if self.open().has_history:
            self.lapse_gates("turn_start")  # The last turn may have been dropped or killed.

    def _make_current(self) -> None:
        task, scope = self._runner.kyvvu.agent.current, self._runner.kyvvu.entered_scope
        self._outer_task, self._outer_scope = task.get(), scope.get()
        task.set(self.task)
        scope.set(self.scope)
        self._outer_turn = _entered.get()
        if not self.is_joined:
            _entered.set(self if self._joins is None or self.key is not None else None)

    def _restore_current(self) -> None:
        self._runner.kyvvu.agent.current.set(self._outer_task)
        self._runner.kyvvu.entered_scope.set(self._outer_scope)
        _entered.set(self._outer_turn)

    def _close_block(self, error: BaseException | None) -> None:
        stopped = self.stopped
        try:
            self.close(error or stopped)
        finally:
            self.stop(TaskClosedError("The turn has ended, so nothing more runs in it"))
        if stopped and not error:
            raise stopped  # The framework swallowed it.


def _is_running_a_tool(task: Task) -> bool:
    running = {each.step.kind for each in list(task.in_flight.values())}
    return bool(running - {"step.model", "step.gate"})
