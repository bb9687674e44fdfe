"""A policy's `limit`: what a step would claim, and whether the ledger's answer lets it pass."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from decimal import Decimal
from functools import cached_property
from hashlib import sha256
from typing import Any, Protocol

from kyvvu_core.expressions.evaluation import Evaluation, Needs, needs_of
from kyvvu_core.expressions.language import Expression
from kyvvu_core.expressions.remember import Memories
from kyvvu_core.expressions.values import Failure, storable
from kyvvu_core.rules.conditions import Check, Compared, Finding, Meter, Surroundings
from kyvvu_core.rules.memory import keep_input, succeeded, with_kept_input
from kyvvu_core.vocabulary.claims import ZERO, Claim, Terms
from kyvvu_core.vocabulary.conversions import MAX_VALUES
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.user import USER_SLOT, with_kept_user
from kyvvu_core.vocabulary.values import JsonObject

SECONDS_IN = {"w": 7 * 86_400, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_PLAIN_DECIMAL = re.compile(r"[0-9]{1,50}(\.[0-9]{1,50})?")
_ONE = Decimal(1)
_SCOPES = {"agent": "", "task": " in a task", "all": " across all agents"}
_as_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class WithClaims(Surroundings, Protocol):
    claims: Mapping[str, Claim] | None
    """Those of the step that is being judged, with the ledger's answers, by the limit's name.
    None where there is no ledger, as in a search: then nothing has been used."""


@dataclass(frozen=True)
class OverLimit(Check):
    """Holds if `when` is true, and the step's claim does not fit."""

    terms: Terms
    when: Expression | None
    per: Expression | None
    amount: Expression | None
    """Its `sum`, or its `sum_after`."""
    memories: Memories = field(repr=False, compare=False)

    @cached_property
    def key(self) -> str:
        return f"{self!r} with {self.memories.digest_behind(self.expressions)}"

    @cached_property
    def claim_digest(self) -> str:
        """Equal for limits of which each step claims the same, whatever their `max` and window."""
        parts = (self.sees, self.when, self.per, self.amount, self.terms.scope)
        text = ascii(
            (parts, self.terms.counts_after, self.memories.digest_behind(self.expressions))
        )
        return sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def expressions(self) -> list[Expression]:
        return [each for each in (self.when, self.per, self.amount) if each]

    @cached_property
    def needs(self) -> Needs:
        """What it reads before the step runs."""
        later = self.amount if self.terms.counts_after else None
        return needs_of(each for each in self.expressions if each is not later)

    @cached_property
    def needs_after(self) -> Needs:
        return needs_of([self.amount] if self.amount and self.terms.counts_after else [])

    @property
    def reads_user(self) -> bool:
        return self.memories.reads_user(self.expressions)

    @property
    def keeps(self) -> bool:  # type: ignore[override]
        return "input" in self.needs_after or "user" in self.needs_after

    def keep(self, step: Step, admitting: bool, around: Surroundings) -> JsonObject:
        """What `sum_after` reads of the call, since another process may complete it."""
        kept: JsonObject = {}
        if admitting and not step.outcome:
            if "user" in self.needs_after and step.user is not None and not step.lacks_user:
                kept[USER_SLOT] = step.user
            if "input" in self.needs_after:
                kept |= keep_input(self.digest, step, self.needs_after["input"])
        return kept

    def uses(self) -> tuple[Meter, ...]:
        return self.memories.behind(self.expressions)

    def claim(self, around: Surroundings, step: Step) -> Claim | None:
        """What the step would claim. None if `when` leaves it out."""
        claim = Claim(self.terms, "", ZERO if self.terms.counts_after else _ONE)
        if not self.expressions:
            return claim
        run = self._evaluation(self.needs, step, around)
        try:
            if (expression := self.when) and not run.is_true(expression):
                return None
            if expression := self.per:
                for_key = self._with_nul_spelled_out(step, around) if run.unreadable else None
                claim.key = per_text((for_key or run).value(expression))
            if (expression := self.amount) and not self.terms.counts_after:
                claim.amount = _exact(run.value(expression))
        except Failure as failure:
            assert expression
            claim.failure = f"{expression.text} failed, because {failure}"
        return claim

    def amount_after(self, around: Surroundings, step: Step) -> tuple[Decimal, str | None]:
        """What `sum_after` gives for a step that has ended, and why if it could not be read.

        Then a step that succeeded takes all the allowance. One that failed has no outcome to read.
        """
        assert self.amount
        step = with_kept_input(self.digest, with_kept_user(step))
        try:
            return _exact(self._evaluation(self.needs_after, step, around).value(self.amount)), None
        except Failure as failure:
            if not succeeded(step):
                return ZERO, None
            return self.terms.max, f"{self.amount.text} failed, because {failure}"

    def holds(self, state: WithClaims, step: Step) -> bool:
        if (claim := self._answered(state, step)) is None:
            return False
        if claim.failure:
            raise Failure(claim.failure)
        return not claim.fits

    def findings(self, state: WithClaims, step: Step) -> Iterator[Finding]:
        if (claim := self._answered(state, step)) is None:
            return
        if claim.failure:
            yield Finding(claim.failure)
            return
        values = [Compared("the total so far", _plain(claim.used))]
        if self.amount and not self.terms.counts_after:
            values.insert(0, Compared(self.amount.text, _plain(claim.amount)))
        reason = f"this call would pass the limit of {self.text}, and {_when_there_is_room(claim)}"
        yield Finding(reason, values[0], values=tuple(values))

    @cached_property
    def text(self) -> str:
        """The limit in words, such as `3 calls for each user.id in 1d`."""
        terms = self.terms
        calls = "call" if terms.max == 1 else "calls"
        text = f"{terms.max:f} {f'on {self.amount.text}' if self.amount else calls}"
        text += f" for each {self.per.text}" if self.per else ""
        text += f" in {window_text(terms.window)}" if terms.window else ""
        return text + _SCOPES[terms.scope]

    def _answered(self, state: WithClaims, step: Step) -> Claim | None:
        if state.claims is not None:
            return state.claims.get(self.terms.name)
        if claim := self.claim(state, step):
            claim.fits = self.terms.allows(ZERO, claim.amount)
        return claim

    def _with_nul_spelled_out(self, step: Step, around: Surroundings) -> Evaluation | None:
        """CEL cannot read a NUL, but a `per` of the whole input must take binary data too."""
        assert self.per
        needs = needs_of([self.per])
        if needs.get("input", ()) is not None:
            return None
        spelled = json.loads(_as_json(step.input).replace(r"\u0000", r"\u2400"))
        return self._evaluation(needs, step._replace(input=spelled), around)

    def _evaluation(self, needs: Needs, step: Step, around: Surroundings) -> Evaluation:
        return Evaluation(self.memories.language, self.memories, needs, step, around, MAX_VALUES)


def per_text(value: Any) -> str:
    """One spelling of a value of `per`: JSON with sorted keys, in which `7.0` is `7`."""
    return _as_json(value if type(value) is str else _with_whole_numbers(storable(value)))


def window_text(seconds: int) -> str:
    unit = next(unit for unit, length in SECONDS_IN.items() if seconds % length == 0)
    return f"{seconds // SECONDS_IN[unit]}{unit}"


def _with_whole_numbers(value: Any) -> Any:
    if type(value) is list:
        return [_with_whole_numbers(item) for item in value]
    if type(value) is dict:
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    return int(value) if type(value) is float and value.is_integer() else value


def _exact(value: Any) -> Decimal:
    """The amount as it was written, so that 0.1 is one tenth."""
    if type(value) in (int, float) and 0 <= value < math.inf:
        return Decimal(int(value) if value == int(value) < 2**64 else repr(value))
    if type(value) is str and _PLAIN_DECIMAL.fullmatch(value):
        return Decimal(value)
    raise Failure("an amount must be a number, or plain decimal text, and not negative")


def _plain(number: Decimal) -> int | float:
    return int(number) if number == int(number) else float(number)


def _when_there_is_room(claim: Claim) -> str:
    if claim.room_at is not None:
        moment = datetime.fromtimestamp(claim.room_at, timezone.utc)
        return f"there will be room again at {moment:%Y-%m-%dT%H:%M:%SZ}"
    if not claim.terms.allows(ZERO, claim.amount):
        return "there will never be room for it"
    return "waiting will not make room"
