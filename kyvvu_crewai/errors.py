"""What ends a kickoff. CrewAI swallows any exception of a hook that is not a `HookAborted`."""

from __future__ import annotations

from crewai.hooks.dispatch import HookAborted

from kyvvu_core import KyvvuBlockedError, KyvvuError


class Stop(KyvvuError, HookAborted):
    # CrewAI retries an error whose text says "rate limit", as a policy's name may, unless it has
    # this code.
    code = "ServiceQuotaExceededException"

    def __init__(self, reason: str) -> None:
        HookAborted.__init__(self, reason, "kyvvu")


class CrewBlockedError(KyvvuBlockedError, Stop):
    """A policy stopped a step of a kickoff."""


class CrewAborted(Stop):
    """A step could not be judged or recorded, so it did not run. `__cause__` says why."""


def as_stop(error: Exception) -> Stop:
    if isinstance(error, Stop):
        return error
    stop: Stop
    if isinstance(error, KyvvuBlockedError):
        stop = CrewBlockedError(error.result, error.step_name, error.call)
    else:
        stop = CrewAborted(f"Kyvvu stopped the kickoff: {type(error).__name__}: {error}")
    stop.__cause__ = error
    return stop
