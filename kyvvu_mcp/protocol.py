"""JSON-RPC as MCP uses it. What is forwarded is always written anew from what was parsed."""

import asyncio
import itertools
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kyvvu_core import KyvvuError

Json = dict[str, Any]
Send = Callable[[Json], Awaitable[None]]
MAX_BYTES = 32 * 2**20
META = "io.modelcontextprotocol/"
"""The prefix of the protocol's own keys in `_meta`."""
NOT_JSON, BAD_REQUEST, NO_METHOD, BAD_PARAMS, FAILED = -32700, -32600, -32601, -32602, -32603
logger = logging.getLogger("kyvvu")
_ids = itertools.count(1)


class RpcError(KyvvuError):
    def __init__(self, message: str = "", code: int = FAILED, **more: Any) -> None:
        super().__init__(message)
        self.error = {"code": code, "message": message, **more}


def encoded(message: Json) -> bytes:
    """Only ASCII, since some readers take another character for the end of a line."""
    return json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"


def parsed(data: bytes | str) -> Json:
    if len(data) > MAX_BYTES:
        raise RpcError(f"The message is larger than {MAX_BYTES} bytes", BAD_REQUEST)
    try:
        message: Json = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RpcError(f"The message is not JSON: {error}", NOT_JSON) from None
    match message:
        case {"method": str(), "id": int() | str()} | {"id": int() | str(), "result": dict()}:
            return message
        case {"method": str()} if "id" not in message:
            return message
        case {"id": int() | str() | None, "error": dict()} if "method" not in message:
            return message
    raise RpcError("The message is not one JSON-RPC request or response", BAD_REQUEST)


class Lines:
    """Cuts a stream into lines. Of an oversized one, it keeps enough for `parsed` to refuse."""

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def add(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk finishes, but for blank ones."""
        *lines, beginning = chunk.split(b"\n")
        if lines and self._unfinished:
            lines[0] = bytes(self._unfinished + lines[0])
            self._unfinished.clear()
        if len(self._unfinished) <= MAX_BYTES:
            self._unfinished += beginning
        return [line for line in lines if line.strip()]


@dataclass(eq=False)
class Request:
    """A request that we serve. Without an `id` it is a notification, which gets no answer."""

    id: int | str | None
    method: str
    params: Json
    send: Send
    """Carries its answer, and any message that belongs to it."""
    onward_id: int = field(default_factory=_ids.__next__)
    """Its id when it is passed on, since the ids of two senders may be the same."""

    @property
    def meta(self) -> Json:
        return self.params.get("_meta") or {}

    async def answer(self, **outcome: Json) -> None:
        id, self.id = self.id, None
        if id is not None:
            await self.send({"id": id, **outcome})


class Peer:
    """The host or a server. `handle` gives the result of each request that it makes."""

    def __init__(self, send: Send, handle: Callable[[Request], Awaitable[Json]]) -> None:
        self.send, self._handle = send, handle
        self.serving: dict[Request, asyncio.Task[None]] = {}
        self.waiting: dict[int | str, asyncio.Future[Json]] = {}

    def receive(self, message: Json, send: Send | None = None) -> None:
        """Take one message of the peer's. `send` is the way back, if it has one of its own."""
        if "method" not in message:
            if (reply := self.waiting.get(message["id"])) and not reply.done():
                reply.set_result(message)
            return
        params = message.get("params") or {}
        request = Request(message.get("id"), message["method"], params, send or self.send)
        self.serving[request] = task = asyncio.create_task(self._serve(request))
        task.add_done_callback(lambda _: self.serving.pop(request))

    async def _serve(self, request: Request) -> None:
        try:
            if not isinstance(request.params, dict) or not isinstance(request.meta, dict):
                raise RpcError("params and its _meta must be objects", BAD_PARAMS)
            if request.method == "notifications/cancelled":
                for other, task in self.serving.items():
                    if other.id is not None and other.id == request.params.get("requestId"):
                        task.cancel()
            # A call without an id is dropped: a server might run it, and nobody would hear how.
            elif (request.id is None) == request.method.startswith("notifications/"):
                return await request.answer(result=await self._handle(request))
            raise RpcError(f"{request.method} takes no id", BAD_REQUEST)
        except Exception as error:
            if not isinstance(error, KyvvuError):
                logger.exception("kyvvu: %r failed", request.method)
            failure = error if isinstance(error, RpcError) else RpcError(f"kyvvu: {error}")
            with suppress(RpcError):
                await request.answer(error=failure.error)

    async def ask(self, method: str, params: Json, id: int = 0, send: Send | None = None) -> Json:
        """Send a request, and give its result. If this is cancelled, the peer is told."""
        id, send = id or next(_ids), send or self.send
        self.waiting[id] = reply = asyncio.get_running_loop().create_future()
        try:
            await send({"id": id, "method": method, "params": params})
            answer = await reply
        except asyncio.CancelledError:
            with suppress(RpcError):
                await send({"method": "notifications/cancelled", "params": {"requestId": id}})
            raise
        finally:
            del self.waiting[id]
        if "error" in answer:
            raise RpcError(**answer["error"])
        return dict(answer["result"])
