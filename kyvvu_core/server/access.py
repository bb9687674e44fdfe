"""Who may call a route, and how much they may send. Both are settled before a body is parsed."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute

from kyvvu_core.server.keys import Key, Role
from kyvvu_core.server.service import Service

MAX_BODY = 16 * 2**20
MAX_UPLOAD = 256 * 2**20
MAX_FORM = 16 * 2**10
ResultT = TypeVar("ResultT")
_workers = ThreadPoolExecutor(32, "kyvvu")


async def off_loop(function: Callable[..., ResultT], *arguments: Any) -> ResultT:
    """Every call to the store goes through here, since any of them can wait."""
    return await asyncio.get_running_loop().run_in_executor(_workers, function, *arguments)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def key_of(request: Request) -> Key:
    key: Key = request.state.key
    return key


async def bearer_key(request: Request) -> Key | None:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return None
    return await off_loop(service_of(request).keys.find, secret.strip())


async def read_body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"The body is larger than the limit of {limit:,} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:20]) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


class GuardedRoute(APIRoute):
    roles: ClassVar[tuple[Role, ...]]
    limit: ClassVar[int]

    async def identify(self, request: Request) -> Key | None:
        return await bearer_key(request)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            if not (key := await self.identify(request)):
                raise HTTPException(
                    401,
                    "This needs a valid key, sent as `Authorization: Bearer KvKey-...`",
                    {"WWW-Authenticate": "Bearer"},
                )
            if key.role not in self.roles:
                needed = " or ".join(self.roles)
                raise HTTPException(403, f"This needs the role {needed}; the key's is {key.role}")
            request.state.key = key
            if request.method == "POST":
                # Where Starlette keeps a body that has been read.
                request._body = await read_body(request, self.limit)
            return await handle(request)

        return guarded


def only(
    *roles: Role, limit: int = MAX_BODY, base: type[GuardedRoute] = GuardedRoute
) -> type[APIRoute]:
    return type(base.__name__, (base,), {"roles": roles, "limit": limit})
