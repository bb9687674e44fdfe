"""Steps of a kickoff that are neither a tool nor a model: memory, knowledge and remote agents."""

from __future__ import annotations

from typing import Any

from kyvvu_crewai.action import MEMORY_READ, MEMORY_WRITE, TOOL, Action, metadata_of
from kyvvu_crewai.kickoff import current
from kyvvu_crewai.tool_calls import as_step, running_tool
from kyvvu_crewai.wrapping import Invocation

# method: labels, step name, first parameter. The names are those of CrewAI's memory tools, so that
# one classification covers both ways to reach the memory.
MEMORY_METHODS = {
    "recall": (MEMORY_READ, "search_memory", "query"),
    "remember": (MEMORY_WRITE, "save_to_memory", "content"),
    "remember_many": (MEMORY_WRITE, "save_to_memory", "contents"),
    "update": (("memory_save_started", "step.self", "PATCH"), "update_memory", "record_id"),
    "forget": (("memory_save_started", "step.self", "DELETE"), "forget_memory", "scope"),
    "reset": (("memory_save_started", "step.self", "DELETE"), "forget_memory", "scope"),
}
KNOWLEDGE_READ, KNOWLEDGE_WRITE = "search_knowledge", "save_to_knowledge"
REMOTE_DELEGATION = "delegate_to_remote_agent"


async def use_memory(call: Invocation) -> Any:
    if kickoff := current():
        kickoff.memories[id(call.subject)] = call.subject
    tool = running_tool.get()
    if tool and tool.action.labels in (MEMORY_READ, MEMORY_WRITE):
        return await call.proceed()  # The memory tool's own step stands for this.
    labels, name, first = MEMORY_METHODS[call.method]
    arguments = {first: call.argument(1, first), **call.kwargs}
    return await as_step(call, Action(labels, name, arguments, metadata_of()), _without_vectors)


def _without_vectors(result: Any) -> Any:
    if isinstance(result, list):
        return [_without_vectors(each) for each in result]
    return getattr(getattr(result, "record", result), "content", result)


async def read_knowledge(call: Invocation) -> Any:
    labels = ("knowledge_query_started", "step.resource", "GET")
    arguments = {"query": call.argument(1, "query")}
    return await as_step(call, Action(labels, KNOWLEDGE_READ, arguments, metadata_of()))


async def write_knowledge(call: Invocation) -> Any:
    labels = ("knowledge_save_started", "step.resource", "POST")
    arguments = {"sources": [getattr(source, "content", None) for source in call.subject.sources]}
    return await as_step(call, Action(labels, KNOWLEDGE_WRITE, arguments, metadata_of()))


async def delegate_remotely(call: Invocation) -> Any:
    given = call.kwargs
    arguments = {
        "url": given["endpoint"],
        "task": given["task_description"],
        "context": given["context"],
    }
    action = Action(TOOL, REMOTE_DELEGATION, arguments, metadata_of())
    return await as_step(call, action, lambda reply: reply.get("result") or reply.get("error"))
