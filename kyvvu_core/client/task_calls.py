"""The client's calls that start, end and resume tasks, and name their user."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from kyvvu_core.events.outcomes import error_properties
from kyvvu_core.integration.client_base import ClientBase
from kyvvu_core.integration.runner import KyvvuRunner
from kyvvu_core.integration.turn import Turn
from kyvvu_core.integration.user_scope import UserScope
from kyvvu_core.process.context_variables import setting
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS, ActionKind
from kyvvu_core.vocabulary.capture import checked_object
from kyvvu_core.vocabulary.errors import KyvvuConfigError
from kyvvu_core.vocabulary.user import checked_user
from kyvvu_core.vocabulary.validation import check_choice
from kyvvu_core.vocabulary.values import JsonObject, deep_merge


class ClientRunner(KyvvuRunner):
    """The runner of the client's own steps."""

    boundary_contexts = {
        kind: ({"kind": kind.value},) for kind in ActionKind if kind in TASK_BOUNDARY_KINDS
    }


class TaskBlock:
    """What `kv.task()` gives: a turn with no messages, whose `with` gives the task's id."""

    def __init__(self, runner: KyvvuRunner, nested: str | None, start: dict[str, Any]) -> None:
        self._runner, self._nested, self._start = runner, nested, start

    def __enter__(self) -> str:
        return self._new_turn().__enter__().task.id

    async def __aenter__(self) -> str:
        return (await self._new_turn().__aenter__()).task.id

    def __exit__(self, *exception: Any) -> None:
        self._turn.__exit__(*exception)

    async def __aexit__(self, *exception: Any) -> None:
        await self._turn.__aexit__(*exception)

    def _new_turn(self) -> Turn:
        outer, start = self._runner.current_task(), self._start
        if outer and outer.is_open:
            if self._nested is None:
                raise KyvvuConfigError(
                    f"kv.task() was called inside task {outer.id!r}, whose history it would lose. "
                    'Pass nested="join" to go on in that task, or nested="fresh" to start one '
                    "with no history."
                )
            start = {**start, "meta": {"parent_task_id": outer.id, **(start["meta"] or {})}}
        self._turn = Turn(self._runner, join=self._nested == "join", **start)
        return self._turn


class TaskCalls(ClientBase):
    runner: ClientRunner

    def task(
        self,
        task_id: str | None = None,
        *,
        nested: Literal["join", "fresh"] | None = None,
        context: JsonObject | None = None,
        properties: JsonObject | None = None,
        meta: JsonObject | None = None,
    ) -> TaskBlock:
        """Run a `with` or `async with` block as one task. However the block is left, the task ends.

        Inside another task, `nested` must say whether to join that one or to start afresh.
        """
        if nested is not None:
            check_choice("nested", nested, ("join", "fresh"))
        start = {"task_id": task_id, "event": context, "properties": properties, "meta": meta}
        return TaskBlock(self.runner, nested, start)

    @contextmanager
    def acting_for(self, user: Mapping[str, Any] | None) -> Iterator[None]:
        """Name the person whom the steps in this block are for. Policies read it as `user`.

        Only its `id` goes on record. None names nobody.
        """
        scope = UserScope(checked_user(user), self.user_scope(), is_block=True)
        with setting(self.entered_scope, scope):
            yield

    def start_task(
        self,
        task_id: str | None = None,
        *,
        context: JsonObject | None = None,
        properties: JsonObject | None = None,
        meta: JsonObject | None = None,
    ) -> str:
        """Start a task, and make it the current one of this thread or coroutine."""
        task = self.runner.start_task(task_id, context, properties, meta)
        self.agent.current.set(task)
        return task.id

    begin_task = start_task

    def end_task(self, task_id: str | None = None, **details: JsonObject | None) -> None:
        """Takes `context`, `properties` and `meta`. If it is blocked, the task stays open."""
        self._cross("task.end", task_id, **details)

    def error_task(
        self,
        task_id: str | None = None,
        error: BaseException | str | None = None,
        **details: JsonObject | None,
    ) -> None:
        if error is not None:
            given = checked_object(details.get("properties") or {}, "properties")
            details["properties"] = deep_merge(error_properties(error), given)
        self._cross("task.error", task_id, **details)

    def idle_task(self, task_id: str | None = None, **details: JsonObject | None) -> None:
        self._cross("task.idle", task_id, **details)

    def _cross(
        self,
        kind: str,
        task_id: str | None,
        context: JsonObject | None = None,
        properties: JsonObject | None = None,
        meta: JsonObject | None = None,
    ) -> None:
        task, runner = self._task(task_id), self.runner
        runner.lifecycle.begin(task, runner.describer.boundary(kind, context, properties, meta))
        if not task.is_open and self.agent.current.get() is task:
            self.agent.current.set(None)

    def resume_task(self, task_id: str) -> ExitStack:
        """Make an open task the current one of this thread or coroutine.

        Used in a `with`, it stays current only inside, as a pool's reused threads need.
        """
        current, leaving = self.agent.current, ExitStack()
        leaving.callback(current.set, current.get())
        current.set(self.agent.tasks.find(task_id))
        return leaving

    def _task(self, task_id: str | None) -> Task:
        return self.require_task() if task_id is None else self.agent.tasks.find(task_id)

    def get_current_task_id(self) -> str | None:
        task = self.current_task()
        return task.id if task and task.is_open else None

    current_task_id = property(get_current_task_id)

    @property
    def active_task_ids(self) -> list[str]:
        """The open tasks that this client has in memory."""
        return list(self.agent.tasks.by_id)
