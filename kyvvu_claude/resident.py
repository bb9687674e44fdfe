"""The process that keeps the policies loaded between hooks. The history is in the journal."""

import getpass
import json
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread

from kyvvu_claude.client import refusal
from kyvvu_claude.hooks import Hooks
from kyvvu_claude.tools import Event
from kyvvu_core import Kyvvu, KyvvuConfigError, KyvvuError


def load_hooks(root: str, agent: str, *manifests: str) -> Hooks:
    """This runs in a folder of its own, so the project's `.env` has no say in the settings."""
    has_inbox = os.environ.get("KV_API_URL")
    kv = Kyvvu(policy_file=manifests, project_root=root, approver="inbox" if has_inbox else None)
    if not kv.agent.journal.store.is_durable:
        raise KyvvuConfigError("KV_LOG_LOCATION must name a database, to keep the history in.")
    kv.register_agent(agent, "Works on software in a project folder", getpass.getuser())
    is_headless = os.environ.get("CLAUDE_CODE_ENTRYPOINT") == "sdk-cli"
    # A program that wraps each hook may print something, and then our question is ignored.
    return Hooks(kv, agent, not (is_headless or os.environ.get("CLAUDE_CODE_SHELL_PREFIX")))


def serve(listener: socket.socket, answer: Callable[[Event], Event], idle_seconds: float) -> None:
    """Each hook has a thread, since one may wait for a person. The process outlasts them all."""

    def reply(connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as event:
            connection.sendall(json.dumps(answer(json.load(event))).encode() + b"\n")

    listener.settimeout(idle_seconds)
    with suppress(TimeoutError):
        while True:
            Thread(target=reply, args=(listener.accept()[0],)).start()


if __name__ == "__main__":
    with socket.socket(fileno=sys.stdin.fileno()) as listener:
        (pid_file := Path(f"{listener.getsockname()}.pid")).write_text(str(os.getpid()))
        try:
            serve(listener, load_hooks(*sys.argv[1:]).answer, idle_seconds=600)
        except KyvvuError as error:
            reason = f"Kyvvu could not start. {error}"  # It leaves soon, so that a mend is seen.
            serve(listener, lambda event: refusal(event["hook_event_name"], reason), 0.1)
        pid_file.unlink()
        os.unlink(listener.getsockname())
