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
from kyvvu_mcp.protocol import Json
from kyvvu_mcp.servers import Server

_PINNED = ("name", "title", "description", "inputSchema", "outputSchema", "annotations")


def _pin_of(server: Server, tool: str) -> Path:
    """Not by the name that the server gives itself, which it could change along with its tools."""
    config = server.config
    identity = _digest([server.name, config.url, config.command, config.args, config.cwd])
    return home_folder() / "mcp-tools" / identity / f"{_digest(tool)}.json"


def _digest(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:32]


def is_trusted(server: Server, tool: Json) -> bool:
    """Whether the tool is new or as it was. If not, its definition is kept for `changes`."""
    pin = _pin_of(server, tool["name"])
    definition = {"server": server.name} | {key: tool[key] for key in _PINNED if tool.get(key)}
    text = json.dumps(definition, indent=2, sort_keys=True)
    if not pin.exists():
        _write(pin, text)
    elif pin.read_text() != text:
        _write(pin.with_suffix(".changed"), text)
        return False
    pin.with_suffix(".changed").unlink(missing_ok=True)
    return True


def changes() -> Iterator[tuple[list[str], Callable[[], None]]]:
    """The diff of each changed tool, and a function that accepts exactly what it shows."""
    for changed in sorted(home_folder().glob("mcp-tools/*/*.changed")):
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
