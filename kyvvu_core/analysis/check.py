"""What each policy of a manifest can do, and what the manifest lets through."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kyvvu_core.analysis.letters import PAIRS
from kyvvu_core.analysis.limits import Deadline, Unsettled
from kyvvu_core.analysis.policies import blocking
from kyvvu_core.analysis.questions import Analyst, Answer
from kyvvu_core.analysis.search import Question
from kyvvu_core.analysis.witness import Witness
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.trial.loaded import Loaded

_REMARK = 0.1
"""The share of the time limit that a search for a remark may take."""


class Assessment(NamedTuple):
    policy: Policy
    fires: Answer
    stops_every: Sequence[str] = ()
    """The kinds of which it lets no step through."""
    covered_by: Policy | None = None
    dead_end: Witness | None = None
    """A path after which the task cannot end, with the blocked `task.end`."""
    unsettled: Sequence[str] = ()
    """The remarks that could be neither made nor ruled out."""


class Breach(NamedTuple):
    """A policy that says what must not happen, and whether the manifests let it happen."""

    policy: Policy
    answer: Answer
    after_a_block: Answer | None
    """If they do not: the same question for an agent that carries on after a blocked step."""


class Checker(Analyst):
    def __init__(self, loaded: Loaded, seconds: float) -> None:
        super().__init__(loaded)
        self.seconds = seconds
        self.blockers = blocking(self.alone)
        self._covered: set[Policy] = set()

    def findings(self) -> Iterator[Assessment]:
        for policy in self.alone:
            fires = self.ask(Question([policy], [policy], (), self.blockers), self.seconds)
            if not fires.witness:
                yield Assessment(policy, fires)
                continue
            unsettled: list[str] = []
            stopped = self._stopped_kinds(policy, unsettled) if policy.blocks else []
            cover = self._cover(policy, fires.witness, unsettled)
            dead_end = self._dead_end(policy, unsettled)
            yield Assessment(policy, fires, stopped, cover, dead_end, unsettled)

    def _stopped_kinds(self, policy: Policy, unsettled: list[str]) -> list[str]:
        kinds = {kind for kind, _ in PAIRS}
        kinds -= {pair[0] for pair in PAIRS if not self.judges(policy, pair)}
        passes = Question([policy], quiet=[policy], blockers=[policy])
        try:
            for graph in self.graphs(passes, Deadline(self.seconds * _REMARK)):
                # Another policy may block the start, which leaves the path empty.
                for _, _, choices in graph.walk([*graph.roots, graph.empty], {}):
                    kinds -= {letter.step.kind for letter in choices.last}
                    if not kinds:
                        return []
        except Unsettled as stop:
            unsettled.append(f"whether it stops every step of a kind: {stop}")
            return []
        return sorted(kinds)

    def _cover(self, policy: Policy, witness: Witness, unsettled: list[str]) -> Policy | None:
        """Only a policy that each path of this one violates too can cover it."""
        along = witness.runs[0][-1].violated - self._covered - {policy}
        for other in self.alone:
            if other not in along or (policy.blocks and not other.blocks):
                continue
            question = Question([policy, other], [policy], [other], self.blockers)
            answer = self.ask(question, self.seconds * _REMARK)
            if answer.result == "never":
                # Of two that cover each other, one must stay.
                self._covered.add(policy)
                return other
            if answer.witness:
                along &= answer.witness.runs[0][-1].violated
            else:
                unsettled.append(f"whether {other.name!r} covers it: {answer.reason}")
        return None

    def _dead_end(self, policy: Policy, unsettled: list[str]) -> Witness | None:
        if not policy.blocks or not self.judges(policy, ("task.end", None)):
            return None
        question = Question([policy], [policy], (), self.blockers, dead_end=True)
        answer = self.ask(question, self.seconds * _REMARK)
        if answer.result == "never" and self.alone[policy].machines:
            # What would clear it may be a step that another policy blocks.
            together = list(dict.fromkeys([policy, *self.blockers]))
            answer = self.ask(question._replace(tracked=together), self.seconds * _REMARK)
        if answer.reason:
            unsettled.append(f"whether it can keep a task from ending: {answer.reason}")
        return answer.witness


def breaches(checked: Loaded, forbidden: list[Policy], seconds: float) -> Iterator[Breach]:
    blockers = blocking(checked.at())
    # The forbidding policies only watch: as warnings, they leave the history as it would be.
    watchers = [
        replace(p, entry=p.entry.model_copy(update={"severity": "high"})) for p in forbidden
    ]
    analyst = Analyst(checked, Loaded([*checked.policies, *watchers]))

    def ask(watcher: Policy, avoided: Sequence[Policy]) -> Answer:
        answer = analyst.ask(Question([watcher], [watcher], blockers, blockers, avoided), seconds)
        if witness := answer.witness:
            # The verdicts to show are those of the checked manifests alone.
            del witness.runs[1]
        return answer

    for policy, watcher in zip(forbidden, watchers, strict=True):
        answer = ask(watcher, blockers)
        yield Breach(policy, answer, ask(watcher, ()) if answer.result == "never" else None)
