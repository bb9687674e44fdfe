"""A task's history: its log, and the rules' state that follows from it.

The state is a cache of the log, and advances only after the log has stored an event. Other
processes may write to the same log. Nothing here judges a step.
"""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from kyvvu_core.engine import Plan, Program, State
from kyvvu_core.journal import CLOSING_KINDS, Behind, Event, Journal, StepHandle, TaskLog
from kyvvu_core.journal.ledger import JudgeAgain
from kyvvu_core.process import Lock
from kyvvu_core.process.waiting import WouldWait, at_once, must_not_wait
from kyvvu_core.tasks.blocks import NeedsApproval
from kyvvu_core.tasks.user_notes import UserNotes
from kyvvu_core.vocabulary.errors import (
    JournalError,
    KyvvuError,
    KyvvuValidationError,
    TaskClosedError,
    TaskStateError,
)
from kyvvu_core.vocabulary.resent import Resent
from kyvvu_core.vocabulary.step import (
    Context,
    Outcome,
    Refusal,
    Step,
    unfinished_output,
)

logger = logging.getLogger("kyvvu")

ACTION_IDS_REMEMBERED = 10_000
_ADMISSION = Event.ADMISSION  # An enum is slow to look into.
ResultT = TypeVar("ResultT")


class TaskOwner(Protocol):
    """What a task needs of its agent. `program` and `refusal` may change between steps."""

    journal: Journal

    @property
    def id(self) -> str: ...

    @property
    def program(self) -> Program: ...

    @property
    def refusal(self) -> Refusal | None: ...

    def forget(self, task: History) -> None: ...


class History:
    """The base of `Task`, so that a step pays for no call from one object to another."""

    def __init__(self, log: TaskLog, owner: TaskOwner) -> None:
        self.id = log.task_id
        self.key = log.key
        self.agent_id = owner.id
        self.closed_by: str | None = None
        self.in_flight: dict[int, StepHandle] = {}
        self.user_notes = UserNotes()
        self.resent = Resent()
        self._context_on_record: Context | None = None
        self._owner = owner
        self._journal = owner.journal
        self._log = log
        self._state = State(owner.program)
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

    def read_state(self, read: Callable[[State], ResultT]) -> ResultT:
        """Let `read` look at the rules' state, while no step can change it."""
        with self._locked():
            return read(self._state)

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
        self.resent.close()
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

        `Task.begin` and `Task.complete` have this loop themselves, which saves a step 3%.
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

    def _check_may_follow(self, step: Step) -> None:
        self.check_open()
        if step.kind == "task.start" and self._state.length:
            raise TaskStateError(f"Task {self.id!r} has begun: task.start comes first, and once")
        if step.action_id in self._action_ids:
            raise KyvvuValidationError(f"action_id {step.action_id!r} is already used in this task")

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
