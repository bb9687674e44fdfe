"""Where two manifests act differently.

Up to their first difference, both record the same history. And a step gets a sterner action from
one only if it violates a policy that the other lacks, and none of the other's that is as stern.
So there is one question for each changed policy, and if none has a path, the two are the same.
"""

from __future__ import annotations

from typing import NamedTuple

from kyvvu_core.analysis.policies import blocking, meaning
from kyvvu_core.analysis.questions import Analyst, Answer
from kyvvu_core.analysis.search import Question
from kyvvu_core.analysis.witness import Witness
from kyvvu_core.engine import REGISTRATION
from kyvvu_core.policies.effects import Action
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.trial.loaded import Loaded

_FIRST_LOOK = 0.05
"""The share of the time limit that is spent on a change once another has shown a difference."""


class Difference(NamedTuple):
    witness: Witness
    policy: Policy
    old: Action
    new: Action


class Comparison(NamedTuple):
    differences: list[Difference]
    unsettled: list[tuple[Policy, str, str]]
    """A changed policy, the direction that is in doubt, and how far the search went."""
    registration: list[tuple[str, str]]
    """The name of each registration policy that was added, removed or changed, and which."""

    @property
    def result(self) -> str:
        return "different" if self.differences else "unknown" if self.unsettled else "same"


def compare(old: Loaded, new: Loaded, seconds: float) -> Comparison:
    analyst = Analyst(old, new)
    removed, added = _only_in(old.at(), new.at()), _only_in(new.at(), old.at())
    changed = [*removed, *added]
    blockers = blocking([*old.at(), *added])

    def ask(policy: Policy, seconds: float) -> Answer:
        others = (new if policy in removed else old).at()
        as_stern = [other for other in others if other.blocks or not policy.blocks]
        twins = [other for other in as_stern if other.name == policy.name]
        question = Question([policy, *twins], [policy], as_stern, blockers)
        answer = analyst.ask(question, seconds)
        if answer.was_refuted:
            # The path may have run into another change first.
            around = analyst.ask(question._replace(avoided=blocking(changed)), seconds)
            return around if around.witness else answer
        return answer

    answers = {policy: ask(policy, seconds * _FIRST_LOOK) for policy in changed}
    for policy, answer in answers.items():
        if answer.reason and not any(each.witness for each in answers.values()):
            answers[policy] = ask(policy, seconds)

    differences: dict[str, Difference] = {}
    unsettled = []
    for policy, answer in answers.items():
        if witness := answer.witness:
            before, after = (run[-1].result.action for run in witness.runs)
            differences.setdefault(repr(witness.path), Difference(witness, policy, before, after))
        elif answer.reason:
            unsettled.append((policy, "looser" if policy in removed else "stricter", answer.reason))
    return Comparison(
        sorted(differences.values(), key=lambda difference: len(difference.witness)),
        unsettled,
        _registration_changes(old.at(REGISTRATION), new.at(REGISTRATION)),
    )


def _registration_changes(old: list[Policy], new: list[Policy]) -> list[tuple[str, str]]:
    removed = {policy.name: "removed" for policy in _only_in(old, new)}
    added = {p.name: "changed" if p.name in removed else "added" for p in _only_in(new, old)}
    return sorted({**removed, **added}.items())


def _only_in(these: list[Policy], others: list[Policy]) -> list[Policy]:
    kept = set(map(meaning, others))
    return [policy for policy in these if meaning(policy) not in kept]
