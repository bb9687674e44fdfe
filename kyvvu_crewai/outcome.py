"""Whether a kickoff was blocked, kept with the thread or coroutine that started it."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType

from crewai.utilities.agent_utils import is_inside_event_loop

from kyvvu_core import KyvvuBlockedError


class Outcome:
    blocked_exception: KyvvuBlockedError | None = None

    @property
    def is_blocked(self) -> bool:
        return self.blocked_exception is not None

    @property
    def blocked_reason(self) -> str | None:
        return None if self.blocked_exception is None else str(self.blocked_exception)


# One variable for all listeners: a context never lets go of a variable, or of what it holds.
_of_coroutine: ContextVar[Mapping[Outcomes, Outcome]] = ContextVar(
    "kyvvu_outcomes", default=MappingProxyType({})
)


class Outcomes:
    """One listener's latest outcome for each caller."""

    def __init__(self) -> None:
        self._of_scope: ContextVar[Outcome | None] = ContextVar("kyvvu_scope", default=None)
        self._of_thread = threading.local()
        self.is_closed = False

    def latest(self) -> Outcome:
        # `asyncio.run` works in a copy of the context, so plain code goes by its thread.
        own = _of_coroutine.get().get(self) if is_inside_event_loop() else None
        found = own or self._of_scope.get() or getattr(self._of_thread, "outcome", None)
        return found or self.start()[0]

    def start(self) -> list[Outcome]:
        """A new one for the caller, and then that of the scope that it is in."""
        self._claim(outcome := Outcome())
        if scope := self._of_scope.get():
            scope.blocked_exception = None
        return [outcome, scope] if scope else [outcome]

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
        others = {each: last for each, last in _of_coroutine.get().items() if not each.is_closed}
        _of_coroutine.set({**others, self: outcome})
        self._of_thread.outcome = outcome
