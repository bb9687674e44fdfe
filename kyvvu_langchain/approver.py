"""An approver that pauses the graph, and takes the answer that it is resumed with."""

from __future__ import annotations

from hashlib import sha256

from langchain_core.runnables.config import var_child_runnable_config

from kyvvu_core import ApprovalRequest, Decision, Suspended
from kyvvu_langchain.graph_api import GraphInterrupt, interrupt
from kyvvu_langchain.pauses import REQUEST_TYPE
from kyvvu_langchain.runs import working_run


def ask_by_interrupt(request: ApprovalRequest) -> Decision | None:
    """Gives no answer outside a node of a graph that has a handler, a checkpointer and a thread."""
    run, config = working_run(), var_child_runnable_config.get() or {}
    in_node = "langgraph_node" in config.get("metadata", {})
    if not (run and run.graph and run.graph.thread is not None and in_node):
        return None

    # A node starts over when it is resumed, and may then make another call. So the answer is not
    # the value that `interrupt` returns, but the one that the task holds for exactly this call.
    # Resume values go by position, so all up to its own are taken, and none is left for others.
    call = sha256(repr([request.call.fingerprint, sorted(request.call.policies)]).encode())
    try:
        while True:
            run.resumes_taken += 1
            asked = f"{call.hexdigest()}-{run.resumes_taken}"
            interrupt({**request.as_json(), "type": REQUEST_TYPE, "id": asked})
            if answer := run.graph.take_answer(asked):
                return answer
    except GraphInterrupt as pause:
        raise Suspended(pause) from None
