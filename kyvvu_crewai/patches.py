"""Everything of CrewAI's that Kyvvu patches, each with the reason why no hook will do.

CrewAI's events cannot serve, since their handlers run too late to refuse. A patch stays once it
is set, because another library may have wrapped it in turn.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from crewai import Agent, BaseLLM, Crew, Task
from crewai.flow import Flow
from crewai.knowledge.knowledge import Knowledge
from crewai.lite_agent import LiteAgent
from crewai.memory.unified_memory import Memory
from crewai.tools.base_tool import BaseTool, Tool
from crewai.tools.structured_tool import CrewStructuredTool
from crewai.utilities.internal_instructor import InternalInstructor

from kyvvu_core import carry_into_threads
from kyvvu_crewai import answers, entries, model_calls, other_steps, tool_calls
from kyvvu_crewai.kickoff import carry_kickoff
from kyvvu_crewai.wrapping import wrap

_lock = threading.Lock()


def apply_patches() -> None:
    # Python gives another thread no context, so a call made there would shed the kickoff's history.
    carry_into_threads(carry_kickoff)
    with _lock:
        _patch_answers()
        _patch_entries()
        _patch_models()
        _patch_tools()


def _patch_answers() -> None:
    # A task's output goes to files and callbacks before the hook for the answer. While it is held
    # back, the callbacks are taken off the task and its crew.
    wrap(Task, "_execute_core _aexecute_core", answers.run_task)
    wrap(Task, "_save_file", answers.save_output)
    wrap(Crew, "_process_task_result _store_execution_log", answers.save_output)
    if "artifact" in Task.model_fields:  # Older versions have none.
        wrap(Task, "_save_artifact", answers.save_output)
        wrap(Agent, "_save_kickoff_artifact", answers.save_agents_answer)
    # Hooks cannot be awaited, so an async kickoff waits for its two messages here.
    wrap(Crew, "_aexecute_tasks", entries.after_user_message)
    wrap(Flow, "_execute_method", entries.after_user_message)
    wrap(Crew, "_aexecute_tasks", answers.run_tasks_and_judge)


def _patch_entries() -> None:
    # The start and end hooks miss replays, resumed flows, interrupts and an agent's guardrail.
    # No hook comes before a stream's chunks, so its iterator is replaced too. None tells what
    # state is restored, so `saved_state` reads private fields, and puts a key on the flow or crew.
    wrap(Crew, "kickoff kickoff_async akickoff replay", entries.govern)
    wrap(Crew, "kickoff_for_each_async akickoff_for_each", entries.govern_each)
    wrap(Flow, "kickoff kickoff_async resume resume_async handle_turn", entries.govern)
    wrap(Flow, "stream_events astream stream_turn", entries.govern)
    wrap(Agent, "kickoff kickoff_async execute_task aexecute_task", entries.govern)
    wrap(LiteAgent, "kickoff kickoff_async", entries.govern)
    wrap(Task, "_execute_core _aexecute_core", entries.govern)


def _patch_models() -> None:
    # CrewAI imports a provider's class on first use, and users define their own.
    BaseLLM.__pydantic_init_subclass__ = classmethod(_patch_model_class)  # type: ignore[assignment,method-assign]
    for subclass in BaseLLM.__subclasses__():
        _patch_model_class(subclass)
    # It converts an output to JSON through a client of its own, and no hook follows that request.
    wrap(InternalInstructor, "to_pydantic", model_calls.convert_output)


def _patch_model_class(cls: type[BaseLLM], /, **options: Any) -> None:
    # The hook before a model comes before compaction rewrites the prompt, and after files are
    # uploaded. None follows a tool call or a failure, and a user's class fires none. A model object
    # whose own `call` was replaced gets the same handler when an agent first uses it.
    wrap(cls, "call acall", model_calls.call_model)
    # Providers count tokens by sending the text, with no hook.
    if "get_input_tokens_count" in vars(cls):
        wrap(cls, "get_input_tokens_count", model_calls.count_tokens)
    for subclass in cls.__subclasses__():
        _patch_model_class(subclass)


def _patch_tools() -> None:
    # In text mode a failing body runs up to six times under one hook, so the tool's `func` is
    # wrapped in turn.
    wrap(CrewStructuredTool, "invoke ainvoke", tool_calls.invoke_in_text_mode)
    # CrewAI keeps only the text of an MCP result, and drops its structured content. Its later
    # versions have a session of their own, and do not install the MCP SDK.
    own = "crewai.mcp.session"
    session = resolve_name(f"{own}:MCPSession" if find_spec(own) else "mcp:ClientSession")
    wrap(session, "call_tool", tool_calls.keep_mcp_result)
    # The rest have no hook at all. Inside another tool, `run` is part of that one.
    for tool_class in (BaseTool, Tool):
        wrap(tool_class, "run arun", tool_calls.run_by_code, unless=tool_calls.running_tool.get)
    wrap(Memory, " ".join(other_steps.MEMORY_METHODS), other_steps.use_memory)
    wrap(Knowledge, "query aquery", other_steps.read_knowledge)
    wrap(Knowledge, "add_sources aadd_sources", other_steps.write_knowledge)
    with suppress(ImportError):  # Without its `a2a` extra, CrewAI cannot delegate.
        from crewai.a2a import wrapper
        from crewai.a2a.utils import delegation

        wrap(delegation, "_aexecute_a2a_delegation_impl", other_steps.delegate_remotely)
        # An agent with remote coworkers runs its own methods several times, from these.
        wrap(wrapper, "_kickoff_with_a2a _akickoff_with_a2a", entries.govern)
        wrap(wrapper, "_execute_task_with_a2a _aexecute_task_with_a2a", entries.govern)
