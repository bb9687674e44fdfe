"""What each policy of a manifest can do, and what the manifest lets through."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kyvvu_core.analysis.across_tasks import path_across_tasks
from kyvvu_core.analysis.alphabet import PAIRS
from kyvvu_core.analysis.confirmed_path import ConfirmedPath
from kyvvu_core.analysis.graph import Question
from kyvvu_core.analysis.search import Answer, PathSearch
from kyvvu_core.analysis.search_bounds import Deadline, SearchStopped
from kyvvu_core.analysis.strictness import blocking, is_as_strict
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.rules.conditions import Check
from kyvvu_core.trial.loaded_policies import LoadedPolicies

_REMARK_SHARE = 0.1
"""The share of the time limit that a search for a remark may take."""


class Assessment(NamedTuple):
    policy: Policy
    fires: Answer
    stops_every: Sequence[str] = ()
    """The kinds of which it lets no step through."""
    covered_by: Policy | None = None
    dead_end: ConfirmedPath | None = None
    """A path after which the task cannot end, with the blocked `task.end`."""
    doubts: Sequence[str] = ()
    """The remarks that could be neither made nor ruled out."""

    @property
    def failure(self) -> str | None:
        """Why an expression failed, if its example violates the policy in no other way."""
        results = self.fires.example.runs[0][-1].result.all_violated if self.fires.example else ()
        name = (self.policy.manifest_name, self.policy.name)
        found = [
            f for each in results if (each.manifest_name, each.name) == name for f in each.findings
        ]
        limit = self.policy.limit
        texts = (
            [f.expression for f in found] if limit is None else [e.text for e in limit.expressions]
        )
        failed = [f.reason for f in found if any(f.reason.startswith(f"{t} failed") for t in texts)]
        return failed[0] if failed and len(failed) == len(found) else None


class Breach(NamedTuple):
    """A policy that says what must not happen, and whether the manifests let it happen."""

    policy: Policy
    answer: Answer
    after_a_block: Answer | None
    """If they do not: the same question for an agent that carries on after a blocked step."""


class Checker(PathSearch):
    def __init__(self, loaded: LoadedPolicies, seconds: float) -> None:
        super().__init__(loaded)
        self.seconds = seconds
        self.blockers = blocking(self.compiled)
        self._covered: set[Policy] = set()

    def assessments(self) -> Iterator[Assessment]:
        for policy in self.compiled:
            fires = self._fires(policy)
            if not fires.example:
                yield Assessment(policy, fires)
                continue
            doubts: list[str] = []
            stopped = self._stopped_kinds(policy, doubts) if policy.blocks else []
            cover = self._cover(policy, fires.example, doubts)
            dead_end = self._dead_end(policy, doubts)
            yield Assessment(policy, fires, stopped, cover, dead_end, doubts)

    def _fires(self, policy: Policy) -> Answer:
        question = Question([policy], [policy], (), self.blockers)
        if policy.limit is not None:
            # A step that lacks the key is the shortest path, but says nothing of the count.
            seconds = self.seconds * _REMARK_SHARE
            passing = self.ask(question._replace(without_errors=True), seconds)
            if passing.result != "unknown":
                return passing
            if example := path_across_tasks(self, policy, Deadline(seconds)):
                return Answer("found", example)
        return self.ask(question, self.seconds)

    def _stopped_kinds(self, policy: Policy, doubts: list[str]) -> list[str]:
        """The kinds of which no step passes the policy, in any state."""
        kinds = {kind for kind, _ in PAIRS}
        kinds -= {pair[0] for pair in PAIRS if not self.judges(policy, pair)}
        passes = Question([policy], passed=[policy], blockers=[policy])
        try:
            for graph in self.graphs(passes, Deadline(self.seconds * _REMARK_SHARE)):
                # Another policy may block the start, which leaves the path empty.
                for _, _, following in graph.walk([*graph.roots, graph.empty], {}):
                    kinds -= {letter.step.kind for letter in following.last}
                    if not kinds:
                        return []
        except SearchStopped as stop:
            doubts.append(f"whether it stops every step of a kind: {stop}")
            return []
        return sorted(kinds)

    def _cover(self, policy: Policy, example: ConfirmedPath, doubts: list[str]) -> Policy | None:
        """A policy that is violated whenever this one is, and so on each of its examples."""
        candidates = example.runs[0][-1].violated - self._covered - {policy}
        for other in self.compiled:
            if other not in candidates or not is_as_strict(other, replace(policy, mode="enforce")):
                continue
            checks = (each for each in self.compiled[other].atoms if isinstance(each, Check))
            if any(check.key not in self.compiled[policy].index for check in checks):
                continue  # No proof could tell what its expression says.
            question = Question([policy, other], [policy], [other], self.blockers)
            answer = self.ask(question, self.seconds * _REMARK_SHARE)
            if answer.result == "never":
                # Of two that cover each other, one must stay.
                self._covered.add(policy)
                return other
            deadline = Deadline(self.seconds * _REMARK_SHARE)
            if apart := answer.example or path_across_tasks(self, policy, deadline, other):
                candidates &= apart.runs[0][-1].violated
            else:
                doubts.append(f"whether {other.name!r} covers it: {answer.reason}")
        return None

    def _dead_end(self, policy: Policy, doubts: list[str]) -> ConfirmedPath | None:
        if not policy.blocks or not self.judges(policy, ("task.end", None)):
            return None
        question = Question([policy], [policy], (), self.blockers, dead_end=True)
        answer = self.ask(question, self.seconds * _REMARK_SHARE)
        if answer.result == "never" and self.compiled[policy].machines:
            # What would clear it may be a step that another policy blocks.
            together = list(dict.fromkeys([policy, *self.blockers]))
            answer = self.ask(question._replace(tracked=together), self.seconds * _REMARK_SHARE)
        if answer.reason:
            doubts.append(f"whether it can keep a task from ending: {answer.reason}")
        return answer.example


def breaches(checked: LoadedPolicies, forbidden: list[Policy], seconds: float) -> Iterator[Breach]:
    """For each forbidding policy, whether `checked` lets through a path that violates it."""
    blockers = blocking(checked.at_steps)
    # The forbidding policies only watch: in shadow mode, they leave the history as it would be.
    watchers = [replace(policy, mode="shadow") for policy in forbidden]
    search = PathSearch(checked, LoadedPolicies([*checked.policies, *watchers]))

    def ask(watcher: Policy, avoided: Sequence[Policy]) -> Answer:
        answer = search.ask(Question([watcher], [watcher], blockers, blockers, avoided), seconds)
        if answer.example:
            # The verdicts to show are those of the checked manifests alone.
            del answer.example.runs[1]
        return answer

    for policy, watcher in zip(forbidden, watchers, strict=True):
        answer = ask(watcher, blockers)
        yield Breach(policy, answer, ask(watcher, ()) if answer.result == "never" else None)
