"""`PolicyEngine`: decisions alone, for callers that run and log their steps themselves."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from pydantic import AwareDatetime, BaseModel, ConfigDict

from kyvvu_core.engine import EvalResult, Program, State, judge_registration
from kyvvu_core.plugins.manager import plugin_manager, rule_types
from kyvvu_core.policies.manifest import Policy, load_manifests, load_policies
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS, Behavior, checked_pair
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.step import Context, Step, blocked_output, risk_class
from kyvvu_core.vocabulary.values import JsonObject


class EvalContext(BaseModel):
    """What rules know besides the step. `now` defaults to the wall clock."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    agent_id: str
    environment: str = "production"
    risk_classification: str | None = None
    agent_allowed_tools: list[str] | None = None
    project_root: str | None = None
    now: AwareDatetime | None = None
    # Accepted, and read by no rule.
    task_id: str | None = None
    user_id: Any = None
    agent_name: Any = None
    agent_purpose: Any = None
    agent_owner: Any = None
    manifests: Any = None

    def for_rules(self) -> Context:
        tools = frozenset(self.agent_allowed_tools or ())
        risk = risk_class(self.risk_classification)
        root = self.project_root
        return Context(self.agent_id, self.environment.lower(), risk, tools, root, os.path.realpath)

    def clock(self) -> float:
        return self.now.timestamp() if self.now else time.time()


def to_step(behavior: Behavior, at: float) -> Step:
    pair = checked_pair(behavior.kind, behavior.verb)
    step = Step(pair, behavior.step_name, behavior.properties, behavior.input, at)
    step.meta, step.action_id = behavior.meta, behavior.action_id
    return step


@dataclass
class _Path:
    history: list[Behavior] = field(default_factory=list)
    state: State | None = None


class PolicyEngine:
    """Judges behaviours against the history that it is told of.

    `evaluate` reserves nothing. For calls that overlap, use `evaluate_and_record`, or `Kyvvu`.
    """

    def __init__(self, *, plugins: Iterable[object] = ()) -> None:
        self._rule_types = rule_types(plugin_manager(plugins))
        self._lock = threading.RLock()
        self._paths: dict[str, _Path] = {}
        self._use([])

    def load_policies(self, policies: Sequence[Mapping[str, Any]]) -> None:
        """Replace the policy set. If it is refused, the old one stays."""
        self._use(load_policies((), policies, self._rule_types))

    def load_manifests(self, *sources: str | os.PathLike[str]) -> None:
        """The same, from manifest files or the names of bundled manifests."""
        self._use(load_manifests(sources, self._rule_types))

    def _use(self, policies: list[Policy]) -> None:
        with self._lock:
            self._policies = policies
            self._programs: dict[tuple[str, str, str], Program] = {}

    def policy_count(self) -> int:
        return sum(policy.entry.enabled for policy in self._policies)

    def evaluate(self, intended: Behavior, context: EvalContext) -> EvalResult:
        """The verdict for `intended` as the next step of its task. Stores nothing."""
        known = context.for_rules()
        step = to_step(intended, context.clock())
        with self._lock:
            state = self._state(intended.task_id, known)
            plan = state.program.plans[step.pair]
            facts = plan.read(step, known)
            verdict = state.judge(plan, step, facts)
            return EvalResult(
                verdict,
                step,
                state.blame(verdict),
                approvable=verdict.blocks and not state.judge_approved(plan, step, facts).blocks,
                action_id=intended.action_id or str(uuid4()),
            )

    def evaluate_registration(self, agent_data: JsonObject, context: EvalContext) -> EvalResult:
        record = captured(agent_data)
        return judge_registration(self._policies, record, context.for_rules(), context.clock())

    def record(self, step: Behavior) -> Behavior:
        """Append a finished step to its task, and return it with its `seq`."""
        with self._lock:
            history = self._paths.setdefault(step.task_id, _Path()).history
            history.append(step.model_copy(update={"seq": len(history) + 1}, deep=True))
            return history[-1]

    def evaluate_and_record(
        self, intended: Behavior, context: EvalContext, output: JsonObject | None = None
    ) -> EvalResult:
        """Judge and append in one act. A blocked step is appended as blocked, a boundary is not."""
        with self._lock:
            result = self.evaluate(intended, context)
            if intended.kind in TASK_BOUNDARY_KINDS:
                if result.action == "block":
                    return result
            elif result.action == "block":
                output = blocked_output(intended.kind, result.block_text(intended.step_name))
            elif output is None:
                output = {"status": "success"} if intended.output is None else intended.output
            fields = {**dict(intended), "output": output, "action_id": result.action_id}
            result.recorded_seq = self.record(Behavior(**fields)).seq
            return result

    def get_history(self, task_id: str) -> list[Behavior]:
        return list(self._paths.get(task_id, _Path()).history)

    def end_task(self, task_id: str) -> None:
        """Free a task's history. No policy runs."""
        self._paths.pop(task_id, None)

    def _state(self, task_id: str, context: Context) -> State:
        scope = (context.agent_id, context.environment, context.risk_classification)
        if scope not in self._programs:
            self._programs[scope] = Program(self._policies, context)
        path = self._paths.get(task_id, _Path())
        if path.state is None or path.state.program is not self._programs[scope]:
            path.state = State(self._programs[scope])
        for behavior in path.history[path.state.length :]:
            step = to_step(behavior, 0.0)
            step.seq, step.output = behavior.seq or 0, behavior.output
            path.state.replay(step)
        return path.state
