"""Which governed run's code is making a call, when LangChain does not say.

LangChain loses a handler when a call is given other callbacks, or is made in another thread.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config

from kyvvu_core import KyvvuRunner, StartedThread, Task, UserScope
from kyvvu_langchain.overlap import conversations
from kyvvu_langchain.runs import Run, Runs, working_run


class Origin(NamedTuple):
    """A run around the calling code, which may have ended, or a `handler.governing()` block."""

    handler: Any
    run_id: UUID | None
    """None for a block."""
    task: Task | None = None
    """The task that the application had opened, if the work has since moved to another thread."""
    via_thread: StartedThread | None = None
    """Set if all that is known is that it started this thread, which may serve others too."""
    alone: object | None = None
    """What `conversations.alone` was when it did."""
    scope: UserScope | None = None
    """That of the code that handed the work to another thread."""

    @property
    def run(self) -> Run | None:
        """The run, until its turn ends."""
        runs: Runs = self.handler.runs
        return runs.known.get(self.run_id)

    @property
    def is_certain(self) -> bool:
        """Whether a call that names no conversation is this origin's."""
        is_alone = self.alone is not None and self.alone is conversations.alone
        return not self.via_thread or (is_alone and not self._has_ended) or self.owns_thread

    @property
    def owns_thread(self) -> bool:
        """Whether it started this thread, which is doing its work and nobody else's."""
        thread = self.via_thread
        return thread is not None and not self._has_ended and thread.works_for_starter()

    @property
    def _has_ended(self) -> bool:
        return self.run_id is not None and self.run is None


outer_origins: ContextVar[Sequence[Origin]] = ContextVar("kyvvu_origins", default=())
"""Those that LangChain does not know of: `governing` blocks, and what handed this thread work."""
_NOBODY = UserScope()


def origins() -> list[Origin]:
    """Those of every client, from the inside out."""
    found: list[Origin] = []
    manager: Any = (var_child_runnable_config.get() or {}).get("callbacks")
    for handler in getattr(manager, "inheritable_handlers", ()):
        if isinstance(handler, KyvvuRunner) and manager.parent_run_id:
            found.append(Origin(handler, manager.parent_run_id))
    run = working_run()
    while run:
        found.append(Origin(run.turn.runner, run.id))
        run = run.outer
    return [*found, *outer_origins.get()]


def nearest_origins() -> list[Origin]:
    """One for each client that governs the calling code."""
    nearest: dict[Runs, Origin] = {}
    for origin in origins():
        nearest.setdefault(origin.handler.runs, origin)
    return list(nearest.values())


def only_handler() -> Any:
    """The usual answer of `nearest_origins`, found faster: the one handler of the run around."""
    handler, run = _only_origin()
    return handler if run and not working_run() else None


def _only_origin() -> tuple[Any, Run | None]:
    """The handler and run in LangChain's config, if no other handler, block or thread has a say."""
    manager: Any = (var_child_runnable_config.get() or {}).get("callbacks")
    handlers: Any = getattr(manager, "inheritable_handlers", ())
    if len(handlers) != 1 or not isinstance(handlers[0], KyvvuRunner) or outer_origins.get():
        return None, None
    handler: Any = handlers[0]
    return handler, handler.runs.known.get(manager.parent_run_id)


def calling_run(runs: Runs) -> Run | None:
    """The client's run whose code is certainly the caller."""
    for origin in origins():
        if (run := runs.known.get(origin.run_id)) and origin.is_certain:
            return run
    return None


def calling_task(runs: Runs) -> Task | None:
    """The task that `@kv.step`, `add_step` and `gate` join when no other is current."""
    if run := calling_run(runs):
        return run.turn.task_for_step()
    own = (each for each in outer_origins.get() if each.handler.runs is runs and each.is_certain)
    return next((each.task for each in own if each.task), None)


def calling_scope(runs: Runs) -> UserScope | None:
    """The scope with the user of the calling code, if a run or another thread gave it the work."""
    handler, run = _only_origin()
    if run and handler.runs is runs:
        return run.scope
    own = [each for each in origins() if each.handler.runs is runs]
    certain = [each for each in own if each.is_certain]
    handed = next((each.scope for each in certain if each.scope), None)
    if run := next((each.run for each in certain if each.run), None):
        return run.scope.or_inner(handed)
    # A worker that an earlier run left behind still has that run's user in its context.
    return handed or (_NOBODY if any(each.run_id or each.via_thread for each in own) else None)


def handed_over(new_thread: StartedThread | None) -> list[Origin]:
    """The origins that work takes with it, when the calling code has another thread do it."""
    handed = []
    for origin in nearest_origins():
        if origin.run_id is None:
            origin = origin._replace(task=origin.handler.current_task() or origin.task)
        elif run := origin.run:
            origin = origin._replace(task=run.turn.joined)
        if not origin.via_thread or origin.owns_thread:
            origin = origin._replace(via_thread=new_thread, alone=conversations.alone)
        handed.append(origin._replace(scope=origin.handler.kyvvu.user_scope()))
    return handed


def begin_work(runs: Runs, work: object, conversation: object) -> None:
    """Count an outermost run or block as under way, unless another client has counted it."""
    for origin in origins():
        has_task = origin.run or (origin.run_id is None and origin.handler.current_task())
        if origin.handler.runs is not runs and has_task and origin.is_certain:
            return
    conversations.begin(work, conversation)
