"""Policies compiled to a decision function. Pure: no I/O, clock, lock or thread."""

from kyvvu_core.engine.plan import Plan
from kyvvu_core.engine.program import Program
from kyvvu_core.engine.registration import REGISTRATION, judge_registration
from kyvvu_core.engine.result import EvalResult, KyvvuBlockedError
from kyvvu_core.engine.state import State
from kyvvu_core.engine.verdict import PolicyResult, Verdict

__all__ = [
    "REGISTRATION",
    "EvalResult",
    "KyvvuBlockedError",
    "Plan",
    "PolicyResult",
    "Program",
    "State",
    "Verdict",
    "judge_registration",
]
