"""One run of the proxy: its agent, and the task and user of each session."""

import asyncio
import os
import signal
import sys
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote
from uuid import uuid4

from kyvvu_core import Kyvvu, default_template, load_template
from kyvvu_mcp import stdio
from kyvvu_mcp.config import ServerConfig
from kyvvu_mcp.protocol import Json, Send
from kyvvu_mcp.runner import McpRunner
from kyvvu_mcp.session import Session


@dataclass
class Proxy:
    kv: Kyvvu
    servers: dict[str, ServerConfig]
    task: str | None = None
    user: Json | None = None
    template: Path | None = None

    def __post_init__(self) -> None:
        template = load_template(self.template) if self.template else default_template
        self._runner, self._own_task = McpRunner(self.kv, template), str(uuid4())
        self._own_keys: set[str] = set()
        """Of the tasks that nobody named, which end when we do."""

    def session(self, send: Send, caller: tuple[str | None, str | None] = (None, None)) -> Session:
        """`caller` has the conversation's id as the host gives it, and the name of its key."""
        conversation, person = caller
        # One key's holder must not be able to name another's task.
        owner = f"{quote(person, safe='@')}:" if person else ""
        key = self.task or owner + (conversation or self._own_task)
        if not (self.task or conversation):
            self._own_keys.add(key)
        with self.kv.acting_for({"id": person} if person else self.user):
            return Session(self._runner, self._runner.resume(key), self.servers, send)

    def serve_stdio(self, output: BinaryIO) -> None:
        conversation = os.environ.get("CLAUDE_CODE_SESSION_ID")
        self._run(stdio.serve(output, lambda send: self.session(send, (conversation, None))))

    def serve_http(self, host: str, port: int, task_header: str) -> None:
        import uvicorn

        from kyvvu_mcp.http import LOOPBACK, Endpoint

        app = Endpoint(self.session, not LOOPBACK.fullmatch(host), task_header).app
        config = uvicorn.Config(app, host, port, access_log=False, timeout_graceful_shutdown=1)
        # Uvicorn raises the signal again once it has stopped, and our tasks must still end.
        signal.signal(signal.SIGTERM, lambda *_: None)
        self._run(uvicorn.Server(config).serve())

    def _run(self, serving: Coroutine[Any, Any, None]) -> None:
        try:
            if sys.platform == "win32":
                asyncio.run(serving)
            else:
                import uvloop

                uvloop.run(serving)
        finally:
            for key in self._own_keys:
                self._runner.end_conversation(key)
