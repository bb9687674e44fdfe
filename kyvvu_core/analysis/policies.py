"""Comparing policies, and comparing their actions."""

from collections.abc import Hashable, Iterable

from kyvvu_core.policies.effects import Action, effect_of, strongest
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.rules.conditions import AllOf, AnyOf, Atom, Condition, Not

_MILDEST_FIRST: list[str] = list(Action)


def blocking(policies: Iterable[Policy]) -> list[Policy]:
    return [policy for policy in policies if policy.blocks]


def action_of(*violated: Policy) -> Action:
    """What happens to a step that violates these policies."""
    return strongest(effect_of(policy.severity, policy.mode) for policy in violated).action


def treatment_of(*violated: Policy) -> str:
    """The action, or `ask` with the approvers where each policy that blocks only asks."""
    stopping = blocking(violated)
    if not stopping or any(policy.entry.then != "ask" for policy in stopping):
        return action_of(*violated).value
    groups = {" or ".join(sorted(set(policy.entry.approvers or ()))) for policy in stopping}
    return f"ask {' and '.join(sorted(groups - {''}))}".strip()


def is_as_strict(policy: Policy, other: Policy) -> bool:
    """Whether violating it holds a step back at least as much as violating the `other`."""
    if policy.entry.then != "ask" or not other.blocks:
        return not is_looser(action_of(policy), action_of(other))
    ours, theirs = policy.entry.approvers, other.entry.approvers
    return other.entry.then == "ask" and (not theirs or bool(ours and set(ours) <= set(theirs)))


def is_looser(action: str, than: str) -> bool:
    return _MILDEST_FIRST.index(action) < _MILDEST_FIRST.index(than)


def direction(old: str, new: str) -> str:
    """Which way an action has changed."""
    return "unknown" if new == "unknown" else "looser" if is_looser(new, old) else "stricter"


def equivalence_key(policy: Policy) -> Hashable:
    """Equal for policies that always give the same action."""
    entry = policy.entry
    scope = (entry.risk_classification or "").lower(), entry.environment, entry.agent_id
    return _unordered(policy.rule.passes()), treatment_of(policy), scope


def _unordered(condition: Condition) -> Hashable:
    if isinstance(condition, (AllOf, AnyOf)):
        return type(condition), frozenset(map(_unordered, condition.parts))
    if isinstance(condition, Not):
        return Not, condition.atom.key
    return condition.key if isinstance(condition, Atom) else repr(condition)
