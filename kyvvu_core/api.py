"""The public names, which users import from `kyvvu_core`."""

from kyvvu_core.approval import Approval, Call
from kyvvu_core.asking import ApprovalRequest, Decision, Suspended
from kyvvu_core.behavior import (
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
from kyvvu_core.capture import captured
from kyvvu_core.client import Kyvvu
from kyvvu_core.declared import DeclaredStep
from kyvvu_core.draft import Draft
from kyvvu_core.engine import Action, EvalResult, PolicyResult
from kyvvu_core.errors import (
    GateDenied,
    JournalError,
    KyvvuBlockedError,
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
from kyvvu_core.hookspecs import hookimpl
from kyvvu_core.policy_engine import EvalContext, PolicyEngine
from kyvvu_core.policy_source import PolicyStatus
from kyvvu_core.runner import KyvvuRunner, not_a_hook
from kyvvu_core.step import Step, StepRef
from kyvvu_core.task import Task
from kyvvu_core.template import BehaviorTemplate, default_template, load_template
from kyvvu_core.terminal_approver import ask_at_terminal
from kyvvu_core.tools import Tool
from kyvvu_core.values import deep_merge
from kyvvu_core.variables import setting

__all__ = [
    "AAG_VERSION",
    "TASK_BOUNDARY_KINDS",
    "VALID_COMBINATIONS",
    "Action",
    "ActionKind",
    "Approval",
    "ApprovalRequest",
    "Behavior",
    "BehaviorTemplate",
    "Call",
    "Decision",
    "DeclaredStep",
    "Draft",
    "Environment",
    "EvalContext",
    "EvalResult",
    "GateDenied",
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
    "RiskClassification",
    "Step",
    "StepRef",
    "Suspended",
    "Task",
    "TaskClosedError",
    "TaskStateError",
    "TemplateError",
    "Tool",
    "Verb",
    "ask_at_terminal",
    "captured",
    "deep_merge",
    "default_template",
    "hookimpl",
    "load_template",
    "missing_extra",
    "not_a_hook",
    "repaired_text",
    "setting",
]
