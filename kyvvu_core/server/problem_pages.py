"""What a browser gets when something is wrong, or an address is not a page. It is never JSON."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from kyvvu_core.server import unsent
from kyvvu_core.server.browser import checked_form, local_path, page, session_key
from kyvvu_core.vocabulary.errors import JournalError

_NEAREST_PAGE = {
    "approvals": "/inbox",
    "inbox": "/inbox",
    "policies": "/in-force",
    "limits": "/in-use",
    "in-use": "/in-use",
    "task": "/tasks",
    "tasks": "/tasks",
    "stops": "/agents",
    "switch": "/agents",
    "signin": "/",
    "signout": "/",
}


async def problem_page(request: Request, status: int, detail: Any) -> Response:
    nearest = _NEAREST_PAGE.get(request.scope["path"].removeprefix("/").partition("/")[0])
    if "is_page" not in request.scope:
        if request.method == "GET" and nearest:
            return RedirectResponse(nearest, 303)
        with suppress(JournalError):  # The page then only lacks its menu.
            request.scope["key"] = await run_in_threadpool(session_key, request)
        for_programs = "This address is for programs, which send a key with each request."
        detail = "There is no page at this address." if status == 404 else for_programs
    elif status == 401:
        return await _sign_in_page(request)
    elif isinstance(detail, list):
        detail = "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in detail)
    return page(request, "problem", status, detail=detail, back=nearest)


async def _sign_in_page(request: Request) -> Response:
    """It leads back to the page that was wanted, or to that of a form which came too late."""
    path = request.url.path
    if request.method == "GET" or path == "/signout":
        target = f"{path}?{request.url.query}".rstrip("?") if request.method == "GET" else "/"
        error = unsent.NOT_GIVEN if unsent.read(request) else None
        return page(request, "signin", 401, next=local_path(target), error=error)
    form = {}
    with suppress(HTTPException):  # Nothing is kept of a form that another site sent.
        form = await checked_form(request)
    if answer := unsent.in_form(request, form):
        response = page(request, "signin", 401, next="/inbox", error=unsent.NOT_GIVEN)
        return unsent.keep(answer, response)
    error = "You were signed out, so nothing was done. Sign in, and do it again."
    return page(request, "signin", 401, next=local_path(form.get("next", "/")), error=error)
