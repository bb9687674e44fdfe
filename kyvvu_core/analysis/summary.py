"""What the policies did in a journal. Its size does not depend on the number of tasks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from kyvvu_core.analysis.approvals import Answers, Approval, Approvals
from kyvvu_core.analysis.in_force import PoliciesInForce
from kyvvu_core.journal import audit
from kyvvu_core.journal.chain import BrokenChain
from kyvvu_core.journal.entry import then_on_record
from kyvvu_core.journal.operator import ACT_PREFIX
from kyvvu_core.journal.policy_sets import RecordedPolicy
from kyvvu_core.journal.reading import JournalReader, StoredTask, TaskFilter
from kyvvu_core.journal.record import timestamp
from kyvvu_core.vocabulary.errors import JournalError
from kyvvu_core.vocabulary.values import JsonObject, lookup

_DID = {"block": "blocked", "stop": "stopped", "ask": "blocked", "warn": "warned"}
"""A step on record with the violation of a policy that asks is one that nobody approved."""
EFFECTS = ("blocked", "stopped", "asked", "warned")
SHADOW_EFFECTS = ("would_block", "would_stop", "would_ask", "would_warn")
_STEP_COUNTS = ("allowed", "warned", "blocked", *SHADOW_EFFECTS)
_ACT_BY = ("properties", "operator", "by")
_EXAMPLES = 3
_DAMAGE_LISTED = 10
_Named = tuple[str, str | None]
"""A policy's name, and its manifest's."""


@dataclass
class _PolicyCounts:
    effects: Counter[str] = field(default_factory=Counter)
    tasks: int = 0
    examples: list[JsonObject] = field(default_factory=list)
    latest_task: int | None = None


@dataclass
class _SetInForce:
    first: float
    last: float
    steps: int = 0


class Summary:
    """Counts what happened between `since` and `until`, and verifies each task that it reads."""

    def __init__(
        self, reader: JournalReader, wanted: TaskFilter, in_force: PoliciesInForce
    ) -> None:
        self._reader, self._wanted, self._in_force = reader, wanted, in_force
        self._totals: Counter[str] = Counter()
        self._hours: dict[int, Counter[str]] = defaultdict(Counter)
        self._policies: dict[_Named, _PolicyCounts] = defaultdict(_PolicyCounts)
        self._sets: dict[tuple[str, str], _SetInForce] = {}
        self._all_answers = Answers()
        self._answers: dict[str, Answers] = defaultdict(Answers)
        self._acts: Counter[tuple[str, str]] = Counter()
        self._damage: list[str] = []
        self._latest_set: Sequence[RecordedPolicy] = ()
        """The policies that judged the latest step of the task in hand, if they are known."""

    def add_task(self, task: StoredTask) -> None:
        is_act = task.task_id.startswith(ACT_PREFIX)
        self._totals["pruned"] += task.pruned
        self._totals["tasks"] += not (task.pruned or is_act)
        approvals, self._latest_set = Approvals(), ()
        try:
            for entry in audit.verified_entries(self._reader, task):
                self._totals["records"] += 1
                if "kind" not in entry:
                    continue
                approvals.take(entry)
                if not self._is_in_period(entry["at"]):
                    continue
                if is_act and "operator" in entry["properties"]:
                    self._acts[entry["name"], str(lookup(entry, _ACT_BY))] += 1
                elif entry["seq"] or "action" in entry:
                    self._add_step(task, entry)
        except BrokenChain:
            try:
                audit.verify_task(self._reader, task)  # It may only have ended meanwhile.
            except BrokenChain as error:
                self.add_damage(error)
        for approval in approvals.all():
            if self._is_in_period(approval.answered_at or approval.asked_at or 0.0):
                self._add_approval(task, approval)

    def add_damage(self, error: JournalError) -> None:
        self._totals["damaged"] += 1
        if len(self._damage) < _DAMAGE_LISTED:
            self._damage.append(str(error))

    def _is_in_period(self, at: float) -> bool:
        since, until = self._wanted.since, self._wanted.until
        return (since is None or at >= since) and (until is None or at <= until)

    def _add_step(self, task: StoredTask, entry: JsonObject) -> None:
        at, digest = entry["at"], entry["policy_set"]
        counts = self._hours[int(at // 3600)]
        counts[_DID.get(entry.get("action", ""), "allowed")] += 1
        if "would" in entry:
            counts[f"would_{entry['would']}"] += 1
        if digest:
            seen = self._sets.setdefault((task.agent_id, digest), _SetInForce(at, at))
            seen.first, seen.last = min(seen.first, at), max(seen.last, at)
            seen.steps += 1
            self._latest_set = self._in_force.policies(task.agent_id, digest) or ()
        for each in entry.get("violated", ()):
            name, in_shadow = each["name"], "mode" in each
            named = (name, each["manifest"]) if "manifest" in each else self._named(name, in_shadow)
            self._count(task, named, _effect(then_on_record(each), in_shadow), entry)
        if entry["kind"] == "task.start":
            self._add_registration(task, entry)
        elif entry["kind"] == "step.gate" and entry["properties"].get("kind") == "human":
            self._totals["human_gates"] += 1

    def _add_registration(self, task: StoredTask, start: JsonObject) -> None:
        """An agent's registration is on record at the start of each of its tasks."""
        verdict = lookup(start, ("meta", "kyvvu.registration"))
        if not isinstance(verdict, dict):
            return
        for key, together in (("violated", "action"), ("shadow_violated", "would")):
            names = verdict.get(key)
            for name in map(str, names if isinstance(names, list) else ()):
                known, in_shadow = self._latest_set, together == "would"
                strictest = "block" if verdict.get(together) == "block" else "warn"
                then = next((each.then for each in known if each.name == name), strictest)
                self._count(task, self._named(name, in_shadow), _effect(then, in_shadow), start)

    def _add_approval(self, task: StoredTask, approval: Approval) -> None:
        self._totals["asked"] += 1
        for name in approval.policies:
            self._count(task, self._named(name, in_shadow=False), "asked")
        if approval.by is None:
            self._totals["unanswered"] += 1
        else:
            self._all_answers.add(approval)
            self._answers[approval.by].add(approval)

    def _named(self, name: str, in_shadow: bool) -> _Named:
        """The policy that a record knows only by its name."""
        found = [each for each in self._latest_set if each.name == name]
        found.sort(key=lambda each: ((each.mode == "shadow") != in_shadow, each.then != "ask"))
        return name, found[0].manifest if found else None

    def _count(
        self, task: StoredTask, policy: _Named, effect: str, step: JsonObject | None = None
    ) -> None:
        counts = self._policies[policy]
        counts.effects[effect] += 1
        if counts.latest_task == task.number:
            return
        counts.latest_task = task.number
        counts.tasks += 1
        if len(counts.examples) < _EXAMPLES:
            where = {"seq": step["seq"] or None, "step_name": step["name"]} if step else {}
            counts.examples.append({"task_id": task.task_id, "agent_id": task.agent_id, **where})

    def as_json(self) -> JsonObject:
        totals, wanted = self._totals, self._wanted
        steps = sum(self._hours.values(), Counter[str]())
        known = self._known_policies()
        most_first = sorted(self._policies.items(), key=lambda p: (-p[1].effects.total(), p[0][0]))
        return {
            "journal": self._reader.database.shown,
            "agent": wanted.agent_id,
            "since": wanted.since and timestamp(max(wanted.since, 1e-6)),
            "until": wanted.until and timestamp(max(wanted.until, 1e-6)),
            "tasks": totals["tasks"],
            "steps": steps["allowed"] + steps["warned"] + steps["blocked"],
            "counts": {key: steps[key] for key in _STEP_COUNTS},
            "policies": [
                {
                    **_policy_json(name, known.get(name)),
                    **{effect: counts.effects[effect] for effect in (*EFFECTS, *SHADOW_EFFECTS)},
                    "tasks": counts.tasks,
                    "examples": counts.examples,
                }
                for name, counts in most_first
            ],
            "never_fired": [
                _policy_json(name, known[name])
                for name in sorted(known, key=lambda name: name[0])
                if name not in self._policies
            ],
            "approvals": {
                "asked": totals["asked"],
                **self._all_answers.as_json(),
                "unanswered": totals["unanswered"],
                "by": [{"by": by, **each.as_json()} for by, each in sorted(self._answers.items())],
                "human_gates": totals["human_gates"],
            },
            "operators": [
                {"act": act, "by": by, "times": times}
                for (act, by), times in sorted(self._acts.items())
            ],
            "manifests": self._manifests(),
            "chain": {
                "ok": not totals["damaged"],
                **{key: totals[key] for key in ("records", "pruned", "damaged")},
                "errors": self._damage,
            },
            "hours": [
                {"hour": timestamp(hour * 3600), **counts}
                for hour, counts in sorted(self._hours.items())
            ],
        }

    def _known_policies(self) -> dict[_Named, RecordedPolicy]:
        """Each as it was last in force."""
        latest_last = sorted(self._sets, key=lambda key: self._sets[key].last)
        return {
            (each.name, each.manifest): each
            for key in latest_last
            for each in self._in_force.policies(*key) or ()
        }

    def _manifests(self) -> list[JsonObject]:
        """One for each manifest of each set. A set that is not known has no count of policies."""
        found = []
        for (agent_id, digest), seen in sorted(self._sets.items(), key=lambda s: s[1].first):
            policies = self._in_force.policies(agent_id, digest)
            for name in dict.fromkeys(each.manifest for each in policies or ()) or [None]:
                modes = [each.mode for each in policies or () if each.manifest == name]
                found.append(
                    {
                        "name": name,
                        "agent_id": agent_id,
                        "policy_set": digest,
                        "policies": None if policies is None else len(modes),
                        "in_shadow": modes.count("shadow"),
                        "first": timestamp(seen.first),
                        "last": timestamp(seen.last),
                        "steps": seen.steps,
                    }
                )
        return found


def _effect(then: str, in_shadow: bool) -> str:
    return f"would_{then}" if in_shadow else _DID[then]


def _policy_json(name: _Named, known: RecordedPolicy | None) -> JsonObject:
    keys = ("description", "then", "mode", "at_registration")
    return {
        "name": name[0],
        "manifest": name[1],
        **{key: known and getattr(known, key) for key in keys},
    }
