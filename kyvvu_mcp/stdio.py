"""Serves one host on stdin and stdout."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from kyvvu_mcp.protocol import Json, Lines, RpcError, Send, encoded, parsed
from kyvvu_mcp.session import Session


async def serve(output: BinaryIO, new_session: Callable[[Send], Session]) -> None:
    """Serve until the input ends, or we are told to stop. `output` is the real stdout."""
    loop, ended, lines = asyncio.get_running_loop(), asyncio.Event(), Lines()

    def write(message: Json) -> None:
        with suppress(BrokenPipeError):
            output.write(encoded(message))
            output.flush()

    async def send(message: Json) -> None:
        write(message)

    def take(chunk: bytes) -> None:
        for line in lines.add(chunk or b"\n"):
            try:
                session.host.receive(parsed(line))
            except RpcError as error:
                write({"id": None, "error": error.error})
        if not chunk:
            ended.set()

    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(ended.set))
    session = await new_session(send).start()
    try:
        _watch_stdin(loop, take)
        await ended.wait()
        if session.host.serving:  # A script may close our input before it has its answers.
            await asyncio.wait(session.host.serving.values(), timeout=5)
    finally:
        await session.close()


def _watch_stdin(loop: asyncio.AbstractEventLoop, take: Callable[[bytes], None]) -> None:
    """Give `take` each chunk of input on the loop, and an empty one at the end."""

    def read_what_is_ready() -> None:
        if not (chunk := os.read(0, 2**16)):
            loop.remove_reader(0)
        take(chunk)

    def read_all() -> None:
        while chunk := os.read(0, 2**16):
            loop.call_soon_threadsafe(take, chunk)
        loop.call_soon_threadsafe(take, b"")

    # A thread is slower, but a loop cannot watch a file, or on Windows a pipe.
    if os.name != "posix" or sys.stdin.seekable():
        threading.Thread(target=read_all, daemon=True).start()
    else:
        loop.add_reader(0, read_what_is_ready)
        os.set_blocking(0, True)  # The loop changed that, perhaps for stdout as well.
