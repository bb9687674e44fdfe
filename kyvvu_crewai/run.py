"""One listener's share of a kickoff: its task, and what has stopped it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from kyvvu_core import DeclaredStep, KyvvuBlockedError, Step, Task, TaskStateError
from kyvvu_crewai.errors import Stop, as_stop

if TYPE_CHECKING:
    from kyvvu_crewai.listener import KyvvuCrewAIListener


class Action(NamedTuple):
    """Something that a crew is about to do."""

    event: str
    kind: str
    verb: str | None
    name: str
    input: dict[str, Any]
    about: dict[str, str] | None = None
    """What `properties.crewai` holds."""
    is_tool: bool = False
    """If so, `input` holds its arguments."""
    body: object = None
    """The function that will run. If it is a `@kv.step`, this step stands for its own."""


def crewai_properties(context: Mapping[str, Any]) -> dict[str, Any]:
    about = context.get("crewai_metadata")
    return {"crewai": {**about}} if about else {}


class Run:
    def __init__(
        self, listener: KyvvuCrewAIListener, name: str, key: str | None, resumes: bool
    ) -> None:
        self.listener = listener
        self.twins: list[KyvvuCrewAIListener] = []
        """Listeners that judge like it, and share this run so that nothing is counted twice."""
        self.name = name
        self.outcome = listener.outcomes.start()
        self.stop: Stop | None = None
        """CrewAI drops what is raised inside a tool, so every later hook raises this again."""
        self.refusals = 0
        joined = listener.current_task()
        self.owns_task = not (joined and joined.is_open)
        try:
            self.task = joined if joined and joined.is_open else self._open(key, resumes)
        except Exception as error:
            raise self.halt(error)  # noqa: B904 (halt sets the cause)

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
            self.outcome.keep(self.stop)
        return self.stop

    def describe(self, action: Action) -> Step:
        event, kind, verb, name, input, about, is_tool, body = action
        context: dict[str, Any] = {
            "event": event,
            "kind": kind,
            "verb": verb,
            "name": name,
            "task_id": self.task.id,
        }
        listener, tool, properties = self.listener, None, None
        if about is not None:
            context["crewai_metadata"] = about
            properties = crewai_properties(context)
        if is_tool:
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

    def close(self, error: BaseException | None) -> None:
        if not self.owns_task:
            return
        event = "crew_kickoff_completed" if error is None else "crew_kickoff_failed"
        if isinstance(error, Stop):
            error = error.__cause__ or error
        try:
            self.listener.close_task(self.task, {"event": event, "name": self.name}, error)
        except Exception as refused:
            self.halt(refused)
