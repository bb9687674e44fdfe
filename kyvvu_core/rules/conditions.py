"""What every rule is made of: tests on a step and machines over its path, joined by `& | ~`.

`~` is pushed down to the atoms at once, so each atom knows whether it stands negated, and
with that which answer is the safe one when it cannot know.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from hashlib import sha256
from typing import Any, ClassVar, NamedTuple, Protocol

from kyvvu_core.vocabulary.step import Context, Step, StepRef
from kyvvu_core.vocabulary.values import JsonObject, Path


class Compared(NamedTuple):
    """The value that a rule checked."""

    field: str
    value: Any


class Finding(NamedTuple):
    """One reason why one step failed a rule."""

    reason: str
    """It reaches logs and models, so it holds no value of the step."""
    compared: Compared | None = None
    cause: StepRef | None = None
    values: tuple[Compared, ...] = ()
    """All the values behind it, if there is more than `compared`."""
    expression: str | None = None
    """The `when` or `require` that it is about, as it was written."""


class Unknown(Exception):
    """A rule cannot know what it needs, so its policy is violated. The text holds no value."""


class Condition(ABC):
    """Something that holds or fails for a step."""

    def __and__(self, other: Condition) -> Condition:
        return AllOf((self, other))

    def __or__(self, other: Condition) -> Condition:
        return AnyOf((self, other))

    @abstractmethod
    def __invert__(self) -> Condition: ...

    def __bool__(self) -> bool:
        # `a and b` would quietly be `b` alone.
        raise TypeError("Join conditions with &, | and ~, not with `and`, `or` and `not`")


@dataclass(frozen=True)
class AllOf(Condition):
    parts: tuple[Condition, ...]

    def __invert__(self) -> Condition:
        return AnyOf(tuple([~part for part in self.parts]))


@dataclass(frozen=True)
class AnyOf(Condition):
    parts: tuple[Condition, ...]

    def __invert__(self) -> Condition:
        return AllOf(tuple([~part for part in self.parts]))


ALWAYS = AllOf(())
NEVER = AnyOf(())


@dataclass(frozen=True)
class Atom(Condition):
    """One question, as a frozen dataclass. Atoms with equal fields are evaluated once."""

    negated: bool = field(default=False, kw_only=True)
    knows_polarity: ClassVar[bool] = True
    """False if `negated` makes no difference, so that both positions share one atom."""

    def __init_subclass__(cls) -> None:
        # What its own `__init__` stored would be missing from `key`, so unlike atoms would merge.
        if "__init__" in vars(cls) and "__dataclass_fields__" not in vars(cls):
            raise TypeError(f"Make {cls.__name__} a @dataclass(frozen=True), with no __init__")

    def __invert__(self) -> Condition:
        return Not(self.flipped())

    def flipped(self) -> Atom:
        return replace(self, negated=not self.negated) if self.knows_polarity else self

    @cached_property
    def key(self) -> str:
        # The text keeps `1` and `true` apart, which equality would not.
        return repr(self)

    @cached_property
    def digest(self) -> str:
        """Names this atom in the journal."""
        return sha256(self.key.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Not(Condition):
    atom: Atom

    def __invert__(self) -> Condition:
        return self.atom.flipped()


@dataclass(frozen=True)
class ValueTest(Atom):
    """A pure question about the value at one path of a step."""

    path: Path
    knows_polarity = False

    @abstractmethod
    def holds(self, value: Any) -> bool: ...


@dataclass(frozen=True)
class BatchedTest(ValueTest):
    """A test that is much quicker to make along with all those of its type on the same path."""

    @classmethod
    @abstractmethod
    def together(cls, tests: Sequence[tuple[Any, int]]) -> Callable[[Any], int]:
        """Answer all `(test, bit)` at once: gives the bits of those that hold."""

    def holds(self, value: Any) -> bool:
        return bool(self.together([(self, 1)])(value))


@dataclass(frozen=True)
class ContextTest(Atom):
    """A question about the step that needs the agent or the clock. Machines cannot watch it."""

    knows_polarity = False

    reads_values: ClassVar[bool] = True
    """False if it reads no more of a step than its kind, verb, name and second."""

    def argument(self) -> str | None:
        """One without which it holds, so that it need not be asked."""
        return None

    @abstractmethod
    def holds(self, step: Step, context: Context) -> bool: ...


class Answers(Protocol):
    """What a machine may ask about a step."""

    approval: bool
    """True for the imagined gate of an approval."""

    def meets(self, condition: Condition, *, if_unknown: bool) -> bool:
        """At admission, a condition on the outcome is not met yet."""

    def may_meet(self, condition: Condition) -> bool:
        """Whether some outcome would meet the condition."""


class Overlap(NamedTuple):
    """What other steps did while a step ran: how many began, and whether any still runs."""

    admitted_since: int
    others_in_flight: bool


ALONE = Overlap(0, False)
Move = Callable[[Any, Overlap], Any]


@dataclass(frozen=True)
class Stateful(Atom):
    """An atom whose answer depends on the task's earlier steps."""

    start: ClassVar[Hashable] = 0
    explains: ClassVar[bool] = False
    """True if its `findings` say why it fails. Such a meter also names the step to blame."""

    def findings(self, state: Any, step: Step) -> Iterable[Finding]:
        """Asked only of one that `explains`, for a step that it made violate a policy."""
        return ()

    def watched(self) -> list[Condition]:
        """The conditions among its fields."""
        values = (getattr(self, each.name) for each in fields(self))
        return [value for value in values if isinstance(value, Condition)]


@dataclass(frozen=True)
class Machine(Stateful):
    """A pure machine over small hashable state.

    For each event it picks a move, or None. The pick may depend only on the conditions among
    its fields, so the engine asks once for each sort of step.
    """

    @abstractmethod
    def holds(self, state: Any) -> bool: ...

    def on_admit(self, step: Answers) -> Move | None:
        return None

    def on_complete(self, step: Answers) -> Move | None:
        return None

    def in_doubt(self, step: Answers) -> bool:
        """Whether the machine counts against the agent while this step is in flight."""
        return False

    def needs_latest(self) -> bool:
        """Whether it counts against the agent while a step later than the last completed runs."""
        return False


class Surroundings(Protocol):
    """What lies around a step: its agent, and the state of the task's meters."""

    @property
    def context(self) -> Context: ...

    def value_of(self, atom: Atom) -> Any: ...


@dataclass(frozen=True)
class Meter(Stateful):
    """State that depends on values, such as a sum. It is shown each step that `sees` may match.

    `start` is shared between tasks and never changes. A later state may change in place, but only
    in `admit` and `complete`.
    """

    sees: Condition
    reads_results: ClassVar[bool] = True
    """False if `complete` reads only `late_properties`, so that most steps can skip it."""
    keeps: ClassVar[bool] = False
    """True if it has a `keep`. Then it is shown only the steps whose name `sees` may match."""
    knows_withheld: ClassVar[bool] = False
    """True if it asks `step.knows`. If not, reading a withheld value raises `Unknown`."""

    def uses(self) -> Iterable[Meter]:
        """The other meters whose state it reads."""
        return ()

    def keep(self, step: Step, admitting: bool, around: Surroundings) -> JsonObject:
        """What to put in the task's memory, by slot, for `admit` or `complete` to read."""
        return {}

    @abstractmethod
    def holds(self, state: Any, step: Step) -> bool: ...

    def expecting(self, state: Any, running: int) -> Any:
        """The state to judge by while this many of the steps that it was shown are in flight."""
        return state

    def admit(self, state: Any, step: Step) -> Any:
        return state

    def complete(self, state: Any, step: Step) -> Any:
        return state


Screen = Callable[[Step, Surroundings], Sequence[int]]
"""Gives the positions of the checks that may hold or raise. If it raises itself, any may."""


@dataclass(frozen=True)
class Check(Meter):
    """A question about a step and its `Surroundings`, which it gets in the place of a state.

    It is asked only of the steps whose kind, verb and name `sees` matches, and fails for the rest.
    """

    knows_polarity = reads_results = False
    explains = knows_withheld = True

    @property
    def id(self) -> str:
        """Names it in the journal. A step may list hundreds, so it is shorter than `digest`."""
        return self.digest[:10]

    @property
    def reads_user(self) -> bool:
        return False

    @classmethod
    def screen(cls, checks: Sequence[Any]) -> Screen | None:
        """A quicker way to rule most of these out, if there is one."""
        return None


@dataclass(frozen=True)
class Approved(Atom):
    """Holds for a call that is judged as approved by a person, and when such a call completes."""

    knows_polarity = False
