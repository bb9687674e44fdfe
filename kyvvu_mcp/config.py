"""Which servers to stand before: one command, or the `mcpServers` of a host's configuration."""

import json
import os
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from kyvvu_core import KyvvuConfigError

_VARIABLE = re.compile(r"\$\{(?:env:)?(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")


class ServerConfig(BaseModel, coerce_numbers_to_str=True):
    type: Literal["stdio", "http", "streamable-http", "streamableHttp"] | None = None
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = Field(default="", pattern="^https?://")
    headers: dict[str, str] = {}
    disabled: bool = False


class _File(BaseModel):
    servers: dict[str, ServerConfig] = Field(alias="mcpServers")


def read_servers(
    command: list[str] | None, file: Path | None, name: str
) -> dict[str, ServerConfig]:
    if command and not file:
        return {name: ServerConfig(command=command[0], args=command[1:])}
    if command or not file:
        raise KyvvuConfigError("Give either a server's command after --, or --config FILE")
    try:
        text = _VARIABLE.sub(_value, file.read_text(encoding="utf-8-sig"))
        listed = _File.model_validate_json(text).servers
    except ValidationError as error:
        found = (f"{'.'.join(map(str, each['loc']))} {each['msg']}" for each in error.errors())
        raise KyvvuConfigError(f"{file}: {'; '.join(found).strip()}") from None
    except (KeyError, UnicodeError) as error:
        cause = "A variable is not set" if isinstance(error, KeyError) else "It is not UTF-8"
        raise KyvvuConfigError(f"{file}: {cause}: {error}") from None
    servers = {key: each for key, each in listed.items() if not each.disabled}
    for name, server in servers.items():
        if bool(server.command) == bool(server.url):
            raise KyvvuConfigError(f"{file}: mcpServers.{name} needs either a command or a url")
        if "mcp" in server.args and os.path.realpath(file) in map(os.path.realpath, server.args):
            raise KyvvuConfigError(f"{file}: mcpServers.{name} is this proxy itself. Remove it.")
    if not servers:
        raise KyvvuConfigError(f"{file}: mcpServers names no server that is enabled")
    return servers


def _value(found: re.Match[str]) -> str:
    """The variable's value, as it must stand inside a JSON string."""
    variables, name = {"userHome": str(Path.home()), **os.environ}, found["name"]
    if found["default"] is not None and not variables.get(name):
        return found["default"]
    return json.dumps(variables[name])[1:-1]
