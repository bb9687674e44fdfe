"""uvicorn, set up for one service."""

from __future__ import annotations

import re
from types import FrameType

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kyvvu_core.server.app import App
from kyvvu_core.server.service import Service

MAX_HEAD = 64 * 2**10
_UPGRADE = re.compile(rb"((?:[^\r\n]+\r\n)+?)upgrade:.*\n", re.IGNORECASE)


class _Protocol(HttpToolsProtocol):
    """httptools keeps headers of any size, and drops the body of a request that offers an upgrade.

    Java's client offers HTTP/2 in that way on every request.
    """

    _is_between_requests = True
    _held = 0

    def data_received(self, data: bytes) -> None:
        if self._is_between_requests and (offer := _UPGRADE.match(data)):
            data = offer[1] + data[offer.end() :]
        self._held += len(data)
        super().data_received(data)
        if self._held > MAX_HEAD and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than the limit of {MAX_HEAD:,} bytes")

    def on_message_begin(self) -> None:
        self._is_between_requests = False
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_between_requests, self._held = True, 0
        super().on_message_complete()


class Server(uvicorn.Server):
    def __init__(self, service: Service, certificate: str | None, private_key: str | None) -> None:
        """Raises `OSError` if the certificate cannot be used."""
        config = uvicorn.Config(
            App(service),
            http=_Protocol,
            ws="none",
            workers=1,  # Or it would read WEB_CONCURRENCY.
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=10,
            ssl_certfile=certificate,
            ssl_keyfile=private_key,
        )
        config.load()
        super().__init__(config)
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.stopping.set()
        super().handle_exit(sig, frame)
