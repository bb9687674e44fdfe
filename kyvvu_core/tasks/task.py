"""A task: the only owner of its path's state.

A step is judged, stored and reserved under one lock, so that no interleaving lets an extra
action run. It then runs outside the lock, and completes under it.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from kyvvu_core.engine import EvalResult, Plan
from kyvvu_core.journal import Event, StepHandle, TaskLog
from kyvvu_core.process.waiting import WouldWait, must_not_wait
from kyvvu_core.tasks.blocks import NeedsApproval, block_error, judge_violations, refusing
from kyvvu_core.tasks.claims import TaskClaims
from kyvvu_core.tasks.history import History, TaskOwner
from kyvvu_core.vocabulary.approval import NOT_APPROVED, Approval
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS
from kyvvu_core.vocabulary.claims import Claim
from kyvvu_core.vocabulary.errors import (
    JournalError,
)
from kyvvu_core.vocabulary.step import (
    Context,
    Outcome,
    Step,
    blocked_output,
)

logger = logging.getLogger("kyvvu")

_OUTCOME = Event.OUTCOME  # An enum is slow to look into.


class Task(History):
    """Judges steps, and has its history store them."""

    def __init__(self, log: TaskLog, owner: TaskOwner) -> None:
        super().__init__(log, owner)
        self._claims = TaskClaims(owner.journal, owner.id, log.task_id)

    def begin(
        self,
        step: Step,
        context: Context,
        finished: list[StepHandle],
        approval: Approval | None = None,
        force: bool = False,
        may_ask: bool = False,
    ) -> StepHandle:
        """Judge a step and admit it, or record it as blocked and raise `KyvvuBlockedError`.

        A step that has its outcome is finished in the same act. Each step that this finishes,
        blocks or abandons is added to `finished`. With `force` the step is recorded as it is,
        whatever its verdict, though `then: stop` still stops the task. With `may_ask`, this may
        raise `NeedsApproval`.
        """
        read_ahead = self._read_ahead(step, context) if self._journal.fleet_ledger else ()
        try:
            with self._locked():
                if self._journal.sinks:
                    self._journal.flush()
                self._claims.last_try = read_ahead
                while True:
                    try:
                        return self._begin(step, context, finished, approval, force, may_ask)
                    except BaseException as error:
                        if not self._may_try_again(error):
                            raise
        finally:
            if finished:
                self._write_sinks()

    def complete(self, handle: StepHandle, outcome: Outcome) -> bool:
        """Record the outcome. False if the step has one already, or its task has ended.

        The action has run, so this does not raise. If the outcome cannot be stored, the step
        stays in flight, and its output counts as unknown.
        """
        try:
            with self._locked():
                self._claims.last_try = ()
                while True:
                    try:
                        is_stored = self._complete(handle, outcome)
                        break
                    except BaseException as error:
                        if not self._may_try_again(error):
                            raise
        except JournalError as error:
            name = handle.step.step_name
            logger.error("kyvvu: the outcome of %r was not stored. %s", name, error)
            is_stored = False
        if handle.left_to_claim:
            self._claims.make_rest(handle)
        if self._journal.sinks:
            self._write_sinks()
        return is_stored

    def check(self, step: Step, context: Context) -> EvalResult:
        """How `begin` would judge the step now. Records and reserves nothing."""
        read_ahead = self._read_ahead(step, context) if self._journal.fleet_ledger else ()
        with self._locked():
            self._claims.last_try = read_ahead
            self._up_to_date(self._catch_up)
            handle, _, _, approvable = self._up_to_date(self._judge, step, context, None)
        return EvalResult(handle.verdict, step, handle.causes, approvable=approvable)

    def note(self, step: Step) -> StepHandle:
        """Put a step on record where no rule sees it."""

        def store() -> None:
            self.check_open()
            self._store(Event.NOTE, handle, self._state.program.plans[step.pair], 0)
            self.user_notes.take(step)

        handle = StepHandle(step)
        with self._locked():
            self._journal.flush()
            self._up_to_date(store)
        self._write_sinks()
        return handle

    def _read_ahead(self, step: Step, context: Context) -> Sequence[Claim]:
        """Ask the fleet's ledger with no lock held, so that no other step waits for the server."""
        if not self._state.program.plans[step.kind, step.verb].has_limits:
            return ()
        with self._locked():
            state, state.context = self._state, context
            claims = self._claims.of_fleet(state, step.placed(state.length + 1, False))
        return self._claims.read_ahead(claims, step)

    def _begin(
        self,
        step: Step,
        context: Context,
        finished: list[StepHandle],
        approval: Approval | None,
        force: bool,
        may_ask: bool,
    ) -> StepHandle:
        handle, plan, facts, approvable = self._judge(step, context, approval)
        if may_ask and approvable and self._catch_up():
            handle, plan, facts, approvable = self._judge(step, context, approval)
        if may_ask and approvable:
            raise NeedsApproval(block_error(self.id, handle, approvable))
        if plan.has_limits and self._state.claims:
            handle.claims = list(self._state.claims.values())
        if context is not self._context_on_record and context != self._context_on_record:
            meta = {**(step.meta or {}), "kyvvu.context": context.as_json()}
            handle.step = handle.step._replace(meta=meta)
        if force or not handle.verdict.effect.blocks:
            outcome = Outcome() if step.kind in TASK_BOUNDARY_KINDS else step.outcome
            if handle.claims:
                self._claims.make(self._state, plan, handle, outcome)
            if force and step.kind not in TASK_BOUNDARY_KINDS:
                with self._stopping_for(handle.verdict.stopped_by) as handle.to_stop:
                    self._place(handle, outcome, plan, facts, finished)
            else:
                self._place(handle, outcome, plan, facts, finished)
            self._context_on_record = context
            return handle
        block = block_error(self.id, handle, approvable)
        with self._stopping_for(handle.verdict.stopped_by) as handle.to_stop:
            if step.kind in TASK_BOUNDARY_KINDS:
                handle.step = handle.step._replace(seq=0)
                self._store(Event.NOTE, handle, plan, facts)
                finished.append(handle)
            else:
                seq = block.result.recorded_seq = handle.step.seq
                block.result.action_id = step.action_id or f"{self.id}:{seq}"
                outcome = Outcome(blocked_output(step.kind, str(block)))
                self._place(handle, outcome, plan, facts, finished)
                self._context_on_record = context
        try:
            raise block
        finally:
            del block  # Or the error and this frame would hold each other, and the input.

    def _stopping_for(self, policy: str | None) -> AbstractContextManager[Any]:
        """If a policy stops the task, do that along with the record that is stored inside."""
        if policy is None:
            return nullcontext()
        if must_not_wait.get():
            raise WouldWait  # Once the record is stored, it is too late to go to a thread.
        stops = self._journal.stops
        return stops.adding(stops.of_policy(policy, self.agent_id, self.id, self.key))

    def _judge(
        self, step: Step, context: Context, approval: Approval | None
    ) -> tuple[StepHandle, Plan, int, bool]:
        """The step as the next on the path, its plan and facts, and whether a person could help."""
        if self._was_interrupted:
            self._start_over()
        if self.closed_by or step.kind == "task.start" or step.action_id:
            self._check_may_follow(step)
        state = self._state
        if state.program is not self._owner.program:
            # Machines that the old policies had too keep their state. New ones are rebuilt.
            state = self._rebuilt({})
            state.adopt(self._state)
            self._state = state
        plan, state.context = state.program.plans[step.kind, step.verb], context
        facts = plan.read(step, context)
        step = step.placed(state.length + 1, False)
        if plan.has_limits:
            state.claims = self._claims.read(state, plan, step)
        is_boundary = step.kind in TASK_BOUNDARY_KINDS
        refusal = step.refusal or (None if is_boundary else self._owner.refusal)
        if self._journal.stops.may_apply and not is_boundary:
            stop = self._journal.stops.stopping(self.agent_id, self.id, self.key)
            refusal = stop.refusal if stop else refusal
        verdict = state.judge(plan, step, facts)
        # A denied call that policies still block is blocked in their name.
        if refusal and not (refusal.name == NOT_APPROVED and verdict.effect.blocks):
            verdict = refusing(self.mode, refusal, None if is_boundary else self._owner.refusal)
            return StepHandle(step, verdict), plan, facts, False
        if not verdict.violations:
            return StepHandle(step, verdict), plan, facts, False
        handle, approvable = judge_violations(state, plan, step, facts, verdict, approval)
        return handle, plan, facts, approvable

    def _complete(self, handle: StepHandle, outcome: Outcome) -> bool:
        if self._was_interrupted:
            self._start_over()
        running, handle.left_to_claim = handle.step, ()
        if running.seq not in self.in_flight:
            if self.closed_by:
                self._claims.make_late(self._state, handle, outcome)
            return False
        state = self._state
        plan = state.program.plans[running.kind, running.verb]
        step = handle.step = running.ended(outcome)
        if plan.named is not None:
            step = handle.step = state.with_kept(plan, step, admitting=False)
        facts = state.outcome_facts(plan, step)
        try:
            handle.to_claim = None
            if plan.counts_after:
                self._claims.make_after(state, plan, handle)
            self._store(_OUTCOME, handle, plan, facts)
        except BaseException:
            handle.step = running
            raise
        del self.in_flight[step.seq]
        state.complete(plan, step, facts)
        return True
