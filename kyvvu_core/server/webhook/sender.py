"""Delivers events to one URL, signed as https://www.standardwebhooks.com says."""

from __future__ import annotations

import hmac
import logging
import time
from base64 import b64decode, b64encode
from contextlib import suppress

import httpx

from kyvvu_core.remote.connection import http_url, is_loopback, retry_after
from kyvvu_core.server.webhook.queue import Delivery, Queue
from kyvvu_core.vocabulary.errors import KyvvuConfigError

logger = logging.getLogger("kyvvu")

LONGEST_RETRY_SECONDS = 300
_TIMEOUT_SECONDS = 5


class Receiver:
    """Its URL is never shown, since Slack's and Teams' are secrets."""

    def __init__(self, url: str, secret: str | None) -> None:
        self._url, self._key = checked_url("KV_WEBHOOK_URL", url), _signing_key(secret)
        try:
            self._client = httpx.Client(
                verify=httpx.create_ssl_context(),
                timeout=_TIMEOUT_SECONDS,
                trust_env=not is_loopback(self._url.host),
            )
        except (OSError, httpx.InvalidURL, ValueError, ImportError):
            # Without httpx's words, which can hold the proxy's password.
            raise KyvvuConfigError(
                "KV_WEBHOOK_URL cannot be used with this SSL_CERT_FILE or proxy variable"
            ) from None

    def post(self, id: str, body: bytes) -> httpx.Response:
        """It follows no redirect, and does not read the reply's body."""
        now = int(time.time())
        signature = hmac.digest(self._key, f"{id}.{now}.".encode() + body, "sha256")
        headers = {
            "Content-Type": "application/json",
            "User-Agent": "kyvvu",
            "webhook-id": id,
            "webhook-timestamp": str(now),
            "webhook-signature": f"v1,{b64encode(signature).decode()}",
        }
        with self._client.stream("POST", self._url, content=body, headers=headers) as response:
            return response


class Sender:
    def __init__(self, receiver: Receiver, queue: Queue) -> None:
        self._receiver, self._queue = receiver, queue
        self._last_failure: str | None = None

    def send_next(self) -> float:
        """Try the next event that is due. Gives the pause until the one after it."""
        if not (delivery := self._queue.take()):
            return 0.25
        try:
            response = self._receiver.post(delivery.id, delivery.body)
        except httpx.HTTPError as error:
            return self._failed(delivery, f"did not answer ({type(error).__name__})", 1.0)
        if not response.is_success:
            return self._failed(delivery, f"answered {response.status_code}", retry_after(response))
        self._queue.mark_delivered(delivery.id)
        self._last_failure = None
        return 0.0

    def _failed(self, delivery: Delivery, cause: str, pause: float) -> float:
        backoff = min(2**delivery.earlier_tries, LONGEST_RETRY_SECONDS)
        self._queue.retry(delivery.id, max(backoff, pause))
        if cause != self._last_failure:
            logger.warning("kyvvu: the webhook %s. Its events wait, and are tried again", cause)
        self._last_failure = cause
        return pause


def checked_url(variable: str, text: str) -> httpx.URL:
    if (url := http_url(text)) is None:
        raise KyvvuConfigError(f"{variable} must look like https://host/path")
    return url


def _signing_key(secret: str | None) -> bytes:
    text = (secret or "").strip().removeprefix("whsec_").rstrip("=")
    with suppress(ValueError):
        if len(key := b64decode(text + "=" * (-len(text) % 4), validate=True)) >= 16:
            return key
    raise KyvvuConfigError(
        "KV_WEBHOOK_URL needs a KV_WEBHOOK_SECRET: whsec_ and then at least 16 bytes in base64. "
        'Make one with: echo "whsec_$(openssl rand -base64 32)"'
    )
