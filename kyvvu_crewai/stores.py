"""Reads and writes of memory and knowledge inside a kickoff. CrewAI has no hook for them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from crewai.knowledge.knowledge import Knowledge
from crewai.memory.unified_memory import Memory

from kyvvu_crewai.kickoff import current, metadata
from kyvvu_crewai.run import Action
from kyvvu_crewai.tool_calls import MEMORY_READ, MEMORY_WRITE, TOOL, Labels, running_tool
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


@around(Memory, *_MEMORY)
@contextmanager
def _memory(call: Invocation) -> Iterator[None]:
    if kickoff := current():
        kickoff.memories[id(call.subject)] = call.subject
    if (tool := running_tool.get()) and tool.labels is not TOOL:
        yield  # The memory tool's own step stands for this.
    else:
        labels, name, first = _MEMORY[call.method]
        yield from _step(call, labels, name, {first: call.argument(0, first), **call.kwargs})


@around(Knowledge, "query", "aquery")
@contextmanager
def _knowledge_read(call: Invocation) -> Iterator[None]:
    labels = ("knowledge_query_started", "step.resource", "GET")
    yield from _step(call, labels, KNOWLEDGE_READ, {"query": call.argument(0, "query")})


@around(Knowledge, "add_sources", "aadd_sources")
@contextmanager
def _knowledge_write(call: Invocation) -> Iterator[None]:
    labels = ("knowledge_save_started", "step.resource", "POST")
    sources = [getattr(source, "content", None) for source in call.subject.sources]
    yield from _step(call, labels, KNOWLEDGE_WRITE, {"sources": sources})


def _step(call: Invocation, labels: Labels, name: str, arguments: dict[str, Any]) -> Iterator[None]:
    if not (kickoff := current()):
        yield
        return
    action = Action(*labels, name, arguments, metadata(), True)
    with kickoff.performing(action, lambda: _without_vectors(call.result)):
        yield


def _without_vectors(result: Any) -> Any:
    if isinstance(result, list):
        return [_without_vectors(each) for each in result]
    return getattr(getattr(result, "record", result), "content", result)
