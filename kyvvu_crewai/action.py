"""What a crew is about to do, and which of its agents is doing it."""

from __future__ import annotations

import functools
from contextvars import ContextVar
from typing import Any, NamedTuple

from crewai.utilities.string_utils import sanitize_tool_name

from kyvvu_core import captured

Labels = tuple[str, str, str | None]
"""A step's template event, and its default kind and verb."""
MESSAGE_IN = ("on_message_in", "step.message", "GET")
MESSAGE_OUT = ("on_message_out", "step.message", "POST")
MODEL = ("llm_call_started", "step.model", None)
TOOL = ("tool_usage_started", "step.resource", "POST")
MEMORY_READ = ("memory_query_started", "step.self", "GET")
MEMORY_WRITE = ("memory_save_started", "step.self", "POST")


class Action(NamedTuple):
    labels: Labels
    name: str
    input: dict[str, Any]
    about: dict[str, str] | None = None
    """What `properties.crewai` holds."""
    body: object = None
    """The function that will run. If it is a `@kv.step`, this step stands for its own."""


speaker: ContextVar[tuple[Any, Any, dict[str, str]]] = ContextVar(
    "kyvvu_speaker", default=(None, None, {})
)
"""The CrewAI agent and task at work, and their `metadata`."""


def metadata(agent: Any = None, task: Any = None) -> dict[str, str]:
    """What `properties.crewai` holds, as I-JSON. By default, it is about the speaker."""
    at_work, working_on, about = speaker.get()
    if (agent is at_work and task is working_on) or (agent is None and task is None):
        return about
    about = {}
    if role := getattr(agent, "role", None):
        about["agent_role"] = captured(role)
        if (written := role_of(agent)) != role:
            about["agent_role_template"] = captured(written)
    if description := getattr(task, "description", None):
        about["task_description"] = captured(description)
    return about


def role_of(agent: Any) -> str | None:
    """The role as written. Filled in, it holds inputs, which stay out of the journal."""
    written: str | None = getattr(agent, "_original_role", None)
    return written if written and "{" in written else getattr(agent, "role", None)


@functools.lru_cache(maxsize=4096)
def spelled(name: str) -> str:
    """A tool's name as CrewAI offers it. One that this would leave empty stays as written."""
    return sanitize_tool_name(name) or name
