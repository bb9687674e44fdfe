"""What each policy of a manifest can do, and what the manifest lets through."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from kyvvu_core.analysis.letters import PAIRS, Deadline, Unsettled
from kyvvu_core.analysis.questions import Analyst, Answer, Question, blocks
from kyvvu_core.analysis.search import Roles
from kyvvu_core.analysis.witness import Witness
from kyvvu_core.manifest import Policy
from kyvvu_core.trial.loaded import Loaded
from kyvvu_core.trial.run import Trial
from kyvvu_core.trial.steps_file import StepsFile

_REMARK = 0.1
"""The share of the time limit that a search for a remark may take."""


@dataclass(frozen=True)
class Finding:
    policy: Policy
    fires: Answer
    stops_every: list[str]
    """The kinds of which it lets no step through."""
    covered_by: Policy | None
    dead_end: Witness | None
    """A path after which the task cannot end, with the blocked `task.end`."""
    unsettled: list[str]
    """The remarks that could be neither made nor ruled out."""


class Breach(NamedTuple):
    """A policy that says what must not happen, and whether the manifests let it happen."""

    policy: Policy
    answer: Answer
    after_a_block: Answer | None
    """If they do not: the same question for an agent that carries on after a blocked step."""


class Checker:
    def __init__(self, loaded: Loaded, seconds: float) -> None:
        self.seconds = seconds
        self.analyst = Analyst(loaded)
        self.policies = loaded.at()
        self.blockers = [policy for policy in self.policies if blocks(policy)]
        self._covered: set[Policy] = set()

    def findings(self) -> Iterator[Finding]:
        for policy in self.policies:
            question = Question(Roles([policy], (), self.blockers), [policy])
            fires = self.analyst.ask(question, self.seconds)
            if not fires.witness:
                yield Finding(policy, fires, [], None, None, [])
                continue
            unsettled: list[str] = []
            stopped = self._stopped_kinds(policy, unsettled) if blocks(policy) else []
            cover = self._cover(policy, fires.witness, unsettled)
            yield Finding(
                policy, fires, stopped, cover, self._dead_end(policy, unsettled), unsettled
            )

    def _stopped_kinds(self, policy: Policy, unsettled: list[str]) -> list[str]:
        kinds = {kind for kind, _ in PAIRS}
        kinds -= {pair[0] for pair in PAIRS if not self.analyst.judges(policy, pair)}
        roles, deadline = Roles((), [policy], [policy]), Deadline(self.seconds * _REMARK)
        try:
            for graph in self.analyst.graphs(roles, [policy], True, deadline):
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
        for other in self.policies:
            if other not in along or (blocks(policy) and not blocks(other)):
                continue
            question = Question(Roles([policy], [other], self.blockers), [policy, other])
            answer = self.analyst.ask(question, self.seconds * _REMARK)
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
        if not blocks(policy) or not self.analyst.judges(policy, ("task.end", None)):
            return None
        alone = Question(Roles([policy], (), self.blockers), [policy], "task.end", dead_end=True)
        answer = self.analyst.ask(alone, self.seconds * _REMARK)
        if answer.result == "never" and self.analyst.alone[policy].machines:
            # What would clear it may be a step that another policy blocks.
            others = [other for other in self.blockers if other is not policy]
            together = replace(alone, tracked=[policy, *others])
            answer = self.analyst.ask(together, self.seconds * _REMARK)
        if answer.result == "unknown":
            unsettled.append(f"whether it can keep a task from ending: {answer.reason}")
        return answer.witness


def breaches(checked: Loaded, forbidden: list[Policy], seconds: float) -> Iterator[Breach]:
    """The forbidding policies only watch: as warnings, they leave the history as it would be."""
    watchers = [
        replace(p, entry=p.entry.model_copy(update={"severity": "high"})) for p in forbidden
    ]
    analyst = Analyst(Loaded([*checked.policies, *watchers]))
    blockers = [policy for policy in checked.at() if blocks(policy)]

    def ask(roles: Roles) -> Answer:
        answer = analyst.ask(Question(roles, list(roles.firing)), seconds)
        if not answer.witness:
            return answer
        # The verdicts to show are those of the checked manifests alone.
        run = Trial(checked, StepsFile.model_validate(answer.witness.path)).decisions()
        return replace(answer, witness=replace(answer.witness, runs=[run]))

    for policy, watcher in zip(forbidden, watchers, strict=True):
        roles = Roles([watcher], blockers, blockers, avoided=blockers)
        answer = ask(roles)
        later = ask(roles._replace(avoided=())) if answer.result == "never" else None
        yield Breach(policy, answer, later)
