"""Recorded tasks, judged again. Each step is judged on the history that was recorded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial

from kyvvu_core.analysis.hindsight import Judged, PastProgram, PastState
from kyvvu_core.analysis.policies import meaning
from kyvvu_core.journal.store import Events
from kyvvu_core.policies.effects import effect_of
from kyvvu_core.policies.manifest import Policy, policies_digest
from kyvvu_core.trial.loaded import Loaded
from kyvvu_core.vocabulary.behavior import Environment, RiskClassification
from kyvvu_core.vocabulary.step import Context, Step
from kyvvu_core.vocabulary.values import JsonObject, lookup

_EXAMPLES = 3


@dataclass
class Example:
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
        self.tasks = self.steps = self.flipped = self.unknown = 0
        self.groups: dict[tuple[str, str, str], Group] = {}
        self.policy_sets: set[str] = set()
        """The digests of those under which the steps were recorded."""
        self._named = {policy.entry.agent_id for policy in new.policies}
        self._compiled = cache(partial(PastProgram, new.policies))
        self._kept = {policies_digest(each.policies): _Kept(each, new) for each in (*old, new)}

    @property
    def result(self) -> str:
        return "different" if self.flipped else "unknown" if self.unknown else "same"

    def add_task(self, agent_id: str, task_id: str, events: Events) -> None:
        self.tasks += 1
        counted: set[tuple[str, str, str]] = set()
        state = None
        for event, handle in events:
            step = handle.step
            state = state or PastState(self._program(agent_id, step))
            plan, decision = state.program.plans[step.pair], handle.entry
            if decision and (event.admits or not event.completes):
                if step.meta and (known := step.meta.get("kyvvu.context")) is not None:
                    tools = frozenset(known.get("declared_tools", ()))
                    state.context = state.recorded = _with(
                        state.program.context, tools, known.get("project_root")
                    )
                facts = plan.read(step, state.context)
                # An approval's note, or a step that could not be judged at all, has no policy set.
                if decision["policy_set"]:
                    self.steps += 1
                    self.policy_sets.add(decision["policy_set"])
                    judged = state.judge_past(plan, handle, facts)
                    if judged.surely or judged.perhaps or "action" in decision:
                        for key in set(self._changes(judged, decision, step.approved)):
                            example = Example(task_id, agent_id, step.seq or None, step.step_name)
                            self._count(key, example, is_new_task=key not in counted)
                            counted.add(key)
                if event.admits:
                    state.follow(plan, step, facts, admitting=True)
            if event.completes:
                state.follow(plan, step, state.outcome_facts(plan, step), admitting=False)

    def _program(self, agent_id: str, first: Step) -> PastProgram:
        risk, environment = (
            lookup(first.properties, ("agent", key)) if first.kind == "task.start" else None
            for key in ("risk_classification", "environment")
        )
        agent_id = agent_id if agent_id in self._named else ""
        if risk in list(RiskClassification) and environment in list(Environment):
            return self._compiled(Context(agent_id, str(environment), str(risk)), True)
        # Every policy applies to an unclassified agent in qa.
        return self._compiled(Context(agent_id, "qa"), False)

    def _changes(
        self, judged: Judged, decision: JsonObject, approved: bool
    ) -> list[tuple[str, str, str]]:
        """For each policy that explains a change: its name, the old action and the new one."""
        old, recorded = decision.get("action", "allow"), decision.get("violated", ())
        surely, perhaps = judged
        if (perhaps or recorded) and (kept := self._kept.get(decision["policy_set"])):
            again = {policy for each in recorded for policy in kept.by_name.get(each["name"], ())}
            # The live run saw more, such as links on disk. Only an approval may no longer apply.
            surely |= again & perhaps if approved else again
            perhaps -= kept.policies
        new = _action(surely)
        if perhaps and new != "block" and (new == "allow" or _action(perhaps) == "block"):
            self.unknown += 1
            return [(p.name, old, "unknown") for p in perhaps if new == "allow" or p.blocks]
        if new == old:
            return []
        self.flipped += 1
        if old == "allow" or new == "block":
            return [(p.name, old, new) for p in surely if new == "warn" or p.blocks]
        lifted = (each for each in recorded if old == "warn" or effect_of(each["severity"]).blocks)
        return [(each["name"], old, new) for each in lifted]

    def _count(self, key: tuple[str, str, str], example: Example, is_new_task: bool) -> None:
        group = self.groups.get(key) or self.groups.setdefault(key, Group(*key))
        group.steps += 1
        group.tasks += is_new_task
        if is_new_task and len(group.examples) < _EXAMPLES:
            group.examples.append(example)


@lru_cache(maxsize=256)
def _with(context: Context, tools: frozenset[str], project_root: str | None) -> Context:
    """One object for many tasks, since a plan keeps its answers for as long as that stays."""
    return replace(context, tools=tools, project_root=project_root)


def _action(violated: frozenset[Policy]) -> str:
    return "block" if any(policy.blocks for policy in violated) else "warn" if violated else "allow"


class _Kept:
    """The policies of `new` that `old` had too, and by the names that they had there."""

    def __init__(self, old: Loaded, new: Loaded) -> None:
        # A record does not say which manifest a name is from, so only a unique name tells.
        uses = Counter(policy.name for policy in old.at())
        names = {meaning(policy): policy.name for policy in old.at() if uses[policy.name] == 1}
        self.by_name: dict[str, list[Policy]] = {}
        for policy in new.at():
            if name := names.get(meaning(policy)):
                self.by_name.setdefault(name, []).append(policy)
        self.policies = frozenset[Policy]().union(*self.by_name.values())
