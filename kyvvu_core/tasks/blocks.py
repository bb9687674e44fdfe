"""What becomes of a step that violates a policy or is refused, and whether a person can help."""

from __future__ import annotations

from kyvvu_core.engine import EvalResult, KyvvuBlockedError, Plan, State, Verdict
from kyvvu_core.journal import StepHandle
from kyvvu_core.vocabulary.approval import Approval, AttemptedCall
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS
from kyvvu_core.vocabulary.step import (
    Refusal,
    Step,
)


class NeedsApproval(Exception):
    """A person could clear this block, so nothing is on record yet."""

    def __init__(self, block: KyvvuBlockedError) -> None:
        self.block = block


def judge_violations(
    state: State, plan: Plan, step: Step, facts: int, verdict: Verdict, approval: Approval | None
) -> tuple[StepHandle, bool]:
    """The step with its verdict after any `approval`, and whether a person could still clear it."""
    approvable, approved_by = False, None
    if verdict.effect.blocks and step.kind not in TASK_BOUNDARY_KINDS and not verdict.stopped_by:
        if_approved = state.judge_approved(plan, step, facts)
        approvable = not if_approved.effect.blocks
        blocking = (each for each in verdict.violated if each.blocks)
        if approvable and approval and all(approval.clears(p.name, p.approvers) for p in blocking):
            verdict = verdict.after_approval(if_approved)
            approvable, approved_by = False, approval.by
            step = step.placed(step.seq, True)
    return StepHandle(step, verdict, state.blame(verdict), approved_by), approvable


def refusing(mode: str, refusal: Refusal, of_agent: Refusal | None) -> Verdict:
    """In shadow mode it is only recorded, unless it or the agent's own refusal must hold."""
    for each in (refusal, of_agent):
        if each and not (mode == "shadow" and each.yields_to_shadow):
            return Verdict.refusing(each)
    return Verdict.refusing(refusal, "shadow")


def block_error(task_id: str, handle: StepHandle, approvable: bool) -> KyvvuBlockedError:
    step, verdict = handle.step, handle.verdict
    result = EvalResult(verdict, step, handle.causes, approvable=approvable)
    attempt = AttemptedCall.of(task_id, step, verdict.blocking)
    return KyvvuBlockedError(result, step.step_name, attempt)
