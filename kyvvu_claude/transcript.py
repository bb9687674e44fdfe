"""Reads what no hook says from a session's transcript, which Claude Code writes a little late."""

import json
import mmap
import re
import time
from pathlib import Path
from typing import Any

_ORIGIN = re.compile(
    rb'(?:"requestSessionId":"|"forkedFrom":\{"sessionId":"|transcript at: [^"]*?/)([0-9a-f-]{36})'
)


def parent_session(path: Path, session: str, wait_seconds: float) -> str | None:
    """The session that this one was forked from: the first other one that its messages name."""
    deadline = time.monotonic() + wait_seconds
    while True:
        named = map(bytes.decode, _ORIGIN.findall(path.read_bytes() if path.exists() else b""))
        parent = next((each for each in named if each != session), None)
        if parent or time.monotonic() >= deadline:
            return parent
        time.sleep(0.05)


def since_last_reply(path: Path) -> tuple[list[Any], Any]:
    """The messages that the model has not answered yet, and the token usage of its last reply."""
    if not path.exists() or not path.stat().st_size:
        return [], None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        start = text.rfind(b"\n", 0, text.rfind(b'"type":"assistant"') + 1) + 1
        entries = [json.loads(line) for line in text[start:].split(b"\n")[:-1]]
    usage = entries[0].get("message", {}).get("usage") if entries else None
    return [entry["message"] for entry in entries if entry.get("type") == "user"], usage
