"""The public names, which users import from `kyvvu_core`."""

from kyvvu_core.approvals.asking import ApprovalRequest, Decision, Suspended
from kyvvu_core.approvals.terminal import ask_at_terminal
from kyvvu_core.client.kyvvu import Kyvvu
from kyvvu_core.client.policy_engine import EvalContext, PolicyEngine
from kyvvu_core.engine import Action, EvalResult, PolicyResult
from kyvvu_core.events.template import BehaviorTemplate, default_template, load_template
from kyvvu_core.events.tools import Tool
from kyvvu_core.integration.decorated import DeclaredStep
from kyvvu_core.integration.draft import Draft
from kyvvu_core.integration.runner import KyvvuRunner, not_a_hook
from kyvvu_core.plugins.hookspecs import hookimpl
from kyvvu_core.policies.source import PolicyStatus
from kyvvu_core.process.context_variables import setting
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.approval import Approval, Call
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
from kyvvu_core.vocabulary.step import Step, StepRef
from kyvvu_core.vocabulary.values import deep_merge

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
