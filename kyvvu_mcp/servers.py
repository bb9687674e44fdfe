"""The connection to one server: a child process, or streamable HTTP."""

import asyncio
import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from subprocess import PIPE
from typing import TYPE_CHECKING, cast

from kyvvu_mcp.config import ServerConfig
from kyvvu_mcp.headers import repeated_parts, spellings
from kyvvu_mcp.protocol import MAX_BYTES, Json, Lines, Peer, Request, RpcError, encoded, parsed

if TYPE_CHECKING:
    from httpx import Response

Handler = Callable[["Server", Request], Awaitable[Json]]
_SESSION = "mcp-session-id"
# Ends a server and its own children when the pipe from us closes, so even if we are killed.
_WATCHDOG = 'read line; kill -TERM -"$0" && sleep 0.2 && kill -KILL -"$0"'


class Server(Peer):
    def __init__(self, name: str, config: ServerConfig, handle: Handler) -> None:
        super().__init__(self.write, partial(handle, self))
        self.name, self.config = name, config
        self.schemas: dict[str, Json] = {}
        """The input schema of each tool that it has listed."""

    async def start(self) -> None: ...

    async def write(self, message: Json) -> None: ...

    async def close(self) -> None: ...

    def failure(self, cause: str) -> RpcError:
        return RpcError(f"The MCP server {self.name!r} {cause}")


class _Output(asyncio.SubprocessProtocol):
    """Gives `take` each line that a child prints."""

    def __init__(self, take: Callable[[bytes], None]) -> None:
        self._take, self._lines, self.ended = take, Lines(), asyncio.Future[None]()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        for line in self._lines.add(data):
            self._take(line)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1 and not self.ended.done():
            self.ended.set_result(None)

    def process_exited(self) -> None:
        # A child of its own may hold the pipe open, so we wait only for its last words.
        asyncio.get_running_loop().call_later(0.5, self.pipe_connection_lost, 1, None)


class StdioServer(Server):
    async def start(self) -> None:
        config, env = self.config, self.config.environment()
        try:
            self._process, output = await asyncio.get_running_loop().subprocess_exec(
                partial(_Output, self._take),
                shutil.which(config.command, path=env.get("PATH")) or config.command,
                *config.args,
                stderr=None,
                env=env,
                cwd=config.cwd,
                start_new_session=True,
            )
        except OSError as error:
            raise self.failure(f"cannot be started as {config.command!r}: {error}") from None
        self._input = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))
        self._ended = output.ended
        self._ended.add_done_callback(lambda _: self._fail_waiting("has exited"))
        if os.name == "posix":
            watch = ("/bin/sh", "-c", _WATCHDOG, str(self._process.get_pid()))
            self._watchdog = await asyncio.create_subprocess_exec(
                *watch, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
            )

    def _take(self, line: bytes) -> None:
        try:
            message = parsed(line)
        except RpcError:
            # Anything else is a stray log, which may quote a message.
            if line.startswith(b"{") and (b'"jsonrpc"' in line or len(line) > MAX_BYTES):
                self._fail_waiting("sent a message that is malformed or too large")
        else:
            if "jsonrpc" in message:
                self.receive(message)

    def _fail_waiting(self, cause: str) -> None:
        for id in self.waiting:
            self.receive({"id": id, "error": self.failure(cause).error})

    async def write(self, message: Json) -> None:
        if self._ended.done() or self._input.is_closing():
            raise self.failure("has exited")
        self._input.write(encoded(message))

    async def close(self) -> None:
        self._input.close()
        await asyncio.wait([self._ended], timeout=1)
        if os.name == "posix":
            await self._watchdog.communicate(b"\n")
        self._process.close()
        await asyncio.wait([self._ended])


class HttpServer(Server):
    async def start(self) -> None:
        import httpx

        headers = {"accept": "application/json, text/event-stream", **self.config.headers}
        self._client = httpx.AsyncClient(headers=headers, timeout=httpx.Timeout(None, connect=10))
        self._client.headers["content-type"] = "application/json"
        self._client.follow_redirects = True
        self._client.event_hooks["response"] = [self._check_redirect]
        self._listening: asyncio.Future[None] = asyncio.Future()
        self._greeting: Json = {}
        self._renewing = asyncio.Lock()

    async def _check_redirect(self, got: "Response") -> None:
        """Servers redirect `/mcp` to `/mcp/`. No other host may get the headers, or the call."""
        if got.has_redirect_location:
            origin, target = got.url.join("/"), got.url.join(got.headers["location"])
            if got.status_code not in (307, 308) or target.join("/") != origin:
                raise self.failure(f"redirects to {target.join(target.path)}. Correct its url")

    async def write(self, message: Json) -> None:
        reply = self.waiting.get(message.get("id", 0)) if "method" in message else None
        if not reply:
            return await self._tell(message)
        session, is_greeting = None, message["method"] == "initialize"
        if not is_greeting:
            async with self._renewing:
                session = self._client.headers.get(_SESSION)
        status = await self._exchange("POST", message, reply)
        if status == 404 and session:  # The server has forgotten it, and so ran nothing.
            await self._renew(session)
            status = await self._exchange("POST", message, reply)
        if not reply.done():
            raise self.failure(f"gave no answer (HTTP {status})")
        if is_greeting:
            self._greeting = message["params"]
            version = reply.result().get("result", {}).get("protocolVersion", "")
            self._client.headers["mcp-protocol-version"] = version

    async def _tell(self, message: Json) -> None:
        """A call may take any time, but a message that gets no reply must not hold us up."""
        try:
            await asyncio.wait_for(self._exchange("POST", message), 5)
        except asyncio.TimeoutError:
            raise self.failure("does not take messages") from None
        if message.get("method") == "notifications/initialized":
            self._listening.cancel()
            self._listening = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        with suppress(RpcError):  # A server need not offer this stream.
            await self._exchange("GET")

    async def _renew(self, expired: str) -> None:
        """Open a new session as the host opened the first, unless another request has done so."""
        async with self._renewing:
            if self._client.headers[_SESSION] == expired:
                await self.ask("initialize", self._greeting)
                await self._tell({"method": "notifications/initialized"})
                self.receive({"method": "notifications/tools/list_changed"})  # It may have.

    async def _exchange(
        self, verb: str, message: Json | None = None, reply: asyncio.Future[Json] | None = None
    ) -> int:
        """Make one HTTP request, and receive its messages as far as the `reply`."""
        import httpx
        from httpx_sse import EventSource

        body = encoded(message) if message else None
        parts = repeated_parts(message or {}, self.schemas)
        headers = {key: spellings(part)[0] for key, part in parts.items() if part is not None}
        request = self._client.build_request(verb, self.config.url, content=body, headers=headers)
        if is_greeting := message and message.get("method") == "initialize":
            request.headers.pop(_SESSION, None)
        try:
            async with aclosing(await self._client.send(request, stream=True)) as got:
                if is_greeting and got.is_success and _SESSION in got.headers:
                    self._client.headers[_SESSION] = got.headers[_SESSION]
                if "text/event-stream" in got.headers.get("content-type", ""):
                    async for event in EventSource(got).aiter_sse():
                        if event.data:
                            self.receive(parsed(event.data))
                        if reply and reply.done():
                            break
                elif reply and not (got.status_code == 404 and _SESSION in request.headers):
                    with suppress(RpcError):
                        self.receive(parsed(await got.aread()))
                return got.status_code
        except httpx.HTTPError as error:
            raise self.failure(f"cannot be reached: {type(error).__name__}") from None

    async def close(self) -> None:
        self._listening.cancel()
        if _SESSION in self._client.headers:
            with suppress(RpcError, asyncio.TimeoutError):
                await asyncio.wait_for(self._exchange("DELETE"), 1)
        await self._client.aclose()


def new_server(name: str, config: ServerConfig, handle: Handler) -> Server:
    return (HttpServer if config.url else StdioServer)(name, config, handle)
