"""`KyvvuCrewAIListener`: what an application holds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal

from crewai import Process
from crewai.events.base_event_listener import BaseEventListener

from kyvvu_core import (
    ActionKind,
    Call,
    Kyvvu,
    KyvvuBlockedError,
    KyvvuConfigError,
    Step,
    Task,
    default_template,
    not_a_hook,
    setting,
)
from kyvvu_crewai import hooks
from kyvvu_crewai.action import metadata_of, offered_name, private_paths
from kyvvu_crewai.compatibility import require_crewai
from kyvvu_crewai.entries import govern, returns_coroutine
from kyvvu_crewai.errors import CrewAborted
from kyvvu_crewai.kickoff import current, listeners
from kyvvu_crewai.model_calls import hosted_tools
from kyvvu_crewai.other_steps import KNOWLEDGE_READ, KNOWLEDGE_WRITE, REMOTE_DELEGATION
from kyvvu_crewai.outcome import Outcome, Outcomes
from kyvvu_crewai.patches import apply_patches
from kyvvu_crewai.run import Listener
from kyvvu_crewai.saved_state import flow_key, history_is_waived
from kyvvu_crewai.wrapping import Invocation, run_now

_ADDED_TOOLS = {
    ("memory",): ("search_memory", "save_to_memory"),
    ("knowledge", "knowledge_sources"): (KNOWLEDGE_READ, KNOWLEDGE_WRITE),
    ("a2a",): (REMOTE_DELEGATION,),
    ("skills",): ("load_skill",),
    ("multimodal",): ("add_image_to_content",),
    ("artifacts",): ("save_artifact",),
    ("input_files",): ("read_file", "inspect_spreadsheet", "query_spreadsheet"),
}


class KyvvuCrewAIListener(Listener, BaseEventListener):
    """Governs every crew, flow and agent in the process, from now until `close()`.

    With `extract_tools`, the tools of `crew` are added to the client's declared tools. A blocked
    tool ends its kickoff; with `on_blocked_tool="tell_agent"`, the first three do not.
    """

    template_name = "crewai"
    template_package = "kyvvu_crewai.templates"
    boundary_contexts = {
        ActionKind.task_start: ({"event": "crew_kickoff_started"},),
        ActionKind.task_end: ({"event": "crew_kickoff_completed"},),
        ActionKind.task_error: ({"event": "crew_kickoff_failed"},),
    }
    turn_events = {
        "incoming": {"event": "on_message_in"},
        "answer": {"event": "on_message_out", "name": "crew_output"},
    }
    arguments_key = "input"
    arguments_alias = "tool_args"
    unmatched_pair = ("step.unknown", None)
    framework = "crewai"

    def __init__(
        self,
        kyvvu: Kyvvu,
        template: object = default_template,
        extract_tools: bool = False,
        crew: Any = None,
        *,
        on_blocked_tool: Literal["stop", "tell_agent"] = "stop",
    ) -> None:
        require_crewai()
        self.set_on_blocked_tool(on_blocked_tool)
        self.outcomes = Outcomes()
        Listener.__init__(self, kyvvu, template)
        if extract_tools and crew is not None:
            declared = [*(kyvvu.declared_tools or ()), *map(offered_name, _tools_of(crew))]
            kyvvu.set_declared_tools(dict.fromkeys(declared))
        BaseEventListener.__init__(self)

    def setup_listeners(self, crewai_event_bus: Any) -> None:
        """Attach to CrewAI. Nothing goes on the bus, whose handlers run too late to refuse."""
        apply_patches()
        hooks.attach(self)
        if self not in listeners:
            listeners.append(self)
        self.outcomes.is_closed = False

    def close(self) -> None:
        """Govern no new kickoff. One that is running stays governed to its end."""
        if self in listeners:
            listeners.remove(self)
        self.outcomes.is_closed = True
        hooks.detach(self)

    def judges_like(self, other: Listener) -> bool:
        """Whether the two would only repeat each other. A subclass may have state of its own."""
        return self is other or (
            type(self) is type(other) is KyvvuCrewAIListener
            and self.kyvvu is other.kyvvu
            and self.template is other.template
            and self.blocks_told == other.blocks_told
        )

    def __enter__(self) -> KyvvuCrewAIListener:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def kickoff(self, crew: Any, inputs: dict[str, Any] | None = None) -> Any:
        """Run a crew, a flow or an agent under this listener alone, and judge its answer."""
        if returns_coroutine(crew, "kickoff"):
            return self.kickoff_async(crew, inputs)
        return run_now(self._govern_alone(crew, "kickoff", inputs))

    async def kickoff_async(self, crew: Any, inputs: dict[str, Any] | None = None) -> Any:
        """`kickoff` through CrewAI's `kickoff_async`, which runs a crew on a thread."""
        return await self._govern_alone(crew, "kickoff_async", inputs)

    async def akickoff(self, crew: Any, inputs: dict[str, Any] | None = None) -> Any:
        """`kickoff` through CrewAI's `akickoff`, which runs a crew on the event loop."""
        return await self._govern_alone(crew, "akickoff", inputs)

    async def _govern_alone(self, crew: Any, method: str, inputs: Any) -> Any:
        if self not in listeners:
            raise KyvvuConfigError("This listener is closed. Build a new one.")
        start = getattr(crew, method)
        call = Invocation(method, lambda *_: start(inputs), [crew, inputs], {}, method != "kickoff")
        try:
            return await govern(call, self)
        except CrewAborted as aborted:
            fault = aborted.__cause__ or aborted
        raise fault

    def end_flow(self, flow_id: str) -> None:
        """End the task of a flow that saves its state. That state is refused from then on."""
        self.end_conversation(flow_key(flow_id))

    def without_history(self) -> AbstractContextManager[None]:
        """Inside this block, state that CrewAI restores begins without the history that made it."""
        return setting(history_is_waived, True)

    def gate(self, name: str, *, decision: str, kind: str = "human", **properties: Any) -> None:
        """Record a completed `step.gate` in the task of the kickoff that runs the calling code.

        Call it from a guardrail, a task callback, a tool or a flow method. A denial stops nothing
        by itself: it only satisfies no policy that requires a gate.
        """
        kickoff = current()
        run = kickoff and kickoff.run_of(self)
        if not kickoff or not run or kickoff.has_ended or not run.turn.task.is_open:
            raise KyvvuConfigError(
                "No kickoff of this listener is running in this thread or coroutine. Call gate "
                "from a guardrail, a task callback, a tool or a flow method."
            )
        kickoff.wait_for_memory()
        if metadata := metadata_of():
            properties["crewai"] = metadata
        try:
            with self.making_current(run.turn.task):
                super().gate(name, decision=decision, kind=kind, **properties)
        except KyvvuBlockedError as block:
            raise run.stop(block) from block

    def plain_call(self, task: Task, step: Step, arguments: Any = None) -> Call:
        """A gate's metadata stays out of the journal, like that of any other step."""
        private = private_paths(step.properties.get("crewai", {}))
        return super().plain_call(task, step._replace(private=private), arguments)

    @not_a_hook  # Steps get these directly, so the hook costs nothing until it is overridden.
    def build_properties(
        self, matched: dict[str, Any], context: dict[str, Any], step_run_id: str
    ) -> dict[str, Any]:
        """`properties.crewai`. Override this to add properties before a step is judged."""
        metadata = context.get("crewai_metadata")
        return {"crewai": {**metadata}} if metadata else {}

    def run_scope(self) -> AbstractContextManager[Outcome]:
        """Keep the outcome of kickoffs with this block, even if they run on another thread."""
        return self.outcomes.scope()

    @property
    def blocked_exception(self) -> KyvvuBlockedError | None:
        """The block that ended the caller's latest kickoff."""
        return self.outcomes.latest().blocked_exception

    @property
    def blocked_reason(self) -> str | None:
        return self.outcomes.latest().blocked_reason

    @property
    def is_blocked(self) -> bool:
        return self.outcomes.latest().is_blocked

    def tool_name(self, name: str) -> str:
        return offered_name(name)

    def tool_is_declared(self, name: str, declarations: frozenset[str]) -> bool:
        """Whether a declared tool has this name, once both are spelled as CrewAI does."""
        return offered_name(name) in map(offered_name, declarations)


def _tools_of(crew: Any) -> Iterator[str]:
    """The tools of its agents and tasks, and those that CrewAI adds for its features."""
    tasks = getattr(crew, "tasks", [])
    agents = [*getattr(crew, "agents", [crew]), *(task.agent for task in tasks)]
    owners = [crew, *filter(None, agents), *tasks]

    def any_has(*features: str) -> bool:
        # Reading a deprecated field as an attribute would warn.
        return any(vars(owner).get(feature) for owner in owners for feature in features)

    yield from (tool.name for owner in owners for tool in getattr(owner, "tools", None) or ())
    yield from (name for agent in agents for name in hosted_tools(getattr(agent, "llm", None)))
    if any_has("allow_delegation") or getattr(crew, "process", None) == Process.hierarchical:
        yield from ("delegate_work_to_coworker", "ask_question_to_coworker")
    for features, names in _ADDED_TOOLS.items():
        if any_has(*features):
            yield from names
