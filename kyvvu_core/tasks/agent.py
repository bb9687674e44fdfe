"""One governed agent: who it is, the policies in force, and its open tasks."""

from __future__ import annotations

import logging
import math
import sys
import time
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace

from kyvvu_core.engine import REGISTRATION, EvalResult, Program, judge_registration
from kyvvu_core.journal import Journal
from kyvvu_core.policies.manifest import PolicySet, policies_digest
from kyvvu_core.policies.source import PolicySource, PolicyStatus
from kyvvu_core.policies.tools import ManifestTools
from kyvvu_core.process import Lock, forks
from kyvvu_core.tasks.history import History
from kyvvu_core.tasks.open_tasks import OpenTasks
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.errors import KyvvuConfigError
from kyvvu_core.vocabulary.step import Context, Refusal, Step
from kyvvu_core.vocabulary.values import JsonObject, printable

logger = logging.getLogger("kyvvu")

_SETTLING_CHECK_SECONDS = 0.1


class Agent:
    program: Program
    refusal: Refusal | None = None
    """Set while every step must be blocked."""

    def __init__(
        self, context: Context, source: PolicySource, journal: Journal, ttl_seconds: float
    ) -> None:
        self.context = context
        self.source = source
        self.journal = journal
        self.record: JsonObject | None = None
        self.registration: EvalResult | None = None
        self.tasks = OpenTasks(self)
        self.current: ContextVar[Task | None] = ContextVar("kyvvu_task", default=None)
        self.next_refresh = time.monotonic() + ttl_seconds
        self._ttl_seconds = ttl_seconds
        self._lock = Lock(reentrant=True)
        self._judged_by = ""
        self._compiled_from: object = None
        self._said_ungoverned = False
        self._said_of_shadow: str | None = None
        self._compile()
        forks.watch(self)

    def register(self, context: Context, record: JsonObject) -> EvalResult:
        """Judge the agent record. After a block, every step is blocked until one passes."""
        with self._lock:
            self.context, self.record, self._judged_by = replace(context, record=record), record, ""
            self._compile()
            assert self.registration
            return self.registration

    def with_registration(self, start: Step) -> Step:
        """A `task.start` that says how the registration went, which is how that gets on record."""
        if not (result := self.registration):
            return start
        violated = [policy.name for policy in result.violated]
        verdict: JsonObject = {"action": result.action.value, "violated": violated}
        if result.would:
            in_shadow = [policy.name for policy in result.shadow_violated]
            verdict |= {"would": result.would, "shadow_violated": in_shadow}
        return start._replace(meta={**(start.meta or {}), "kyvvu.registration": verdict})

    def declare_tools(self, tools: Sequence[str]) -> None:
        with self._lock:
            context = replace(self.context, tools=frozenset(tools))
            if self.record is None:
                self.context = context
            else:
                self.register(context, {**self.record, "declared_tools": list(tools)})

    def current_context(self) -> Context:
        """What rules know about the agent. Asking picks up changed policies when they are due."""
        if time.monotonic() >= self.next_refresh:
            self.refresh()
        return self.context

    def current_tools(self) -> ManifestTools:
        """The same for the manifests' tools, so that a step is described as it will be judged."""
        if time.monotonic() >= self.next_refresh:
            self.refresh()
        return self.program.offered.tools

    def refresh(self, wait: bool = False) -> None:
        """Pick up changed policies. Other threads go on with the old ones meanwhile."""
        if not self._lock.acquire(blocking=wait):
            return
        try:
            self.next_refresh = math.inf
            before = self.registration
            if self.source.reload():
                self._compile()
                self.announce_if_ungoverned()
                self.announce_shadow_mode()
        finally:
            soon = _SETTLING_CHECK_SECONDS if self.source.is_settling else math.inf
            self.next_refresh = time.monotonic() + min(self._ttl_seconds, soon)
            self._lock.release()
        if self.registration and self.registration is not before and self.registration.violated:
            logger.warning("kyvvu: %s", registration_text(self.registration))

    def after_fork(self) -> None:
        if self._lock.was_abandoned:  # Another thread was halfway through a refresh.
            self.next_refresh = 0.0
            self.source.forget_seen()

    def _compile(self) -> None:
        policies = self.source.policies
        if policies is None:
            policies = PolicySet().in_mode(self.source.mode)
        # A new program makes every open task read its history again.
        compiled_from = (policies, policies.tools, self.context.agent_id)
        if compiled_from == self._compiled_from:
            program = self.program
        else:
            program, self._compiled_from = Program(policies, self.context), compiled_from
        digest = policies_digest(p for p in policies if p.entry.enforcement_point == REGISTRATION)
        if self.record is not None and digest != self._judged_by:
            self.registration = judge_registration(policies, self.record, self.context, time.time())
            self._judged_by = digest
        refusal = None
        if self.source.policies is None:
            refusal = Refusal(
                "no_policies_available",
                "no policy set could be loaded",
                yields_to_shadow=not self.source.is_key_refused,
            )
        elif blocked_by := self._registration_blocked_by():
            refusal = Refusal("registration_blocked", f"by {'; '.join(blocked_by)}")
        # A step between these two lines meets the stricter of the old and the new.
        self.refusal = refusal or self.refusal
        self.program = program
        self.refusal = refusal

    def _registration_blocked_by(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.registration.blocking) if self.registration else ()

    def status(self) -> PolicyStatus:
        context = self.current_context()
        status = self.source.status(lambda policy: policy.applies_to(context))
        return replace(status, registration_blocked_by=self._registration_blocked_by())

    def announce_shadow_mode(self) -> None:
        """Say that it is on, once, and again if that changes."""
        notice = self.source.status(lambda policy: policy.applies_to(self.context)).shadow_notice
        if notice and notice != self._said_of_shadow:
            print(f"kyvvu: {printable(notice)}", file=sys.stderr)
        self._said_of_shadow = notice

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

    def forget(self, task: History) -> None:
        self.tasks.forget(task)

    @property
    def id(self) -> str:
        if not self.context.agent_id:
            raise KyvvuConfigError(
                "The agent has no identity: call register_agent first, or pass agent_id"
            )
        return self.context.agent_id


def registration_findings(result: EvalResult) -> list[JsonObject]:
    """As a server is told of them. They hold no value of the record."""
    return [
        {
            "name": each.name,
            "severity": each.severity,
            "details": each.violation_details,
            "mode": each.mode,
            "then": each.then,
        }
        for each in result.all_violated
    ]


def registration_text(result: EvalResult) -> str:
    names = "; ".join(each.name for each in result.violated)
    verdict = "block" if result.action == "block" else "warning"
    return f"Policy {verdict} on {REGISTRATION!r}: risk_score={result.risk_score:.2f} ({names})"
