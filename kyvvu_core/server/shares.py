"""Gives each key a share of a server process, so that one key cannot starve the others.

A key always has a rate of requests. A request's size says little about its cost, so while others
want the process too, a key is also charged the CPU time that it takes.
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
from functools import partial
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


class Allowance:
    """It grows by `per_second`, and what is not spent is saved, up to `most`."""

    def __init__(self, per_second: float, most: float) -> None:
        self._per_second, self._seconds_saved = per_second, most / per_second
        self._charges: deque[float] = deque()
        self.spend = self._charges.append
        """Worker threads call it too."""
        self._paid_until = -math.inf
        """When it will have covered all that was spent."""

    def seconds_in_debt(self) -> float:
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now - self._seconds_saved)
        while self._charges:
            self._paid_until += self._charges.popleft() / self._per_second
        return self._paid_until - now


class Share:
    """What one key is using: of requests with a body, or of those without."""

    def __init__(self, shares: Shares, key: Key, max_requests: int) -> None:
        self._shares, self._key, self._max_requests = shares, key, max_requests
        self._requests = self._bytes = 0
        self._rate = Allowance(shares.rate, shares.rate)
        self._cpu_time = Allowance(shares.fraction, SAVED_SECONDS)
        self._logged_at = -math.inf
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
            is_contended = await self.wait_for_turn(arrived)
            with nullcontext() if size <= SMALL_BODY else self._shares.giving_way():
                return await in_thread(
                    partial(self._charged, work) if is_contended else work, *arguments
                )

    async def wait_for_turn(self, arrived: float) -> bool:
        """True if the request's CPU time is to be charged."""
        await self._spend(self._rate, 1, arrived, "has sent more requests than its rate allows")
        if not self._shares.is_contended(self._key):
            return False
        cause = "has used more than its share of the server"
        await self._spend(self._cpu_time, REQUEST_SECONDS, arrived, cause)
        # A short job pauses the event loop, so let other keys' requests in first.
        await asyncio.sleep(0)
        return True

    def _charged(self, work: Callable[..., ResultT], *arguments: Any) -> ResultT:
        began = time.thread_time()
        try:
            return work(*arguments)
        finally:
            self._cpu_time.spend(time.thread_time() - began)

    async def _spend(self, allowance: Allowance, amount: float, arrived: float, cause: str) -> None:
        while (seconds := allowance.seconds_in_debt()) > 0:
            if time.monotonic() + seconds > arrived + PATIENCE_SECONDS:
                self._refuse(cause, seconds)
            await asyncio.sleep(max(seconds, 0.001))
        allowance.spend(amount)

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
    def __init__(self, fraction: float, rate: float) -> None:
        self.rate = rate
        """One key's requests a second, alone or not."""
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
