"""The task's history and the audit log."""

from kyvvu_core.journal.events import Event
from kyvvu_core.journal.journal import Journal

__all__ = ["Event", "Journal"]
