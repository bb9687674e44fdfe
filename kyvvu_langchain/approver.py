"""An approver that pauses the graph, and takes the answer that it is resumed with."""

from __future__ import annotations

import logging

from langchain_core.runnables.config import var_child_runnable_config

from kyvvu_core import ApprovalRequest, Decision, Suspended
from kyvvu_langchain.langgraph_api import GraphInterrupt
from kyvvu_langchain.pauses import REQUEST_TYPE
from kyvvu_langchain.runs import working_run

logger = logging.getLogger("kyvvu")


def ask_by_interrupt(request: ApprovalRequest) -> Decision | None:
    """Gives no answer outside a node of a graph that has a handler, a checkpointer and a thread.

    Nor does it pause a node that has already acted, since a resumed node starts over.
    """
    run, config = working_run(), var_child_runnable_config.get() or {}
    can_interrupt = "langgraph_node" in config.get("metadata", {})
    if not (can_interrupt and run and run.is_saved and run.node and run.graph):
        return None
    node, graph = run.node, run.graph

    # A node that starts over may make another call. So the answer is not the value that
    # `interrupt` returns, but the one that the task holds for exactly this call.
    call = graph.digest(node.place, request.call.fingerprint, sorted(request.call.policies))
    with graph.lock:
        if node.pause:
            raise Suspended(node.pause)
        if answer := graph.take_answer(call):
            decision, position = answer
            node.skip_answers(position)
            if decision.approved:
                is_own_start = run.is_tool and run.call is None
                node.actions[run if is_own_start else None] = request.step_name
            return decision
        if done := node.repeated_by_pausing(run):
            logger.warning(
                "kyvvu: nobody was asked about %r, since resuming its node would run %r again. "
                "Give each call a node or a LangGraph @task of its own.",
                request.step_name,
                done,
            )
            return None
        try:
            node.ask({**request.as_json(), "type": REQUEST_TYPE}, call)
        except GraphInterrupt as pause:
            raise Suspended(pause) from None
