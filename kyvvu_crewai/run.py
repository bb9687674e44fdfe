"""One listener's share of a kickoff: its task, and what has stopped it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kyvvu_core import DeclaredStep, KyvvuBlockedError, Step, Task, TaskStateError
from kyvvu_crewai.action import Action
from kyvvu_crewai.errors import Stop, as_stop

if TYPE_CHECKING:
    from kyvvu_crewai.listener import KyvvuCrewAIListener


class Run:
    stop: Stop | None = None
    """CrewAI drops what is raised inside a tool, so every later hook raises this again."""
    refusals = 0

    def __init__(
        self, listener: KyvvuCrewAIListener, name: str, key: str | None, resumes: bool
    ) -> None:
        self.listener, self.name = listener, name
        self.outcomes = listener.outcomes.start()
        joined = listener.current_task()
        try:
            self.task = joined if joined and joined.is_open else self._open(key, resumes)
        except Exception as error:
            raise self.halt(error)  # noqa: B904 (halt sets the cause)
        self._owns_task = self.task is not joined

    def _open(self, key: str | None, resumes: bool) -> Task:
        def start(key: str | None) -> Task:
            context = {"event": "crew_kickoff_started", "name": self.name}
            return self.listener.open_task(context, key=key)

        if key and resumes:
            return self.listener.task_for(key, lambda: start(key))
        try:
            return start(key)
        except TaskStateError:
            return start(None)  # Another run of the same flow has the key.

    def halt(self, error: Exception) -> Stop:
        """Nothing more runs. The first cause is the one that the caller gets."""
        self.stop = self.stop or as_stop(error)
        if isinstance(self.stop, KyvvuBlockedError):
            for outcome in self.outcomes:
                outcome.blocked_exception = self.stop
        return self.stop

    def refuse(self, error: Exception, may_go_on: bool) -> Stop:
        """Halt, unless this is a block that the agent may be told of."""
        if may_go_on and isinstance(error, KyvvuBlockedError) and not self.stop:
            self.refusals += 1
            if self.refusals <= self.listener.refusals_told:
                self.outcomes[0].blocked_exception = None
                return as_stop(error)
        return self.halt(error)

    def describe(self, action: Action) -> Step:
        (event, kind, verb), name, input, about, body = action
        context: dict[str, Any] = {
            "event": event,
            "kind": kind,
            "verb": verb,
            "name": name,
            "task_id": self.task.id,
        }
        listener, tool, properties = self.listener, None, None
        if about is not None:
            context["crewai_metadata"] = about = about.copy()
            properties = {"crewai": about} if about else None
        if is_tool := kind not in ("step.message", "step.model"):
            context["tool_args"] = input
        if declared := DeclaredStep.of(body, listener.kyvvu):
            context["name"] = listener.tool_name(declared.step_name or name)
            tool = declared.as_tool(input)
        step = listener.build_step(
            context, input, properties=properties, is_tool=is_tool, tool=tool
        )
        if is_tool and step.input:
            step.input["tool_args"] = step.input.copy()  # One capture serves both spellings.
        if declared:
            declared.stand_in(step, input)
        return step

    def check(self, action: Action) -> KyvvuBlockedError | None:
        """The block that it would meet now. Records nothing."""
        return self.listener.check_step(self.task, self.describe(action._replace(body=None)))

    def blocking(self, action: Action) -> set[str]:
        block = self.check(action)
        return {each.name for each in block.result.blocking} if block else set()

    def close(self, error: BaseException | None) -> None:
        if not self._owns_task:
            return
        event = "crew_kickoff_completed" if error is None else "crew_kickoff_failed"
        if isinstance(error, Stop):
            error = error.__cause__ or error
        try:
            self.listener.close_task(self.task, {"event": event, "name": self.name}, error)
        except Exception as refused:
            self.halt(refused)
