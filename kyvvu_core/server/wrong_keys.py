"""Logs requests with a wrong key, and slows down whoever keeps sending them.

Only those requests wait. Behind a proxy everyone has one address, and a right key must still work.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import Counter

from fastapi import Request

logger = logging.getLogger("kyvvu")

FREE_TRIES = 20
"""For each address, in a minute."""
_LONGEST_DELAY_SECONDS = 2.0
_MAX_ADDRESSES = 100


class WrongKeys:
    def __init__(self) -> None:
        self.total = 0
        self._tries: Counter[str] = Counter()
        self._minute_began = -math.inf

    async def slow_down(self, request: Request) -> None:
        """Call it before the 401 is sent. The key is never logged: it may be nearly a right one."""
        if time.monotonic() - self._minute_began > 60:
            self._tries, self._minute_began = Counter(), time.monotonic()
        address = request.client.host if request.client else "an unknown address"
        if address not in self._tries and len(self._tries) >= _MAX_ADDRESSES:
            address = "other addresses"
        self.total += 1
        self._tries[address] += 1
        tries = self._tries[address]
        if tries == 1:
            logger.warning("kyvvu: a wrong or revoked key came from %s", address)
        elif tries == FREE_TRIES + 1:
            logger.warning("kyvvu: %d wrong keys came from %s, so they are slowed", tries, address)
        if tries > FREE_TRIES:
            await asyncio.sleep(min((tries - FREE_TRIES) * 0.01, _LONGEST_DELAY_SECONDS))
