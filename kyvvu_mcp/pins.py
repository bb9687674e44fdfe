"""Each tool's definition as it was first seen, so that a later change is noticed.

A tool has a file of its own, so that several proxies never write over each other's.
"""

import difflib
import json
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

from kyvvu_core import home_folder
from kyvvu_mcp.config import ServerConfig
from kyvvu_mcp.protocol import Json
from kyvvu_mcp.servers import Server

_PINNED = ("name", "title", "description", "inputSchema", "outputSchema", "annotations")


def _folder(name: str, config: ServerConfig) -> Path:
    """Not by the name that the server gives itself, which it could change along with its tools."""
    identity = _digest([name, config.url, config.command, config.args, config.cwd])
    return home_folder() / "mcp-tools" / identity


def _digest(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:32]


def is_trusted(server: Server, tool: Json) -> bool:
    """Whether the tool is new or as it was. If not, its definition is kept for `changes`."""
    pin = _folder(server.name, server.config) / f"{_digest(tool['name'])}.json"
    definition = {"server": server.name} | {key: tool[key] for key in _PINNED if tool.get(key)}
    text = json.dumps(definition, indent=2, sort_keys=True)
    if not pin.exists():
        _write(pin, text)
    elif pin.read_text() != text:
        _write(pin.with_suffix(".changed"), text)
        return False
    pin.with_suffix(".changed").unlink(missing_ok=True)
    return True


def changes(servers: dict[str, ServerConfig]) -> Iterator[tuple[list[str], Callable[[], None]]]:
    """The diff of each changed tool, and a function that accepts exactly what it shows."""
    folders = [_folder(*each) for each in servers.items()] or [home_folder() / "mcp-tools"]
    for changed in sorted(file for folder in folders for file in folder.rglob("*.changed")):
        pin, text = changed.with_suffix(".json"), changed.read_text()
        if (old := pin.read_text()) != text:
            title = "{name} of {server}".format_map(json.loads(text))
            lines = difflib.unified_diff(
                old.split("\n"), text.split("\n"), title, title, lineterm=""
            )
            yield list(lines), partial(_write, pin, text)


def _write(path: Path, text: str) -> None:
    home_folder().mkdir(mode=0o700, exist_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_suffix(f".{uuid4().hex}")).write_text(text)
    draft.replace(path)
