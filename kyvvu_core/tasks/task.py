"""A task: the only owner of its path's state.

A step is judged, stored and reserved under one lock, so that no interleaving lets an extra
action run. It then runs outside the lock, and completes under it.
"""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from kyvvu_core.engine import EvalResult, KyvvuBlockedError, Plan, Program, State, Verdict
from kyvvu_core.journal import CLOSING_KINDS, Behind, Event, Journal, StepHandle, TaskLog
from kyvvu_core.journal.ledger import JudgeAgain
from kyvvu_core.process import Lock
from kyvvu_core.process.waiting import WouldWait, at_once, must_not_wait
from kyvvu_core.tasks.claims import TaskClaims
from kyvvu_core.tasks.user_notes import UserNotes
from kyvvu_core.vocabulary.approval import NOT_APPROVED, Approval, AttemptedCall
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS
from kyvvu_core.vocabulary.errors import (
    JournalError,
    KyvvuError,
    KyvvuValidationError,
    TaskClosedError,
    TaskStateError,
)
from kyvvu_core.vocabulary.step import (
    Context,
    Outcome,
    Refusal,
    Step,
    blocked_output,
    unfinished_output,
)

logger = logging.getLogger("kyvvu")

ACTION_IDS_REMEMBERED = 10_000
_ADMISSION, _OUTCOME = Event.ADMISSION, Event.OUTCOME  # An enum is slow to look into.
ResultT = TypeVar("ResultT")


class NeedsApproval(Exception):
    """A person could clear this block, so nothing is on record yet."""

    def __init__(self, block: KyvvuBlockedError) -> None:
        self.block = block


class TaskOwner(Protocol):
    """What a task needs of its agent. `program` and `refusal` may change between steps."""

    journal: Journal

    @property
    def id(self) -> str: ...

    @property
    def program(self) -> Program: ...

    @property
    def refusal(self) -> Refusal | None: ...

    def forget(self, task: Task) -> None: ...


class Task:
    """Its state is a cache of its log, and advances only after the log has stored an event."""

    def __init__(self, log: TaskLog, owner: TaskOwner) -> None:
        self.id = log.task_id
        self.key = log.key
        self.agent_id = owner.id
        self.closed_by: str | None = None
        self.in_flight: dict[int, StepHandle] = {}
        self.user_notes = UserNotes()
        self._context_on_record: Context | None = None
        self._owner = owner
        self._journal = owner.journal
        self._log = log
        self._state = State(owner.program)
        self._claims = TaskClaims(owner.journal, owner.id, log.task_id)
        self._lock = Lock()
        self._action_ids: OrderedDict[str | None, None] = OrderedDict()
        self._was_interrupted = False

    @property
    def is_open(self) -> bool:
        return self.closed_by is None

    @property
    def length(self) -> int:
        """How many steps it has, `task.start` included."""
        return self._state.length

    @property
    def mode(self) -> str:
        """That of its whole client."""
        return self._state.program.offered.mode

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
        whatever its verdict. With `may_ask`, this may raise `NeedsApproval`.
        """
        try:
            with self._locked():
                if self._journal.sinks:
                    self._journal.flush()
                self._claims.last_try = ()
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
            return False
        if self._journal.sinks:
            self._write_sinks()
        return is_stored

    def check(self, step: Step, context: Context) -> EvalResult:
        """How `begin` would judge the step now. Records and reserves nothing."""
        with self._locked():
            self._claims.last_try = ()
            self._up_to_date(self._catch_up)
            handle, _, _, approvable = self._up_to_date(self._judge, step, context, None)
        return EvalResult(handle.verdict, step, handle.causes, approvable=approvable)

    def read_state(self, read: Callable[[State], ResultT]) -> ResultT:
        """Let `read` look at the rules' state, while no step can change it."""
        with self._locked():
            return read(self._state)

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

    def catch_up(self) -> None:
        """Learn what other processes have recorded."""
        with self._locked():
            self._up_to_date(self._catch_up)

    def check_open(self) -> None:
        if self.closed_by:
            raise TaskClosedError(f"Task {self.id!r} ended with {self.closed_by}")

    def close(self, reason: str) -> None:
        """Free the task. Nothing more is recorded in it, or runs in it."""
        self.closed_by = reason
        self.in_flight = {}
        self._log.release()
        self._owner.forget(self)

    def after_fork(self) -> None:
        if self._lock.was_abandoned:
            self._was_interrupted = True

    def _locked(self) -> Any:
        """An event loop never waits for the lock, whose holder may be waiting for the store."""
        return at_once(self._lock) if must_not_wait.get() else self._lock

    def _up_to_date(self, act: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """Do `act`, which stores one event, again for as long as another process stores first.

        `begin` and `complete` have this loop themselves, which saves a step 3%.
        """
        while True:
            try:
                if self._was_interrupted:
                    self._start_over()
                return act(*arguments)
            except BaseException as error:
                if not self._may_try_again(error):
                    raise

    def _may_try_again(self, error: BaseException) -> bool:
        """True, once the task has caught up, if another writer stored or claimed first."""
        if isinstance(error, Behind):
            if not self._up_to_date(self._catch_up):
                self._explain_gap()
            return True
        if isinstance(error, JudgeAgain):
            return True
        if not isinstance(error, (KyvvuError, NeedsApproval, WouldWait)):
            # Ctrl-C or a time-out's signal may have come between an event and its effect.
            self._was_interrupted = True
        return False

    def _start_over(self) -> None:
        if self.is_open:
            flying: dict[int, StepHandle] = {}
            self._state = self._rebuilt(flying)
            self.in_flight = {seq: self.in_flight.get(seq, each) for seq, each in flying.items()}
        self._was_interrupted = False

    def _explain_gap(self) -> None:
        try:
            self._journal.store.find(self.agent_id, self.id)
        except TaskClosedError:
            return self.close("pruning")
        raise JournalError(
            f"The journal no longer holds task {self.id!r} as this process knows it: "
            "it was cut short, or restored from a backup"
        )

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
            raise NeedsApproval(self._block(handle, approvable))
        if plan.has_limits and self._state.claims:
            handle.claims = list(self._state.claims.values())
        if context is not self._context_on_record and context != self._context_on_record:
            meta = {**(step.meta or {}), "kyvvu.context": context.as_json()}
            handle.step = handle.step._replace(meta=meta)
        if force or not handle.verdict.effect.blocks:
            outcome = Outcome() if step.kind in TASK_BOUNDARY_KINDS else step.outcome
            if handle.claims:
                self._claims.make(self._state, plan, handle, outcome)
            self._place(handle, outcome, plan, facts, finished)
            self._context_on_record = context
            return handle
        block = self._block(handle, approvable)
        if handle.verdict.stopped_by and must_not_wait.get():
            raise WouldWait  # The stop is a second write, which must not be left undone.
        if step.kind in TASK_BOUNDARY_KINDS:
            handle.step = handle.step._replace(seq=0)
            self._store(Event.NOTE, handle, plan, facts)
            finished.append(handle)
        else:
            seq = block.result.recorded_seq = handle.step.seq
            block.result.action_id = step.action_id or f"{self.id}:{seq}"
            self._place(
                handle, Outcome(blocked_output(step.kind, str(block))), plan, facts, finished
            )
            self._context_on_record = context
        if policy := handle.verdict.stopped_by:
            self._journal.stops.stop_for_policy(policy, self.agent_id, self.id, self.key)
        try:
            raise block
        finally:
            del block  # Or the error and this frame would hold each other, and the input.

    def _place(
        self,
        handle: StepHandle,
        outcome: Outcome | None,
        plan: Plan,
        facts: int,
        finished: list[StepHandle],
    ) -> None:
        """Store a judged step, and then put it on the path."""
        state, step = self._state, handle.step
        if outcome is None:
            if plan.named is not None:
                step = handle.step = state.with_kept(plan, step, admitting=True)
            self._log.append(_ADMISSION, handle, plan, facts)
            state.admit(plan, step, facts)
            self.in_flight[step.seq] = handle
            if step.action_id:
                self._admitted(step)
            return
        step = state.with_kept(plan, step.ended(outcome), admitting=True)
        step = handle.step = state.with_kept(plan, step, admitting=False)
        outcome_facts = plan.read_outcome(step, facts)
        self._log.append(Event.WHOLE, handle, plan, outcome_facts)
        state.admit(plan, step, facts)
        state.complete(plan, step, outcome_facts)
        if step.kind in CLOSING_KINDS:
            # The closing record stands for their outcomes too, so ending is one atomic act.
            for running in self.in_flight.values():
                abandoned = Outcome(unfinished_output(running.step.kind, "abandoned"))
                running.step = running.step.ended(abandoned)
                finished.append(running)
        finished.append(handle)
        for each in finished:
            self._publish(each)
        self._admitted(step)

    def _admitted(self, step: Step) -> None:
        if step.action_id:
            self._action_ids[step.action_id] = None
            if len(self._action_ids) > ACTION_IDS_REMEMBERED:
                self._action_ids.popitem(last=False)
        if step.kind in CLOSING_KINDS:
            self.close(step.kind)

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
            return StepHandle(step, self._refusing(refusal, is_boundary)), plan, facts, False
        if not verdict.violations:
            return StepHandle(step, verdict), plan, facts, False

        approvable, approved_by = False, None
        if verdict.effect.blocks and not is_boundary and not verdict.stopped_by:
            if_approved = state.judge_approved(plan, step, facts)
            approvable = not if_approved.effect.blocks
            blocking = (each for each in verdict.violated if each.blocks)
            if (
                approvable
                and approval
                and all(approval.clears(p.name, p.approvers) for p in blocking)
            ):
                verdict = verdict.after_approval(if_approved)
                approvable, approved_by = False, approval.by
                step = step.placed(step.seq, True)
        return StepHandle(step, verdict, state.blame(verdict), approved_by), plan, facts, approvable

    def _refusing(self, refusal: Refusal, is_boundary: bool) -> Verdict:
        """In shadow mode it is only recorded, unless it or the agent's own refusal must hold."""
        if self.mode == "enforce":
            return Verdict.refusing(refusal)
        for each in (refusal, None if is_boundary else self._owner.refusal):
            if each and not each.yields_to_shadow:
                return Verdict.refusing(each)
        return Verdict.refusing(refusal, "shadow")

    def _block(self, handle: StepHandle, approvable: bool) -> KyvvuBlockedError:
        step, verdict = handle.step, handle.verdict
        result = EvalResult(verdict, step, handle.causes, approvable=approvable)
        attempt = AttemptedCall.of(self.id, step, verdict.blocking)
        return KyvvuBlockedError(result, step.step_name, attempt)

    def _check_may_follow(self, step: Step) -> None:
        self.check_open()
        if step.kind == "task.start" and self._state.length:
            raise TaskStateError(f"Task {self.id!r} has begun: task.start comes first, and once")
        if step.action_id in self._action_ids:
            raise KyvvuValidationError(f"action_id {step.action_id!r} is already used in this task")

    def _complete(self, handle: StepHandle, outcome: Outcome) -> bool:
        if self._was_interrupted:
            self._start_over()
        running = handle.step
        if running.seq not in self.in_flight:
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

    def _store(self, event: Event, handle: StepHandle, plan: Plan, facts: int) -> None:
        self._log.append(event, handle, plan, facts)
        if self._journal.sinks:
            self._publish(handle)

    def _publish(self, handle: StepHandle) -> None:
        # Queued under the lock, so that a task's lines keep their order.
        if self._journal.sinks:
            self._journal.publish(self._journal.record(self.agent_id, self.id, handle))

    def _write_sinks(self) -> None:
        try:
            self._journal.flush()
        except JournalError as error:
            logger.error("kyvvu: %s", error)

    def _catch_up(self) -> bool:
        """Whether there was anything new."""
        found = False
        for event, handle in self._log.read_new(self.in_flight, self._state.program.has_memory):
            found, step = True, handle.step
            if step.meta and "kyvvu.context" in step.meta:
                self._context_on_record = None
            self._state.replay(step, event.admits, event.completes)
            event.track(handle, self.in_flight)
            if event.admits:
                self._admitted(step)
            elif event is Event.NOTE:
                self.user_notes.take(step)
        return found

    def _rebuilt(self, flying: dict[int, StepHandle]) -> State:
        state = State(self._owner.program)
        for event, handle in self._log.read(flying, state.program.has_memory):
            state.replay(handle.step, event.admits, event.completes)
            event.track(handle, flying)
            if event.admits and handle.step.kind in CLOSING_KINDS:
                self.close(handle.step.kind)
        return state
