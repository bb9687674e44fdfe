"""`KyvvuRunner`: the class that an integration subclasses."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from kyvvu_core.approvals.asking import ApprovalRequest
from kyvvu_core.engine import KyvvuBlockedError
from kyvvu_core.events.describe import plain_step
from kyvvu_core.integration import conversations
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.runner_base import RunnerBase
from kyvvu_core.integration.turn import Turn
from kyvvu_core.integration.user_scope import UserScope
from kyvvu_core.process.context_variables import setting
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.behavior import checked_text
from kyvvu_core.vocabulary.capture import checked_object
from kyvvu_core.vocabulary.errors import KyvvuConfigError
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject

MethodT = TypeVar("MethodT", bound=Callable[..., Any])
_BLOCKS_TOLD = {"stop": 0, "tell_agent": 3}


def not_a_hook(method: MethodT) -> MethodT:
    """Keeps a default out of the hook calls, so that hooks cost nothing until one is written."""
    method.not_a_hook = True  # type: ignore[attr-defined]
    return method


class KyvvuRunner(RunnerBase):
    """The base of every integration. It is itself a plugin: override a hook to take part."""

    def set_on_blocked_tool(self, choice: str) -> None:
        """Set `blocks_told` from what a user gave as `on_blocked_tool`."""
        if choice not in _BLOCKS_TOLD:
            raise KyvvuConfigError(
                f"on_blocked_tool must be 'stop' or 'tell_agent'; got {choice!r}"
            )
        self.blocks_told = _BLOCKS_TOLD[choice]

    def turn(self, key: str | None = None, text: str | None = None, **options: Any) -> Turn:
        """A turn of the conversation `key`, or a run by itself. `text` is the user's."""
        return Turn(self, key, text, **options)

    def resume(self, key: str) -> Turn:
        """The conversation's turn, for a hook that may run in another process than the last."""
        return Turn(self, key, join=False).open()

    def has_conversation(self, key: str) -> bool:
        """Whether a turn with this key would go on from earlier ones, and not start afresh."""
        return conversations.find_keyed(self.lifecycle.tasks, key) is not None

    def conversation_task(self, key: str) -> Task | None:
        """The conversation's own open task. It has none if its turns ran inside another."""
        task = conversations.find_keyed(self.lifecycle.tasks, key)
        return None if task is None or conversations.is_link(task) else task

    def end_conversation(self, key: str) -> None:
        """End the conversation's task, if it has one. Its next turn has no history."""
        if task := conversations.find_keyed(self.lifecycle.tasks, key):
            self.end_task(task)

    def gate(self, name: str, *, decision: str, kind: str = "human", **properties: Any) -> None:
        """Record a completed `step.gate` in the caller's task. A denial stops nothing by itself."""
        checked = checked_object({**properties, "kind": kind}, "properties")
        step = plain_step(("step.gate", None), checked_text("step_name", name), checked)
        self.plain_call(self.kyvvu.require_task(), step).record({"decision": decision})

    def making_current(self, task: Task | None) -> AbstractContextManager[None]:
        """Steps of the same client join `task` inside this block."""
        return setting(self._agent.current, task)

    def find_tasks_with(self, finder: Callable[[], Task | None]) -> None:
        """Have the client ask `finder` for the caller's task when none is current.

        This is for a framework that knows which run is calling, but cannot make its task current.
        """
        self.kyvvu.task_finders = (*self.kyvvu.task_finders, finder)

    def find_scopes_with(self, finder: Callable[[], UserScope | None]) -> None:
        """The same for the user: `finder` gives the `scope` of the turn whose code is calling."""
        self.kyvvu.scope_finders = (*self.kyvvu.scope_finders, finder)

    def entering(self, scope: UserScope) -> AbstractContextManager[None]:
        """Steps of the same client have the user of a turn's `scope` inside this block."""
        return setting(self.kyvvu.entered_scope, scope.or_inner(self.kyvvu.user_scope()))

    def watch_decorated_steps(self, watcher: Callable[[Call], None]) -> None:
        """Tell `watcher` of each admitted `@kv.step` and `add_step`. It raises to stop one."""
        self.kyvvu.call_watchers = (*self.kyvvu.call_watchers, watcher)

    def plain_call(self, task: Task, step: Step, arguments: Any = None) -> Call:
        """The call of a step that no template describes. Hooks still add their properties."""
        if (hooks := self.lifecycle.hooks).describes:
            event = {"kind": step.kind, "verb": step.verb, "name": step.step_name}
            step = hooks.with_properties(step, {**event, self.arguments_key: step.input}, "")
        return Call(self.lifecycle, task, self.kyvvu.with_user(step), arguments)

    @not_a_hook
    def build_properties(
        self, matched: JsonObject, context: JsonObject, step_run_id: str
    ) -> JsonObject | None:
        return {}

    @not_a_hook
    def on_block(self, task_id: str, exc: KyvvuBlockedError) -> None: ...

    @not_a_hook
    def on_gate(
        self, task_id: str, name: str, decision: str, kind: str, properties: JsonObject
    ) -> JsonObject | None:
        return {}

    @not_a_hook
    def ask(self, request: ApprovalRequest) -> Any: ...

    @not_a_hook
    def on_record(self, record: JsonObject) -> None: ...
