"""A step and its outcome, as rules see them. Neither ever changes: each method gives a copy."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType, MethodType
from typing import Any, NamedTuple, cast

from kyvvu_core.vocabulary.behavior import Pair, RiskClassification
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.values import JsonObject, Path, deep_merge, lookup

UNFINISHED_STATUSES = ("blocked", "failed", "abandoned")
HAS_MORE_TEXT = "has_more_text"
"""The key of an output that is true if text came with `result`, and says something else."""
Copied = dict[Path, Any]
"""Values that a template filled in, by their path in the step."""
UNOPENED = "unopened"
"""The slot of `Step.kept` that says why the step's memory could not be opened."""
NOT_REMEMBERED = "not remembered: "
"""Begins a slot that says why nothing was remembered under the name that follows."""
_new_tuple = tuple.__new__


class StepRef(NamedTuple):
    """Names an earlier step of the same task."""

    seq: int
    step_name: str

    def __str__(self) -> str:
        return f"step {self.seq} {self.step_name!r}"


class Refusal(NamedTuple):
    """Why a step is blocked whatever the policies say."""

    name: str
    details: str
    yields_to_shadow: bool = False
    """Whether a client in shadow mode only records it."""


class Outcome(NamedTuple):
    """How a step ended. A boundary has no `output`."""

    output: JsonObject | None = None
    properties: JsonObject | None = None
    """Those that only the outcome revealed, such as token usage."""
    size: int = 0
    withheld: tuple[Path, ...] = ()


class Step(NamedTuple):
    """One call or boundary: what it is, where it stands on its path, and how it ended."""

    kind: str
    verb: str | None
    step_name: str
    properties: JsonObject
    input: JsonObject | None
    at: float
    input_size: int = 0
    arguments: JsonObject | None = None
    """The call's arguments alone, where a model chose them or `input` holds more."""
    meta: JsonObject | None = None
    private: tuple[Path, ...] = ()
    """Paths that are not stored. No setting stores a private `input` or `output`."""
    copied: Copied | None = None
    """What a template took from the call's arguments. Of that, only labels are stored."""
    refusal: Refusal | None = None
    action_id: str | None = None
    user: JsonObject | None = None
    """The person that the agent acts for."""
    lacks_user: bool = False
    """Whether it was restored, and no more of its `user` is known than the id."""
    kept: Mapping[str, Any] = MappingProxyType({})
    """What rules keep of its payloads in the task's memory, by slot."""
    answers: dict[str, bool] | None = None
    """What tests on the withheld values answered, by the digest of the test."""
    withheld: tuple[Path, ...] = ()
    """Paths whose values are unknown: not stored, or past the limits."""
    seq: int = 0
    approved: bool = False
    """Whether it was admitted only because a person approved it."""
    outcome: Outcome | None = None

    # `_replace` costs three times as much as these two, and every step goes through both.
    def placed(self, seq: int, approved: bool) -> Step:
        """The step at its position on the path."""
        placing = (seq, approved, None)
        return _new_tuple(Step, self[:-3] + placing)

    def ended(self, outcome: Outcome) -> Step:
        """The step with its outcome."""
        ending = (self.withheld + outcome.withheld, self.seq, self.approved, outcome)
        return _new_tuple(Step, self[:-4] + ending)

    @property
    def pair(self) -> Pair:
        return self.kind, self.verb

    @property
    def user_id(self) -> str | int | None:
        return self.user.get("id") if self.user else None

    @property
    def output(self) -> JsonObject | None:
        return self.outcome.output if self.outcome else None

    @property
    def late_properties(self) -> JsonObject | None:
        return self.outcome.properties if self.outcome else None

    @property
    def final_properties(self) -> JsonObject:
        late = self.late_properties
        return deep_merge(self.properties, late) if late else self.properties

    @property
    def ends_turn(self) -> bool:
        reason = lookup(self.properties, ("task", "reason"))
        return self.kind == "task.idle" and reason == "turn_end"

    def value(self, path: Path) -> Any:
        """The value at a path such as `("input", "to")`, or None."""
        return lookup(getattr(self, path[0]), path[1:])

    def knows(self, path: Path) -> bool:
        """False if the value at `path`, or a part of it, is withheld."""
        return is_known(path, self.withheld, self.output or ())


# The same as calling the classes, which starts the interpreter anew and costs a step 1% each.
new_step = cast(type[Step], MethodType(Step.__new__, Step))
new_outcome = cast(type[Outcome], MethodType(Outcome.__new__, Outcome))


def is_known(path: Path, withheld: Iterable[Path], kept_output: Container[str]) -> bool:
    if path[0] == "output" and path[1] in kept_output:
        return True
    return not any(path[: len(held)] == held[: len(path)] for held in withheld)


@dataclass(frozen=True)
class Context:
    """What rules know about the agent."""

    agent_id: str
    environment: str = "production"
    risk_classification: str = "unclassified"
    tools: frozenset[str] = frozenset()
    project_root: str | None = None
    resolve_links: Callable[[str], str] | None = None
    """Follows links on disk. The engine itself does no I/O."""

    record: JsonObject | None = field(default=None, hash=False)
    """The agent's record, if it has registered."""
    own_files: tuple[str, ...] = ()
    """The real paths of what governs the agent: its manifests, template and journal."""
    tools_run_elsewhere: bool = False
    """Whether tools run in a folder of their own, so that a relative path could lead anywhere."""

    @property
    def agent_record(self) -> JsonObject:
        known = {
            "agent_id": self.agent_id,
            "environment": self.environment,
            "risk_classification": self.risk_classification,
        }
        return {**known, **(self.record or {}), "declared_tools": sorted(self.tools)}

    def as_json(self) -> JsonObject:
        """What a replay needs of it, and finds nowhere else on record."""
        known = {
            "declared_tools": sorted(self.tools),
            "project_root": self.project_root,
            "tools_run_elsewhere": self.tools_run_elsewhere,
            "own_files": self.project_root and list(self.own_files),
        }
        return {key: captured(value) for key, value in known.items() if value}


def risk_class(value: object) -> str:
    """A class in any letter case. Anything else is `unclassified`."""
    name = str(value).lower()
    return name if name in RiskClassification.__members__ else "unclassified"


def blocked_output(kind: str, error: str) -> JsonObject:
    return unfinished_output(kind, "blocked", error=error)


def unfinished_output(kind: str, status: str, **details: Any) -> JsonObject:
    """A gate that did not finish has denied."""
    return {"status": status, **details, **({"decision": "deny"} if kind == "step.gate" else {})}
