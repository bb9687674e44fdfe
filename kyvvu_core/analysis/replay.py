"""Recorded tasks, judged again. Each step is judged on the history that was recorded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kyvvu_core.analysis.diff import meaning
from kyvvu_core.analysis.hindsight import (
    Judged,
    KnownAgent,
    PastPlan,
    PastProgram,
    PastState,
    Reach,
)
from kyvvu_core.analysis.questions import blocks
from kyvvu_core.behavior import Environment, RiskClassification
from kyvvu_core.journal.store import Events
from kyvvu_core.manifest import Policy, policies_digest
from kyvvu_core.step import Context, Step
from kyvvu_core.trial.loaded import Loaded
from kyvvu_core.values import JsonObject, lookup

EXAMPLES = 3


class Example(NamedTuple):
    task_id: str
    agent_id: str
    seq: int | None
    step_name: str


@dataclass
class Group:
    """The steps whose action one policy changes in one way."""

    policy: str
    old: str
    new: str
    """An action, or `unknown`."""
    steps: int = 0
    tasks: int = 0
    examples: list[Example] = field(default_factory=list)


class Replay:
    """`old` are manifests that may have been in force, which the records' digests confirm.

    A policy that is the same in `new` keeps its recorded answer, where it could not be asked again.
    """

    def __init__(self, new: Loaded, old: Iterable[Loaded] = ()) -> None:
        self.policies = new.policies
        self.tasks = self.steps = self.flipped = self.unknown = 0
        self.groups: dict[tuple[str, str, str], Group] = {}
        self.policy_sets: set[str] = set()
        """The digests of those under which the steps were recorded."""
        self._named = {policy.entry.agent_id for policy in self.policies}
        self._programs: dict[KnownAgent, PastProgram] = {}
        self._kept = {policies_digest(each.policies): _kept(each, new) for each in (*old, new)}

    @property
    def result(self) -> str:
        return "different" if self.flipped else "unknown" if self.unknown else "same"

    def add_task(self, agent_id: str, task_id: str, events: Events) -> None:
        self.tasks += 1
        counted: set[tuple[str, str, str]] = set()
        state = None
        for event, step in events:
            if state is None:
                program = self._program(agent_id, step)
                state = PastState(program)
            plan = program.plan(step.pair)
            if event.admits or not event.completes:
                if step.meta and (known := step.meta.get("kyvvu.context")) is not None:
                    tools = frozenset(known.get("declared_tools", ()))
                    state.reach = Reach(tools, known.get("project_root"))
                facts = plan.read(step, None)
                assert step.decision
                # An approval's note, or a step that could not be judged at all, has no policy set.
                if step.decision["policy_set"]:
                    self.steps += 1
                    self.policy_sets.add(step.decision["policy_set"])
                    judged = _judge(state, plan, step, facts)
                    if judged.surely or judged.perhaps or "action" in step.decision:
                        for key in set(self._changes(judged, step.decision, step.approved)):
                            example = Example(task_id, agent_id, step.seq or None, step.step_name)
                            self._count(key, example, is_new_task=key not in counted)
                            counted.add(key)
                if event.admits:
                    state.admit_past(plan, step, facts)
            if event.completes:
                state.complete_past(plan, step)

    def _program(self, agent_id: str, first: Step) -> PastProgram:
        risk, environment = (
            lookup(first.properties, ("agent", key)) if first.kind == "task.start" else None
            for key in ("risk_classification", "environment")
        )
        has_scope = risk in list(RiskClassification) and environment in list(Environment)
        context = Context(
            agent_id=agent_id if agent_id in self._named else "",
            # Every policy applies to an unclassified agent in qa.
            environment=str(environment) if has_scope else "qa",
            risk_classification=str(risk) if has_scope else "unclassified",
        )
        agent = KnownAgent(context, has_scope)
        if agent not in self._programs:
            self._programs[agent] = PastProgram(self.policies, agent)
        return self._programs[agent]

    def _changes(
        self, judged: Judged, decision: JsonObject, approved: bool
    ) -> list[tuple[str, str, str]]:
        """For each policy that explains a change: its name, the old action and the new one."""
        old, recorded = decision.get("action", "allow"), decision.get("violated", ())
        surely, perhaps = judged
        if (perhaps or recorded) and (kept := self._kept.get(decision["policy_set"])):
            names = [each["name"] for each in recorded]
            # The live run saw more, such as links on disk. Only an approval may no longer apply.
            same = perhaps if approved else kept
            surely |= {policy for policy in same if kept.get(policy) in names}
            perhaps = perhaps.difference(kept)
        new = _action(surely)
        if perhaps and new != "block" and (new == "allow" or _action(perhaps) == "block"):
            self.unknown += 1
            return [(p.name, old, "unknown") for p in perhaps if new == "allow" or blocks(p)]
        if new == old:
            return []
        self.flipped += 1
        if old == "allow" or new == "block":
            return [(p.name, old, new) for p in surely if new == "warn" or blocks(p)]
        lifted = (each for each in recorded if old == "warn" or each["severity"] == "critical")
        return [(each["name"], old, new) for each in lifted]

    def _count(self, key: tuple[str, str, str], example: Example, is_new_task: bool) -> None:
        group = self.groups.get(key) or self.groups.setdefault(key, Group(*key))
        group.steps += 1
        group.tasks += is_new_task
        if is_new_task and len(group.examples) < EXAMPLES:
            group.examples.append(example)


def _judge(state: PastState, plan: PastPlan, step: Step, facts: int) -> Judged:
    plain = state.judge_past(plan, step, facts)
    if not step.approved or _action(plain.surely | plain.perhaps) != "block":
        return plain
    approved = state.judge_past(plan, step, facts, approved=True)
    if _action(plain.surely) == "block":
        return approved
    # Whether the approval would have been needed is not known.
    warnings = {policy for policy in plain.surely | plain.perhaps if not blocks(policy)}
    surely = plain.surely & approved.surely
    return Judged(surely, (approved.surely | approved.perhaps | warnings) - surely)


def _action(violated: frozenset[Policy]) -> str:
    return "block" if any(map(blocks, violated)) else "warn" if violated else "allow"


def _kept(old: Loaded, new: Loaded) -> dict[Policy, str]:
    """The name that each unchanged policy had. A record does not say which manifest it is from."""
    uses = Counter(policy.name for policy in old.at())
    names = {meaning(policy): policy.name for policy in old.at() if uses[policy.name] == 1}
    return {policy: names[key] for policy in new.at() if (key := meaning(policy)) in names}
