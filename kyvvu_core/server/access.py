"""Who may call a route, and how much they may send. Both are settled before a body is parsed."""

from __future__ import annotations

import math
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar, get_type_hints

import orjson
from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from kyvvu_core.server.keys import Key, Role
from kyvvu_core.server.service import Service
from kyvvu_core.server.threads import for_agent, off_loop

MAX_BODY = 16 * 2**20
MAX_UPLOAD = 256 * 2**20
MAX_FORM = 16 * 2**10
_READ_BEFORE_KEY = 64 * 2**10
Handler = Callable[[Request], Coroutine[Any, Any, Response]]


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def key_of(request: Request) -> Key:
    key: Key = request.state.key
    return key


def bearer_key(request: Request) -> Key | None:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return service_of(request).keys.find(secret.strip()) if scheme.lower() == "bearer" else None


def _declared_length(request: Request) -> float:
    declared = request.headers.get("content-length", "")
    return int(declared[:20]) if declared.isdecimal() else math.nan


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    if not _declared_length(request) > limit:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                break
        else:
            return bytes(body)
    raise HTTPException(413, f"The body is larger than the limit of {limit:,} bytes")


class GuardedRoute(APIRoute):
    roles: ClassVar[tuple[Role, ...]]
    limit: ClassVar[int]

    def identify(self, request: Request) -> Key | None:
        return bearer_key(request)

    def admit(self, request: Request) -> None:
        if not (key := self.identify(request)):
            raise HTTPException(
                401,
                "This needs a valid key, sent as `Authorization: Bearer KvKey-...`",
                {"WWW-Authenticate": "Bearer"},
            )
        if key.role not in self.roles:
            needed = " or ".join(self.roles)
            raise HTTPException(403, f"This needs the role {needed}; the key's is {key.role}")
        request.state.key = key

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            await off_loop(self.admit, request)
            if request.method == "POST":
                # Where Starlette keeps a body that has been read.
                request._body = await read_body(request, self.limit)
            return await handle(request)

        return guarded


class WorkerRoute(GuardedRoute):
    """For a plain function of `(body, request)`, which gives a model or JSON.

    The key, the parsing and the work take one trip to a thread, since the trips cost more than
    a decision does. So a large body does not hold up the event loop either.
    """

    def get_route_handler(self) -> Handler:
        model: type[BaseModel] = get_type_hints(self.endpoint)["body"]

        def work(request: Request, content: bytes) -> Response:
            self.admit(request)
            try:
                body = model.model_validate(from_json(content))
            except ValidationError as error:
                found = error.errors(include_input=False, include_context=False)
                raise RequestValidationError(
                    [{**each, "loc": ("body", *each["loc"])} for each in found]
                ) from None
            except ValueError as error:
                problem = {"type": "json_invalid", "loc": ("body",), "msg": str(error)}
                raise RequestValidationError([problem]) from None
            answer = self.endpoint(body, request)
            return json_response(answer.model_dump() if isinstance(answer, BaseModel) else answer)

        async def handle(request: Request) -> Response:
            service, is_small = service_of(request), _declared_length(request) <= _READ_BEFORE_KEY
            if not is_small:
                await off_loop(self.admit, request)
            # Waits for a network are better had side by side.
            run = service.lane.run if is_small and not service.database.is_remote else for_agent
            return await run(work, request, await read_body(request, self.limit))

        return handle


def json_response(value: object, status: int = 200) -> Response:
    return Response(orjson.dumps(value), status, media_type="application/json")


def only(
    *roles: Role, limit: int = MAX_BODY, base: type[GuardedRoute] = GuardedRoute
) -> type[APIRoute]:
    return type(base.__name__, (base,), {"roles": roles, "limit": limit})
