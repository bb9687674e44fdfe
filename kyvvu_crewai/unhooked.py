"""Steps of a kickoff that CrewAI has no hook for: memory, knowledge and remote agents."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from crewai.knowledge.knowledge import Knowledge
from crewai.memory.unified_memory import Memory

from kyvvu_crewai.action import MEMORY_READ, MEMORY_WRITE, TOOL, Action, metadata
from kyvvu_crewai.entries import entry
from kyvvu_crewai.kickoff import current
from kyvvu_crewai.tool_calls import as_step, running_tool
from kyvvu_crewai.wiring import Invocation, around

# method: labels, step name, first parameter. The names are those of CrewAI's memory tools, so that
# one classification covers both ways to reach the memory.
_MEMORY = {
    "recall": (MEMORY_READ, "search_memory", "query"),
    "remember": (MEMORY_WRITE, "save_to_memory", "content"),
    "remember_many": (MEMORY_WRITE, "save_to_memory", "contents"),
    "update": (("memory_save_started", "step.self", "PATCH"), "update_memory", "record_id"),
    "forget": (("memory_save_started", "step.self", "DELETE"), "forget_memory", "scope"),
    "reset": (("memory_save_started", "step.self", "DELETE"), "forget_memory", "scope"),
}
KNOWLEDGE_READ, KNOWLEDGE_WRITE = "search_knowledge", "save_to_knowledge"
REMOTE_DELEGATION = "delegate_to_remote_agent"


@around(Memory, *_MEMORY)
def _memory(call: Invocation) -> Iterator[None]:
    if kickoff := current():
        kickoff.memories[id(call.subject)] = call.subject
    tool = running_tool.get()
    if tool and tool.action.labels in (MEMORY_READ, MEMORY_WRITE):
        yield  # The memory tool's own step stands for this.
    else:
        labels, name, first = _MEMORY[call.method]
        arguments = {first: call.argument(1, first), **call.kwargs}
        yield from as_step(call, Action(labels, name, arguments, metadata()), _without_vectors)


@around(Knowledge, "query", "aquery")
def _knowledge_read(call: Invocation) -> Iterator[None]:
    labels = ("knowledge_query_started", "step.resource", "GET")
    arguments = {"query": call.argument(1, "query")}
    yield from as_step(call, Action(labels, KNOWLEDGE_READ, arguments, metadata()))


@around(Knowledge, "add_sources", "aadd_sources")
def _knowledge_write(call: Invocation) -> Iterator[None]:
    labels = ("knowledge_save_started", "step.resource", "POST")
    arguments = {"sources": [getattr(source, "content", None) for source in call.subject.sources]}
    yield from as_step(call, Action(labels, KNOWLEDGE_WRITE, arguments, metadata()))


def _without_vectors(result: Any) -> Any:
    if isinstance(result, list):
        return [_without_vectors(each) for each in result]
    return getattr(getattr(result, "record", result), "content", result)


def _remote_delegation(call: Invocation) -> Iterator[None]:
    given = call.kwargs
    arguments = {
        "url": given["endpoint"],
        "task": given["task_description"],
        "context": given["context"],
    }
    action = Action(TOOL, REMOTE_DELEGATION, arguments, metadata())
    yield from as_step(call, action, lambda reply: reply.get("result") or reply.get("error"))


with suppress(ImportError):  # Without its `a2a` extra, CrewAI cannot delegate.
    from crewai.a2a import wrapper
    from crewai.a2a.utils import delegation

    around(delegation, "_aexecute_a2a_delegation_impl")(_remote_delegation)
    # An agent with remote coworkers runs its own methods several times, from these.
    around(wrapper, "_kickoff_with_a2a", "_akickoff_with_a2a")(entry)
    around(wrapper, "_execute_task_with_a2a", "_aexecute_task_with_a2a")(entry)
