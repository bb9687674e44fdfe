"""One step's verdict, as users read it, and the error that carries a block."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

from kyvvu_core.engine.explanation import reasons_of_rules
from kyvvu_core.engine.program import Program
from kyvvu_core.engine.verdict import PolicyResult, Verdict
from kyvvu_core.policies.effects import Then
from kyvvu_core.vocabulary.approval import NOT_APPROVED, AttemptedCall, members_text
from kyvvu_core.vocabulary.errors import KyvvuError
from kyvvu_core.vocabulary.step import Step, StepRef
from kyvvu_core.vocabulary.values import shorten

_POLICIES_EXPLAINED = 3
"""A block's text only names the others, since a model may have to read it."""
_LONGEST_DESCRIPTION = 300


class EvalResult:
    """`action`, `risk_score`, and in `policies` one result for each policy that was evaluated.

    Policies in shadow mode have no part in `action`, `risk_score` or `violated`. Their violations
    are in `shadow_violated`, and `would` is what they would have done.
    """

    def __init__(
        self,
        verdict: Verdict,
        step: Step,
        causes: tuple[StepRef | None, ...] = (),
        *,
        approvable: bool = False,
        action_id: str | None = None,
        recorded_seq: int | None = None,
    ) -> None:
        self.verdict, self._step, self._causes = verdict, step, causes
        self.action = verdict.effect.action
        self.risk_score = verdict.effect.risk_score
        self.approvable = approvable
        self.action_id = action_id
        self.recorded_seq = recorded_seq

    @cached_property
    def would(self) -> Then | None:
        return self.verdict.would

    @cached_property
    def violated(self) -> list[PolicyResult]:
        return [result for result in self.all_violated if result.mode == "enforce"]

    @property
    def shadow_violated(self) -> list[PolicyResult]:
        return [result for result in self.all_violated if result.mode == "shadow"]

    @cached_property
    def all_violated(self) -> list[PolicyResult]:
        verdict = self.verdict
        return [
            replace(
                result,
                caused_by=cause,
                compared=result.compared or (each and each.policy.rule.compared(self._step)),
            )
            for result, each, cause in zip_longest(
                verdict.violated, verdict.violations, self._causes
            )
        ]

    @property
    def blocking(self) -> list[PolicyResult]:
        """Of the violated policies, those that do more than warn."""
        return [result for result in self.violated if result.blocks]

    @cached_property
    def gate_may_clear(self) -> bool:
        """Whether some gate, recorded first, might lift the block."""
        program = self.verdict.program
        if not isinstance(program, Program) or self.verdict.stopped_by:
            return False
        entries = [each.policy.entry for each in self.verdict.violations if each.policy.blocks]
        if any(entry.then == "ask" and not entry.rule_type for entry in entries):
            return False
        either = program.watching_gates
        return not program.plans[self._step.pair].still_blocking(self.verdict, either, either)

    @cached_property
    def policies(self) -> list[PolicyResult]:
        return sorted([*self.all_violated, *self.verdict.passed()], key=lambda result: result.name)

    @cached_property
    def denial(self) -> str | None:
        """If a person was asked and gave no yes: who denied it and why, or why nobody answered."""
        refusal = self._step.refusal
        return refusal.details if refusal and refusal.name == NOT_APPROVED else None

    def block_text(self, step_name: str) -> str:
        return f"Step {step_name!r} blocked (risk_score={self.risk_score:.2f}): {self._reason}"

    @cached_property
    def _reason(self) -> str:
        told: list[str] = []
        for result, cause in zip_longest(self.verdict.violated, self._causes):
            if result.blocks:
                told.append(_told(result, cause, in_full=len(told) < _POLICIES_EXPLAINED))
        members = members_text(
            result.approvers for result in self.verdict.violated if result.blocks
        )
        approval = f"An approval by {members}" if members and self.approvable else "An approval"
        if self.verdict.stopped_by:
            told[-1] += " The task is now stopped."
        if self.denial:
            return f"{' Also: '.join(told)} {_sentence(self.denial)}"
        return (
            f"{' Also: '.join(told)} {approval} would {'' if self.approvable else 'not '}clear it."
        )

    def __getstate__(self) -> dict[str, Any]:
        # The compiled policies cannot be pickled, so all that they would explain is built now.
        kept = "action risk_score approvable action_id recorded_seq violated policies _reason"
        return {
            name: getattr(self, name)
            for name in [*kept.split(), "gate_may_clear", "would", "all_violated", "denial"]
        }

    def __repr__(self) -> str:
        names = [result.name for result in self.violated]
        would = f", would={self.would}" if self.would else ""
        return f"EvalResult({self.action}, risk_score={self.risk_score}, violated={names}{would})"


def _told(result: PolicyResult, cause: StepRef | None, in_full: bool) -> str:
    """One policy's sentences in the text of a block."""
    if result.rule_type == "refusal":
        if result.name == NOT_APPROVED:
            return f"{result.name}."  # The denial ends the whole text.
        return f"{result.name} ({result.violation_details})."
    named = result.name
    named += f" (manifest {result.manifest_name})" if result.manifest_name else ""
    because = f", because of {cause}" if cause else ""
    if not in_full:
        return f"{named}{because}."
    # A rule's own findings say more than what it requires in general.
    reasons = reasons_of_rules(result.findings)
    text = (
        f"{named}: {reasons}{because}."
        if reasons
        else f"{named}{because}. It {result.violation_details}."
    )
    if description := shorten(" ".join((result.description or "").split()), _LONGEST_DESCRIPTION):
        text += f" {_sentence(description)}"
    return text


def _sentence(text: str) -> str:
    return text if text[-1] in ".!?" else f"{text}."


class KyvvuBlockedError(KyvvuError):
    """A policy stopped a step before it ran.

    The text may reach a model or a log, so it holds no argument values.
    """

    def __init__(
        self, result: EvalResult, step_name: str = "", call: AttemptedCall | None = None
    ) -> None:
        super().__init__(result.block_text(step_name))
        self.result = result
        self.step_name = step_name
        self.call = call

    @property
    def approvable(self) -> bool:
        """Whether a person's approval of this very call would clear the block."""
        return self.result.approvable

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result, self.step_name, self.call)
