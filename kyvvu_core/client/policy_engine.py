"""`PolicyEngine`: decisions alone, for callers that run and log their steps themselves."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from uuid import uuid4

from pydantic import AwareDatetime, BaseModel, ConfigDict

from kyvvu_core.engine import EvalResult, KyvvuBlockedError, Program, judge_registration
from kyvvu_core.events.describe import behavior_step
from kyvvu_core.events.outcomes import reported
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.lifecycle import Lifecycle
from kyvvu_core.journal import Journal, Locations
from kyvvu_core.loading.settings import Settings, read_environment
from kyvvu_core.plugins.manager import plugin_manager, rule_types
from kyvvu_core.policies.effects import MODES
from kyvvu_core.policies.manifest import PolicySet, load_manifests, load_policies
from kyvvu_core.policies.source import PolicyStatus
from kyvvu_core.process import Lock
from kyvvu_core.tasks.open_tasks import OpenTasks
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.behavior import Behavior
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.step import Context, Step, blocked_output, risk_class
from kyvvu_core.vocabulary.user import User
from kyvvu_core.vocabulary.values import JsonObject, printable


class EvalContext(BaseModel):
    """What rules know besides the step. `now` defaults to the wall clock."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    agent_id: str
    environment: str = "production"
    risk_classification: str | None = None
    agent_allowed_tools: list[str] | None = None
    project_root: str | None = None
    now: AwareDatetime | None = None
    user: User = None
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


class _Agents:
    """The owner of the engine's tasks. Its agent is the one of the last context that was given."""

    id = "engine"
    refusal = None

    def __init__(self) -> None:
        self.journal = Journal(Locations.read(["none"]), full=True)
        self.tasks = OpenTasks(self)
        self.forget = self.tasks.forget
        self.context = Context("")
        self.use(PolicySet())

    def use(self, policies: PolicySet) -> None:
        self.policies = policies
        self._programs: dict[tuple[str, str, str], Program] = {}

    @property
    def program(self) -> Program:
        context = self.context
        scope = (context.agent_id, context.environment, context.risk_classification)
        if scope not in self._programs:
            self._programs[scope] = Program(self.policies, context)
        return self._programs[scope]


class PolicyEngine:
    """Judges behaviours against the history that it is told of.

    `evaluate` reserves nothing. For calls that overlap, use `evaluate_and_record`, or `Kyvvu`.
    """

    def __init__(self, *, plugins: Iterable[object] = (), mode: str | None = None) -> None:
        self._mode = Settings(read_environment()).choice("mode", mode, MODES, "enforce")
        self._rule_types = rule_types(plugin_manager(plugins))
        self._lock = Lock(reentrant=True)
        self._agents = agents = _Agents()
        self._lifecycle = Lifecycle(agents.tasks, lambda: agents.context)
        self._histories: dict[str, list[Behavior]] = {}

    def load_policies(self, policies: Sequence[Mapping[str, Any]]) -> None:
        """Replace the policy set. If it is refused, the old one stays."""
        self._use(load_policies((), policies, self._rule_types))

    def load_manifests(self, *sources: str | os.PathLike[str]) -> None:
        """The same, from manifest files or the names of bundled manifests."""
        self._use(load_manifests(sources, self._rule_types))

    def _use(self, policies: PolicySet) -> None:
        with self._lock:
            self._agents.use(policies := policies.in_mode(self._mode))
        enabled = [policy for policy in policies if policy.entry.enabled]
        if notice := PolicyStatus.of(policies, enabled, "policies").shadow_notice:
            print(f"kyvvu: {printable(notice)}", file=sys.stderr)

    def policy_count(self) -> int:
        return sum(policy.entry.enabled for policy in self._agents.policies)

    def evaluate(self, intended: Behavior, context: EvalContext) -> EvalResult:
        """The verdict for `intended` as the next step of its task. Stores nothing."""
        with self._lock:
            self._agents.context = known = context.for_rules()
            task = self._task(intended.task_id)
            try:
                result = task.check(self._described(intended, context), known)
            finally:
                if not task.length:
                    self._agents.forget(task)
        result.action_id = intended.action_id or str(uuid4())
        return result

    def evaluate_registration(self, agent_data: JsonObject, context: EvalContext) -> EvalResult:
        record = captured(agent_data)
        return judge_registration(
            self._agents.policies, record, context.for_rules(), context.clock()
        )

    def record(self, step: Behavior, context: EvalContext | None = None) -> Behavior:
        """Append a finished step to its task, and return it with its `seq`."""
        with self._lock:
            described = self._described(step, context)
            outcome = reported(step.output or {}, is_gate=described.kind == "step.gate")
            ended = described._replace(outcome=outcome)
            self._lifecycle.begin(self._task(step.task_id), ended, force=True)
            return self._keep(step)

    def evaluate_and_record(
        self, intended: Behavior, context: EvalContext, output: JsonObject | None = None
    ) -> EvalResult:
        """Judge and append in one act. A blocked step is appended as blocked, a boundary is not."""
        with self._lock:
            self._agents.context = context.for_rules()
            action_id = intended.action_id or str(uuid4())
            step = self._described(intended, context)._replace(action_id=action_id)
            call = Call(self._lifecycle, self._task(intended.task_id), step)
            try:
                call.record(intended.output if output is None else output)
                result, output = call.result, call.step.output
            except KyvvuBlockedError as block:
                result, output = block.result, blocked_output(step.kind, str(block))
            result.action_id = action_id
            if result.recorded_seq:
                self._keep(intended, output=output, action_id=action_id)
            return result

    def get_history(self, task_id: str) -> list[Behavior]:
        return list(self._histories.get(task_id, ()))

    def end_task(self, task_id: str) -> None:
        """Free a task's history. No policy runs."""
        with self._lock:
            self._histories.pop(task_id, None)
            if task := self._agents.tasks.by_id.get(task_id):
                self._agents.forget(task)

    def _described(self, behavior: Behavior, context: EvalContext | None) -> Step:
        step = behavior_step(behavior, context.clock() if context else None)
        step = self._agents.policies.tools.classified(step)
        return step._replace(user=context.user) if context else step

    def _task(self, task_id: str) -> Task:
        """Raises `TaskClosedError` after its `task.end` or `task.error`."""
        tasks = self._agents.tasks
        return tasks.by_id.get(task_id) or tasks.new(task_id)

    def _keep(self, step: Behavior, **changes: Any) -> Behavior:
        history = self._histories.setdefault(step.task_id, [])
        history.append(step.model_copy(update={**changes, "seq": len(history) + 1}, deep=True))
        return history[-1]
