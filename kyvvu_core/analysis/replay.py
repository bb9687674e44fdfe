"""Recorded tasks, judged again. Each step is judged on the history that was recorded."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial

from kyvvu_core.analysis.policies import action_of, equivalence_key, is_looser
from kyvvu_core.analysis.replay_state import ReplayProgram, ReplayState, Violated
from kyvvu_core.journal.store import Events
from kyvvu_core.policies.effects import effect_of
from kyvvu_core.policies.manifest import Policy, policies_digest
from kyvvu_core.trial.loaded_policies import LoadedPolicies
from kyvvu_core.vocabulary.behavior import Environment, RiskClassification
from kyvvu_core.vocabulary.step import Context, Step
from kyvvu_core.vocabulary.values import JsonObject, lookup

_EXAMPLES = 3
Change = tuple[str, str, str]
"""A policy's name, the recorded action, and the new action or `unknown`."""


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
    steps: int = 0
    tasks: int = 0
    examples: list[Example] = field(default_factory=list)


class Replay:
    """Counts the steps whose action would change under the `new` policies.

    `old` may have been in force. Where a record's digest says that they were, a policy that is the
    same in `new` keeps its recorded answer.
    """

    def __init__(self, new: LoadedPolicies, old: Iterable[LoadedPolicies] = ()) -> None:
        self.tasks = self.steps = self.flipped = self.unknown = 0
        self.groups: dict[Change, Group] = {}
        self.policy_sets: set[str] = set()
        """The digests of those under which the steps were recorded."""
        self._named_agents = {policy.entry.agent_id for policy in new.policies}
        self._compiled = cache(partial(ReplayProgram, new.policies))
        self._unchanged = {
            policies_digest(each.policies): _Unchanged(each, new) for each in (*old, new)
        }

    @property
    def result(self) -> str:
        return "different" if self.flipped else "unknown" if self.unknown else "same"

    def add_task(self, agent_id: str, task_id: str, events: Events) -> None:
        self.tasks += 1
        counted: set[Change] = set()
        for step, violated, entry in self._judge_each(agent_id, events):
            self.steps += 1
            self.policy_sets.add(entry["policy_set"])
            if violated.surely or violated.perhaps or "action" in entry:
                for change in self._changes(violated, entry, step.approved):
                    example = Example(task_id, agent_id, step.seq or None, step.step_name)
                    self._count(change, example, is_new_task=change not in counted)
                    counted.add(change)

    def _judge_each(
        self, agent_id: str, events: Events
    ) -> Iterator[tuple[Step, Violated, JsonObject]]:
        """Each step that policies judged, what it violates now, and its entry in the journal."""
        state = None
        for event, handle in events:
            step, entry = handle.step, handle.entry
            state = state or ReplayState(self._program(agent_id, step))
            plan, context = state.program.plans[step.pair], state.program.context
            if entry and (event.admits or not event.completes):
                if step.meta and (known := step.meta.get("kyvvu.context")) is not None:
                    tools, root = known.get("declared_tools", ()), known.get("project_root")
                    state.context = replace(
                        context,
                        tools=frozenset(tools),
                        project_root=root,
                        own_files=tuple(known.get("own_files", ())),
                        tools_run_elsewhere=known.get("tools_run_elsewhere", False),
                    )
                    state.knows_tools = True
                facts = plan.read(step, state.context)
                # An approval's note, or a step that could not be judged at all, has no policy set.
                if entry["policy_set"]:
                    yield step, state.judge_again(plan, step, facts, entry), entry
                if event.admits:
                    state.follow(plan, step, facts, admitting=True)
            if event.completes:
                state.follow(plan, step, state.outcome_facts(plan, step), admitting=False)

    def _program(self, agent_id: str, first: Step) -> ReplayProgram:
        risk, environment = (
            lookup(first.properties, ("agent", key)) if first.kind == "task.start" else None
            for key in ("risk_classification", "environment")
        )
        # Agents that no policy names share one program.
        agent_id = agent_id if agent_id in self._named_agents else ""
        if risk in list(RiskClassification) and environment in list(Environment):
            return self._compiled(Context(agent_id, str(environment), str(risk)), True)
        # Every policy applies to an unclassified agent in qa.
        return self._compiled(Context(agent_id, "qa"), False)

    def _changes(self, violated: Violated, entry: JsonObject, approved: bool) -> set[Change]:
        """How the step's action changes, once for each policy that explains it."""
        old, recorded = entry.get("action", "allow"), entry.get("violated", ())
        surely, perhaps = violated
        if (perhaps or recorded) and (same := self._unchanged.get(entry["policy_set"])):
            again = {policy for each in recorded for policy in same.by_name.get(each["name"], ())}
            # The live run saw more, such as links on disk. Only an approval may no longer apply.
            surely |= again & perhaps if approved else again
            perhaps -= same.policies
        new = action_of(*surely)
        if may_tighten := [each for each in perhaps if is_looser(new, action_of(each))]:
            self.unknown += 1
            return {(each.name, old, "unknown") for each in may_tighten}
        if new == old:
            return set()
        self.flipped += 1
        if is_looser(new, old):
            lifted = (each for each in recorded if effect_of(each["severity"]).action == old)
            return {(each["name"], old, new) for each in lifted}
        return {(each.name, old, new) for each in surely if action_of(each) == new}

    def _count(self, change: Change, example: Example, is_new_task: bool) -> None:
        group = self.groups.setdefault(change, Group(*change))
        group.steps += 1
        group.tasks += is_new_task
        if is_new_task and len(group.examples) < _EXAMPLES:
            group.examples.append(example)


class _Unchanged:
    """The policies of `new` that `old` had too, and by the names that they had there."""

    def __init__(self, old: LoadedPolicies, new: LoadedPolicies) -> None:
        # A record does not say which manifest a name is from, so only a unique name tells.
        uses = Counter(policy.name for policy in old.at_steps)
        names = {
            equivalence_key(policy): policy.name
            for policy in old.at_steps
            if uses[policy.name] == 1
        }
        self.by_name: dict[str, list[Policy]] = {}
        for policy in new.at_steps:
            if name := names.get(equivalence_key(policy)):
                self.by_name.setdefault(name, []).append(policy)
        self.policies = frozenset[Policy]().union(*self.by_name.values())
