"""Task memory: what a rule keeps of payloads, which the log itself never holds.

A meter's `keep` says what to keep of a step. The store seals that beside the step's record, and the
meter finds it in `step.kept`: at once, on another worker and after a restart alike.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar

from kyvvu_core.rules.conditions import Condition, Meter, Surroundings, Unknown
from kyvvu_core.rules.matching import step_matching
from kyvvu_core.rules.origins import UserText
from kyvvu_core.rules.spelling import normalized
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.step import UNFINISHED_STATUSES, UNOPENED, Step
from kyvvu_core.vocabulary.values import JsonObject

USER_TEXT = "user_text"
INCOMING: Condition = step_matching(["step.message"], "GET")
_WHOLE_NUMBER = re.compile(
    r"(?<![\w@.-])(?<![0-9],)"  # It is not the end of a word, an address or a longer number,
    r"-?(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*|0)(?:\.[0-9]+)?"
    r"(?![\w@-]|[./][^\W_]|,[0-9])"  # nor the start of one.
)


def succeeded(step: Step) -> bool:
    return step.value(("output", "status")) not in (*UNFINISHED_STATUSES, "error")


def why_lost(step: Step) -> str:
    """Why nothing is kept of a step that should have left something."""
    cause = step.kept.get(UNOPENED) or "it ran before the policies asked for that, or was too large"
    return f"nothing is kept of step {step.seq} {step.step_name!r}: {cause}"


def keep_input(slot: str, step: Step, keys: Collection[str] | None = None) -> JsonObject:
    """The input of a step in flight, or these keys of it, for whichever process completes it."""
    if step.outcome or not step.knows(("input",)):
        return {}
    given = step.input
    if given and keys is not None:
        given = {key: given[key] for key in keys if key in given}
    return {f"{slot} input": given}


def with_kept_input(slot: str, step: Step) -> Step:
    if f"{slot} input" not in step.kept:
        return step
    withheld = tuple(path for path in step.withheld if path != ("input",))
    return step._replace(input=step.kept[f"{slot} input"], withheld=withheld)


@dataclass(frozen=True)
class Remembers(Meter):
    """A meter whose state is made of what it keeps of each step that succeeds.

    If something that it should have kept is lost, its policy is violated for the rest of the task.
    """

    keeps = True
    keeps_input: ClassVar[bool] = False
    """True if `worth_keeping` reads `input`, which a process that only completes a step lacks."""

    @abstractmethod
    def worth_keeping(self, step: Step) -> Any:
        """What to keep of a step that `sees` may match. It is captured as JSON."""

    @abstractmethod
    def add(self, state: Any, kept: Any) -> Any:
        """The state with one more kept value."""

    def keep(self, step: Step, admitting: bool, around: Surroundings) -> JsonObject:
        if admitting:
            return keep_input(self.slot, step) if self.keeps_input else {}
        if not succeeded(step):
            return {}
        return {self.slot: captured(self.worth_keeping(with_kept_input(self.slot, step)))}

    def complete(self, state: Any, step: Step) -> Any:
        if not succeeded(step):
            return state
        if self.slot not in step.kept:
            raise Unknown(why_lost(step))
        return self.add(state, step.kept[self.slot])

    @property
    def slot(self) -> str:
        return (self.flipped() if self.negated else self).digest


def is_incoming(step: Step) -> bool:
    return step.pair == ("step.message", "GET") and step.value(("output", "status")) != "blocked"


def keep_user_text(step: Step) -> JsonObject:
    """A tool may be classified as a message, but a model wrote its arguments."""
    if not is_incoming(step) or not step.knows(("input", "text")):
        return {}
    text = step.value(("input", "text"))
    return {USER_TEXT: text if isinstance(text, str) and step.arguments is None else ""}


def add_user_text(words: UserText, step: Step) -> None:
    if USER_TEXT not in step.kept:
        words.lost = words.lost or why_lost(step)
    elif text := step.kept[USER_TEXT]:
        words.add(text)


class Said(UserText):
    """What the user wrote, with the value of each number in it: `1,500.50` is 1500.5."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: set[Decimal] = set()

    def add(self, text: str) -> None:
        super().add(text)
        if text in self.texts:  # There was room for it.
            self.numbers |= {Decimal(each.replace(",", "")) for each in _WHOLE_NUMBER.findall(text)}

    def says(self, value: str | float) -> bool:
        if isinstance(value, str):
            return self.has("text", normalized("text", value))
        return Decimal(repr(value)) in self.numbers


@dataclass(frozen=True)
class UserWords(Meter):
    """Remembers what the user wrote. Its state is a `Said`, or None."""

    sees: Condition = INCOMING
    start = None
    keeps = knows_withheld = True
    knows_polarity = False

    def holds(self, state: Any, step: Step) -> bool:
        return True

    def keep(self, step: Step, admitting: bool, around: Surroundings) -> JsonObject:
        return keep_user_text(step) if admitting else {}

    def admit(self, state: Said | None, step: Step) -> Said | None:
        if is_incoming(step):
            add_user_text(state := state or Said(), step)
        return state
