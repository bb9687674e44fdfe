"""What a crew is about to do, and which of its agents is doing it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from crewai.utilities.string_utils import sanitize_tool_name

from kyvvu_core import captured

Labels = tuple[str, str, str | None]
"""A step's template event, and its default kind and verb."""
ANSWER = ("on_message_out", "step.message", "POST")
MODEL = ("llm_call_started", "step.model", None)
TOOL = ("tool_usage_started", "step.resource", "POST")
MEMORY_READ = ("memory_query_started", "step.self", "GET")
MEMORY_WRITE = ("memory_save_started", "step.self", "POST")

_DESCRIPTION = ("properties", "crewai", "task_description")
_ROLE = ("properties", "crewai", "agent_role")


class Action(NamedTuple):
    labels: Labels
    name: str
    input: Any
    """A tool's arguments, or the text of a prompt or an answer."""
    metadata: dict[str, str]
    """What `properties.crewai` holds."""
    function: object = None
    """What will run. If it is a `@kv.step`, the two are one step."""


at_work: ContextVar[tuple[Any, Any, dict[str, str]]] = ContextVar(
    "kyvvu_at_work", default=(None, None, {})
)
"""The CrewAI agent and task that are running, and their metadata."""


def metadata_of(agent: Any = None, task: Any = None) -> dict[str, str]:
    """What `properties.crewai` holds, as I-JSON. By default, it is about those `at_work`."""
    running_agent, running_task, metadata = at_work.get()
    if (agent is running_agent and task is running_task) or (agent is None and task is None):
        return metadata
    metadata = {}
    if role := getattr(agent, "role", None):
        metadata["agent_role"] = captured(role)
        if (written := written_role(agent)) != role:
            metadata["agent_role_template"] = captured(written)
    if description := getattr(task, "description", None):
        metadata["task_description"] = captured(description)
    return metadata


def private_paths(metadata: Mapping[str, str]) -> tuple[tuple[str, ...], ...]:
    """The metadata that is filled from prompts and inputs, and so stays out of the journal."""
    return (_DESCRIPTION, _ROLE) if "agent_role_template" in metadata else (_DESCRIPTION,)


def written_role(agent: Any) -> str | None:
    """The role before a crew's inputs were filled in."""
    written: str | None = getattr(agent, "_original_role", None)
    return written if written and "{" in written else getattr(agent, "role", None)


@functools.lru_cache(maxsize=4096)
def offered_name(name: str) -> str:
    """A tool's name as CrewAI offers it. One that this would leave empty stays as written."""
    return sanitize_tool_name(name) or name
