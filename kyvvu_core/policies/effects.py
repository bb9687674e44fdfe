"""What a violation leads to. The engine only says which policies a step violates.

This is the one place that turns a policy's severity into an effect, for a live step and for
the violations on record alike.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kyvvu_core.vocabulary.behavior import TextEnum


class Action(TextEnum):
    allow = "allow"
    warn = "warn"
    block = "block"


class Effect(NamedTuple):
    action: Action
    risk_score: float
    blocks: bool = False


RUN = Effect(Action.allow, 0.0)
REFUSAL_SEVERITY = "critical"
"""That of a block which no policy made."""
_EFFECTS = {
    "low": Effect(Action.warn, 0.25),
    "medium": Effect(Action.warn, 0.5),
    "high": Effect(Action.warn, 0.75),
    "critical": Effect(Action.block, 1.0, blocks=True),
}


def severity_of(then: str | None) -> str:
    """The severity that a policy's `then` scores as. `ask` is a block that an approval clears."""
    return "high" if then == "warn" else "critical"


def effect_of(severity: str) -> Effect:
    """The effect of violating one policy."""
    return _EFFECTS[severity]


def strongest(effects: Iterable[Effect]) -> Effect:
    """The effect on a step of all its violations together."""
    return max(effects, key=lambda effect: effect.risk_score, default=RUN)
