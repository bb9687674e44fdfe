"""One governed agent: who it is, the policies in force, and its open tasks."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from uuid import uuid4

from kyvvu_core.behavior import checked_text
from kyvvu_core.engine import REGISTRATION, EvalResult, Program, Verdict, judge_registration
from kyvvu_core.errors import KyvvuConfigError, TaskClosedError, TaskStateError
from kyvvu_core.journal import Journal
from kyvvu_core.manifest import policies_digest
from kyvvu_core.policy_source import PolicySource, PolicyStatus
from kyvvu_core.step import Context
from kyvvu_core.task import Task
from kyvvu_core.values import JsonObject

logger = logging.getLogger("kyvvu")

_ENDED_IDS_REMEMBERED = 1000
_SETTLING_CHECK_SECONDS = 0.1


class Agent:
    program: Program
    refusal: Verdict | None = None
    """Set while every step must be blocked."""

    def __init__(
        self, context: Context, source: PolicySource, journal: Journal, ttl_seconds: float
    ) -> None:
        self.context = context
        self.source = source
        self.journal = journal
        self.record: JsonObject | None = None
        self.registration: EvalResult | None = None
        self.tasks: dict[str, Task] = {}
        self.current: ContextVar[Task | None] = ContextVar("kyvvu_task", default=None)
        self.next_refresh = time.monotonic() + ttl_seconds
        self._ttl_seconds = ttl_seconds
        self._keyed: dict[str, Task] = {}
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._lock = threading.RLock()
        self.starting = threading.RLock()
        """Held while a keyed task starts, so that nobody finds it before its `task.start`."""
        self._tasks_lock = threading.Lock()
        self._judged_by = ""
        self._said_ungoverned = False
        self._compile()

    def register(self, context: Context, record: JsonObject) -> EvalResult:
        """Judge the agent record. After a block, every step is blocked until one passes."""
        with self._lock:
            self.context, self.record, self._judged_by = context, record, ""
            self._compile()
            assert self.registration
            return self.registration

    def declare_tools(self, tools: Sequence[str]) -> None:
        with self._lock:
            context = replace(self.context, tools=frozenset(tools))
            if self.record is None:
                self.context = context
            else:
                self.register(context, {**self.record, "declared_tools": list(tools)})

    def refresh(self) -> None:
        """Pick up changed policies. Other threads go on with the old ones meanwhile."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            self.next_refresh = time.monotonic() + self._ttl_seconds
            before = self.registration
            if self.source.reload():
                self._compile()
                self.announce_if_ungoverned()
            if self.source.is_settling:
                wait = min(self._ttl_seconds, _SETTLING_CHECK_SECONDS)
                self.next_refresh = time.monotonic() + wait
        finally:
            self._lock.release()
        if self.registration and self.registration is not before and self.registration.violated:
            logger.warning("kyvvu: %s", registration_text(self.registration))

    def _compile(self) -> None:
        policies = self.source.policies or []
        program = Program(policies, self.context)
        digest = policies_digest(p for p in policies if p.entry.enforcement_point == REGISTRATION)
        if self.record is not None and digest != self._judged_by:
            self.registration = judge_registration(policies, self.record, self.context, time.time())
            self._judged_by = digest
        refusal = None
        if self.source.policies is None:
            refusal = Verdict.refusal("no_policies_available", "no policy set could be loaded")
        elif blocked_by := self._registration_blocked_by():
            refusal = Verdict.refusal("registration_blocked", f"by {'; '.join(blocked_by)}")
        # A step between these two lines meets the stricter of the old and the new.
        self.refusal = refusal or self.refusal
        self.program = program
        self.refusal = refusal

    def _registration_blocked_by(self) -> tuple[str, ...]:
        violated = self.registration.violated if self.registration else ()
        return tuple(each.name for each in violated if each.severity == "critical")

    def status(self) -> PolicyStatus:
        if time.monotonic() >= self.next_refresh:
            self.refresh()
        source = self.source
        offered = source.policies or []
        count = sum(policy.applies_to(self.context) for policy in offered)
        if source.policies is None:
            state = "unavailable"
        elif not count:
            state = "none_configured"
        else:
            state = "stale_cache" if source.failure else "enforcing"
        blocked_by = self._registration_blocked_by()
        return PolicyStatus(
            state, count, len(offered), source.describe(), source.failure, blocked_by
        )

    def announce_if_ungoverned(self) -> None:
        if self.program.policies:
            self._said_ungoverned = False
        elif not self._said_ungoverned and self.status().load_state == "none_configured":
            self._said_ungoverned = True
            print(
                f"kyvvu: no policy is in effect (source: {self.source.describe()}; "
                "state=none_configured), so nothing is enforced and every step runs.",
                file=sys.stderr,
            )

    def new_task(self, task_id: str | None = None, key: str | None = None) -> Task:
        """A task with nothing on record yet. One open task at a time can have each `key`."""
        if not self.context.agent_id:
            raise KyvvuConfigError(
                "The agent has no identity: call register_agent first, or pass agent_id"
            )
        task_id = str(uuid4()) if task_id is None else checked_text("task_id", task_id)
        task = Task(task_id, self.context.agent_id, self, key)
        with self._tasks_lock:
            if task_id in self._ended:
                raise TaskClosedError(f"Task {task_id!r} has ended, and cannot start again")
            if key in self._keyed:
                raise TaskStateError(f"An open task already has the key {key!r}")
            if self.tasks.setdefault(task_id, task) is not task:
                raise TaskStateError(f"Task {task_id!r} is already open: use resume_task")
            if key is not None:
                self._keyed[key] = task
        return task

    def find_keyed(self, key: str) -> Task | None:
        return self._keyed.get(key)

    def find_task(self, task_id: str) -> Task:
        """The open task of that id."""
        if task := self.tasks.get(task_id):
            return task
        if task_id in self._ended:
            raise TaskClosedError(f"Task {task_id!r} has ended")
        raise TaskStateError(f"Task {task_id!r} is not open")

    def forget(self, task: Task) -> None:
        with self._tasks_lock:
            self._ended[task.id] = None
            if self.tasks.pop(task.id, None) and task.key is not None:
                del self._keyed[task.key]
            if len(self._ended) > _ENDED_IDS_REMEMBERED:
                self._ended.popitem(last=False)


def registration_text(result: EvalResult) -> str:
    names = "; ".join(each.name for each in result.violated)
    verdict = "block" if result.action == "block" else "warning"
    return f"Policy {verdict} on {REGISTRATION!r}: risk_score={result.risk_score:.2f} ({names})"
