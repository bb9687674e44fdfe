"""The runs under way for one client, and how each of them ends."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from kyvvu_core import Call, UserScope, captured
from kyvvu_langchain.frames import ToolCaller
from kyvvu_langchain.langgraph_api import GraphBubbleUp, GraphInterrupt, ParentCommand
from kyvvu_langchain.models import ModelCall
from kyvvu_langchain.nodes import Node
from kyvvu_langchain.overlap import conversations
from kyvvu_langchain.pauses import GraphRun
from kyvvu_langchain.tools import unwrapped
from kyvvu_langchain.turn import RunTurn

Event = Mapping[str, Any]
"""A callback's keyword arguments."""

_ENDED_RUNS_REMEMBERED = 10_000
_working: ContextVar[weakref.ref[Run] | None] = ContextVar("kyvvu_working", default=None)


def working_run() -> Run | None:
    """The node, tool or retriever whose code is calling.

    An end callback may run in another context, so the variable is never reset.
    """
    last = _working.get()
    run = last() if last else None
    while run and run.has_ended:
        run = run.outer
    return run


class Run:
    """One chain, model, tool or retriever run. One that has no parent is a root, and has a turn."""

    metadata: Mapping[str, Any] | None = None
    """One object for all who hear of the same event, which tells a repeat from a new one."""
    last_custom_event: object = None
    handler_count = 1
    has_ended = False
    is_tool = in_tool = False
    """Whether it is a tool or a retriever, and whether it is that or inside one."""
    call: Call | None = None
    """Set once its step is admitted."""
    tool_caller: ToolCaller | None = None
    model: ModelCall | None = None
    graph: GraphRun | None = None
    own_graph: GraphRun | None = None
    """`graph`, if this run is that graph itself."""
    node: Node | None = None
    is_saved = False
    """Whether its graph keeps checkpoints, in the thread of the outermost one."""
    own_thread: str | None = None
    """Of a graph inside another, if it keeps its checkpoints in a thread of its own."""
    outer: Run | None = None
    """The node, tool or retriever that was working when this one began to."""
    finalizer: weakref.finalize[..., Any] | None = None

    def __init__(self, runs: Runs, run_id: UUID, turn: RunTurn, parent: Run | None) -> None:
        self._runs, self.id, self.turn, self.parent = runs, run_id, turn, parent
        self._turn_runs: list[Run] = parent._turn_runs if parent else []
        self._turn_runs.append(self)
        if parent:
            self.graph, self.node = parent.graph, parent.node
            self.is_saved, self.in_tool = parent.is_saved, parent.in_tool

    @property
    def scope(self) -> UserScope:
        """Has the user that it acts for."""
        return self.graph.scope if self.graph else self.turn.scope

    def begin_work(self) -> None:
        self.outer = working_run()
        _working.set(weakref.ref(self))

    def prepare_step(self, event: Event, context: dict[str, Any]) -> dict[str, Any]:
        """Make its turn ready for a step. Gives the details that all our calls have."""
        if not self.turn.is_open and not self.parent:
            self.turn.begin()
        self.turn.task_for_step()
        metadata, tags = event.get("metadata") or {}, event.get("tags") or []
        context["metadata"], context["tags"] = metadata, tags
        properties: dict[str, Any] = {"tags": captured(sorted(tags, key=str))} if tags else {}
        if node := metadata.get("langgraph_node"):
            properties["langgraph"] = {"node_name": captured(node)}
        scope = self.scope.or_inner(self.turn.runner.kyvvu.user_scope())
        return {"event": context, "properties": properties, "run_id": self.id, "scope": scope}

    def end_graph(self, error: BaseException | None) -> None:
        if graph := self.own_graph:
            graph.end(error)
            if not self.in_tool:
                self.turn.is_paused = graph.interrupts is not None

    def finish(self, outputs: Any) -> None:
        """The run returned. A root's output is its turn's answer."""
        if not self.parent:
            self.turn.record_answer(outputs)
        self.close(None, outputs)

    def stop(self, error: BaseException) -> None:
        """End a run that LangChain will say no more of."""
        if self._runs.take(self.id):
            self.fail(error)

    def fail(self, error: BaseException, response: Any = None) -> None:
        """The run raised, which for a graph may be no failure at all."""
        call = self.call
        try:
            if call and self.tool_caller and self.graph and isinstance(error, GraphInterrupt):
                self.graph.hold_tool(call, self.tool_caller, self.node)
            elif call and isinstance(error, ParentCommand):
                call.complete(unwrapped(error.args[0]))
            else:
                self._fail_call(error, response)
            self.end_graph(error)
        finally:
            self.close(None if isinstance(error, GraphBubbleUp) else error)

    def _fail_call(self, error: BaseException | str, response: Any = None) -> None:
        if self.model:
            self.model.fail(error, response)
        elif self.call:
            self.call.fail(error)

    def close(self, error: BaseException | None, outputs: Any = None) -> None:
        """Free what it holds, and end a root's turn. Safe to call twice."""
        self.call = self.tool_caller = self.model = self.metadata = self.last_custom_event = None
        if self.parent:
            return
        if self.finalizer:
            self.finalizer.detach()
        conversations.end(self.id)
        try:
            while self._turn_runs:
                run = self._turn_runs.pop()
                if self._runs.forget(run):
                    run._fail_call("The run ended before this step did")
        finally:
            self.turn.end(outputs, error)


class Runs:
    """Shared by a client's handlers, so that two of them on one run record it once."""

    def __init__(self) -> None:
        self.known: dict[UUID | None, Run] = {}
        """A run stays here until its turn ends, as work that it started may outlive it."""
        self.ended: OrderedDict[UUID | None, str | None] = OrderedDict()
        """The runs of recent turns, each with the key of its thread if it has one."""

    def live(self, run_id: UUID) -> Run | None:
        run = self.known.get(run_id)
        return run if run and not run.has_ended else None

    def take(self, run_id: UUID) -> Run | None:
        """The run that is ending, the first time that it is asked for."""
        if run := self.live(run_id):
            run.has_ended = True
        return run

    def forget(self, run: Run) -> bool:
        """Its turn is ending. Says whether it was still running."""
        if self.known.get(run.id) is not run:
            return False
        self.ended[run.id] = run.turn.key
        if len(self.ended) > _ENDED_RUNS_REMEMBERED:
            self.ended.popitem(last=False)
        was_running = self.take(run.id) is not None
        self.known.pop(run.id, None)
        return was_running
