"""The public names, which users import from `kyvvu_core`."""

from kyvvu_core.approvals.asking import ApprovalRequest, Decision, Suspended
from kyvvu_core.approvals.terminal import ask_at_terminal
from kyvvu_core.client.kyvvu import Kyvvu
from kyvvu_core.client.policy_engine import EvalContext, PolicyEngine
from kyvvu_core.engine import EvalResult, KyvvuBlockedError, PolicyResult
from kyvvu_core.events.arguments import converted_arguments, schema_choices
from kyvvu_core.events.results import result_value
from kyvvu_core.events.template import BehaviorTemplate, default_template, load_template
from kyvvu_core.events.texts import text_of
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.conversations import HistoryOutOfReach
from kyvvu_core.integration.draft import Draft
from kyvvu_core.integration.lazy_names import load_on_use
from kyvvu_core.integration.runner import KyvvuRunner, not_a_hook
from kyvvu_core.integration.sdk_runner import SdkRunner
from kyvvu_core.integration.sdk_turn import SdkTurn
from kyvvu_core.integration.turn import Turn
from kyvvu_core.integration.user_scope import UserScope
from kyvvu_core.loading.settings import home_folder
from kyvvu_core.plugins.hookspecs import hookimpl
from kyvvu_core.policies.effects import Action
from kyvvu_core.policies.source import PolicyStatus
from kyvvu_core.policies.tools import Tool
from kyvvu_core.process.context_variables import setting
from kyvvu_core.process.jobs import carry_into_threads
from kyvvu_core.process.started_threads import StartedThread
from kyvvu_core.process.waiting import in_thread
from kyvvu_core.rules.selectors import folded_names
from kyvvu_core.server.agent_keys import agent_key_checker
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.approval import Approval, AttemptedCall
from kyvvu_core.vocabulary.behavior import (
    AAG_VERSION,
    TASK_BOUNDARY_KINDS,
    VALID_COMBINATIONS,
    ActionKind,
    Behavior,
    Environment,
    RiskClassification,
    Verb,
    repaired_text,
)
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.errors import (
    GateDenied,
    JournalError,
    KyvvuConfigError,
    KyvvuError,
    KyvvuValidationError,
    KyvvuWarning,
    MissingExtra,
    PolicyLoadError,
    TaskClosedError,
    TaskStateError,
    TemplateError,
    missing_extra,
)
from kyvvu_core.vocabulary.step import Refusal, Step, StepRef
from kyvvu_core.vocabulary.values import deep_merge, printable

__all__ = [
    "AAG_VERSION",
    "TASK_BOUNDARY_KINDS",
    "VALID_COMBINATIONS",
    "Action",
    "ActionKind",
    "Approval",
    "ApprovalRequest",
    "AttemptedCall",
    "Behavior",
    "BehaviorTemplate",
    "Call",
    "Decision",
    "Draft",
    "Environment",
    "EvalContext",
    "EvalResult",
    "GateDenied",
    "HistoryOutOfReach",
    "JournalError",
    "Kyvvu",
    "KyvvuBlockedError",
    "KyvvuConfigError",
    "KyvvuError",
    "KyvvuRunner",
    "KyvvuValidationError",
    "KyvvuWarning",
    "MissingExtra",
    "PolicyEngine",
    "PolicyLoadError",
    "PolicyResult",
    "PolicyStatus",
    "Refusal",
    "RiskClassification",
    "SdkRunner",
    "SdkTurn",
    "StartedThread",
    "Step",
    "StepRef",
    "Suspended",
    "Task",
    "TaskClosedError",
    "TaskStateError",
    "TemplateError",
    "Tool",
    "Turn",
    "UserScope",
    "Verb",
    "agent_key_checker",
    "ask_at_terminal",
    "captured",
    "carry_into_threads",
    "converted_arguments",
    "deep_merge",
    "default_template",
    "folded_names",
    "home_folder",
    "hookimpl",
    "in_thread",
    "load_on_use",
    "load_template",
    "missing_extra",
    "not_a_hook",
    "printable",
    "repaired_text",
    "result_value",
    "schema_choices",
    "setting",
    "text_of",
]
