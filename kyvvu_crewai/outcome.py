"""Whether a kickoff was blocked, kept with the thread or coroutine that started it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from crewai.utilities.agent_utils import is_inside_event_loop

from kyvvu_core import KyvvuBlockedError


class Outcome:
    blocked_exception: KyvvuBlockedError | None = None

    def __init__(self, scope: Outcome | None = None) -> None:
        self._scope = scope

    @property
    def is_blocked(self) -> bool:
        return self.blocked_exception is not None

    @property
    def blocked_reason(self) -> str | None:
        return None if self.blocked_exception is None else str(self.blocked_exception)

    def keep(self, block: KyvvuBlockedError | None) -> None:
        self.blocked_exception = block
        if self._scope:
            self._scope.keep(block)


class Outcomes:
    """One listener's latest outcome for each caller."""

    def __init__(self) -> None:
        self._of_scope: ContextVar[Outcome | None] = ContextVar("kyvvu_scope", default=None)
        self._of_coroutine: ContextVar[Outcome | None] = ContextVar("kyvvu_outcome", default=None)
        self._of_thread = threading.local()

    def latest(self) -> Outcome:
        # `asyncio.run` works in a copy of the context, so plain code goes by its thread.
        own = self._of_coroutine.get() if is_inside_event_loop() else None
        found = own or self._of_scope.get() or getattr(self._of_thread, "outcome", None)
        return found or self.start()

    def start(self) -> Outcome:
        outcome = Outcome(self._of_scope.get())
        outcome.keep(None)
        self._claim(outcome)
        return outcome

    @contextmanager
    def scope(self) -> Iterator[Outcome]:
        outcome = Outcome()
        token = self._of_scope.set(outcome)
        self._claim(outcome)
        try:
            yield outcome
        finally:
            self._of_scope.reset(token)
            self._claim(outcome)

    def _claim(self, outcome: Outcome) -> None:
        self._of_coroutine.set(outcome)
        self._of_thread.outcome = outcome
