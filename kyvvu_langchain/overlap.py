"""Whether one conversation has had the process to itself.

A plain thread may be taking jobs from a queue that other runs fill. Unless it shows that it is not,
its calls count as its run's only while no other conversation has been under way.
"""

from __future__ import annotations

import threading
from collections import Counter


class Conversations:
    """The conversations that have a governed run or block under way, in all clients."""

    def __init__(self) -> None:
        self.alone: object | None = None
        """Stays the same object for as long as exactly one is under way. Otherwise it is None."""
        self._of_work: dict[object, object] = {}
        self._work_count: Counter[object] = Counter()
        self._lock = threading.Lock()

    def __contains__(self, conversation: object) -> bool:
        return conversation in self._work_count

    def begin(self, work: object, conversation: object) -> None:
        with self._lock:
            if work not in self._of_work:
                self._of_work[work] = conversation
                self._count(conversation, +1)

    def end(self, work: object) -> None:
        with self._lock:
            if work in self._of_work:
                self._count(self._of_work.pop(work), -1)

    def _count(self, conversation: object, change: int) -> None:
        before = len(self._work_count)
        self._work_count[conversation] += change
        if not self._work_count[conversation]:
            del self._work_count[conversation]
        if len(self._work_count) != before:
            self.alone = object() if len(self._work_count) == 1 else None


conversations = Conversations()
