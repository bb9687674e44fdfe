"""Who may call a route, and how much they may send. Both are settled before a body is parsed."""

from __future__ import annotations

import math
import time
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, get_type_hints

import orjson
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ValidationError, create_model
from pydantic_core import from_json

from kyvvu_core.server.keys import Key, Role
from kyvvu_core.server.models import check_value_count
from kyvvu_core.server.service import Service
from kyvvu_core.server.shares import SMALL_BODY
from kyvvu_core.server.threads import run_in_agents_pool
from kyvvu_core.vocabulary.conversions import MAX_VALUES
from kyvvu_core.vocabulary.values import JsonObject, shorten

MAX_BODY = 16 * 2**20
MAX_UPLOAD = 256 * 2**20
Handler = Callable[[Request], Coroutine[Any, Any, Response]]


def service_of(request: Request) -> Service:
    service: Service = request.app.service
    return service


def key_of(request: Request) -> Key:
    key: Key = request.scope["key"]
    return key


def bearer_key(request: Request) -> Key | None:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return service_of(request).keys.find(secret.strip()) if scheme.lower() == "bearer" else None


def router_for(
    *roles: Role,
    identify: Callable[[Request], Key | None] = bearer_key,
    limit: int = MAX_BODY,
    **options: Any,
) -> APIRouter:
    """A router whose routes need a key of one of these roles, and take `limit` bytes at most."""

    def admit(request: Request) -> None:
        if not (key := identify(request)):
            cause = "This needs a valid key, sent as `Authorization: Bearer KvKey-...`"
            raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})
        if key.role not in roles:
            needed = " or ".join(roles)
            raise HTTPException(403, f"This needs the role {needed}; the key's is {key.role}")
        request.scope["key"] = key

    async def take_turn(request: Request) -> AsyncIterator[None]:
        """For the routes that take no JSON. `_json_handler` does this for the others."""
        share = service_of(request).shares.of(key_of(request), has_body=False)
        with share.in_progress():
            await share.wait_for_turn(time.monotonic())
            yield

    class Route(APIRoute):
        def get_route_handler(self) -> Handler:
            if "body" in self.endpoint.__annotations__:
                return _json_handler(self.endpoint, admit, limit)
            return super().get_route_handler()

    in_openapi = Depends(HTTPBearer(scheme_name="key", auto_error=False))
    dependencies = [in_openapi, Depends(admit), Depends(take_turn)]
    return APIRouter(route_class=Route, dependencies=dependencies, **options)


def _json_handler(
    endpoint: Callable[..., Any], admit: Callable[[Request], None], limit: int
) -> Handler:
    """FastAPI would parse a body of any size, on the event loop, before it looks at the key.

    Here the key, the parsing and the work take one trip to a thread, since the trips cost more
    than a decision does.
    """
    hints = get_type_hints(endpoint, include_extras=True)
    fields: JsonObject = {name: (hints[name], ...) for name in hints.keys() - {"request", "return"}}
    parameters = create_model("Parameters", **fields)

    def work(request: Request, content: bytes) -> Response:
        admit(request)
        try:
            given = parameters(body=_parsed(content), **request.path_params)
        except ValidationError as error:
            if error.error_count() > 1000:
                raise HTTPException(422, f"{error.error_count():,} fields are wrong") from None
            raise HTTPException(422, problems(error.errors())) from None
        answer = endpoint(request=request, **vars(given))
        return json_response(answer.model_dump() if isinstance(answer, BaseModel) else answer)

    async def handle(request: Request) -> Response:
        service, size = service_of(request), _declared_length(request)
        is_small, header = size <= SMALL_BODY, request.headers.get("authorization", "")
        if not (share := is_small and service.shares.of_header(header)):
            await run_in_threadpool(admit, request)
            share = service.shares.keep_header(header, key_of(request))
        # With PostgreSQL most of the time is spent waiting, which threads can do side by side.
        run = (
            service.short_jobs.run
            if is_small and not service.database.is_remote
            else run_in_agents_pool
        )
        with share.in_progress(int(size) if size <= limit else 0):
            content = await read_body(request, limit)
            return await share.run(len(content), run, work, request, content)

    return handle


def _declared_length(request: Request) -> float:
    return float(request.headers.get("content-length", math.nan))


async def read_body(request: Request, limit: int) -> bytes:
    """The whole body. Starlette's own limit would answer in plain text, and not name the size."""
    body, size = bytearray(), _declared_length(request)
    while not size > limit:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "The body was cut short")
        body += message["body"]
        if (size := len(body)) <= limit and not message["more_body"]:
            return bytes(body)
    raise HTTPException(413, f"The body is larger than the limit of {limit:,} bytes")


def _parsed(content: bytes) -> object:
    try:
        check_value_count(content, MAX_VALUES)
        return from_json(content.removeprefix(BOM_UTF8))
    except ValueError as error:
        problem = {"type": "json_invalid", "loc": ["body"], "msg": str(error)}
        raise HTTPException(422, [problem]) from None


def problems(errors: Sequence[Any]) -> list[JsonObject]:
    """Pydantic's errors without their input, which may be large or secret."""
    return [
        {
            "type": each["type"],
            "loc": [part if isinstance(part, int) else shorten(part) for part in each["loc"]],
            "msg": shorten(each["msg"], 500),
        }
        for each in errors[:50]
    ]


def json_response(value: object, status: int = 200) -> Response:
    return Response(orjson.dumps(value), status, media_type="application/json")
