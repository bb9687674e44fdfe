"""An example for a limit that other policies keep any one task from reaching."""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal

from kyvvu_core.analysis.confirmed_path import ConfirmedPath, steps_file
from kyvvu_core.analysis.graph import Found, PathStep, Question, claimed
from kyvvu_core.analysis.search import PathSearch
from kyvvu_core.analysis.search_bounds import MAX_STEPS, Deadline, SearchStopped
from kyvvu_core.engine import State
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.trial.run import JudgedStep, Trial
from kyvvu_core.trial.steps_file import StepsFile
from kyvvu_core.vocabulary.errors import KyvvuConfigError
from kyvvu_core.vocabulary.values import JsonObject

_NEXT_TASK = [{"step_name": kind, "kind": kind} for kind in ("task.end", "task.start")]


def path_across_tasks(
    search: PathSearch, policy: Policy, deadline: Deadline, passed: Policy | None = None
) -> ConfirmedPath | None:
    """One call that is let through, made in one task after another until it violates the limit.

    The last step does not violate `passed`.
    """
    if policy.limit is None or policy.limit.terms.scope == "task":
        return None

    def run(path: JsonObject) -> list[JudgedStep]:
        deadline.check()
        return Trial(search.sides[0], StepsFile.model_validate(path)).run()

    with suppress(SearchStopped, KyvvuConfigError, ValueError):
        for amount, once in sorted(_calls(search, policy, deadline), key=lambda each: -each[0]):
            earlier = int(policy.limit.terms.max // amount)
            if 3 * earlier >= MAX_STEPS or run(once)[0].result.blocking:
                continue
            path = {**once, "steps": [*once["steps"], *_NEXT_TASK] * earlier + once["steps"]}
            path["agent"]["allowed_tools"] += [step["step_name"] for step in _NEXT_TASK]
            judged = run(path)
            if policy in judged[-1].violated and passed not in judged[-1].violated:
                return ConfirmedPath(path, [judged], is_shortest=False)
    return None


def _calls(
    search: PathSearch, policy: Policy, deadline: Deadline
) -> Iterator[tuple[Decimal, JsonObject]]:
    """Paths of one step that claims from the limit, each with its amount."""
    assert policy.limit is not None
    for abstract in search.graphs(Question([policy], [policy]), deadline):
        graph = next(abstract.concrete())
        for letter in (each for each in graph.alphabet.letters if each.checks):
            total = claimed(policy.limit, None, State(graph.alphabet.program), letter)
            if total and total[1]:
                found = Found(graph, [PathStep(letter, letter.ran[0], False)], 1)
                yield total[1], steps_file(found, search.atom_types)
