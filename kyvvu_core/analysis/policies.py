"""Comparing policies, and comparing their actions."""

from collections.abc import Hashable, Iterable

from kyvvu_core.policies.effects import Action, effect_of, strongest
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.rules.conditions import AllOf, AnyOf, Atom, Condition

_MILDEST_FIRST: list[str] = list(Action)


def blocking(policies: Iterable[Policy]) -> list[Policy]:
    return [policy for policy in policies if policy.blocks]


def action_of(*violated: Policy) -> Action:
    """What happens to a step that violates these policies."""
    return strongest(effect_of(policy.severity) for policy in violated).action


def is_looser(action: str, than: str) -> bool:
    return _MILDEST_FIRST.index(action) < _MILDEST_FIRST.index(than)


def direction(old: str, new: str) -> str:
    """Which way an action has changed."""
    return "unknown" if new == "unknown" else "looser" if is_looser(new, old) else "stricter"


def equivalence_key(policy: Policy) -> Hashable:
    """Equal for policies that always give the same action."""
    entry = policy.entry
    scope = (entry.risk_classification or "").lower(), entry.environment, entry.agent_id
    return _unordered(policy.rule.passes()), action_of(policy), scope


def _unordered(condition: Condition) -> Hashable:
    if isinstance(condition, (AllOf, AnyOf)):
        return type(condition), frozenset(map(_unordered, condition.parts))
    return condition.key if isinstance(condition, Atom) else repr(condition)
