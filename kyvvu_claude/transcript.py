"""Reads what no hook says from a session's transcript, which Claude Code writes a little late."""

import json
import mmap
import os
import re
import time
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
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


def likely_parent(fork: dict[str, Any]) -> Path | None:
    """The transcript whose last reply best fits the size and age that a fork's start gives."""
    own = Path(fork["transcript_path"])
    if fork.get("parent"):
        return own.with_stem(fork["parent"])
    replied_at = time.time() - fork.get("seconds_since_last_response", 0)

    def misfit(path: Path) -> tuple[bool, float]:
        reply: Any = next(iter(_from_last_reply(path)), {})
        usage = reply.get("message", {}).get("usage", {})
        tokens = sum(count or 0 for name, count in usage.items() if name.endswith("_tokens"))
        written = reply.get("timestamp", "2000-01-01T00:00Z").replace("Z", "+00:00")
        seconds_off = abs(datetime.fromisoformat(written).timestamp() - replied_at)
        return tokens != fork.get("context_tokens", tokens), seconds_off

    others = set(own.parent.glob("*.jsonl")) or set(own.parent.parent.glob("*/*.jsonl"))
    return min(others - {own}, key=misfit, default=None)


def is_scheduled(prompt: str, event: dict[str, Any]) -> bool:
    """Whether the model wrote this prompt for a tool, which has now sent it back."""
    argument = json.dumps(prompt, ensure_ascii=False).encode(errors="backslashreplace")
    project = os.environ.get("CLAUDE_PROJECT_DIR") or event["cwd"]
    with _mapped(Path(project, ".claude", "scheduled_tasks.json")) as saved:
        if saved.find(argument) >= 0:  # These outlive their session.
            return True
    with _mapped(Path(event["transcript_path"])) as text:
        places = [each.start() for each in re.finditer(re.escape(b'"prompt":' + argument), text)]
        return any(b'"type":"tool_use"' in text[text.rfind(b"\n", 0, at) + 1 : at] for at in places)


def since_last_reply(event: dict[str, Any]) -> tuple[list[Any], Any]:
    """The messages that the model has not answered yet, and the token usage of its last reply."""
    path = Path(event["transcript_path"])
    if sub_agent := event.get("agent_id"):
        path = path.with_suffix("") / "subagents" / f"agent-{sub_agent}.jsonl"
    entries = _from_last_reply(path)
    usage = entries[0].get("message", {}).get("usage") if entries else None
    return [entry["message"] for entry in entries if entry.get("type") == "user"], usage


def _from_last_reply(path: Path) -> list[Any]:
    with _mapped(path) as text:
        start = text.rfind(b"\n", 0, text.rfind(b'"type":"assistant"') + 1) + 1
        return [json.loads(line) for line in text[start:].split(b"\n")[:-1]]


def _mapped(path: Path) -> AbstractContextManager[Any]:
    """A file's bytes, of which only those that are looked at are read."""
    if not path.exists() or not path.stat().st_size:
        return nullcontext(b"")
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
