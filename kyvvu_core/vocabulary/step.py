"""A step as the engine sees it: already checked, and cheap to build."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from kyvvu_core.vocabulary.behavior import Pair, RiskClassification
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.values import JsonObject, Path, deep_merge, lookup

if TYPE_CHECKING:
    from kyvvu_core.engine.verdict import Verdict
    from kyvvu_core.tasks.task import Task
    from kyvvu_core.vocabulary.approval import Approval

UNFINISHED_STATUSES = ("blocked", "failed", "abandoned")


class StepRef(NamedTuple):
    """Names an earlier step of the same task."""

    seq: int
    step_name: str

    def __str__(self) -> str:
        return f"step {self.seq} {self.step_name!r}"


class Step:
    """One call or boundary, from its description to its outcome."""

    seq = 0
    action_id: str | None = None
    meta: JsonObject | None = None
    output: JsonObject | None = None
    late_properties: JsonObject | None = None
    """Properties that only the outcome revealed, such as token usage."""
    input_size = output_size = 0
    private: tuple[str, ...] = ()
    """Of `input` and `output`, those that no setting may store."""
    withheld: tuple[Path, ...] = ()
    """Paths whose values are unknown: not stored, or past the limits."""
    answers: dict[str, bool] | None = None
    """What tests on the withheld values answered, by the digest of the test."""
    refusal: Verdict | None = None
    """Set if the step cannot be judged, which blocks it."""

    arguments: tuple[Any, JsonObject] | None = None
    """The caller's own objects, and what they were captured as."""
    approval: Approval | None = None
    """A person's yes to this very call. It ends with the step, so it clears nothing else."""

    denied = False
    """Whether a person was asked and did not say yes. Then it is blocked, whatever has changed."""

    # Set by the task.
    approved = False
    """Whether it was admitted only because of `approval`."""
    task: Task
    verdict: Verdict
    causes: tuple[StepRef | None, ...] = ()
    began = 0.0
    decision: JsonObject | None = None
    """Its entry in a durable store."""

    def __init__(
        self, pair: Pair, name: str, properties: JsonObject, input: JsonObject | None, at: float
    ) -> None:
        self.pair = pair
        self.kind, self.verb = pair
        self.step_name = name
        self.properties = properties
        self.input = input
        self.at = at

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

    def as_json(self) -> JsonObject:
        """What a replay needs of it, and finds nowhere else on record."""
        known = {"declared_tools": sorted(self.tools), "project_root": self.project_root}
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
