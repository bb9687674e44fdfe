"""Where two manifests act differently.

Up to their first difference, both record the same history. And a step gets a stricter action from
one only if it violates a policy that the other lacks, and none of the other's that is as strict.
So there is one question for each changed policy, and if none has a path, the two are the same.
"""

import json
from collections.abc import Hashable
from typing import NamedTuple

from kyvvu_core.analysis.confirmed_path import ConfirmedPath
from kyvvu_core.analysis.count_changes import CountChange, count_changes
from kyvvu_core.analysis.graph import Question
from kyvvu_core.analysis.search import Answer, PathSearch
from kyvvu_core.analysis.strictness import blocking, is_as_strict, treatment_of
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.trial.loaded_policies import LoadedPolicies

_FIRST_LOOK = 0.05
"""The share of the time limit that is spent on a change once another has shown a difference."""


class Difference(NamedTuple):
    example: ConfirmedPath
    policy: Policy
    old: str
    new: str
    """Each an action, or `ask` with its approvers."""
    direction: str


class Comparison(NamedTuple):
    differences: list[Difference]
    unknown: list[tuple[Policy, str, str]]
    """A changed policy, the direction that is in doubt, and how far the search went."""
    registration: list[tuple[str, str]]
    """The name of each registration policy that was added, removed or changed, and which."""
    shadow: list[tuple[str, str]]
    """The same for the policies in shadow mode, which change no action."""
    counts: list[CountChange]

    @property
    def result(self) -> str:
        if self.differences or self.counts:
            return "different"
        return "unknown" if self.unknown else "same"


def compare(old: LoadedPolicies, new: LoadedPolicies, seconds: float) -> Comparison:
    search = PathSearch(old, new)
    olds, news = _in_mode(old, "enforce"), _in_mode(new, "enforce")
    removed, added = _only_in(olds, news), _only_in(news, olds)
    changed = [*removed, *added]
    blockers = blocking([*olds, *added])

    def ask(policy: Policy, seconds: float) -> Answer:
        others = news if policy in removed else olds
        as_strict = [each for each in others if is_as_strict(each, policy)]
        same_name = [other for other in as_strict if other.name == policy.name]
        question = Question([policy, *same_name], [policy], as_strict, blockers)
        answer = search.ask(question, seconds)
        if answer.was_refuted:
            # The path may have run into another change first.
            around = search.ask(question._replace(avoided=blocking(changed)), seconds)
            return around if around.example else answer
        return answer

    def by_itself(policy: Policy, way: str) -> str:
        """An example that leaves the other policies out, and so proves no difference."""
        others = news if policy in removed else olds
        if not (twins := [o for o in others if o.name == policy.name and is_as_strict(o, policy)]):
            return ""
        question = Question([policy, *twins], [policy], twins)
        if not (example := search.ask(question, seconds * _FIRST_LOOK).example):
            return ""
        step = example.steps_file["steps"][-1]
        call = f"{step['step_name']} with the input {json.dumps(step.get('input', {}))}"
        return f". Apart from the other policies, it is {way} on a path that ends in {call}"

    answers = {policy: ask(policy, seconds * _FIRST_LOOK) for policy in changed}
    for policy, answer in answers.items():
        if answer.reason and not any(each.example for each in answers.values()):
            answers[policy] = ask(policy, seconds)

    differences: dict[str, Difference] = {}
    unknown = []
    for policy, answer in answers.items():
        way = "looser" if policy in removed else "stricter"
        if example := answer.example:
            before, after = (treatment_of(*run[-1].violated) for run in example.runs)
            differences.setdefault(
                repr(example.steps_file), Difference(example, policy, before, after, way)
            )
        elif answer.reason:
            unknown.append((policy, way, answer.reason + by_itself(policy, way)))
    if old.policies.tools.by_name != new.policies.tools.by_name:
        reason = "the manifests classify tools differently, and the search does not follow that"
        unknown += [(policy, "looser or stricter", reason) for policy in news]
    return Comparison(
        sorted(differences.values(), key=lambda difference: len(difference.example)),
        unknown,
        _changes(old.at_registration, new.at_registration),
        _changes(_in_mode(old, "shadow"), _in_mode(new, "shadow")),
        list(count_changes(old.at_steps, new.at_steps)),
    )


def _in_mode(loaded: LoadedPolicies, mode: str) -> list[Policy]:
    return [policy for policy in loaded.at_steps if policy.mode == mode]


def _changes(old: list[Policy], new: list[Policy]) -> list[tuple[str, str]]:
    removed = {policy.name: "removed" for policy in _only_in(old, new)}
    added = {p.name: "changed" if p.name in removed else "added" for p in _only_in(new, old)}
    return sorted({**removed, **added}.items())


def _only_in(these: list[Policy], others: list[Policy]) -> list[Policy]:
    kept = set(map(_equivalence_key, others))
    return [policy for policy in these if _equivalence_key(policy) not in kept]


def _equivalence_key(policy: Policy) -> Hashable:
    """Equal for policies that always do the same."""
    approvers = frozenset(policy.entry.approvers or ())
    return policy.condition_digest, policy.then, policy.mode, approvers
