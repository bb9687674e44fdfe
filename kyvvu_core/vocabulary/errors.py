"""Every exception and warning that Kyvvu raises.

KyvvuError
├── KyvvuBlockedError         in engine/result.py, beside the verdict that it carries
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
    """A step violated a policy that only warns, or something else needs the developer's eye."""
