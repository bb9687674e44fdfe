"""The runs under way for one client, and which turn each belongs to."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config

from kyvvu_core import Kyvvu, KyvvuRunner, Step, Task, TaskClosedError
from kyvvu_langchain.caller import Caller, ToolCaller
from kyvvu_langchain.dispatch import outside_collector
from kyvvu_langchain.graph_api import GraphBubbleUp, GraphInterrupt, ParentCommand
from kyvvu_langchain.pauses import GraphRun
from kyvvu_langchain.streaming import Release
from kyvvu_langchain.threads import bind, is_fresh
from kyvvu_langchain.turn import Turn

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


class WorkingHandler:
    """Gives LangChain the handler for a call that a node or tool makes without passing it on."""

    def get(self) -> KyvvuRunner | None:
        run = working_run()
        return run.turn.runner if run else None


class Run:
    """One chain, model, tool or retriever run."""

    metadata: Mapping[str, Any] | None = None
    """One object for all who hear of the same event, which tells a repeat from a new one."""
    listeners = 1
    has_ended = False
    step: Step | None = None
    owns_graph = False
    gives_answer = False
    last_step_tag: str | None = None
    last_event: object = None
    finalizer: weakref.finalize[..., Any] | None = None
    tool_call: tuple[ToolCaller, tuple[str, Any, str | None]] | None = None
    releases: dict[str, Release] | None = None
    """For each way in which a model streams, unless its text is not sent."""
    pieces_heard = 0
    resumes_taken = 0
    """How many of its node's resume values were answers to an approver."""
    outer: Run | None = None
    own_thread: str | None = None
    """Of a graph inside another, if it keeps its checkpoints in a thread of its own."""

    def __init__(self, run_id: UUID, turn: Turn, parent: Run | None) -> None:
        self.id, self.turn = run_id, turn
        self.parent, self.is_root = parent, parent is None
        self.graph: GraphRun | None = parent.graph if parent else None
        self.in_tool: bool = parent.in_tool if parent else False
        self.family: list[UUID] = parent.family if parent else []
        self.family.append(run_id)

    def begin_work(self) -> None:
        self.outer = working_run()
        _working.set(weakref.ref(self))

    def start_step(self) -> None:
        turn = self.turn
        if self.is_root:
            turn.open()
        if turn.stopped:
            raise turn.stopped
        if not turn.has_acted:
            turn.act()

    def start_chain(self, thread_id: Any) -> None:
        turn, graph = self.turn, self.graph
        if self.is_root:
            if graph:
                turn.thread = graph.thread
            turn.open(may_be_fresh=bool(graph and not graph.resumes))
        elif graph and not turn.stopped:
            if not self.owns_graph:
                graph.get_ready(self.metadata)
                # A subgraph's checkpoints are apart from those of the thread that it names.
                is_subgraph = "|" in (self.metadata or {}).get("langgraph_checkpoint_ns", "")
                if self.parent and (thread := self.parent.own_thread) and not is_subgraph:
                    bind(turn.runner, thread, turn.task, is_fresh(self.metadata))
            elif graph.thread is not None:
                turn.move_to(thread_id)
        if turn.stopped:
            raise turn.stopped

    def end_graph(self, error: BaseException | None) -> None:
        graph = self.graph
        assert graph
        # A graph that failed before its first node has left any earlier pause as it was.
        if (graph.is_ready or not error) and self.turn.task.is_open:
            graph.get_ready(None)
            graph.end(error)
        if not self.in_tool:
            self.turn.is_paused = graph.interrupts is not None


class Runs:
    """Shared by a client's handlers, so that two of them on one run record it once."""

    _of_client: weakref.WeakKeyDictionary[Kyvvu, Runs] = weakref.WeakKeyDictionary()
    _creating = threading.Lock()

    def __init__(self) -> None:
        self.known: dict[UUID | None, Run] = {}
        """A run stays here until its turn ends, as work that it started may outlive it."""
        self.ended: OrderedDict[UUID | None, str | None] = OrderedDict()
        """The thread, if any, of the runs of recent turns."""

    @classmethod
    def of(cls, kyvvu: Kyvvu) -> Runs:
        with cls._creating:
            if kyvvu not in cls._of_client:
                runs = cls._of_client[kyvvu] = cls()
                kyvvu.runner.find_tasks_with(runs.current_task)
            return cls._of_client[kyvvu]

    def enclosing(self) -> Run | None:
        """The run whose code is calling, which LangChain does not always name as the parent."""
        config = var_child_runnable_config.get() or {}
        if run := self.known.get(getattr(config.get("callbacks"), "parent_run_id", None)):
            return run
        run = working_run()
        while run and self.known.get(run.id) is not run:  # It is another client's.
            run = run.outer
        return run

    def current_task(self) -> Task | None:
        run = self.enclosing()
        return run.turn.act() if run else None  # Whoever asks is about to record something.

    def live(self, run_id: UUID | None) -> Run | None:
        run = self.known.get(run_id)
        return run if run and not run.has_ended else None

    def take(self, run_id: UUID) -> Run | None:
        """The run that is ending, the first time that it is asked for."""
        run = self.known.get(run_id)
        if run is None or run.has_ended:
            return None
        run.has_ended = True
        return run

    def enter(self, runner: KyvvuRunner, event: Mapping[str, Any]) -> Run | None:
        """The run that is starting, or None if another handler of this client has it already."""
        run_id, parent_id = event["run_id"], event.get("parent_run_id")
        metadata = event.get("metadata")
        if (twin := self.known.get(run_id)) and metadata is not None and twin.metadata is metadata:
            twin.listeners += 1
            return None
        if parent := self.known.get(parent_id) or self.enclosing():
            run = Run(run_id, parent.turn, parent)
            if parent.last_step_tag:
                run.gives_answer = parent.last_step_tag in (event.get("tags") or ())
        else:
            run = Run(run_id, self._new_turn(runner, parent_id), None)
        run.metadata = metadata
        self.known[run_id] = run
        return run

    def _new_turn(self, runner: KyvvuRunner, parent_id: UUID | None) -> Turn:
        current = runner.current_task()
        turn = Turn(runner, current if current and current.is_open else None)
        turn.is_nested = var_child_runnable_config.get() is not None
        if parent_id in self.ended:
            turn.is_nested, turn.thread = True, self.ended[parent_id]
            if turn.thread is None and not turn.joined:
                raise TaskClosedError("The run that started this one has ended, with its task")
        return turn

    def prepare_root(self, run: Run, caller: Caller) -> None:
        turn = run.turn
        if not turn.joined and (thread_id := caller.thread_id(run.metadata)) is not None:
            turn.thread_id, turn.thread = thread_id, str(thread_id)
        # LangChain says nothing of a cancelled model call, or of a batch that was cut short.
        if (lifetime := caller.lifetime) is not None:
            error = GeneratorExit("The run was abandoned")
            run.finalizer = weakref.finalize(lifetime, outside_collector, self.stop, run.id, error)
            run.finalizer.atexit = False

    def stop(self, run_id: UUID, error: BaseException) -> None:
        if run := self.take(run_id):
            self.fail(run, error)

    def fail(self, run: Run, error: BaseException) -> None:
        """The run raised, which for a graph may be no failure at all."""
        turn, graph, step = run.turn, run.graph, run.step
        is_control_flow = isinstance(error, GraphBubbleUp)
        try:
            if step and run.tool_call and graph and isinstance(error, GraphInterrupt):
                graph.hold_tool(step, run.resumes_taken, *run.tool_call[1])
            elif step and isinstance(error, ParentCommand):
                turn.runner.finish_step(step, error.args[0])
            elif step:
                turn.runner.fail_step(step, error)
            if run.owns_graph and graph:
                if is_control_flow and not isinstance(error, ParentCommand):
                    graph.pause(error.args[0] if isinstance(error, GraphInterrupt) else ())
                run.end_graph(error)
        finally:
            self.end(run, None, None if is_control_flow else error)

    def end(self, run: Run, outputs: Any, error: BaseException | None) -> None:
        run.step = run.tool_call = run.releases = run.metadata = run.last_event = None
        if not run.is_root:
            return
        if run.finalizer:
            run.finalizer.detach()
        turn = run.turn
        try:
            for run_id in run.family:
                self._forget(run_id, turn)
        finally:
            turn.close(outputs, error)

    def _forget(self, run_id: UUID, turn: Turn) -> None:
        member = self.known.get(run_id)
        if member is None or member.turn is not turn:
            return
        self.ended[run_id] = None if turn.joined else turn.thread
        self.known.pop(run_id, None)
        if len(self.ended) > _ENDED_RUNS_REMEMBERED:
            self.ended.popitem(last=False)
        was_running, member.has_ended = not member.has_ended, True
        if was_running and (step := member.step):
            turn.runner.fail_step(step, "The run ended before this step did")


class Ending:
    """Around the end of a run. It judges the answer, if this is it, and ends a root's turn."""

    def __init__(self, runs: Runs, run: Run, outputs: Any) -> None:
        self.runs, self.run, self.outputs = runs, run, outputs

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        run = self.run
        try:
            if not error and (run.is_root or run.gives_answer):
                run.turn.answer(self.outputs)
        except BaseException as stopped:
            error = stopped
            raise
        finally:
            self.runs.end(run, self.outputs, error)
