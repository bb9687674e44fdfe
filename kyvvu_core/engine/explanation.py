"""Puts into words what a violated policy wanted. The words hold no value of the step.

Each text goes on from "It", and begins with "requires", "forbids" or "could not be checked".
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kyvvu_core.policies.manifest import Policy
from kyvvu_core.policies.short_form import ShortForm
from kyvvu_core.rules.base import Finding, Rule
from kyvvu_core.rules.compounds import AllOfRule, AnyOfRule
from kyvvu_core.rules.conditions import Condition
from kyvvu_core.vocabulary.values import shorten

_LONGEST_CLAUSE = 200
_LONGEST_TEXT = 600


class Unmet(NamedTuple):
    """One way in which a step fails: all of `when` is so, and none of `wanted` is."""

    when: tuple[str, ...] = ()
    wanted: tuple[str, ...] = ()

    def __str__(self) -> str:
        when, wanted = _joined(self.when, " and "), _joined(self.wanted, ", or that ")
        if not wanted:
            return f"forbids this step when {when}" if when else "forbids this step"
        return f"requires, when {when}, that {wanted}" if when else f"requires that {wanted}"

    @property
    def as_clause(self) -> str:
        when, wanted = _joined(self.when, " and "), _joined(self.wanted, " or ")
        if not wanted:
            return f"it is not so that {when}"
        return f"{wanted} if {when}" if when else wanted


def unmet_by(rule: Rule, holds: Callable[[Condition], bool], negated: bool = False) -> list[Unmet]:
    """The ways in which a step fails a rule, given which conditions hold for it."""
    if holds(~rule.passes() if negated else rule.passes()):
        return []
    if isinstance(rule, ShortForm) and not rule.rule:
        return [Unmet()]
    if not (children := rule.children()):
        return [Unmet(when=(rule.explain_denial(),)) if negated else Unmet((), (rule.explain(),))]
    parts = [unmet_by(child, holds, negated != negates) for child, negates in children]
    if isinstance(rule, AllOfRule if negated else AnyOfRule):
        return [_none_of(parts)]
    return [each for part in parts for each in part]


def _none_of(alternatives: list[list[Unmet]]) -> Unmet:
    """Any one would have done. Those that only deny say when the others are wanted."""
    when: list[str] = []
    wanted: list[str] = []
    for ways in alternatives:
        if len(ways) == 1 or not any(each.wanted for each in ways):
            when += (clause for each in ways for clause in each.when)
            wanted += (clause for each in ways for clause in each.wanted)
        else:
            wanted.append(" and ".join(dict.fromkeys(each.as_clause for each in ways)))
    return Unmet(tuple(when), tuple(wanted))


def details(policy: Policy, unmet: Sequence[Unmet] | None, findings: Sequence[Finding]) -> str:
    """`unmet` is None if a rule raised an error, and empty if a value was unknown."""
    if not unmet:
        cause = "one of its rules raised an error" if unmet is None else "a value is unknown"
        return f"could not be checked: {_reasons(findings) or cause}"
    if isinstance(policy.rule, ShortForm):
        unmet = [_in_short_form(policy, policy.rule, each, findings) for each in unmet]
    text = shorten("; ".join(dict.fromkeys(map(str, unmet))), _LONGEST_TEXT)
    reasons = reasons_of_rules(findings)
    return f"{text}, but {reasons}" if reasons else text


def _in_short_form(
    policy: Policy, form: ShortForm, unmet: Unmet, findings: Sequence[Finding]
) -> Unmet:
    when, wanted = unmet
    if (breaks := form.breaks) is not None:
        when = (breaks.when.text, *when) if breaks.when else when
        if breaks.requires:
            false = [each.expression for each in findings if each.expression]
            wanted = (" and ".join(false or [each.text for each in breaks.requires]),)
    if (limit := form.limit) is not None:
        when = (limit.when.text, *when) if limit.when else when
        wanted = ("its limit has room",)
    if form.asks:
        groups = " or ".join(policy.entry.approvers or ())
        wanted += (f"{f'one of {groups}' if groups else 'a person'} approves this call",)
    return Unmet(when, wanted)


def reasons_of_rules(findings: Iterable[Finding]) -> str:
    """Those about an expression are left out, since `details` quotes the expression."""
    return _reasons(each for each in findings if each.expression is None)


def _reasons(findings: Iterable[Finding]) -> str:
    return "; ".join(dict.fromkeys(finding.reason for finding in findings))


def _joined(clauses: Iterable[str], word: str) -> str:
    return word.join(shorten(each, _LONGEST_CLAUSE) for each in dict.fromkeys(clauses))
