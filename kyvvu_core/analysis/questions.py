"""Is there a path whose last step violates these policies, and none of those?

The search begins with the policies that are asked about, and leaves out the rest, which loses no
path. If it finds none, there is none. If it finds one, the real engine runs it under every
policy. Either that confirms it, or it shows which policy was in the way, and that one joins the
search.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Literal

from pydantic import ValidationError

from kyvvu_core.analysis.letters import Deadline, Letter, Unsettled
from kyvvu_core.analysis.search import Found, Graph, Node, Roles
from kyvvu_core.analysis.witness import Witness, Writer, program_of
from kyvvu_core.behavior import Pair, RiskClassification, repaired_text
from kyvvu_core.engine import Program
from kyvvu_core.errors import TaskStateError
from kyvvu_core.manifest import Policy
from kyvvu_core.rules.agent import ClassifiedAs
from kyvvu_core.rules.conditions import Stateful, ValueTest
from kyvvu_core.rules.paths import InsideRoot
from kyvvu_core.step import Context, Step
from kyvvu_core.trial.loaded import Loaded
from kyvvu_core.trial.run import Trial
from kyvvu_core.trial.steps_file import StepsFile

SECONDS = 10.0
SCOPE = "Proofs speak of paths taken one step at a time, with no approvals."
_ENVIRONMENTS = ("production", "development", "staging", "qa")


def blocks(policy: Policy) -> bool:
    return policy.entry.severity == "critical"


@dataclass(frozen=True)
class Question:
    roles: Roles
    tracked: Sequence[Policy]
    """Those to begin with. Only agents to which the first applies are searched."""
    last_kind: str | None = None
    dead_end: bool = False
    """Whether the task must be unable to end before the last step."""


@dataclass(frozen=True)
class Answer:
    result: Literal["found", "never", "unknown"]
    witness: Witness | None = None
    reason: str = ""
    """For `unknown`: how far the search went."""
    was_refuted: bool = False
    """Whether it is unknown because the engine ran the path differently."""


class Analyst:
    """Answers questions on the policies of `sides`, each of which the engine runs by itself."""

    def __init__(self, *sides: Loaded) -> None:
        self.sides = sides
        policies = [policy for side in sides for policy in side.at()]
        self.alone: dict[Policy, Program] = {policy: program_of(policy) for policy in policies}
        self._writer = Writer(policies, [a for each in self.alone.values() for a in each.atoms])

    def judges(self, policy: Policy, pair: Pair) -> bool:
        """False if the policy passes every such step, whatever else is true."""
        return bool(self.alone[policy].plans[pair].policies)

    def ask(self, question: Question, seconds: float) -> Answer:
        deadline, tracked = Deadline(seconds), list(question.tracked)
        try:
            while isinstance(outcome := self._round(question, tracked, deadline), list):
                tracked += outcome
        except Unsettled as stop:
            return Answer("unknown", reason=str(stop))
        return outcome

    def graphs(
        self, roles: Roles, tracked: Sequence[Policy], wide: bool, deadline: Deadline
    ) -> Iterator[Graph]:
        for context in self._agents(tracked, wide):
            start = _implied_start(context.risk_classification, context.environment)
            yield Graph(tracked, roles, context, start, wide, deadline)

    def _round(
        self, question: Question, tracked: list[Policy], deadline: Deadline
    ) -> Answer | list[Policy]:
        """The answer, or the policies that must join the search."""
        roles = question.roles
        wide = list(self.graphs(roles, tracked, True, deadline))
        if any(graph.start_matters for graph in wide):
            # A blocked start is not recorded at all, which no letter stands for.
            stoppers = [p for p in roles.blockers if self.judges(p, ("task.start", None))]
            if missing := [policy for policy in stoppers if policy not in tracked]:
                return missing
        if question.dead_end and all(graph.can_always_end() for graph in wide):
            return Answer("never")
        found = _shortest(question, wide, wide)
        if not found:
            return Answer("never")
        least = found.least
        if not found.graph.alphabet.variables.are_exact:
            found = _shortest(question, list(self.graphs(roles, tracked, False, deadline)), wide)
        if not found:
            raise Unsettled(
                f"a path of {least:,} or more steps may exist, but no example values were found"
            )
        return self._confirm(question, tracked, found, least)

    def _confirm(
        self, question: Question, tracked: list[Policy], found: Found, least: int
    ) -> Answer | list[Policy]:
        roles = question.roles
        reason = f"the engine did not confirm a path of length {len(found.path):,}"
        unconfirmed = Answer("unknown", reason=reason, was_refuted=True)
        written = self._writer.steps_file(found.graph.context, found.path)
        try:
            path = StepsFile.model_validate(written)
            runs = [Trial(side, path).decisions() for side in self.sides]
        except (ValidationError, TaskStateError):
            return unconfirmed
        *earlier, last = (
            frozenset[Policy]().union(*(each.violated for each in step))
            for step in zip(*runs, strict=True)
        )
        before = frozenset[Policy]().union(*earlier)
        went_as_planned = all(
            taken.is_blocked != violated.isdisjoint(roles.blockers)
            for taken, violated in zip(found.path, earlier, strict=False)
        )
        fired = not roles.firing or not last.isdisjoint(roles.firing)
        in_the_way = [p for p in roles.quiet if p in last] + [
            p for p in roles.avoided if p in before
        ]
        if fired and not in_the_way and (went_as_planned or not question.dead_end):
            return Answer("found", Witness(written, runs, len(found.path) == least))
        for suspects in (in_the_way, [p for p in roles.blockers if p in before]):
            if new := [policy for policy in dict.fromkeys(suspects) if policy not in tracked]:
                return self._likeliest(new, tracked)
        return unconfirmed

    def _likeliest(self, suspects: list[Policy], tracked: list[Policy]) -> list[Policy]:
        """Each new machine multiplies the states, so only one policy may bring any."""
        known = {key for policy in tracked for key in self.alone[policy].index}

        def new_machines(policy: Policy) -> int:
            atoms = self.alone[policy].atoms
            return sum(isinstance(atom, Stateful) and atom.key not in known for atom in atoms)

        free = [policy for policy in suspects if not new_machines(policy)]
        return free or [min(suspects, key=lambda p: len(self.alone[p].index.keys() - known))]

    def _agents(self, tracked: Sequence[Policy], wide: bool) -> Iterator[Context]:
        """One agent and environment for each way that these policies can see them."""
        atoms = [atom for policy in tracked for atom in self.alone[policy].atoms]
        classes = [atom.classes for atom in atoms if isinstance(atom, ClassifiedAs)]
        paths = {atom.path[:2] for atom in atoms if isinstance(atom, ValueTest)}
        reads_start = ("properties", "agent") in paths
        named = dict.fromkeys(policy.entry.agent_id for policy in tracked if policy.entry.agent_id)
        other = "local-agent"
        while other in named:
            other += "-2"
        ids = [other, *(each for each in named if repaired_text("agent_id", each) == each)]
        has_root = not wide and any(isinstance(atom, InsideRoot) for atom in atoms)
        seen = set()
        for environment, agent_id, risk in product(_ENVIRONMENTS, ids, RiskClassification):
            context = Context(agent_id, environment, risk.value, project_root="/project")
            applying = tuple(policy.applies_to(context) for policy in tracked)
            view = (
                applying,
                *(risk in each for each in classes),
                reads_start and (risk, environment),
            )
            if applying[0] and view not in seen:
                seen.add(view)
                yield context
                if has_root:
                    yield replace(context, project_root="/")


def _shortest(question: Question, graphs: list[Graph], wide: list[Graph]) -> Found | None:
    def accepts(graph: Graph, node: Node, letter: Letter) -> bool:
        if question.last_kind not in (None, letter.step.kind):
            return False
        if not question.dead_end:
            return True
        same_agent = replace(graph.context, project_root="/project")
        whole = next(each for each in wide if each.context == same_agent)
        return not whole.can_end(node[: whole.machine_slots])

    results: list[Found] = []
    stopped = None
    for graph in graphs:
        shortest = min((len(each.path) for each in results), default=math.inf)
        try:
            results += filter(None, [graph.find(partial(accepts, graph), shortest)])
        except Unsettled as stop:
            stopped = stopped or stop
    if not results:
        if stopped:
            raise stopped
        return None
    least = 1 if stopped else min(each.least for each in results)
    return min(results, key=lambda each: len(each.path))._replace(least=least)


@cache
def _implied_start(risk_classification: str, environment: str) -> Step:
    path = {
        "agent": {"risk_classification": risk_classification},
        "steps": [{"step_name": "end", "kind": "task.end"}],
    }
    return Trial(Loaded([]), StepsFile.model_validate(path), environment).implied_start()
