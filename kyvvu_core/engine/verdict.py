"""Which policies a step violates. Explanations are built only when someone reads them."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

from kyvvu_core.engine.compiled import CompiledPolicies
from kyvvu_core.engine.explanation import Unmet, details, unmet_by
from kyvvu_core.engine.formula import to_formula
from kyvvu_core.policies.effects import (
    REFUSAL_SEVERITY,
    Effect,
    Mode,
    Then,
    effect_of,
    strictest,
    strongest,
)
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.rules.base import Compared, Finding
from kyvvu_core.rules.conditions import Condition
from kyvvu_core.vocabulary.step import Refusal, StepRef


@dataclass(frozen=True)
class PolicyResult:
    """What one policy said of one step."""

    name: str
    rule_type: str
    severity: str
    violated: bool = False
    violation_details: str | None = None
    """Says what the policy wanted. It holds no value of the step."""
    policy_id: Any = None
    manifest_id: Any = None
    manifest_name: str | None = None
    caused_by: StepRef | None = None
    compared: Compared | None = None
    """The value that a simple rule checked, or that of the first finding."""
    findings: tuple[Finding, ...] = ()
    """What was wrong with this very step, from a rule that can say. Show these to an approver."""
    description: str | None = None
    approvers: tuple[str, ...] = ()
    """If there are any, only a yes from a member of one of these groups clears it."""
    mode: Mode = "enforce"
    then: Then = "block"
    """What it does about a violation, or in shadow mode would do."""

    @property
    def blocks(self) -> bool:
        """Whether violating it does more than warn."""
        return effect_of(self.severity, self.mode).blocks


class Violation(NamedTuple):
    policy: Policy
    culprits: tuple[int, ...]
    """The indexes of the machines and meters on which it fails, the most telling first."""
    raised: bool = False


def _result(
    policy: Policy,
    details: str | None = None,
    findings: tuple[Finding, ...] = (),
    raised: bool = False,
) -> PolicyResult:
    entry = policy.entry
    return PolicyResult(
        entry.name,
        policy.rule_type,
        policy.severity,
        details is not None,
        details,
        entry.id,
        entry.manifest_id,
        policy.manifest_name,
        compared=next((each.compared for each in findings if each.compared), None),
        findings=findings,
        description=entry.description,
        approvers=tuple(entry.approvers or ()),
        mode=policy.mode,
        then=policy.then_if(raised),
    )


class Verdict:
    """Shared by all steps with the same facts, so it holds nothing of any one step.

    Only the copy that `with_findings` makes belongs to one step. Its violations include those of
    policies in shadow mode, which add nothing to its `effect`.
    """

    findings: Sequence[tuple[Finding, ...]] = ()
    """For each violation."""

    def __init__(
        self, violations: Sequence[Violation], program: CompiledPolicies | None, facts: int
    ) -> None:
        self.violations = violations
        self.program = program
        self.facts = facts

    @classmethod
    def refusing(cls, refusal: Refusal, mode: Mode = "enforce") -> Verdict:
        """A block that no policy made."""
        verdict = cls((), None, 0)
        verdict.violated = [
            PolicyResult(
                refusal.name, "refusal", REFUSAL_SEVERITY, True, refusal.details, mode=mode
            )
        ]
        return verdict

    @cached_property
    def effect(self) -> Effect:
        judged = [each.policy for each in self.violations] or self.violated
        return strongest(effect_of(each.severity, each.mode) for each in judged)

    @cached_property
    def would(self) -> Then | None:
        """What the violated policies that are in shadow mode would have done."""
        return strictest(each.then for each in self.violated if each.mode == "shadow")

    def after_approval(self, approved: Verdict) -> Verdict:
        """`approved`, with this one's violations in shadow mode: nobody was asked about those."""
        kept = [
            (violation, findings or ())
            for verdict, mode in ((approved, "enforce"), (self, "shadow"))
            for violation, findings in zip_longest(verdict.violations, verdict.findings)
            if violation.policy.mode == mode
        ]
        merged = Verdict([violation for violation, _ in kept], self.program, approved.facts)
        merged.findings = [findings for _, findings in kept]
        merged.violated = [each for each in approved.violated if each.mode == "enforce"]
        merged.violated += [each for each in self.violated if each.mode == "shadow"]
        return merged

    def with_findings(self, findings: Sequence[tuple[Finding, ...]]) -> Verdict:
        violated = self._results(findings)
        verdict = copy(self)
        verdict.findings, verdict.violated = findings, violated
        return verdict

    @cached_property
    def violated(self) -> list[PolicyResult]:
        return self._results([()] * len(self.violations))

    @cached_property
    def blocking(self) -> frozenset[str]:
        return frozenset(each.name for each in self.violated if each.blocks)

    @cached_property
    def stopped_by(self) -> str | None:
        """The name of a violated policy that also stops the task."""
        for policy, _, raised in self.violations:
            if policy.blocks and policy.then_if(raised) == "stop":
                return policy.name
        return None

    def passed(self) -> list[PolicyResult]:
        violated = {violation.policy for violation in self.violations}
        policies = self.program.policies if self.program else ()
        return [_result(policy) for policy in policies if policy not in violated]

    def _results(self, findings: Sequence[tuple[Finding, ...]]) -> list[PolicyResult]:
        return [
            _result(each.policy, details(each.policy, unmet, found), found, each.raised)
            for each, unmet, found in zip(self.violations, self._unmet, findings, strict=True)
        ]

    @cached_property
    def _unmet(self) -> list[list[Unmet] | None]:
        return [
            None if each.raised else unmet_by(each.policy.rule, self._holds)
            for each in self.violations
        ]

    def _holds(self, condition: Condition) -> bool:
        assert self.program
        # An atom that this sort of step never evaluates is not to blame.
        true, false, skipped = self.program.truth(self.facts)
        return to_formula(condition, self.program.bit).passes(true | skipped, false | skipped)
