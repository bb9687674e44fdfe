"""Where a search gives up."""

import time

SECONDS = 10.0
MAX_STEPS = 5_000
MAX_STATES = 2_000_000


class SearchStopped(Exception):
    """The search cannot go on. The text says why."""


class Deadline:
    """Counts this thread's own time, so that a busy machine or process gives the same answers."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.end = time.thread_time() + seconds

    def check(self) -> None:
        if time.thread_time() > self.end:
            raise SearchStopped(f"the limit of {self.seconds:g} s was reached")
