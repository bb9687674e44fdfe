"""The start and end of a chain run, which may be a turn, a graph, a node or none of them."""

from __future__ import annotations

from functools import partial
from typing import Any

from kyvvu_core import KyvvuConfigError, UserScope
from kyvvu_langchain import batches
from kyvvu_langchain.dispatch import Work
from kyvvu_langchain.frames import Caller, unreadable
from kyvvu_langchain.messages import reply_in_update
from kyvvu_langchain.nodes import Node
from kyvvu_langchain.pauses import GraphRun, is_fresh, is_redirected, is_resuming
from kyvvu_langchain.runs import Event, Run


def start(run: Run, serialized: Any, inputs: Any, event: Event) -> Work:
    turn = run.turn
    if run.graph:
        begin = _inside_graph(run, run.graph, event)
    else:
        is_node = any(tag.startswith("graph:step:") for tag in event.get("tags") or ())
        if is_node and run.parent and "langgraph_step" in (run.metadata or {}):
            turn.refusal = unreadable("a graph's thread")
        begin = _outside_graph(run, serialized, inputs, Caller(event))
    if not (begin or turn.refusal):
        return
    yield run.stop
    try:
        if begin and not (run.parent and turn.refusal):
            begin()
        if turn.refusal:
            raise turn.refusal
    except Exception as error:
        if not (item := batches.items.get(run.id)):
            raise
        # Raised by the item's first step instead, where it fails that item alone.
        turn.refusal = error
        item.withhold_input()


def _outside_graph(run: Run, serialized: Any, inputs: Any, caller: Caller) -> partial[None] | None:
    """What is still to do, if anything, before the run may go on."""
    turn, thread = run.turn, caller.checkpointed_thread
    if caller.is_graph:
        is_inner = "langgraph_node" in (run.metadata or {})
        scope = turn.scope
        if run.parent:  # The graph may be another user's, and the rest of the turn is not.
            scope = UserScope.inside(scope.or_inner(turn.runner.kyvvu.user_scope()))
        run.graph = run.own_graph = GraphRun(turn, thread, inputs, is_inner, scope)
        run.is_saved = thread is not None
        caller.report_pauses_to(turn.runner)
    if run.parent:
        return None if thread is None else partial(turn.move_to_thread, caller.thread_id)
    try:
        turn.inputs = caller.real_input(inputs)
    except KyvvuConfigError as error:
        turn.refusal = error
    turn.is_streamed = caller.is_streamed or turn.inputs is not inputs
    turn.ends_in_parser = turn.is_streamed and caller.ends_in_parser
    turn.has_messages = not turn.is_late
    turn.resumes = is_resuming(inputs) and (caller.is_graph or inputs is not None)
    if turn.resumes and thread is not None and not is_redirected(inputs):
        turn.resumed_thread = thread
    turn.start_event["serialized"] = serialized
    if caller.is_graph and thread is None and not turn.is_late:
        turn.key = None  # Without checkpoints, it remembers nothing of the thread.
    return partial(turn.begin, may_be_fresh=caller.is_graph and not turn.resumes)


def _inside_graph(run: Run, graph: GraphRun, event: Event) -> partial[None] | None:
    """The same, for a node or anything inside one."""
    metadata = run.metadata or {}
    place = metadata.get("langgraph_checkpoint_ns", "")
    if place and not (run.node and run.node.place == place):
        run.node = Node(place, run.node)
        run.begin_work()
        if run.turn.is_streamed:
            run.node.update = Caller(event).node_writes()
    elif (caller := Caller(event)).is_graph and caller.checkpointed_thread != graph.thread:
        run.is_saved, run.own_thread = False, caller.checkpointed_thread
    if not graph.is_ready:
        return partial(graph.get_ready, metadata)
    # A subgraph's checkpoints are apart from those of the thread that it names.
    thread = run.parent.own_thread if run.parent else None
    if thread is None or "|" in place:
        return None
    return partial(run.turn.link_thread, thread, is_fresh(metadata))


def end(run: Run, outputs: Any, whole_input: Any) -> Work:
    turn = run.turn
    if run.node and run.parent and run.node is not run.parent.node and not run.in_tool:
        yield from _judge_update(run, run.node, outputs)
    if run.own_graph or not run.parent:
        yield run.close
    try:
        if not run.parent:
            if turn.refusal:
                raise turn.refusal
            turn.record_whole_input(whole_input)
        run.end_graph(None)
        if run.own_graph and not run.parent and turn.is_paused:
            turn.has_messages = False
        run.finish(outputs)
    except Exception as error:
        if not (item := batches.items.get(run.id)):
            raise
        item.error = error
        run.close(error)


def _judge_update(run: Run, node: Node, outputs: Any) -> Work:
    """A node may write the answer itself, and a streamed graph sends its update out next."""
    text = reply_in_update(outputs) if run.turn.is_streamed else ""
    if text and text not in run.turn.model_replies:
        # LangGraph streams even the update of a node that has failed.
        yield lambda error: node.update.clear()
        run.turn.draft().add(text)
