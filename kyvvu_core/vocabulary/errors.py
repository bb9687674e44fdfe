"""Every exception and warning that Kyvvu raises.

KyvvuError
├── KyvvuBlockedError
├── KyvvuValidationError      also a ValueError
├── JournalError
│   └── NoJournal
└── KyvvuConfigError
    ├── MissingExtra          also an ImportError
    ├── TaskStateError
    │   └── TaskClosedError
    └── LoadError             also a ValueError
        ├── PolicyLoadError
        └── TemplateError
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kyvvu_core.engine import EvalResult
    from kyvvu_core.vocabulary.approval import Call


class KyvvuError(Exception):
    """The base of every error that Kyvvu raises."""


class KyvvuValidationError(KyvvuError, ValueError):
    """A kind, verb, id or value is outside the vocabulary."""


class JournalError(KyvvuError):
    """A record could not be written or read."""


class NoJournal(JournalError):
    """Nothing has been stored at that location."""


class KyvvuConfigError(KyvvuError):
    """A setting is wrong, or a call came without what it needs."""


class TaskStateError(KyvvuConfigError):
    """The task is not in a state that allows this call."""


class TaskClosedError(TaskStateError):
    """The task has ended."""


class LoadError(KyvvuConfigError, ValueError):
    """An input was refused whole. `errors` has one entry per problem."""

    def __init__(self, summary: str, errors: Sequence[str] = ()) -> None:
        super().__init__(summary, errors)
        self.summary = summary
        self.errors = list(errors)

    def __str__(self) -> str:
        return "\n  - ".join([self.summary, *self.errors])


class PolicyLoadError(LoadError):
    """A policy set was refused."""


class TemplateError(LoadError):
    """A template was refused."""


class KyvvuBlockedError(KyvvuError):
    """A policy stopped a step before it ran.

    The text may reach a model or a log, so it holds no argument values.
    """

    def __init__(self, result: EvalResult, step_name: str = "", call: Call | None = None) -> None:
        super().__init__(result.block_text(step_name))
        self.result = result
        self.step_name = step_name
        self.call = call

    @property
    def approvable(self) -> bool:
        """Whether a person's approval of this very call would clear the block."""
        return self.result.approvable

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result, self.step_name, self.call)


class MissingExtra(KyvvuConfigError, ImportError):
    """A framework or driver is not installed, or not in a version that works."""


def missing_extra(needed_by: str, extra: str) -> MissingExtra:
    return MissingExtra(
        f"{needed_by} needs the `{extra}` extra: pip install '/path/to/clone[{extra}]', "
        f"or pip install 'kyvvu-suite[{extra}] @ git+<url>'"
    )


class GateDenied(Exception):
    """Raise this in your own gate function to record a denial."""


class KyvvuWarning(UserWarning):
    """A step violated a policy below `critical`, and runs."""
