"""The client's calls that start, end and resume tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

from kyvvu_core.client.decorator import DecoratorRunner
from kyvvu_core.events.describe import error_properties
from kyvvu_core.integration.user_text import RecentAnswers
from kyvvu_core.tasks.agent import Agent
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.capture import checked_object
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject, deep_merge


class TaskCalls:
    agent: Agent
    runner: DecoratorRunner
    task_finders: tuple[Callable[[], Task | None], ...] = ()
    step_watchers: tuple[Callable[[Step], None], ...] = ()

    @cached_property
    def recent_answers(self) -> RecentAnswers:
        """Integrations add each answer, and keep these out of what counts as the user's words."""
        return RecentAnswers()

    @contextmanager
    def task(
        self,
        task_id: str | None = None,
        *,
        context: JsonObject | None = None,
        properties: JsonObject | None = None,
        meta: JsonObject | None = None,
    ) -> Iterator[str]:
        """Run a block as one task, and give its id. However the block is left, the task ends."""
        task = self.runner.open_task(context or {}, task_id, properties=properties, meta=meta)
        with self.runner.making_current(task):
            try:
                yield task.id
            except BaseException as error:
                self.runner.close_task(task, context or {}, error)
                raise
            self.runner.close_task(task, context or {})

    def start_task(
        self,
        task_id: str | None = None,
        *,
        context: JsonObject | None = None,
        properties: JsonObject | None = None,
        meta: JsonObject | None = None,
    ) -> str:
        """Start a task, and make it the current one of this thread or coroutine."""
        task = self.runner.open_task(context or {}, task_id, properties=properties, meta=meta)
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

    def _cross(self, kind: str, task_id: str | None, **details: JsonObject | None) -> None:
        task = self._task(task_id)
        self.runner.record_boundary(task, self.runner.build_boundary(kind, **details))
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
        return self.runner.require_task() if task_id is None else self.agent.tasks.find(task_id)

    def get_current_task_id(self) -> str | None:
        task = self.runner.current_task()
        return task.id if task and task.is_open else None

    current_task_id = property(get_current_task_id)

    @property
    def active_task_ids(self) -> list[str]:
        """The open tasks that this client has in memory."""
        return list(self.agent.tasks.by_id)
