"""The application: its routes, and how errors become replies."""

from __future__ import annotations

import asyncio
import logging
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from kyvvu_core.server import fleet_pages, pages, rest, task_pages
from kyvvu_core.server.access import json_response, problems
from kyvvu_core.server.browser import is_browser
from kyvvu_core.server.problem_pages import problem_page
from kyvvu_core.server.service import Service
from kyvvu_core.server.shares import OverShare
from kyvvu_core.version import __version__
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.errors import JournalError, KyvvuValidationError, TaskStateError

logger = logging.getLogger("kyvvu")

ROUTERS = (*rest.ROUTERS, *pages.ROUTERS, task_pages.router, fleet_pages.router)
_EXPECTED = (
    HTTPException,
    RequestValidationError,
    JournalError,
    KyvvuValidationError,
    TaskStateError,
)
_AGENT_POSTS = {
    route.path: route.get_route_handler()
    for route in rest.agents.routes
    if isinstance(route, APIRoute) and route.body_field
}


class App(FastAPI):
    def __init__(self, service: Service) -> None:
        super().__init__(
            title="Kyvvu",
            version=__version__,
            openapi_url=None,  # FastAPI's own pages need no key, and load from a CDN.
            redirect_slashes=False,
            exception_handlers=dict.fromkeys(_EXPECTED, _problem),
        )
        self.service = service
        for router in ROUTERS:
            self.include_router(router)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """An agent's requests skip the routing and middleware, which cost more than a decision."""
        handle = scope.get("method") == "POST" and _AGENT_POSTS.get(scope["path"])
        if not handle:
            return await super().__call__(scope, receive, partial(self._send, scope, send))
        request = Request({**scope, "app": self, "route": None}, receive)
        try:
            response = await handle(request)
        except _EXPECTED as error:
            response, send = await _problem(request, error), partial(self._send, scope, send)
        await response(scope, receive, send)

    async def _send(self, scope: Scope, send: Send, message: Message) -> None:
        """Every 401 passes here. One for a request that offered no key is not held up."""
        if message.get("status") == 401:
            request = Request(scope)
            if (header := request.headers.get("authorization")) or scope["path"] == "/signin":
                self.service.shares.forget_header(header or "")
                await self.service.wrong_keys.slow_down(request)
        await send(message)


async def _problem(request: Request, error: Exception) -> Response:
    if isinstance(error, OverShare):
        await asyncio.sleep(error.HELD_SECONDS)
    detail: Any
    match error:
        case HTTPException():
            status, detail = error.status_code, error.detail
        case RequestValidationError():
            status, detail = 422, problems(error.errors())
        case JournalError():
            logger.error("kyvvu: %s", error)
            status, detail = 503, "The journal cannot be used now. The server's log has the cause."
        case TaskStateError():
            status, detail = 409, str(error).replace(": use resume_task", "")
        case _:
            status, detail = 422, str(error)
    if "is_page" in request.scope or is_browser(request):
        response = await problem_page(request, status, detail)
    else:
        response = json_response({"detail": captured(detail)}, status)
    response.headers.update(getattr(error, "headers", None) or {})
    return response
