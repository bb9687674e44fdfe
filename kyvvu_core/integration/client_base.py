"""What all the runners of one client share."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from kyvvu_core.integration.call import Call
from kyvvu_core.integration.user_scope import UserScope
from kyvvu_core.integration.user_text import RecentAnswers
from kyvvu_core.policies.tools import Tool
from kyvvu_core.tasks.agent import Agent
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.errors import KyvvuConfigError
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject


class ClientBase:
    """The part of `Kyvvu` that a runner reads."""

    agent: Agent
    tools: dict[str, Tool]
    read_only_tools: set[str]
    plugins: list[object]
    approval_timeout: float
    about_agent: JsonObject
    """`properties.agent` of each `task.start`."""
    recent_answers: RecentAnswers
    task_finders: tuple[Callable[[], Task | None], ...] = ()
    entered_scope: ContextVar[UserScope | None]
    scope_finders: tuple[Callable[[], UserScope | None], ...] = ()
    call_watchers: tuple[Callable[[Call], None], ...] = ()

    def current_task(self) -> Task | None:
        """The task of the calling code. It may have ended."""
        task = self.agent.current.get()
        if task is None or task.closed_by:
            return next(filter(None, (find() for find in self.task_finders)), task)
        return task

    def user_scope(self) -> UserScope | None:
        """That of the calling code."""
        entered = self.entered_scope.get()
        for find in self.scope_finders:
            if found := find():
                return found.or_inner(entered)
        return entered

    def with_user(self, step: Step) -> Step:
        """The step, done for the user of the calling code."""
        return scope.fill(step) if (scope := self.user_scope()) else step

    def require_task(self) -> Task:
        task = self.agent.current.get()
        if (task and not task.closed_by) or (task := self.current_task()):
            return task
        raise KyvvuConfigError(
            "No task is running in this thread or coroutine. Use `with kv.task():`, or "
            "`with kv.resume_task(task_id):` in a thread that you started."
        )
