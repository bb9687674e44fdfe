"""Gives each key a share of a server process, so that one key cannot starve the others.

A request's size says little about its cost, so a key is charged the CPU time that it takes.
All but `Share._charged` runs on the event loop, and needs no lock.
"""

from __future__ import annotations

import asyncio
import logging
import math
import sys
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn, TypeVar

from fastapi import HTTPException

from kyvvu_core.server.keys import Key

logger = logging.getLogger("kyvvu")

SAVED_SECONDS = 1.0
"""The CPU time that a key can use at once, after it has been quiet."""
PATIENCE_SECONDS = 1.0
"""How long a request waits for its key to be within its share again."""
CONTENDED_SECONDS = 10.0
"""A key is charged for this long after another key's last request with a body."""
REQUEST_SECONDS = 0.0003
"""Charged for each request, since its work on the event loop cannot be timed."""
SMALL_BODY = 64 * 2**10
MAX_REQUESTS = 256
MAX_BYTES = 64 * 2**20
MAX_READS = 2000
"""Above the inbox's limit, since each call that waits there holds a request."""
_MAX_HEADERS_KEPT = 10_000
_LOG_EVERY_SECONDS = 60
ResultT = TypeVar("ResultT")


class Share:
    """What one key is using: of requests with a body, or of those without."""

    def __init__(self, shares: Shares, key: Key, max_requests: int) -> None:
        self._shares, self._key, self._max_requests = shares, key, max_requests
        self._requests = self._bytes = 0
        self._charges: deque[float] = deque()
        """Worker threads add to it."""
        self._paid_until = self._logged_at = -math.inf
        """When its share will have covered all that it has used."""
        # Large steps that run side by side only take the interpreter from everyone else.
        self._small_lane, self._large_lane = asyncio.Semaphore(8), asyncio.Semaphore(1)

    @contextmanager
    def in_progress(self, size: int = 0) -> Iterator[None]:
        """Count a request, from before its body is read. One alone may have any size."""
        if self._requests >= self._max_requests or (
            self._bytes and size > SMALL_BODY and self._bytes + size > MAX_BYTES
        ):
            self._refuse("has too many requests in progress", 1)
        self._requests, self._bytes = self._requests + 1, self._bytes + size
        try:
            yield
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size

    async def run(
        self,
        size: int,
        in_thread: Callable[..., Awaitable[ResultT]],
        work: Callable[..., ResultT],
        *arguments: Any,
    ) -> ResultT:
        """Do the `work` for a body of that size, when it is the request's turn."""
        arrived = self._shares.note_request(self._key)
        async with self._small_lane if size <= SMALL_BODY else self._large_lane:
            if not self._shares.is_contended(self._key):
                return await in_thread(work, *arguments)
            await self._wait_for_share(arrived)
            # A short job pauses the event loop, so let other keys' requests in first.
            await asyncio.sleep(0)
            with nullcontext() if size <= SMALL_BODY else self._shares.giving_way():
                return await in_thread(self._charged, work, *arguments)

    async def read(self) -> None:
        """Wait for the turn of a request with no body."""
        if self._shares.is_contended(self._key):
            await self._wait_for_share(time.monotonic())

    def _charged(self, work: Callable[..., ResultT], *arguments: Any) -> ResultT:
        began = time.thread_time()
        try:
            return work(*arguments)
        finally:
            self._charges.append(time.thread_time() - began)

    async def _wait_for_share(self, arrived: float) -> None:
        while (seconds := self._seconds_in_debt()) > 0:
            if time.monotonic() + seconds > arrived + PATIENCE_SECONDS:
                self._refuse("has used more than its share of the server", seconds)
            await asyncio.sleep(max(seconds, 0.001))
        self._charges.append(REQUEST_SECONDS)

    def _seconds_in_debt(self) -> float:
        now, fraction = time.monotonic(), self._shares.fraction
        self._paid_until = max(self._paid_until, now - SAVED_SECONDS / fraction)
        while self._charges:
            self._paid_until += self._charges.popleft() / fraction
        return self._paid_until - now

    def _refuse(self, cause: str, seconds: float) -> NoReturn:
        self._shares.refused[self._key.role] += 1
        if time.monotonic() - self._logged_at > _LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            logger.warning("kyvvu: the key %s of %r %s", self._key.id, self._key.name, cause)
        raise OverShare(f"This key {cause}, so nothing was done. Send it again later.", seconds)


class OverShare(HTTPException):
    HELD_SECONDS = 1.0
    """The reply waits, or a client that ignores Retry-After would flood all the faster."""

    def __init__(self, cause: str, seconds: float) -> None:
        super().__init__(429, cause, {"Retry-After": str(math.ceil(seconds))})


class Shares:
    def __init__(self, fraction: float) -> None:
        self.fraction = fraction
        """Of the process's time, which one key may use while another wants it too."""
        self.refused: Counter[str] = Counter()
        """By the key's role."""
        self._shares: dict[tuple[str, bool], Share] = {}
        self._by_header: dict[str, Share] = {}
        self._giving_way, self._usual_interval = 0, sys.getswitchinterval()
        self._latest_key = ""
        self._latest_at = self._other_at = -math.inf
        """When that key last sent a body, and when any other did."""

    def of(self, key: Key, has_body: bool) -> Share:
        """Reads are counted apart, so that an agent in a loop still learns that it is stopped."""
        if (key.id, has_body) not in self._shares:
            self._shares[key.id, has_body] = Share(
                self, key, MAX_REQUESTS if has_body else MAX_READS
            )
        return self._shares[key.id, has_body]

    def of_header(self, authorization: str) -> Share | None:
        """This saves a trip to a thread. It admits nobody: each request's key is still checked."""
        return self._by_header.get(authorization)

    def keep_header(self, authorization: str, key: Key) -> Share:
        if len(self._by_header) >= _MAX_HEADERS_KEPT:
            self._by_header.clear()
        self._by_header[authorization] = share = self.of(key, has_body=True)
        return share

    def forget_header(self, authorization: str) -> None:
        self._by_header.pop(authorization, None)

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Have threads take shorter turns during a large step. Always doing so slows small ones."""
        self._giving_way += 1
        sys.setswitchinterval(0.001)
        try:
            yield
        finally:
            self._giving_way -= 1
            if not self._giving_way:
                sys.setswitchinterval(self._usual_interval)

    def note_request(self, key: Key) -> float:
        """Gives the time."""
        if key.id != self._latest_key:
            self._latest_key, self._other_at = key.id, self._latest_at
        self._latest_at = time.monotonic()
        return self._latest_at

    def is_contended(self, key: Key) -> bool:
        other_at = self._other_at if key.id == self._latest_key else self._latest_at
        return time.monotonic() - other_at < CONTENDED_SECONDS
