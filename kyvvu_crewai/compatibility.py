"""Refusing a CrewAI that lacks something we rely on, since actions would then run unjudged."""

from __future__ import annotations

from importlib.util import find_spec
from pkgutil import resolve_name

from kyvvu_core import MissingExtra, missing_extra

SUPPORTED = "crewai>=1.15.19,<2"
_POINTS = (
    "EXECUTION_START INPUT OUTPUT EXECUTION_END PRE_STEP POST_STEP "
    "PRE_MODEL_CALL POST_MODEL_CALL PRE_TOOL_CALL POST_TOOL_CALL"
)
_NEEDED = [
    *(f"crewai.hooks.dispatch:InterceptionPoint.{point}" for point in _POINTS.split()),
    "crewai.hooks.dispatch:HookAborted",
    "crewai.hooks.dispatch:get_global_hook_list",
    "crewai.hooks.dispatch:get_scoped_hooks",
    "crewai.hooks.dispatch:scoped_hooks",
    "crewai.hooks.llm_hooks:model_call_hooks_already_dispatched",
    "crewai.events.stream_context:add_stream_sink",
    "crewai.execution:get_execution_uuid",
    "crewai.flow:Flow.is_crewai_internal",
    "crewai.tools.tool_failure:ToolFailure",
]


def require_crewai() -> None:
    if find_spec("crewai") is None:
        raise missing_extra("kyvvu_crewai", "crewai")
    for name in _NEEDED:
        try:
            resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise lacking(name.replace(":", ".")) from error


def lacking(name: str) -> MissingExtra:
    import crewai

    return MissingExtra(
        f"CrewAI {crewai.__version__} has no {name}, which Kyvvu needs to stop actions. "
        f"Run: pip install '{SUPPORTED}'"
    )
