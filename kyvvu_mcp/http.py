"""Serves streamable HTTP. Each session has servers of its own, and many may share a task."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from kyvvu_core import KyvvuError, agent_key_checker, in_thread
from kyvvu_mcp.headers import repeated_parts, spellings
from kyvvu_mcp.protocol import (
    BAD_PARAMS,
    FAILED,
    MAX_BYTES,
    META,
    Json,
    RpcError,
    Send,
    encoded,
    parsed,
)
from kyvvu_mcp.session import Session

LOOPBACK = re.compile(r"(https?://)?(localhost|127\.0\.0\.1|\[::1\]|::1)(:\d+)?")
MAX_SESSIONS = 64
_HEADER_MISMATCH = -32020
_STATUS = {-32601: 404, -32021: 400, -32022: 400}
"""The stateless era gives these errors a status of their own."""
Caller = tuple[str | None, str | None]
"""The value of the task's header, and the name of the key."""


class Endpoint:
    def __init__(
        self, new_session: Callable[[Send, Caller], Session], needs_key: bool, task_header: str
    ) -> None:
        self._new_session, self._needs_key, self._task_header = new_session, needs_key, task_header
        self._key_checker, self._opening = cache(agent_key_checker), asyncio.Lock()
        self._sessions: dict[tuple[str, Caller], tuple[Session, asyncio.Queue[Json]]] = {}
        """The most recently used is last. The queue has the messages that are about no request."""
        self.app = Starlette(lifespan=self._lifespan, exception_handlers={KyvvuError: _refusal})
        self.app.add_route("/mcp", self._respond, ["GET", "POST", "DELETE"])

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        yield
        await asyncio.gather(*(session.close() for session, _ in self._sessions.values()))

    async def _caller(self, request: Request) -> Caller:
        headers, user = request.headers, None
        # A web page must not reach us through the user's browser, not even by rebinding its name.
        is_our_host = self._needs_key or LOOPBACK.fullmatch(headers.get("host", ""))
        if not is_our_host or not LOOPBACK.fullmatch(headers.get("origin", "localhost")):
            raise HTTPException(403, "This Origin or Host is not allowed")
        secret = headers.get("authorization", "").rpartition(" ")[2]
        if self._needs_key or secret.startswith("KvKey-"):
            user = await in_thread(lambda: self._key_checker()(secret))
            if not user:
                raise HTTPException(401, "Send an agent's key, as Authorization: Bearer KvKey-...")
        if self._task_header and not headers.get(self._task_header):
            raise HTTPException(400, f"The header {self._task_header} must name the task")
        return headers.get(self._task_header), user

    async def _respond(self, request: Request) -> Response:
        caller, body = await self._caller(request), bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BYTES:
                raise HTTPException(413, f"The message is larger than {MAX_BYTES} bytes")
        message = parsed(bytes(body)) if request.method == "POST" else {}
        id = request.headers.get("mcp-session-id", "")
        is_stateless = _is_stateless(message)
        if is_stateless:
            id = ""
        elif message.get("method") == "initialize":
            id = secrets.token_hex(16)
        elif not id:
            return _error(message, "Send a session id, or a version and capabilities", BAD_PARAMS)
        elif (id, caller) not in self._sessions:
            raise HTTPException(404, "There is no such session")
        session, unrelated = await self._session(id, caller)
        if is_stateless and not _headers_agree(request, message, session):
            return _error(message, "The Mcp- headers do not match the body", _HEADER_MISMATCH)
        if request.method == "GET":
            return _stream(unrelated)
        if request.method == "DELETE":
            await self._sessions.pop((id, caller))[0].close()
            return Response()
        if "method" in message and "id" in message:
            return await _answer(request, session, message, id)
        session.host.receive(message)
        return Response(status_code=202)

    async def _session(self, id: str, caller: Caller) -> tuple[Session, asyncio.Queue[Json]]:
        sessions, queue = self._sessions, asyncio.Queue[Json](1000)

        async def keep(message: Json) -> None:
            if not queue.full():  # The host may never listen.
                queue.put_nowait(message)

        async with self._opening:
            if (id, caller) not in sessions:
                idle = [key for key, (session, _) in sessions.items() if not session.host.serving]
                if idle and len(sessions) >= MAX_SESSIONS:
                    await sessions.pop(idle[0])[0].close()
                sessions[id, caller] = await self._new_session(keep, caller).start(), queue
            sessions[id, caller] = sessions.pop((id, caller))
            return sessions[id, caller]


def _is_stateless(message: Json) -> bool:
    match message:
        case {"method": _, "params": {"_meta": dict(meta)}}:
            return bool(meta.get(META + "protocolVersion")) and META + "clientCapabilities" in meta
    return False


def _headers_agree(request: Request, message: Json, session: Session) -> bool:
    """A request is routed by its body alone, but others may have trusted its headers."""
    tools = session.catalog.offers["tools/list"].items()
    schemas = {name: tool.definition.get("inputSchema", {}) for name, tool in tools}
    return all(
        request.headers.getlist(key)
        in ([[]] if part is None else [[each] for each in spellings(part)])
        for key, part in repeated_parts(message, schemas).items()
    )


async def _answer(request: Request, session: Session, message: Json, id: str) -> Response:
    replies = asyncio.Queue[Json]()

    def hung_up(_: object) -> None:
        replies.put_nowait({})
        for served, task in session.host.serving.items():
            if not id and served.send == replies.put and served.id is not None:
                task.cancel()  # This is how a stateless host cancels.

    session.host.receive(message, replies.put)
    request.state.watcher = asyncio.ensure_future(request.receive())
    request.state.watcher.add_done_callback(hung_up)
    if "method" in (first := await replies.get()):
        response = _stream(replies, first)
    else:
        response = _json(first, 200 if id else _STATUS.get(first.get("error", {}).get("code"), 200))
    response.headers.update({"mcp-session-id": id} if id else {})
    return response


def _stream(queue: asyncio.Queue[Json], first: Json | None = None) -> Response:
    async def events() -> AsyncIterator[bytes]:
        message = first or await queue.get()
        yield b"data: " + encoded(message) + b"\n"
        while "method" in message and (message := await queue.get()):
            yield b"data: " + encoded(message) + b"\n"

    return StreamingResponse(events(), media_type="text/event-stream")


def _json(message: Json, status: int) -> Response:
    return Response(encoded(message), status, media_type="application/json")


def _error(request: Json, text: str, code: int) -> Response:
    error = RpcError(text, code).error
    return _json({"id": request.get("id"), "error": error}, 503 if code == FAILED else 400)


def _refusal(request: Request, error: Exception) -> Response:
    return _error({}, str(error), error.error["code"] if isinstance(error, RpcError) else FAILED)
