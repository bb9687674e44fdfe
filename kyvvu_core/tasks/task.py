"""The step lifecycle, and the only owner of a task's state.

A step is judged, stored and reserved under one lock, so that no interleaving lets an extra
action run. It then runs outside the lock, and completes under it.
"""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from kyvvu_core.engine import EvalResult, Plan, Program, State, Verdict
from kyvvu_core.journal import CLOSING_KINDS, Behind, Event, Journal, TaskLog
from kyvvu_core.vocabulary.approval import Call
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS
from kyvvu_core.vocabulary.errors import (
    JournalError,
    KyvvuBlockedError,
    KyvvuError,
    KyvvuValidationError,
    TaskClosedError,
    TaskStateError,
)
from kyvvu_core.vocabulary.step import Context, Step, blocked_output, unfinished_output
from kyvvu_core.vocabulary.values import JsonObject

logger = logging.getLogger("kyvvu")

ACTION_IDS_REMEMBERED = 10_000
_NOT_APPROVED = Verdict.refusal("not_approved", "a person was asked, and did not approve it")
ResultT = TypeVar("ResultT")
Stored = Callable[[Step], None]
"""Is told of each finished or blocked step, after the lock is released."""


class Unanswered(Exception):
    def __init__(self, block: KyvvuBlockedError) -> None:
        self.block = block


class Governor(Protocol):
    """What a task needs of its agent. `program` and `refusal` may change between steps."""

    journal: Journal

    @property
    def id(self) -> str: ...

    @property
    def program(self) -> Program: ...

    @property
    def refusal(self) -> Verdict | None: ...

    def forget(self, task: Task) -> None: ...


class Task:
    """Its state is a cache of its log, and advances only after the log has stored an event."""

    def __init__(self, log: TaskLog, governor: Governor) -> None:
        self.id = log.task_id
        self.key = log.key
        self.agent_id = governor.id
        self.closed_by: str | None = None
        self.in_flight: dict[int, Step] = {}
        self._context_on_record: Context | None = None
        self._governor = governor
        self._journal = governor.journal
        self._log = log
        self._state = State(governor.program)
        self._lock = threading.Lock()
        self._action_ids: OrderedDict[str | None, None] = OrderedDict()
        self._was_interrupted = False

    @property
    def is_open(self) -> bool:
        return self.closed_by is None

    @property
    def length(self) -> int:
        """How many steps it has, `task.start` included."""
        return self._state.length

    def begin(
        self,
        step: Step,
        context: Context,
        stored: Stored | None = None,
        *,
        output: JsonObject | None = None,
        force: bool = False,
        hold: bool = False,
    ) -> None:
        """Judge a step and admit it, or record it as blocked and raise `KyvvuBlockedError`.

        A boundary, or a step with an `output`, is finished in the same act. With `force` a
        boundary is recorded whatever its verdict. With `hold`, a block that an approval would
        clear is not recorded, and raises `Unanswered`.
        """
        finished: list[Step] = []
        with self._lock:
            if self._journal.sinks:
                self._journal.flush()
            block = self._up_to_date(self._begin, step, context, output, force, hold, finished)
        if finished:
            self._announce(finished, stored)
        if block and not force:
            try:
                raise block
            finally:
                block = None  # Or the error and this frame would hold each other, and the input.

    def complete(self, step: Step, output: JsonObject, stored: Stored | None = None) -> None:
        """Record the outcome. It is too late once the step has one, or its task has ended.

        The action has run, so this does not raise. If the outcome cannot be stored, the step
        stays in flight, and its output counts as unknown.
        """
        try:
            with self._lock:
                if not self._up_to_date(self._complete, step, output):
                    return
        except JournalError as error:
            logger.error("kyvvu: the outcome of %r was not stored. %s", step.step_name, error)
            return
        if stored or self._journal.sinks:
            self._announce([step], stored)

    def check(self, step: Step, context: Context) -> KyvvuBlockedError | None:
        """The block that `begin` would raise now. Records and reserves nothing."""
        with self._lock:
            self._up_to_date(self._catch_up)
            return self._up_to_date(self._judge, step, context)[2]

    def note(self, step: Step, stored: Stored | None = None) -> None:
        """Put a step on record where no rule sees it."""

        def store() -> None:
            self.check_open()
            self._store(Event.NOTE, step, self._state.program.plans[step.pair], 0)

        step.task, step.verdict = self, Verdict((), None, 0)
        with self._lock:
            self._journal.flush()
            self._up_to_date(store)
        self._announce([step], stored)

    def catch_up(self) -> None:
        """Learn what other processes have recorded."""
        with self._lock:
            self._up_to_date(self._catch_up)

    def check_open(self) -> None:
        if self.closed_by:
            raise TaskClosedError(f"Task {self.id!r} ended with {self.closed_by}")

    def close(self, reason: str) -> None:
        """Free the task. Nothing more is recorded in it, or runs in it."""
        self.closed_by = reason
        self.in_flight = {}
        self._log.release()
        self._governor.forget(self)

    def after_fork(self) -> None:
        if self._lock.locked():
            # Another thread was halfway through an event, and does not exist here.
            self._lock = threading.Lock()
            self._was_interrupted = True

    def _up_to_date(self, act: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """Do `act`, which stores one event, again for as long as another process stores first."""
        try:
            if self._was_interrupted:
                self._start_over()
            while True:
                try:
                    return act(*arguments)
                except Behind:
                    if not self._catch_up():
                        self._explain_gap()
        except (KyvvuError, Unanswered):
            raise
        except BaseException:
            # Ctrl-C or a time-out's signal may have come between an event and its effect.
            self._was_interrupted = True
            raise

    def _start_over(self) -> None:
        if self.is_open:
            flying: dict[int, Step] = {}
            self._state = self._rebuilt(flying)
            self.in_flight = {seq: self.in_flight.get(seq, step) for seq, step in flying.items()}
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
        output: JsonObject | None,
        force: bool,
        hold: bool,
        done: list[Step],
    ) -> KyvvuBlockedError | None:
        plan, facts, block = self._judge(step, context)
        if hold and block and block.approvable and self._catch_up():
            plan, facts, block = self._judge(step, context)
        if hold and block and block.approvable:
            raise Unanswered(block)
        is_boundary = step.kind in TASK_BOUNDARY_KINDS
        state = self._state
        step.seq = 0 if is_boundary and block and not force else state.length + 1
        if block and not is_boundary:
            block.result.recorded_seq = step.seq
            block.result.action_id = step.action_id or f"{self.id}:{step.seq}"
            output = blocked_output(step.kind, str(block))
        step.output = output
        if context is not self._context_on_record and context != self._context_on_record:
            step.meta = {**(step.meta or {}), "kyvvu.context": context.as_json()}
        if not step.seq:
            self._store(Event.NOTE, step, plan, facts)
            done.append(step)
            return block
        if output is None and not is_boundary:
            self._store(Event.ADMISSION, step, plan, facts)
            state.admit(plan, step, facts)
            self.in_flight[step.seq] = step
        else:
            outcome = plan.read_outcome(step, facts)
            self._log.append(Event.WHOLE, step, plan, outcome)
            state.admit(plan, step, facts)
            state.complete(plan, step, outcome)
            if step.kind in CLOSING_KINDS:
                # The closing record stands for their outcomes too, so ending is one atomic act.
                for running in self.in_flight.values():
                    running.output = unfinished_output(running.kind, "abandoned")
                    done.append(running)
            done.append(step)
            for finished in done:
                self._publish(finished)
        self._context_on_record = context
        if is_boundary or step.action_id:
            self._admitted(step)
        return block

    def _admitted(self, step: Step) -> None:
        if step.action_id:
            self._action_ids[step.action_id] = None
            if len(self._action_ids) > ACTION_IDS_REMEMBERED:
                self._action_ids.popitem(last=False)
        if step.kind in CLOSING_KINDS:
            self.close(step.kind)

    def _judge(self, step: Step, context: Context) -> tuple[Plan, int, KyvvuBlockedError | None]:
        if self.closed_by or step.kind == "task.start" or step.action_id:
            self._check_may_follow(step)
        state = self._state
        if state.program is not self._governor.program:
            # Machines that the old policies had too keep their state. New ones are rebuilt.
            state = self._rebuilt({})
            state.adopt(self._state)
            self._state = state
        plan = state.program.plans[step.pair]
        facts = plan.read(step, context)
        step.task, step.approved, step.causes = self, False, ()
        is_boundary = step.kind in TASK_BOUNDARY_KINDS
        refusal = step.refusal or (None if is_boundary else self._governor.refusal)
        verdict = step.verdict = refusal or state.judge(plan, step, facts)
        if step.denied and not verdict.blocks:
            verdict = step.verdict = refusal = _NOT_APPROVED
        if not verdict.risk_score:
            return plan, facts, None

        approvable = False
        if verdict.blocks and not refusal and not is_boundary:
            if_approved = state.judge_approved(plan, step, facts)
            approvable = not if_approved.blocks
            if approvable and step.approval and step.approval.covers(verdict.blocking):
                verdict = step.verdict = if_approved
                step.approved = True
        step.causes = state.blame(verdict)
        if not verdict.blocks:
            return plan, facts, None
        result = EvalResult(verdict, step, step.causes, approvable=approvable)
        call = Call.of(self.id, step, verdict.blocking)
        return plan, facts, KyvvuBlockedError(result, step.step_name, call)

    def _check_may_follow(self, step: Step) -> None:
        self.check_open()
        if step.kind == "task.start" and self._state.length:
            raise TaskStateError(f"Task {self.id!r} has begun: task.start comes first, and once")
        if step.action_id in self._action_ids:
            raise KyvvuValidationError(f"action_id {step.action_id!r} is already used in this task")

    def _complete(self, step: Step, output: JsonObject) -> bool:
        if step.seq not in self.in_flight:
            return False
        state = self._state
        plan = state.program.plans[step.pair]
        step.output = output
        facts = state.outcome_facts(plan, step)
        self._store(Event.OUTCOME, step, plan, facts)
        del self.in_flight[step.seq]
        state.complete(plan, step, facts)
        return True

    def _store(self, event: Event, step: Step, plan: Plan, facts: int) -> None:
        self._log.append(event, step, plan, facts)
        if self._journal.sinks and event is not Event.ADMISSION:
            self._publish(step)

    def _publish(self, step: Step) -> None:
        # Queued under the lock, so that a task's lines keep their order.
        if self._journal.sinks:
            self._journal.publish(self._journal.record(self.agent_id, self.id, step))

    def _announce(self, steps: list[Step], stored: Stored | None) -> None:
        try:
            self._journal.flush()
        except JournalError as error:
            logger.error("kyvvu: %s", error)
        if stored:
            for step in steps:
                stored(step)

    def _catch_up(self) -> bool:
        """Whether there was anything new."""
        found = False
        for event, step in self._log.read_new(self.in_flight):
            found, step.task = True, self
            if step.meta and "kyvvu.context" in step.meta:
                self._context_on_record = None
            _replay(self._state, self.in_flight, event, step)
            if event.admits:
                self._admitted(step)
        return found

    def _rebuilt(self, flying: dict[int, Step]) -> State:
        state = State(self._governor.program)
        for event, step in self._log.read(flying):
            step.task = self
            _replay(state, flying, event, step)
            if event.admits and step.kind in CLOSING_KINDS:
                self.close(step.kind)
        return state


def _replay(state: State, flying: dict[int, Step], event: Event, step: Step) -> None:
    state.replay(step, event.admits, event.completes)
    event.track(step, flying)
