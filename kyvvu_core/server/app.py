"""The application: its routes, and how errors become replies."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kyvvu_core import __version__
from kyvvu_core.capture import captured
from kyvvu_core.errors import JournalError, KyvvuValidationError, TaskStateError
from kyvvu_core.server import pages, rest
from kyvvu_core.server.access import WorkerRoute, json_response
from kyvvu_core.server.browser import problem_page, wants_page
from kyvvu_core.server.inbox import Conflict, InboxFull
from kyvvu_core.server.service import Service
from kyvvu_core.values import JsonObject, shorten

logger = logging.getLogger("kyvvu")

_STATUSES: dict[type[Exception], int] = {
    ClientDisconnect: 400,
    Conflict: 409,
    TaskStateError: 409,
    KyvvuValidationError: 422,
    InboxFull: 429,
}
_EXPECTED: tuple[type[Exception], ...] = (
    HTTPException,
    RequestValidationError,
    JournalError,
    *_STATUSES,
)
_AGENT_POSTS = {
    route.path: route.get_route_handler()
    for route in rest.agent_posts.routes
    if isinstance(route, WorkerRoute)
}


class _App(FastAPI):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """An agent's requests skip the routing and middleware, which cost more than a decision."""
        handle = scope.get("method") == "POST" and _AGENT_POSTS.get(scope["path"])
        if not handle:
            return await super().__call__(scope, receive, send)
        request = Request({**scope, "app": self, "route": None}, receive)
        try:
            response = await handle(request)
        except _EXPECTED as error:
            response = await _problem(request, error)
        await response(scope, receive, send)

    def openapi(self) -> JsonObject:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        return document


def create_app(service: Service) -> FastAPI:
    # FastAPI's own pages need no key, and load from a CDN.
    app = _App(title="Kyvvu", version=__version__, openapi_url=None, redirect_slashes=False)
    app.state.service = service
    for router in (*rest.ROUTERS, *pages.ROUTERS):
        app.include_router(router)
    for sort in _EXPECTED:
        app.add_exception_handler(sort, _problem)
    return app


async def _problem(request: Request, error: Exception) -> Response:
    detail: Any = str(error).replace(": use resume_task", "")
    headers = None
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError):
        # Without the input, which may be large or secret.
        found = error.errors()[:50]
        status = 422
        detail = [
            {"type": each["type"], "loc": each["loc"], "msg": shorten(each["msg"], 500)}
            for each in found
        ]
    elif isinstance(error, JournalError):
        logger.error("kyvvu: %s", error)
        status, detail = 503, "The journal cannot be used now. The server's log has the cause."
    else:
        status = next(code for sort, code in _STATUSES.items() if isinstance(error, sort))
    if wants_page(request):
        response = problem_page(request, status, detail)
    else:
        response = json_response({"detail": captured(detail)}, status)
    response.headers.update(headers or {})
    return response


def run(
    service: Service,
    listener: socket.socket,
    certificate: str | None,
    private_key: str | None,
    on_ready: Callable[[], None],
) -> None:
    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            service.is_stopping = True
            super().handle_exit(sig, frame)

    config = uvicorn.Config(
        create_app(service),
        log_level="warning",
        access_log=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=10,
        ssl_certfile=certificate,
        ssl_keyfile=private_key,
    )
    config.load()
    on_ready()
    with service.running():
        Server(config).run([listener])
