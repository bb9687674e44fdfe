"""The runs under way for one client, and which turn each belongs to."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from kyvvu_core import Step, Task
from kyvvu_langchain.frames import ToolCaller
from kyvvu_langchain.graph_api import GraphBubbleUp, GraphInterrupt, ParentCommand
from kyvvu_langchain.nodes import Node
from kyvvu_langchain.overlap import conversations
from kyvvu_langchain.pauses import GraphRun
from kyvvu_langchain.streaming import Release
from kyvvu_langchain.turn import Turn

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
    """One chain, model, tool or retriever run."""

    metadata: Mapping[str, Any] | None = None
    """One object for all who hear of the same event, which tells a repeat from a new one."""
    listeners = 1
    has_ended = False
    is_tool = in_tool = False
    """Whether it is a tool or a retriever, and whether it is that or inside one."""
    step: Step | None = None
    graph: GraphRun | None = None
    own_graph: GraphRun | None = None
    """`graph`, if this run is that graph itself."""
    node: Node | None = None
    is_saved = False
    """Whether its graph keeps checkpoints, in the thread of the outermost one."""
    own_thread: str | None = None
    """Of a graph inside another, if it keeps its checkpoints in a thread of its own."""
    last_event: object = None
    finalizer: weakref.finalize[..., Any] | None = None
    tool_call: ToolCaller | None = None
    releases: dict[str, Release] | None = None
    """For each way in which a model streams, unless its text is not sent."""
    pieces_heard = 0
    is_governed_alone = False
    """Of a model: whether it has the handler, and the agent around it has not."""
    outer: Run | None = None

    def __init__(self, runs: Runs, run_id: UUID, turn: Turn, parent: Run | None) -> None:
        self._runs, self.id, self.turn, self.parent = runs, run_id, turn, parent
        if parent:
            self.graph, self.node = parent.graph, parent.node
            self.is_saved, self.in_tool = parent.is_saved, parent.in_tool
        turn.run_ids.append(run_id)

    def begin_work(self) -> None:
        self.outer = working_run()
        _working.set(weakref.ref(self))

    def start_step(self) -> Task:
        turn = self.turn
        if not self.parent:
            turn.open()
        if turn.stopped:
            raise turn.stopped
        return turn.act()

    def end_graph(self, error: BaseException | None) -> None:
        if graph := self.own_graph:
            graph.end(error)
            if not self.in_tool:
                self.turn.is_paused = graph.interrupts is not None

    def finish(self, outputs: Any) -> None:
        """The run returned. A root's output is its turn's answer."""
        if not self.parent:
            self.turn.answer(outputs)
        self.close(None, outputs)

    def stop(self, error: BaseException) -> None:
        """End a run that LangChain will say no more of."""
        if self._runs.take(self.id):
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        """The run raised, which for a graph may be no failure at all."""
        runner, step = self.turn.runner, self.step
        try:
            if step and self.tool_call and self.graph and isinstance(error, GraphInterrupt):
                self.graph.hold_tool(step, self.tool_call, self.node)
            elif step and isinstance(error, ParentCommand):
                runner.finish_step(step, error.args[0])
            elif step:
                runner.fail_step(step, error)
            self.end_graph(error)
        finally:
            self.close(None if isinstance(error, GraphBubbleUp) else error)

    def close(self, error: BaseException | None, outputs: Any = None) -> None:
        """Free what it holds, and end a root's turn. Safe to call twice."""
        self.step = self.tool_call = self.releases = self.metadata = self.last_event = None
        if self.parent:
            return
        if self.finalizer:
            self.finalizer.detach()
        conversations.end(self.id)
        try:
            self._runs.forget(self.turn)
        finally:
            self.turn.close(outputs, error)


class Runs:
    """Shared by a client's handlers, so that two of them on one run record it once."""

    def __init__(self) -> None:
        self.known: dict[UUID | None, Run] = {}
        """A run stays here until its turn ends, as work that it started may outlive it."""
        self.ended: OrderedDict[UUID | None, str | None] = OrderedDict()
        """The thread, if any, of the runs of recent turns."""

    def live(self, run_id: UUID) -> Run | None:
        run = self.known.get(run_id)
        return run if run and not run.has_ended else None

    def take(self, run_id: UUID) -> Run | None:
        """The run that is ending, the first time that it is asked for."""
        if run := self.live(run_id):
            run.has_ended = True
        return run

    def forget(self, turn: Turn) -> None:
        for run_id in turn.run_ids:
            run = self.known.get(run_id)
            if run is None or run.turn is not turn:
                continue
            self.ended[run_id] = None if turn.joined else turn.thread
            if len(self.ended) > _ENDED_RUNS_REMEMBERED:
                self.ended.popitem(last=False)
            was_running = self.take(run_id)
            self.known.pop(run_id, None)
            if was_running and (step := run.step):
                turn.runner.fail_step(step, "The run ended before this step did")
