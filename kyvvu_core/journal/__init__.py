"""The task's history, the crash-recovery state and the audit log."""

from kyvvu_core.journal.handle import StepHandle
from kyvvu_core.journal.journal import Journal
from kyvvu_core.journal.locations import Locations
from kyvvu_core.journal.store import CLOSING_KINDS, Behind, Event, TaskLog

__all__ = ["CLOSING_KINDS", "Behind", "Event", "Journal", "Locations", "StepHandle", "TaskLog"]
