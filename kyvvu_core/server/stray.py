"""What a browser gets at an address that is not a page. It is never JSON."""

from __future__ import annotations

from contextlib import suppress

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from kyvvu_core.server.browser import page, session_key
from kyvvu_core.vocabulary.errors import JournalError

_NEAREST_PAGE = {
    "approvals": "/inbox",
    "inbox": "/inbox",
    "policies": "/in-force",
    "limits": "/in-use",
    "in-use": "/in-use",
    "stops": "/agents",
    "switch": "/agents",
    "signin": "/",
    "signout": "/",
}


def stray_page(request: Request, status: int) -> Response:
    section = request.scope["path"].removeprefix("/").partition("/")[0]
    if request.method == "GET" and section in _NEAREST_PAGE:
        return RedirectResponse(_NEAREST_PAGE[section], 303)
    with suppress(JournalError):  # The page then only lacks its menu.
        request.scope["key"] = session_key(request)
    if status == 404:
        detail = "There is no page at this address."
    else:
        detail = "This address is for programs, which send a key with each request."
    return page(request, "problem", status, detail=detail, code=status)
