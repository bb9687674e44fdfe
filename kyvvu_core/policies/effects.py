"""What a violation leads to. The engine only says which policies a step violates.

This is the one place that turns a policy's severity and mode into an effect, for a live step and
for the violations on record alike.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from kyvvu_core.vocabulary.behavior import TextEnum

Mode = Literal["enforce", "shadow"]
"""A policy in shadow mode has no effect. The record says what it would have done."""
MODES: tuple[Mode, ...] = get_args(Mode)
Then = Literal["warn", "ask", "block", "stop"]
THENS: tuple[Then, ...] = get_args(Then)
"""What a policy can do about a step, the mildest first."""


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


def then_of(severity: str, then: Then | None = None) -> Then:
    """What a policy does when it is enforced."""
    return then or ("block" if severity == "critical" else "warn")


def then_after_error(then: Then, is_limit: bool) -> Then:
    """The same if it could not be judged. Nobody is asked, and an outage stops no task."""
    return "block" if then == "ask" or (then == "stop" and is_limit) else then


def strictest(thens: Iterable[Then]) -> Then | None:
    return max(thens, key=THENS.index, default=None)


def effect_of(severity: str, mode: str = "enforce") -> Effect:
    """The effect of violating one policy."""
    return RUN if mode == "shadow" else _EFFECTS[severity]


def strongest(effects: Iterable[Effect]) -> Effect:
    """The effect on a step of all its violations together."""
    return max(effects, key=lambda effect: effect.risk_score, default=RUN)
