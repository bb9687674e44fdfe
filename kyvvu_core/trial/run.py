"""Judging a path, step by step."""

import math
import time
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from kyvvu_core.engine import EvalResult, KyvvuBlockedError, judge_registration
from kyvvu_core.events.describe import plain_step
from kyvvu_core.events.outcomes import reported
from kyvvu_core.integration.call import Call
from kyvvu_core.integration.lifecycle import Lifecycle
from kyvvu_core.journal import CLOSING_KINDS, Journal, Locations
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.policies.source import PolicySource, PolicyStatus
from kyvvu_core.tasks.agent import Agent
from kyvvu_core.tasks.task import Task
from kyvvu_core.trial.loaded_policies import LoadedPolicies
from kyvvu_core.trial.steps_file import StepsFile, TrialStep
from kyvvu_core.vocabulary.errors import TaskStateError
from kyvvu_core.vocabulary.step import Context, Step, risk_class


class JudgedStep(NamedTuple):
    step: TrialStep
    result: EvalResult
    violated: frozenset[Policy]


class Trial:
    """Takes one path through the lifecycle of a live agent. It reads no setting, and no disk.

    `environment` is for a path that names none.
    """

    def __init__(
        self, loaded: LoadedPolicies, path: StepsFile, environment: str = "production"
    ) -> None:
        self.policies, self.path = loaded.policies, path
        self.policies.tools.check_names(path.agent.tools or ())
        self.context = Context(
            path.agent.agent_id,
            path.environment or environment,
            risk_class(path.agent.risk_classification),
            frozenset(path.tools),
            path.agent.project_root,
        )
        self.program = loaded.program(self.context)

    def _new_agent(self) -> Agent:
        source, in_memory = PolicySource((), (), {}), Journal(Locations(None, []))
        agent = Agent(self.context, source, in_memory, ttl_seconds=math.inf)
        # Given afterwards, so that the agent does not compile them again for each path.
        source.policies, agent.program = self.policies, self.program
        return agent

    @cached_property
    def status(self) -> PolicyStatus:
        applying = [policy for policy in self.policies if policy.applies_to(self.context)]
        return PolicyStatus.of(self.policies, applying, source="")

    @cached_property
    def registration(self) -> EvalResult:
        """Judged on the side, so that it changes no step's verdict."""
        first = self.path.steps[0].timestamp
        now = first.timestamp() if first else time.time()
        return judge_registration(self.policies, self.path.agent_record, self.context, now)

    def run(self, steps: Sequence[TrialStep] | None = None) -> list[JudgedStep]:
        """Run the path, with nothing counted yet. It carries on after a block.

        A `task.start` that follows a task's end begins another task.
        """
        steps = self.path.steps if steps is None else steps
        agent = self._new_agent()
        lifecycle, task = Lifecycle(agent.tasks, agent.current_context), agent.tasks.new()
        if steps[0].kind != "task.start":
            lifecycle.begin(task, implied_start(self.context), force=True)
        judged = []
        for index, step in enumerate(steps):
            if step.kind == "task.start" and index and steps[index - 1].kind in CLOSING_KINDS:
                task = agent.tasks.new()
            try:
                judged.append(self._judge(lifecycle, task, self._completed(step)))
            except TaskStateError as error:
                cause = str(error).replace(f"Task {task.id!r}", "the task")
                raise TaskStateError(f"steps[{index}] ({step.step_name}): {cause}.") from None
        task.close("the end of the path")
        return judged

    def after_a_gate(self, index: int) -> tuple[EvalResult, EvalResult]:
        """The verdicts on a passed gate put after this step, and then on the same step again."""
        step = self.path.steps[index]
        gate = TrialStep(
            step_name="human_approval",
            kind="step.gate",
            properties={"kind": "human"},
            output={"decision": "pass"},
            timestamp=step.timestamp,
        )
        *_, gated, retried = self.run([*self.path.steps[: index + 1], gate, step])
        return gated.result, retried.result

    def _completed(self, written: TrialStep) -> TrialStep:
        """With the path's user, and what the manifests' `tools` say of it."""
        tools = self.policies.tools
        if "kind" not in written.model_fields_set and not tools.mention(written.step_name):
            # A default would let a test pass that no policy has looked at.
            raise TaskStateError("kind is required, since no manifest names this tool")
        step = tools.classified(engine_step(written))
        user = self.path.user if written.user is None else written.user
        said = {"kind": step.kind, "verb": step.verb, "properties": step.properties, "user": user}
        return written.model_copy(update=said)

    def _judge(self, lifecycle: Lifecycle, task: Task, written: TrialStep) -> JudgedStep:
        is_silent_gate = written.kind == "step.gate" and written.output is None
        output = {"status": "success", "decision": "deny"} if is_silent_gate else written.output
        step = engine_step(written)._replace(outcome=reported(output))
        call = Call(lifecycle, task, step)
        try:
            call.admit()
            result = call.result
        except KyvvuBlockedError as block:
            result = block.result
        violated = frozenset(each.policy for each in result.verdict.violations)
        return JudgedStep(written, result, violated)


def implied_start(context: Context) -> Step:
    """The `task.start` that a client records, for a path that has none of its own."""
    agent = {"risk_classification": context.risk_classification, "environment": context.environment}
    return plain_step(("task.start", None), "task.start", {"agent": agent})


def engine_step(written: TrialStep) -> Step:
    pair = (written.kind, written.verb)
    at = written.timestamp.timestamp() if written.timestamp else None
    step = plain_step(pair, written.step_name, {}, written.input, at=at)
    # A steps file gives the properties as policies see them, so a gate has no default kind here.
    return step._replace(properties=written.properties, user=written.user)
