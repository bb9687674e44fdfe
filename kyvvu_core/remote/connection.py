"""Requests to one server, with one key."""

from __future__ import annotations

import ipaddress
import re
import time
import urllib.request
from contextlib import closing, suppress
from typing import Any

import orjson

from kyvvu_core.vocabulary.errors import KyvvuConfigError, KyvvuError, missing_extra
from kyvvu_core.vocabulary.values import printable, shorten

try:
    import httpx
except ImportError as error:
    raise missing_extra("api_url", "remote") from error

KEY_FORM = re.compile(r"KvKey-[A-Za-z0-9_-]{1,200}")
MAX_REPLY = 64 * 2**20
LONGEST_RETRY_AFTER = 300


class Unreachable(KyvvuError):
    """The server did not answer, or something else answered for it."""


class Refused(KyvvuError):
    """The server answered no, and would again."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def retry_after(response: httpx.Response) -> float:
    """The seconds that a reply asks us to wait. One, if it names no number."""
    seconds = response.headers.get("retry-after", "")
    return min(max(float(seconds), 1), LONGEST_RETRY_AFTER) if seconds.isdecimal() else 1


def http_url(text: object) -> httpx.URL | None:
    """None unless a request could be sent there."""
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(str(text).strip())
        # httpx takes names that the resolver would raise on, such as `a..b`.
        has_address = url.host.encode("idna") and 0 <= (url.port or 0) < 2**16
        if has_address and url.scheme in ("http", "https"):
            return url
    return None


def _checked_url(url: object) -> httpx.URL:
    parts = http_url(url)
    if parts is None or parts.userinfo or set("?#") & set(str(url)):
        raise KyvvuConfigError(
            "api_url must look like https://host:port, with no password or query"
        )
    if parts.scheme == "http" and not is_loopback(parts.host):
        raise KyvvuConfigError(
            f"api_url would send the key in clear to {parts.host}. Use https://, or loopback."
        )
    return parts


def _proxy(url: httpx.URL) -> str | None:
    """The proxy that the environment names, if any. It gets only a TLS tunnel, never loopback."""
    if is_loopback(url.host) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    named = urllib.request.getproxies()
    proxy = named.get("https") or named.get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


class Connection:
    """Uses httpx's bare transport, since its client would log each request in the user's log."""

    def __init__(self, url: object, key: object) -> None:
        parts = _checked_url(url)
        if not isinstance(key, str) or not KEY_FORM.fullmatch(key.strip()):
            raise KyvvuConfigError(
                "api_url needs an api_key (KV_API_KEY) that begins with KvKey-. "
                "On the server, `kyvvu keys create NAME --role agent` makes one."
            )
        self.url, self.key = str(parts).rstrip("/"), key.strip()
        # Where no hosts file has the name, a resolver could send the key in clear anywhere.
        self._address = re.sub("^http://localhost", "http://127.0.0.1", self.url)
        self._headers = {
            "Host": parts.netloc.decode(),
            "Authorization": f"Bearer {self.key}",
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
            "User-Agent": "kyvvu",
        }
        self._proxy = _proxy(parts)
        self._not_before = {"GET": 0.0, "POST": 0.0}
        """After a 429. The server limits the two apart, and news of a stop comes by GET."""
        self.open()

    def open(self) -> None:
        """Make a new pool of sockets. That is needed again after a fork, and gevent's patch."""
        try:
            # Loading certificates is slow, and plain HTTP has no use for them.
            tls = httpx.create_ssl_context(verify=self.url.startswith("https"))
        except OSError as error:
            raise KyvvuConfigError(f"api_url cannot use SSL_CERT_FILE: {error}") from None
        # Each step that waits for a person holds a connection.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=30)
        try:
            self._transport = httpx.HTTPTransport(tls, proxy=self._proxy, limits=limits)
        except (httpx.InvalidURL, ValueError, ImportError):
            # Without httpx's words, which can hold the proxy's password.
            raise KyvvuConfigError(
                "api_url cannot use the proxy in HTTPS_PROXY or ALL_PROXY. It must look like "
                "http://host:port, or socks5://host:port with httpx[socks] installed."
            ) from None

    def close(self) -> None:
        self._transport.close()

    def call(self, path: str, body: object = None, *, seconds: float = 30.0) -> Any:
        """GET, or POST if there is a `body`. It follows no redirect.

        After a 429 it waits as told and tries again. A wait beyond `seconds` counts as an outage.
        """
        method, deadline = "GET" if body is None else "POST", time.monotonic() + seconds
        request = httpx.Request(
            method,
            self._address + path,
            headers=self._headers,
            content=None if body is None else orjson.dumps(body),
            extensions={"timeout": httpx.Timeout(seconds, connect=5.0).as_dict()},
        )
        while self._not_before[method] < deadline:
            if (pause := self._not_before[method] - time.monotonic()) > 0:
                time.sleep(pause)
            try:
                with closing(self._transport.handle_request(request)) as response:
                    answer = self._read(response, seconds)
            except httpx.HTTPError as error:
                raise Unreachable(f"{self.url} did not answer: {error!r}") from None
            is_inbox_full = path == "/approvals" and "retry-after" not in response.headers
            if response.status_code != 429 or is_inbox_full:
                return self._checked(response.status_code, answer)
            self._not_before[method] = time.monotonic() + retry_after(response)
        raise Unreachable(f"{self.url} answered 429: this key has to wait for its turn")

    def _checked(self, status: int, answer: object) -> Any:
        if status == 200 and isinstance(answer, dict):
            return answer
        detail = answer.get("detail", "") if isinstance(answer, dict) else "not Kyvvu's answer"
        cause = f"{self.url} answered {status}: {printable(shorten(str(detail), 300))}"
        if status in (401, 403, 409, 413, 422, 429):
            raise Refused(status, cause)
        raise Unreachable(cause)

    def _read(self, response: httpx.Response, seconds: float) -> object:
        """The reply's JSON, or None. httpx limits only the wait for each part, not the whole."""
        content, deadline = bytearray(), time.monotonic() + seconds
        for chunk in response.iter_raw():
            content += chunk
            if len(content) > MAX_REPLY or time.monotonic() > deadline:
                raise Unreachable(f"{self.url} sent a reply that is too large or too slow")
        try:
            return orjson.loads(content)
        except ValueError:
            return None
