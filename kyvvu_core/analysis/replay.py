"""Recorded tasks, judged again. Each step is judged on the history that was recorded.

A limit spans tasks, so a step that claims from one waits in a temporary file until all tasks are
read. Then those steps are judged in the order of their time.
"""

import math
import pickle
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from typing import NamedTuple

from kyvvu_core.analysis.in_force import PoliciesInForce
from kyvvu_core.analysis.replay_limits import ReplayedClaim, ReplayLedger, add_outcome, claims_of
from kyvvu_core.analysis.replay_state import ReplayProgram, ReplayState, Violated
from kyvvu_core.analysis.strictness import MILDEST_FIRST, blocking, is_looser
from kyvvu_core.journal.entry import then_on_record
from kyvvu_core.journal.policy_sets import RecordedPolicy
from kyvvu_core.journal.reading import TaskFilter
from kyvvu_core.journal.store import Events
from kyvvu_core.policies.effects import Then, strictest
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.trial.loaded_policies import LoadedPolicies
from kyvvu_core.vocabulary.behavior import Environment, RiskClassification
from kyvvu_core.vocabulary.claims import ZERO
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


class _Recorded(NamedTuple):
    """A violation on a step's record."""

    name: str
    then: Then
    is_enforced: bool
    has_failed: bool

    @classmethod
    def of(cls, violation: JsonObject) -> "_Recorded":
        has_failed = str(violation["violation_details"]).startswith("could not be checked")
        return cls(
            violation["name"], then_on_record(violation), "mode" not in violation, has_failed
        )


class _Judged(NamedTuple):
    """A step as it was judged, and as it is now. Many steps share one."""

    violated: Violated
    recorded: tuple[tuple[str, Then], ...]
    """The enforcing policies that it violated then, with what each did."""
    approved: bool
    asked_by: frozenset[Policy]
    """The new policies that, as they were then, had a person asked."""

    @property
    def old(self) -> str:
        if self.approved and self.asked_by & self.violated.surely:
            return "ask"
        return strictest(then for _, then in self.recorded) or "allow"

    def action_of(self, policy: Policy) -> str:
        if policy.mode == "shadow":
            return "allow"
        return policy.then_if(policy in self.violated.failed)


class _Waiting(NamedTuple):
    """A step that claims from a limit."""

    example: Example
    is_wanted: bool
    judged: int
    """The number of its `_Judged`."""
    claims: list[ReplayedClaim]


class Replay:
    """Counts the steps whose action would change under the `new` policies.

    A policy that was `in_force` with the same condition keeps its recorded answer, whatever its
    name, effect or mode is now. Call `finish` after the last task.
    """

    def __init__(self, new: LoadedPolicies, in_force: PoliciesInForce) -> None:
        self.tasks = self.steps = self.flipped = self.unknown = 0
        self.groups: dict[Change, Group] = {}
        self.policy_sets: set[str] = set()
        """The digests of those under which the steps were recorded."""
        self._new, self._in_force = new, in_force
        self._limits = {p.limit.terms: p for p in new.at_steps if p.limit is not None}
        self._named_agents = {policy.entry.agent_id for policy in new.policies}
        self._compiled = cache(partial(ReplayProgram, new.policies))
        self._unchanged = lru_cache(maxsize=1024)(self._find_unchanged)
        self._judged = lru_cache(maxsize=16_384)(self._with_record)
        self._numbers: dict[_Judged, int] = {}
        self._counted: set[tuple[str, str, Change]] = set()

    @property
    def result(self) -> str:
        return "different" if self.flipped else "unknown" if self.unknown else "same"

    def tasks_to_read(self, wanted: TaskFilter) -> TaskFilter:
        """The wanted tasks, and the others that may have used up a limit."""
        if not (shared := [terms for terms in self._limits if terms.scope != "task"]):
            return wanted
        window = max(terms.window or math.inf for terms in shared)
        return wanted._replace(
            agent_id=None if any(terms.scope == "all" for terms in shared) else wanted.agent_id,
            since=max(wanted.since - window, 0.0) if wanted.since else None,
        )

    def add_task(self, agent_id: str, task_id: str, events: Events, is_wanted: bool = True) -> None:
        """A task that is not wanted only counts towards limits, with the steps that ran in it."""
        self.tasks += is_wanted
        for step, entry, violated, claims in self._judge_each(agent_id, task_id, events):
            self.steps += is_wanted
            self.policy_sets.add(entry["policy_set"])
            if not (claims or violated.surely or violated.perhaps or "action" in entry):
                continue
            on_record = tuple(map(_Recorded.of, entry.get("violated", ())))
            judged = self._judged(violated, agent_id, entry["policy_set"], on_record, step.approved)
            example = Example(task_id, agent_id, step.seq or None, step.step_name)
            if claims:
                number = self._numbers.setdefault(judged, len(self._numbers))
                row = (step.at, pickle.dumps(_Waiting(example, is_wanted, number, claims)))
                self._waiting.execute("INSERT INTO steps VALUES (?, ?)", row)
            elif is_wanted:
                self._add_changes(judged, example)
        if not self._limits:
            self._counted.clear()

    def finish(self) -> None:
        """Judge the steps that claim from a limit."""
        ledger, by_number = ReplayLedger(), list(self._numbers)
        with closing(self._waiting) as waiting:
            for at, row in waiting.execute("SELECT at, step FROM steps ORDER BY at, rowid"):
                example, is_wanted, number, claims = pickle.loads(row)
                judged = self._with_limits(by_number[number], claims, ledger, at)
                was_admitted = all(then == "warn" for _, then in judged.recorded)
                is_admitted = _is_admitted(judged, was_admitted) if is_wanted else was_admitted
                for claim in claims:
                    ledger.make(claim, is_admitted, was_admitted)
                if is_wanted:
                    self._add_changes(judged, example)

    @cached_property
    def _waiting(self) -> sqlite3.Connection:
        connection = sqlite3.connect("")  # With no name, it is a private and temporary file.
        connection.execute("CREATE TABLE steps (at REAL, step BLOB)")
        return connection

    def _judge_each(
        self, agent_id: str, task_id: str, events: Events
    ) -> Iterator[tuple[Step, JsonObject, Violated, list[ReplayedClaim]]]:
        """Each step that policies judged, its entry, what it violates now, and its claims."""
        state, running = None, {}
        for event, handle in events:
            step, entry = handle.step, handle.entry
            assert entry
            state = state or ReplayState(self._program(agent_id, step))
            plan, context = state.program.plans[step.pair], state.program.context
            if event.admits or not event.completes:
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
                    violated, claims = state.judge_again(plan, step, facts, entry), []
                    if plan.has_limits:
                        owner, old = (agent_id, task_id), self._old_policies(agent_id, entry)
                        claims = list(claims_of(state, plan, step, entry, owner, old))
                    if plan.counts_after and event.admits:
                        running[step.seq] = (step, entry, violated, claims)
                    else:
                        yield step, entry, violated, claims
                if event.admits:
                    state.follow(plan, step, facts, admitting=True)
            if event.completes:
                if ended := running.pop(step.seq, None):
                    for claim in ended[3]:
                        add_outcome(claim, state, step, entry, self._old_policies(agent_id, entry))
                    yield ended
                state.follow(plan, step, state.outcome_facts(plan, step), admitting=False)
        for unfinished in running.values():
            for claim in unfinished[3]:
                claim.amount = claim.amount or ZERO  # No outcome has shown an amount.
            yield unfinished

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

    def _old_policies(self, agent_id: str, entry: JsonObject) -> Sequence[RecordedPolicy]:
        return self._in_force.policies(agent_id, entry["policy_set"]) or ()

    def _find_unchanged(self, agent_id: str, digest: str) -> dict[Policy, RecordedPolicy]:
        """Each new policy that was in force with the same condition, and how it was then."""
        old = [p for p in self._in_force.policies(agent_id, digest) or () if not p.at_registration]
        # Not every record says which manifest a name is from, so only a unique name tells.
        uses = Counter(policy.name for policy in old)
        by_condition = {p.condition: p for p in old if uses[p.name] == 1 and not p.limit}
        by_both = {(p.condition, p.name): p for p in old if uses[p.name] == 1}
        return {
            policy: by_both.get((policy.condition_digest, policy.name), twin)
            for policy in self._new.at_steps
            if (twin := by_condition.get(policy.condition_digest))
        }

    def _with_record(
        self,
        violated: Violated,
        agent_id: str,
        digest: str,
        on_record: tuple[_Recorded, ...],
        approved: bool,
    ) -> _Judged:
        """The live run saw more, such as withheld values and links on disk."""
        recorded = {each.name: each for each in on_record}
        surely, perhaps, failed = map(set, violated)
        asked_by = set()
        for policy, was in self._unchanged(agent_id, digest).items():
            violation = recorded.get(was.name)
            is_same = (was.then, was.mode) == (policy.then, policy.mode)
            if (was.then, was.mode) == ("ask", "enforce") and not is_same:
                asked_by.add(policy)
            if approved and not is_same and (was.mode == "shadow" or not violation):
                continue  # What an approval cleared, or would clear, is not on the step's record.
            if violation and (not approved or policy in perhaps):
                surely.add(policy)
                if violation.has_failed:
                    failed.add(policy)
            perhaps.discard(policy)
        return _Judged(
            Violated(frozenset(surely), frozenset(perhaps), frozenset(failed)),
            tuple((each.name, each.then) for each in on_record if each.is_enforced),
            approved,
            frozenset(asked_by),
        )

    def _with_limits(
        self, judged: _Judged, claims: list[ReplayedClaim], ledger: ReplayLedger, at: float
    ) -> _Judged:
        surely, perhaps, failed = judged.violated
        for claim in claims:
            policy, fits = self._limits[claim.terms], ledger.fits(claim, at)
            if fits or (judged.approved and policy.then == "ask" and not claim.failed):
                continue
            surely |= {policy} if fits is False else set()
            perhaps |= {policy} if fits is None else set()
            failed |= {policy} if claim.failed else set()
        return judged._replace(violated=Violated(surely, perhaps, failed))

    def _add_changes(self, judged: _Judged, example: Example) -> None:
        """Count how the step's action changes, once for each policy that explains it."""
        (surely, perhaps, _), old = judged.violated, judged.old
        new = max(map(judged.action_of, surely), key=MILDEST_FIRST.index, default="allow")
        if names := {each.name for each in perhaps if is_looser(new, judged.action_of(each))}:
            self.unknown += 1
            new = "unknown"
        elif new != old:
            self.flipped += 1
            if is_looser(new, old):
                names = {name for name, then in judged.recorded if then == old}
                names = names or {each.name for each in judged.asked_by & surely}
            else:
                names = {each.name for each in surely if judged.action_of(each) == new}
        for name in names:
            self._count((name, old, new), example)

    def _count(self, change: Change, example: Example) -> None:
        group = self.groups.setdefault(change, Group(*change))
        group.steps += 1
        if (task := (example.agent_id, example.task_id, change)) not in self._counted:
            self._counted.add(task)
            group.tasks += 1
            if len(group.examples) < _EXAMPLES:
                group.examples.append(example)


def _is_admitted(judged: _Judged, was_admitted: bool) -> bool | None:
    """Whether the step would run now. None if that is unknown, or up to a person."""
    actions = {judged.action_of(each) for each in blocking(judged.violated.surely)}
    if actions - {"ask"} or (actions and not was_admitted):
        return False
    return None if actions or blocking(judged.violated.perhaps) else True
