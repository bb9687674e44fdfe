"""An approval: one person's answer about one call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

import orjson

from kyvvu_core.vocabulary.errors import KyvvuValidationError
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject

REQUEST_ID_IN_META = "kyvvu.approval_request"
"""The key, in a step's `meta`, of the request in which a person was asked about it."""
NOT_APPROVED = "not_approved"
"""The name of the refusal of a call that got no yes. Its details say who denied it, and why."""


def checked_groups(groups: object) -> tuple[str, ...]:
    """The names of a person's groups. One text is one group."""
    listed = [groups] if isinstance(groups, str) else () if groups is None else groups
    if isinstance(listed, (list, tuple, set, frozenset)) and all(
        isinstance(n, str) for n in listed
    ):
        return tuple(sorted(set(listed)))
    raise KyvvuValidationError("groups must be a name, or a list of names")


def may_approve(groups: Sequence[str], approvers: Sequence[str]) -> bool:
    """Whether a person in these groups can clear a policy with these `approvers`."""
    return not approvers or any(group in groups for group in approvers)


def members_text(wanted: Iterable[Sequence[str]]) -> str:
    """Who can clear policies with these `approvers`. Empty if anyone can."""
    each = dict.fromkeys(" or ".join(approvers) for approvers in wanted if approvers)
    return f"a member of {', and of '.join(each)}" if each else ""


@dataclass(frozen=True)
class AttemptedCall:
    """Exactly what was attempted, and the policies that blocked it: what a person is shown."""

    task_id: str
    kind: str
    verb: str | None
    step_name: str
    input: JsonObject | None = field(repr=False)
    properties: JsonObject = field(repr=False)
    policies: frozenset[str] = frozenset()
    arguments: JsonObject | None = field(default=None, repr=False)
    """Of a tool call, whose `input` may hold them twice."""
    user_id: str | int | None = None

    @classmethod
    def of(cls, task_id: str, step: Step, policies: frozenset[str] = frozenset()) -> AttemptedCall:
        described = (step.kind, step.verb, step.step_name, step.input, step.properties)
        return cls(task_id, *described, policies, step.arguments, step.user_id)

    @property
    def fingerprint(self) -> str:
        call = [self.task_id, self.kind, self.verb, self.step_name, self.input, self.properties]
        user = [] if self.user_id is None else [self.user_id]
        return sha256(orjson.dumps([*call, *user], option=orjson.OPT_SORT_KEYS)).hexdigest()


@dataclass(frozen=True)
class Approval:
    """Who said yes. It clears the named `policies` only; None stands for any that a person can."""

    by: str
    reason: str | None = None
    policies: frozenset[str] | None = None
    groups: Sequence[str] = ()
    """Those that the person belongs to."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", checked_groups(self.groups))

    def clears(self, policy: str, approvers: Sequence[str]) -> bool:
        was_shown = self.policies is None or policy in self.policies
        return was_shown and may_approve(self.groups, approvers)
