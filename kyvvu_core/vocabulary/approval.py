"""An approval: one person's answer about one call."""

from __future__ import annotations

from dataclasses import dataclass, field
from hashlib import sha256

import orjson

from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject

REQUEST_ID_IN_META = "kyvvu.approval_request"
"""The key, in a step's `meta`, of the request in which a person was asked about it."""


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

    @classmethod
    def of(cls, task_id: str, step: Step, policies: frozenset[str] = frozenset()) -> AttemptedCall:
        described = (step.kind, step.verb, step.step_name, step.input, step.properties)
        return cls(task_id, *described, policies, step.arguments)

    @property
    def fingerprint(self) -> str:
        call = [self.task_id, self.kind, self.verb, self.step_name, self.input, self.properties]
        return sha256(orjson.dumps(call, option=orjson.OPT_SORT_KEYS)).hexdigest()


@dataclass(frozen=True)
class Approval:
    """Who said yes. It clears the named `policies` only; None stands for any that a person can."""

    by: str
    reason: str | None = None
    policies: frozenset[str] | None = None

    def covers(self, blocking: frozenset[str]) -> bool:
        return self.policies is None or blocking <= self.policies
