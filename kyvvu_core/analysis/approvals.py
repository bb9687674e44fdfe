"""The approvals that people were asked for, read from a journal, each with its answer."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from kyvvu_core.journal.entry import policies_named
from kyvvu_core.vocabulary.values import JsonObject, lookup

_About = tuple[str, tuple[str, ...]]
"""A step's name, and the policies that blocked it."""


class Approval(NamedTuple):
    policies: tuple[str, ...]
    asked_at: float | None
    """None where a framework did the asking."""
    answered_at: float | None = None
    by: str | None = None
    """None if nobody answered."""
    approved: bool = False


@dataclass
class Answers:
    """How some approvals were answered, and how soon."""

    approved: int = 0
    denied: int = 0
    waits: Counter[float] = field(default_factory=Counter)
    """Seconds, to three digits, so that there are only so many."""

    def add(self, approval: Approval) -> None:
        self.approved += approval.approved
        self.denied += not approval.approved
        if approval.asked_at and approval.answered_at:
            seconds = round(max(approval.answered_at - approval.asked_at, 0.0), 3)
            self.waits[float(f"{seconds:.3g}")] += 1

    def as_json(self) -> JsonObject:
        return {
            "approved": self.approved,
            "denied": self.denied,
            "median_seconds": round(median(self.waits.elements()), 3) if self.waits else None,
            "longest_seconds": max(self.waits, default=None),
        }


class Approvals:
    """Those of one task."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[_About, float]] = {}
        self._answered: list[tuple[_About | None, Approval]] = []
        self._unused_yes: Counter[str] = Counter()
        """By a step's name: the answers that are on record before the step that they approve."""

    def take(self, entry: JsonObject) -> None:
        """Learn from the task's next decision or note."""
        at = entry["at"]
        if "approved_by" in entry and self._unused_yes[entry["name"]]:
            self._unused_yes[entry["name"]] -= 1
        elif "approved_by" in entry:
            self._answered.append((None, Approval((), None, at, entry["approved_by"], True)))
        if entry["seq"] or not isinstance(note := entry["properties"].get("approval"), dict):
            return
        policies = tuple(policies_named(entry))
        about, request = (str(note.get("step_name")), policies), str(note.get("request"))
        if (decision := lookup(entry, ("outcome", "output", "decision"))) is None:
            self._open[request] = (about, at)
            return
        _, asked_at = self._open.pop(request, (None, None))
        self._unused_yes[about[0]] += decision == "pass"
        by = None if note.get("by") == "nobody" else str(note.get("by", "an approver"))
        self._answered.append((about, Approval(policies, asked_at, at, by, decision == "pass")))

    def all(self) -> Iterator[Approval]:
        """A run that pauses for an answer asks again when it resumes. That is one question, which
        has waited since it was first asked."""
        unanswered: dict[_About | None, deque[float]] = defaultdict(deque)
        for waiting, at in self._open.values():
            unanswered[waiting].append(at)
        last_asked: dict[_About | None, float] = {}
        for about, approval in self._answered:
            earlier = unanswered[about]
            last_asked[about] = asked_at = approval.asked_at or approval.answered_at or 0.0
            is_repeated = earlier and earlier[0] <= asked_at
            yield approval._replace(asked_at=earlier.popleft()) if is_repeated else approval
        for about, times in unanswered.items():
            if about:
                yield from (Approval(about[1], at) for at in times if at > last_asked.get(about, 0))
