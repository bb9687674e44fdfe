"""Requests to one server, with one key."""

from __future__ import annotations

import ipaddress
import re
from typing import Any

import orjson

from kyvvu_core.errors import KyvvuConfigError, KyvvuError, missing_extra
from kyvvu_core.values import printable, shorten

try:
    import httpx
except ImportError as error:
    raise missing_extra("api_url", "remote") from error

KEY_FORM = re.compile(r"KvKey-[A-Za-z0-9_-]{1,200}")


class Unreachable(KyvvuError):
    """The server did not answer, or something else answered for it."""


class Refused(KyvvuError):
    """The server answered no, and would again."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status, self.is_about_key = status, status in (401, 403)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Connection:
    def __init__(self, url: object, key: object) -> None:
        try:
            parts = httpx.URL(str(url).strip())
        except httpx.InvalidURL:
            parts = httpx.URL()
        is_plain = parts.host and not (parts.userinfo or parts.query or parts.fragment)
        if parts.scheme not in ("http", "https") or not is_plain or (parts.port or 0) > 65535:
            raise KyvvuConfigError(
                "api_url must look like https://host:port, with no password or query"
            )
        self._is_local = is_loopback(parts.host)
        if parts.scheme == "http" and not self._is_local:
            raise KyvvuConfigError(
                f"api_url would send the key in clear to {parts.host}. Use https://, or loopback."
            )
        if not isinstance(key, str) or not KEY_FORM.fullmatch(key.strip()):
            raise KyvvuConfigError(
                "api_url needs an api_key (KV_API_KEY) that begins with KvKey-. "
                "On the server, `kyvvu keys create NAME --role agent` makes one."
            )
        self.url, self.key = str(parts).rstrip("/"), key.strip()
        self.open()

    def open(self) -> None:
        """Also after a fork, since the old sockets are the parent's."""
        uses_tls = self.url.startswith("https")
        self._client = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"},
            # A proxy named in the environment would be given the key in clear.
            trust_env=uses_tls,
            # Loading certificates is slow, and plain HTTP has no use for them.
            verify=uses_tls,
            # Each step that waits for a person holds a connection.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=30),
        )

    def close(self) -> None:
        self._client.close()

    def call(self, path: str, body: object = None, *, seconds: float = 30.0) -> Any:
        """GET, or POST if there is a `body`. It follows no redirect."""
        method, content = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        timeout = httpx.Timeout(seconds, connect=min(seconds, 5.0))
        try:
            response = self._client.request(method, path, content=content, timeout=timeout)
        except httpx.HTTPError as error:
            raise Unreachable(f"{self.url} did not answer: {error!r}") from None
        status = response.status_code
        try:
            answer = orjson.loads(response.content)
        except ValueError:
            answer = None
        if status == 200 and isinstance(answer, dict):
            return answer
        detail = answer.get("detail", "") if isinstance(answer, dict) else "not Kyvvu's answer"
        cause = f"{self.url} answered {status}: {printable(shorten(str(detail), 300))}"
        if status in (401, 403, 409, 413, 422, 429):
            raise Refused(status, cause)
        raise Unreachable(cause)
