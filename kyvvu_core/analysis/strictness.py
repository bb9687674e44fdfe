"""What policies do to a step, and which of two does more."""

from collections.abc import Iterable

from kyvvu_core.policies.effects import THENS, strictest
from kyvvu_core.policies.manifest import Policy

MILDEST_FIRST = ("allow", *THENS)


def blocking(policies: Iterable[Policy]) -> list[Policy]:
    return [policy for policy in policies if policy.blocks]


def action_of(*violated: Policy) -> str:
    """What happens to a step that violates these policies: `allow`, or the strictest `then`."""
    return strictest(each.then for each in violated if each.mode == "enforce") or "allow"


def treatment_of(*violated: Policy) -> str:
    """The action, and for `ask` the approvers."""
    if (action := action_of(*violated)) != "ask":
        return action
    groups = {" or ".join(sorted(set(each.entry.approvers or ()))) for each in blocking(violated)}
    return f"ask {' and '.join(sorted(groups - {''}))}".strip()


def is_as_strict(policy: Policy, other: Policy) -> bool:
    """Whether violating it holds a step back at least as much as violating the `other`."""
    if action_of(policy) == action_of(other) == "ask":
        ours, theirs = policy.entry.approvers, other.entry.approvers
        return not theirs or bool(ours and set(ours) <= set(theirs))
    return not is_looser(action_of(policy), action_of(other))


def is_looser(action: str, than: str) -> bool:
    return MILDEST_FIRST.index(action) < MILDEST_FIRST.index(than)


def direction(old: str, new: str) -> str:
    """Which way an action has changed."""
    return "unknown" if new == "unknown" else "looser" if is_looser(new, old) else "stricter"
