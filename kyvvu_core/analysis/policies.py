"""What the analysis needs to know of policies themselves, and of their actions."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from kyvvu_core.policies.effects import Action
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.rules.conditions import AllOf, AnyOf, Atom, Condition


def blocking(policies: Iterable[Policy]) -> list[Policy]:
    return [policy for policy in policies if policy.blocks]


def direction(old: str, new: str) -> str:
    """Which way an action has changed."""
    sternness: list[str] = list(Action)
    return "looser" if sternness.index(new) < sternness.index(old) else "stricter"


def meaning(policy: Policy) -> Hashable:
    """Equal for policies that always give the same action."""
    entry = policy.entry
    scope = (entry.risk_classification or "").lower(), entry.environment, entry.agent_id
    return _unordered(policy.rule.passes()), policy.blocks, scope


def _unordered(condition: Condition) -> Hashable:
    if isinstance(condition, (AllOf, AnyOf)):
        return type(condition), frozenset(map(_unordered, condition.parts))
    return condition.key if isinstance(condition, Atom) else repr(condition)
