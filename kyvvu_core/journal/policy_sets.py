"""What each policy set held. A record names its set only by a digest.

With this, a report can say which policies never fired, and a replay which have not changed.
It holds names and digests, and none of a policy's params.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from pydantic import BaseModel, ConfigDict, ValidationError

from kyvvu_core.journal.database import Database
from kyvvu_core.policies.effects import Mode, Then
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.vocabulary.capture import captured

_VERSIONS = [
    [
        # For each agent apart, since on a server one agent must not speak for another.
        """CREATE TABLE kyvvu_policy_sets (
            agent_id TEXT NOT NULL,
            digest TEXT NOT NULL,
            body {bytes} NOT NULL,
            PRIMARY KEY (agent_id, digest))"""
    ]
]


class RecordedLimit(BaseModel):
    model_config = ConfigDict(defer_build=True)

    name: str
    claim: str
    """Its `OverLimit.claim_digest`."""
    window: int | None


class RecordedPolicy(BaseModel):
    model_config = ConfigDict(defer_build=True)

    name: str
    manifest: str | None
    description: str | None
    then: Then
    mode: Mode
    at_registration: bool
    condition: str
    """Its `Policy.condition_digest`."""
    limit: RecordedLimit | None


class RecordedSet(BaseModel):
    model_config = ConfigDict(defer_build=True)

    policies: list[RecordedPolicy]


def describe(policies: Iterable[Policy], agent_id: str) -> dict[str, object]:
    """The policies that are enabled and not another agent's, as a `RecordedSet` has them."""
    described = [
        {
            "name": policy.name,
            "manifest": policy.manifest_name,
            "description": policy.entry.description,
            "then": policy.then,
            "mode": policy.mode,
            "at_registration": policy.entry.enforcement_point == "agent_registration",
            "condition": policy.condition_digest,
            "limit": _limit(policy),
        }
        for policy in policies
        if policy.entry.enabled and policy.is_for_agent(agent_id)
    ]
    return {"policies": [captured(each) for each in described]}


def _limit(policy: Policy) -> dict[str, object] | None:
    if (limit := policy.limit) is None:
        return None
    return {"name": limit.terms.name, "claim": limit.claim_digest, "window": limit.terms.window}


def store(database: Database, agent_id: str, digest: str, body: bytes) -> None:
    """`body` is a `RecordedSet` as JSON. The first for a digest stays."""
    database.ensure_tables("policy_sets", _VERSIONS)
    adding = "INSERT INTO kyvvu_policy_sets VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    database.change(adding, agent_id, digest, body)


def find(database: Database, agent_id: str, digest: str) -> RecordedSet | None:
    """None if it is damaged, or was recorded by a version that did not describe its sets."""
    if not database.rows(database.has_table, "kyvvu_policy_sets"):
        return None
    found = "SELECT body FROM kyvvu_policy_sets WHERE agent_id = ? AND digest = ?"
    for (body,) in database.rows(found, agent_id, digest):
        with suppress(ValidationError):
            return RecordedSet.model_validate_json(body)
    return None
