"""The runs under way for one client, and which turn each belongs to."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config

from kyvvu_core import Kyvvu, KyvvuRunner, Step, Task, TaskClosedError
from kyvvu_langchain.caller import Caller, ToolCaller
from kyvvu_langchain.context import nearest_origins, origins, turn_block, working, working_run
from kyvvu_langchain.dispatch import outside_collector
from kyvvu_langchain.graph_api import GraphBubbleUp, GraphInterrupt, ParentCommand
from kyvvu_langchain.nodes import Node
from kyvvu_langchain.pauses import GraphRun
from kyvvu_langchain.streaming import Release
from kyvvu_langchain.turn import Turn

Event = Mapping[str, Any]
"""A callback's keyword arguments."""

_ENDED_RUNS_REMEMBERED = 10_000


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
    outer: Run | None = None

    def __init__(self, runs: Runs, run_id: UUID, turn: Turn, parent: Run | None) -> None:
        self._runs, self.id, self.turn, self.parent = runs, run_id, turn, parent
        if parent:
            self.graph, self.node = parent.graph, parent.node
            self.is_saved, self.in_tool = parent.is_saved, parent.in_tool
        turn.run_ids.append(run_id)

    def begin_work(self) -> None:
        self.outer = working_run()
        working.set(weakref.ref(self))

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
        try:
            self._runs.forget(self.turn)
        finally:
            self.turn.close(outputs, error)


class Runs:
    """Shared by a client's handlers, so that two of them on one run record it once."""

    _of_client: weakref.WeakKeyDictionary[Kyvvu, Runs] = weakref.WeakKeyDictionary()
    _creating = threading.Lock()

    def __init__(self) -> None:
        self.known: dict[UUID | None, Run] = {}
        """A run stays here until its turn ends, as work that it started may outlive it."""
        self._ended: OrderedDict[UUID | None, str | None] = OrderedDict()
        """The thread, if any, of the runs of recent turns."""

    @classmethod
    def of(cls, kyvvu: Kyvvu) -> Runs:
        with cls._creating:
            if kyvvu not in cls._of_client:
                runs = cls._of_client[kyvvu] = cls()
                kyvvu.runner.find_tasks_with(runs.current_task)
                kyvvu.runner.watch_decorated_steps(partial(_note_write, kyvvu.runner))
            return cls._of_client[kyvvu]

    def enclosing(self) -> Run | None:
        """The run whose code is calling, which LangChain does not always name as the parent."""
        for _, run_id in origins():
            if run := self.known.get(run_id):
                return run
        return None

    def current_task(self) -> Task | None:
        run = self.enclosing()
        return run.turn.act() if run else None  # Whoever asks is about to record something.

    def live(self, run_id: UUID) -> Run | None:
        run = self.known.get(run_id)
        return run if run and not run.has_ended else None

    def take(self, run_id: UUID) -> Run | None:
        """The run that is ending, the first time that it is asked for."""
        if run := self.live(run_id):
            run.has_ended = True
        return run

    def enter(self, runner: KyvvuRunner, event: Event, outlived: UUID | None) -> Run | None:
        """The run that is starting, or None if another handler of this client has it already."""
        run_id, parent_id = event["run_id"], event.get("parent_run_id")
        metadata = event.get("metadata")
        if (twin := self.known.get(run_id)) and metadata is not None and twin.metadata is metadata:
            twin.listeners += 1
            return None
        if parent := self.known.get(parent_id) or self.enclosing():
            run = Run(self, run_id, parent.turn, parent)
        else:
            run = self._root(runner, event, parent_id if parent_id in self._ended else outlived)
        run.metadata = metadata
        self.known[run_id] = run
        return run

    def _root(self, runner: KyvvuRunner, event: Event, outlived: UUID | None) -> Run:
        """`outlived` is the run that started this one, if that has ended."""
        current, caller = runner.current_task(), Caller(event)
        block = turn_block.get()
        # A worker that one thread's turn started may now be doing another thread's work.
        is_left_over = block and not block.is_open and block.task is current
        if is_left_over and caller.thread_id is not None and not outlived:
            current = None
        turn = Turn(runner, current if current and current.is_open else None)
        turn.is_nested = var_child_runnable_config.get() is not None
        if outlived:
            turn.is_nested, turn.is_late, turn.thread = True, True, self._ended.get(outlived)
            if turn.thread is None and not turn.joined:
                raise TaskClosedError(
                    "The run that started this call has ended, with its task. Wait for the call "
                    "in that run, or pass it a handler to make it a task of its own. If this "
                    "thread serves many runs, start it outside them all."
                )
        elif not turn.joined and caller.thread_id is not None:
            turn.name_thread(caller.thread_id)
        run = Run(self, event["run_id"], turn, None)
        # LangChain says nothing of a cancelled model call, or of a batch that was cut short.
        if (lifetime := caller.lifetime) is not None:
            error = GeneratorExit("The run was abandoned")
            run.finalizer = weakref.finalize(lifetime, outside_collector, run.stop, error)
            run.finalizer.atexit = False
        return run

    def forget(self, turn: Turn) -> None:
        for run_id in turn.run_ids:
            run = self.known.get(run_id)
            if run is None or run.turn is not turn:
                continue
            self._ended[run_id] = None if turn.joined else turn.thread
            if len(self._ended) > _ENDED_RUNS_REMEMBERED:
                self._ended.popitem(last=False)
            was_running = self.take(run_id)
            self.known.pop(run_id, None)
            if was_running and (step := run.step):
                turn.runner.fail_step(step, "The run ended before this step did")


def _note_write(runner: KyvvuRunner, step: Step) -> None:
    """A node that has run this would run it again if an approver paused the node."""
    if step.verb == "GET" or step.kind in ("step.model", "step.gate"):
        return
    try:
        for handler, _ in nearest_origins():
            if (run := handler.runs.enclosing()) and run.graph and run.node:
                with run.graph.lock:
                    run.node.add_write(None, step.step_name, run.is_saved)
    except GraphInterrupt:
        runner.fail_step(step, "Its node paused before it ran")
        raise
