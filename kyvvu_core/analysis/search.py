"""Answers to questions on paths, each either proved or confirmed on the real engine.

The search begins with the policies that are asked about, and leaves out the rest, which loses no
path. If it finds none, there is none. If it finds one, the real engine runs it under every
policy. Either that confirms it, or it shows which policy was in the way, and that one joins the
search.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple

from pydantic import ValidationError

from kyvvu_core.analysis.confirmed_path import ConfirmedPath, steps_file
from kyvvu_core.analysis.graph import Found, Graph, Question
from kyvvu_core.analysis.search_bounds import Deadline, SearchStopped
from kyvvu_core.engine import Program
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.rules.agent import ClassifiedAs
from kyvvu_core.rules.conditions import Stateful, ValueTest
from kyvvu_core.trial.loaded_policies import LoadedPolicies
from kyvvu_core.trial.run import Trial
from kyvvu_core.trial.steps_file import StepsFile
from kyvvu_core.vocabulary.behavior import Pair, RiskClassification, repaired_text
from kyvvu_core.vocabulary.errors import KyvvuConfigError
from kyvvu_core.vocabulary.step import Context

_ENVIRONMENTS = ("production", "development", "staging", "qa")


class Answer(NamedTuple):
    result: Literal["found", "never", "unknown"]
    example: ConfirmedPath | None = None
    reason: str | None = None
    """For `unknown`: how far the search went."""
    was_refuted: bool = False
    """Whether it is unknown because the engine ran the path differently."""


class PathSearch:
    """Answers questions on the policies of `sides`, each of which the engine runs by itself."""

    def __init__(self, *sides: LoadedPolicies) -> None:
        self.sides = sides
        self.compiled = {
            policy: Program([policy], Context(policy.entry.agent_id or "", "qa"))
            for side in sides
            for policy in side.at_steps
        }
        """Each policy, compiled for an agent that it applies to."""
        self.atom_types = {type(atom) for each in self.compiled.values() for atom in each.atoms}

    def judges(self, policy: Policy, pair: Pair) -> bool:
        """False if the policy passes every such step, whatever else is true."""
        return bool(self.compiled[policy].plans[pair].policies)

    def ask(self, question: Question, seconds: float) -> Answer:
        deadline = Deadline(seconds)
        try:
            while isinstance(answer := self._round(question, deadline), list):
                question = question._replace(tracked=[*question.tracked, *answer])
        except SearchStopped as stop:
            return Answer("unknown", reason=str(stop))
        return answer

    def graphs(self, question: Question, deadline: Deadline) -> Iterator[Graph]:
        """An abstract graph for each way that the tracked policies can see an agent."""
        tracked = question.tracked
        atoms = [atom for policy in tracked for atom in self.compiled[policy].atoms]
        classes = [atom.classes for atom in atoms if isinstance(atom, ClassifiedAs)]
        paths = {atom.path[:2] for atom in atoms if isinstance(atom, ValueTest)}
        named = dict.fromkeys(policy.entry.agent_id for policy in tracked if policy.entry.agent_id)
        other = "local-agent"
        while other in named:
            other += "-2"
        ids = [other, *(each for each in named if repaired_text("agent_id", each) == each)]
        seen = set()
        for environment, agent_id, risk in product(_ENVIRONMENTS, ids, RiskClassification):
            context = Context(agent_id, environment, risk.value, project_root="/project")
            applying = tuple(policy.applies_to(context) for policy in tracked)
            at_start = ("properties", "agent") in paths and (risk, environment)
            view = (applying, at_start, *(risk in each for each in classes))
            if applying[0] and view not in seen:
                seen.add(view)
                yield Graph(question, context, deadline)

    def _round(self, question: Question, deadline: Deadline) -> Answer | list[Policy]:
        """The answer, or the policies that must join the search."""
        abstract = list(self.graphs(question, deadline))
        if any(graph.start_matters for graph in abstract):
            # A blocked start is not recorded at all, which no letter stands for.
            others = (policy for policy in question.blockers if policy not in question.tracked)
            if missing := [each for each in others if self.judges(each, ("task.start", None))]:
                return missing
        if question.dead_end and all(graph.can_always_end() for graph in abstract):
            return Answer("never")
        if not (found := _shortest(abstract)):
            return Answer("never")
        lower_bound = found.lower_bound
        if not found.graph.alphabet.variables.are_exact:
            found = _shortest([each for graph in abstract for each in graph.concrete()])
        if not found:
            path = f"a path of {lower_bound:,} or more steps"
            raise SearchStopped(f"{path} may exist, but no example values were found")
        return self._confirm(question, found, lower_bound)

    def _confirm(self, question: Question, found: Found, lower_bound: int) -> Answer | list[Policy]:
        """Runs the path on the real engine, which confirms it or shows what was in the way."""
        reason = f"the engine did not confirm a path of length {len(found.path):,}"
        refuted = Answer("unknown", reason=reason, was_refuted=True)
        written = steps_file(found, self.atom_types)
        try:
            path = StepsFile.model_validate(written)
            runs = [Trial(side, path).run() for side in self.sides]
        except (ValidationError, KyvvuConfigError):
            return refuted
        *earlier, last = (
            {policy for each in step for policy in each.violated}
            for step in zip(*runs, strict=True)
        )
        before = set[Policy]().union(*earlier)
        went_as_planned = all(
            taken.is_blocked != violated.isdisjoint(question.blockers)
            for taken, violated in zip(found.path, earlier, strict=False)
        )
        fired = not question.violated or not last.isdisjoint(question.violated)
        in_the_way = [policy for policy in question.passed if policy in last]
        in_the_way += [policy for policy in question.avoided if policy in before]
        if fired and not in_the_way and (went_as_planned or not question.dead_end):
            return Answer("found", ConfirmedPath(written, runs, len(found.path) == lower_bound))
        for suspects in (in_the_way, [policy for policy in question.blockers if policy in before]):
            if new := [each for each in dict.fromkeys(suspects) if each not in question.tracked]:
                return self._cheapest(new, question)
        return refuted

    def _cheapest(self, suspects: list[Policy], question: Question) -> list[Policy]:
        """Each new machine multiplies the states, so only one policy may bring any."""
        known = {key for policy in question.tracked for key in self.compiled[policy].index}
        new = {p: [a for a in self.compiled[p].atoms if a.key not in known] for p in suspects}
        free = [p for p in suspects if not any(isinstance(atom, Stateful) for atom in new[p])]
        return free or [min(suspects, key=lambda policy: len(new[policy]))]


def _shortest(graphs: list[Graph]) -> Found | None:
    results: list[Found] = []
    stopped = None
    for graph in graphs:
        try:
            if found := graph.find(min((len(each.path) for each in results), default=math.inf)):
                results.append(found)
        except SearchStopped as stop:
            stopped = stopped or stop
    if results:
        lower_bound = 1 if stopped else min(each.lower_bound for each in results)
        return min(results, key=lambda each: len(each.path))._replace(lower_bound=lower_bound)
    if stopped:
        raise stopped
    return None
