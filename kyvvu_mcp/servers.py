"""The connection to one server: a child process, or streamable HTTP."""

import asyncio
import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from subprocess import PIPE
from typing import Any

from kyvvu_mcp.config import ServerConfig
from kyvvu_mcp.headers import repeated_parts, spellings
from kyvvu_mcp.protocol import MAX_BYTES, Json, Peer, Request, RpcError, encoded, parsed

Handler = Callable[["Server", Request], Awaitable[Json]]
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


class StdioServer(Server):
    async def start(self) -> None:
        config, spawn = self.config, partial(asyncio.create_subprocess_exec, start_new_session=True)
        # Our own settings hold keys, which are no business of the server's.
        env = {name: value for name, value in os.environ.items() if not name.startswith("KV_")}
        env |= config.env
        command = [shutil.which(config.command, path=env.get("PATH")) or config.command]
        try:
            self._process = await spawn(
                *command,
                *config.args,
                stdin=PIPE,
                stdout=PIPE,
                limit=MAX_BYTES,
                env=env,
                cwd=config.cwd,
            )
        except OSError as error:
            raise self.failure(f"cannot be started as {config.command!r}: {error}") from None
        self._reading = asyncio.create_task(self._read())
        if os.name == "posix":
            watch = ("/bin/sh", "-c", _WATCHDOG, str(self._process.pid))
            self._watchdog = await spawn(*watch, stdin=PIPE, stdout=PIPE, stderr=PIPE)

    async def _read(self) -> None:
        output = self._process.stdout
        assert output
        while not output.at_eof():
            try:
                if b'"jsonrpc"' in (line := await output.readline()):  # And not a stray log.
                    self.receive(parsed(line))
            except (ValueError, RpcError):
                self._fail_waiting("sent a message that is malformed or too large")
        self._fail_waiting("has exited")

    def _fail_waiting(self, cause: str) -> None:
        for id in self.waiting:
            self.receive({"id": id, "error": self.failure(cause).error})

    async def write(self, message: Json) -> None:
        assert self._process.stdin
        if self._reading.done() or self._process.stdin.is_closing():
            raise self.failure("has exited")
        self._process.stdin.write(encoded(message))

    async def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        await asyncio.wait([self._reading], timeout=1)
        if os.name == "posix":
            await self._watchdog.communicate(b"\n")
        with suppress(ProcessLookupError):
            self._process.kill()
        self._reading.cancel()


class HttpServer(Server):
    async def start(self) -> None:
        import httpx

        headers = {"accept": "application/json, text/event-stream", **self.config.headers}
        self._client = httpx.AsyncClient(headers=headers, timeout=httpx.Timeout(None, connect=10))
        self._client.headers["content-type"] = "application/json"
        self._listening: asyncio.Future[Any] = asyncio.Future()

    async def write(self, message: Json) -> None:
        reply = self.waiting.get(message.get("id", 0)) if "method" in message else None
        try:
            # A call may take any time, but a message that gets no reply must not hold us up.
            posting = self._exchange("POST", message, reply)
            status = await asyncio.wait_for(posting, None if reply else 5)
        except asyncio.TimeoutError:
            raise self.failure("does not take messages") from None
        if reply and not reply.done():
            raise self.failure(f"gave no answer (HTTP {status})")
        if reply and message["method"] == "initialize":
            version = reply.result().get("result", {}).get("protocolVersion", "")
            self._client.headers["mcp-protocol-version"] = version
        if message.get("method") == "notifications/initialized":
            self._listening = asyncio.gather(self._exchange("GET"), return_exceptions=True)

    async def _exchange(
        self, verb: str, message: Json | None = None, reply: asyncio.Future[Json] | None = None
    ) -> int:
        """Make one HTTP request, and receive its messages as far as the `reply`."""
        import httpx
        from httpx_sse import EventSource

        body, parts = (
            encoded(message) if message else None,
            repeated_parts(message or {}, self.schemas),
        )
        headers = {key: spellings(part)[0] for key, part in parts.items() if part is not None}
        try:
            async with self._client.stream(
                verb, self.config.url, content=body, headers=headers
            ) as got:
                if session := got.is_success and got.headers.get("mcp-session-id"):
                    self._client.headers["mcp-session-id"] = session
                if "text/event-stream" in got.headers.get("content-type", ""):
                    async for event in EventSource(got).aiter_sse():
                        if event.data:
                            self.receive(parsed(event.data))
                        if reply and reply.done():
                            break
                elif reply:
                    with suppress(RpcError):
                        self.receive(parsed(await got.aread()))
                return got.status_code
        except httpx.HTTPError as error:
            raise self.failure(f"cannot be reached: {type(error).__name__}") from None

    async def close(self) -> None:
        self._listening.cancel()
        if "mcp-session-id" in self._client.headers:
            with suppress(RpcError, asyncio.TimeoutError):
                await asyncio.wait_for(self._exchange("DELETE"), 1)
        await self._client.aclose()


def new_server(name: str, config: ServerConfig, handle: Handler) -> Server:
    return (HttpServer if config.url else StdioServer)(name, config, handle)
