"""The step lifecycle, and the only owner of a task's state.

A step is judged, stored and reserved under one lock, so that no interleaving lets an extra
action run. It then runs outside the lock, and completes under it.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Protocol

from kyvvu_core.approval import Approval, Call
from kyvvu_core.behavior import TASK_BOUNDARY_KINDS
from kyvvu_core.engine import EvalResult, Plan, Program, State, Verdict
from kyvvu_core.errors import (
    JournalError,
    KyvvuBlockedError,
    KyvvuValidationError,
    TaskClosedError,
    TaskStateError,
)
from kyvvu_core.journal import Event, Journal
from kyvvu_core.step import Context, Step, blocked_output, unfinished_output
from kyvvu_core.values import JsonObject, lookup

logger = logging.getLogger("kyvvu")

Stored = Callable[[Step], None]
"""Is told of each finished or blocked step, after the lock is released."""


class Governor(Protocol):
    """What a task needs of its agent. `program` and `refusal` may change between steps."""

    program: Program
    refusal: Verdict | None
    journal: Journal

    def forget(self, task: Task) -> None: ...


class Task:
    def __init__(
        self, task_id: str, agent_id: str, governor: Governor, key: str | None = None
    ) -> None:
        self.id = task_id
        self.key = key
        self.agent_id = agent_id
        self.closed_by: str | None = None
        self.in_flight: dict[int, Step] = {}
        self._governor = governor
        self._journal = governor.journal
        self._log = governor.journal.open()
        self._state = State(governor.program)
        self._lock = threading.Lock()
        self._approvals: dict[str, list[Approval]] = {}
        self._action_ids: set[str] = set()

    @property
    def is_open(self) -> bool:
        return self.closed_by is None

    def begin(
        self,
        step: Step,
        context: Context,
        stored: Stored | None = None,
        *,
        output: JsonObject | None = None,
        force: bool = False,
    ) -> None:
        """Judge a step and admit it, or record it as blocked and raise `KyvvuBlockedError`.

        A boundary, or a step with an `output`, is finished in the same act. With `force` a
        boundary is recorded whatever its verdict.
        """
        finished: list[Step] = []
        try:
            with self._lock:
                self._begin(step, context, output, force, finished)
        finally:
            if finished:
                self._announce(finished, stored)

    def complete(self, step: Step, output: JsonObject, stored: Stored | None = None) -> None:
        """Record the outcome. It is too late once the step has one, or its task has ended."""
        with self._lock:
            if step.seq not in self.in_flight:
                return
            self._complete(step, output)
        if stored or self._journal.sinks:
            self._announce([step], stored)

    def check(self, step: Step, context: Context) -> KyvvuBlockedError | None:
        """The block that `begin` would raise now. Records and reserves nothing."""
        with self._lock:
            return self._judge(step, context)[2]

    def close(self, reason: str) -> None:
        """Free the task. Nothing more is recorded in it, or runs in it."""
        self.closed_by = reason
        self._governor.forget(self)
        self._log = self._journal.open()

    def approve(self, call: Call, approval: Approval) -> None:
        """Let the next attempt at exactly this call be judged as approved."""
        with self._lock:
            self._approvals.setdefault(call.fingerprint, []).append(approval)

    def note(self, step: Step, stored: Stored | None = None) -> None:
        """Put a step on record where no rule sees it."""
        with self._lock:
            self._check_open(step)
            self._journal.flush()
            step.task, step.verdict = self, Verdict((), None, 0)
            self._store(Event.NOTE, step, self._current_state().program.plans[step.pair], 0)
        self._announce([step], stored)

    def _begin(
        self, step: Step, context: Context, output: JsonObject | None, force: bool, done: list[Step]
    ) -> None:
        if self._journal.sinks:
            self._journal.flush()
        plan, facts, block = self._judge(step, context)
        is_boundary = step.kind in TASK_BOUNDARY_KINDS
        if is_boundary and block and not force:
            self._store(Event.NOTE, step, plan, facts)
            done.append(step)
            raise block
        closes = is_boundary and step.kind in ("task.end", "task.error")
        if closes:
            for running in list(self.in_flight.values()):
                self._complete(running, unfinished_output(running.kind, "abandoned"))
                done.append(running)

        state = self._state
        step.seq = state.length + 1
        if block and not is_boundary:
            block.result.recorded_seq = step.seq
            block.result.action_id = step.action_id_in(self.id)
            output = blocked_output(step.kind, str(block))
        if output is None and not is_boundary:
            self._store(Event.ADMISSION, step, plan, facts)
            state.admit(plan, step, facts)
            self.in_flight[step.seq] = step
        else:
            step.output = output
            outcome = plan.read_outcome(step, facts)
            self._store(Event.WHOLE, step, plan, outcome)
            state.admit(plan, step, facts)
            state.complete(plan, step, outcome)
            done.append(step)

        if step.action_id:
            self._action_ids.add(step.action_id)
        if self._approvals:
            self._spend_approvals(step, blocked=block is not None)
        if closes:
            self.close(step.kind)
        if block and not force:
            raise block

    def _judge(self, step: Step, context: Context) -> tuple[Plan, int, KyvvuBlockedError | None]:
        if self.closed_by or step.kind == "task.start" or step.action_id:
            self._check_open(step)
        state = self._state
        if state.program is not self._governor.program:
            state = self._current_state()
        plan = state.program.plans[step.pair]
        facts = plan.read(step, context)
        step.task, step.approved, step.causes = self, False, ()
        is_boundary = step.kind in TASK_BOUNDARY_KINDS
        refusal = step.refusal or (None if is_boundary else self._governor.refusal)
        verdict = step.verdict = refusal or state.judge(plan, step, facts)
        if not verdict.risk_score:
            return plan, facts, None

        approvable = False
        if verdict.blocks and not refusal and not is_boundary:
            if_approved = state.judge_approved(plan, step, facts)
            approvable = not if_approved.blocks
            step.approval = self._approval_for(step, verdict) if approvable else None
            if step.approval:
                verdict = step.verdict = if_approved
                step.approved = True
        step.causes = state.blame(verdict)
        if not verdict.blocks:
            return plan, facts, None
        result = EvalResult(verdict, step, step.causes, approvable=approvable)
        call = Call.of(self.id, step, verdict.blocking)
        return plan, facts, KyvvuBlockedError(result, step.step_name, call)

    def _check_open(self, step: Step) -> None:
        if self.closed_by:
            raise TaskClosedError(
                f"Task {self.id!r} ended with {self.closed_by}, so {step.step_name!r} cannot follow"
            )
        if step.kind == "task.start" and self._state.length:
            raise TaskStateError(f"Task {self.id!r} has begun: task.start comes first, and once")
        if step.action_id in self._action_ids:
            raise KyvvuValidationError(f"action_id {step.action_id!r} is already used in this task")

    def _approval_for(self, step: Step, verdict: Verdict) -> Approval | None:
        waiting = self._approvals and self._approvals.get(Call.of(self.id, step).fingerprint)
        offered = [step.approval, *(waiting or ())]
        return next((each for each in offered if each and each.covers(verdict.blocking)), None)

    def _spend_approvals(self, step: Step, blocked: bool) -> None:
        """An approval is spent by its call's admission, needed or not, and lapses with the turn."""
        if step.kind == "task.idle" and lookup(step.properties, ("task", "reason")) == "turn_end":
            self._approvals.clear()
        fingerprint = Call.of(self.id, step).fingerprint
        if not blocked and (waiting := self._approvals.get(fingerprint)):
            waiting.remove(step.approval if step.approval in waiting else waiting[0])
            if not waiting:
                del self._approvals[fingerprint]

    def _complete(self, step: Step, output: JsonObject) -> None:
        state = self._state
        plan = state.program.plans[step.pair]
        step.output = output
        facts = state.outcome_facts(plan, step)
        self._store(Event.OUTCOME, step, plan, facts)
        del self.in_flight[step.seq]
        state.complete(plan, step, facts)

    def _store(self, event: Event, step: Step, plan: Plan, facts: int) -> None:
        self._log.append(event, step, plan, facts)
        if self._journal.sinks and event is not Event.ADMISSION:
            # Queued under the lock, so that a task's lines keep their order.
            self._journal.publish(self._journal.record(self.agent_id, self.id, step))

    def _announce(self, steps: list[Step], stored: Stored | None) -> None:
        try:
            self._journal.flush()
        except JournalError as error:
            logger.error("%s", error)
        if stored:
            for step in steps:
                stored(step)

    def _current_state(self) -> State:
        """After a change of policies, old machines keep their state and new ones are rebuilt."""
        program = self._governor.program
        if self._state.program is not program:
            state = State(program)
            for event, step in self._log.read():
                state.replay(step, event.admits, event.completes)
            state.adopt(self._state)
            self._state = state
        return self._state
