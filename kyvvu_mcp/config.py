"""Which servers to stand before: one command, or the `mcpServers` of a host's configuration."""

import json
import os
import re
from codecs import BOM_UTF8
from pathlib import Path
from typing import Annotated, Any, Literal

from dotenv import dotenv_values
from pydantic import BaseModel, BeforeValidator, Field, FilePath, ValidationError

from kyvvu_core import KyvvuConfigError

_VARIABLE = re.compile(r"\$\{(?:env:)?(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")


class ServerConfig(BaseModel, coerce_numbers_to_str=True):
    type: Literal["stdio", "http", "streamable-http", "streamableHttp"] | None = None
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    envFile: FilePath | None = None
    cwd: str | None = None
    url: str = Field(default="", pattern="^https?://")
    headers: dict[str, str] = {}
    disabled: bool = False

    def environment(self) -> dict[str, str]:
        """Ours without Kyvvu's settings, which hold keys, and then the server's own."""
        ours = {name: value for name, value in os.environ.items() if not name.startswith("KV_")}
        saved = dotenv_values(self.envFile, encoding="utf-8-sig") if self.envFile else {}
        return ours | {name: value or "" for name, value in saved.items()} | self.env


def _with_variables(server: Any) -> Any:
    """A server's entry, with the value of each variable in the place of its name."""
    if not isinstance(server, dict):
        return server
    if server.get("disabled") is True:
        return {"disabled": True}
    variables, own = {"userHome": str(Path.home()), **os.environ}, server.get("env") or {}

    def value(found: re.Match[str]) -> str:
        name = found["name"]
        if found["default"] is not None and not variables.get(name):
            return found["default"]
        if name in variables:
            return json.dumps(variables[name])[1:-1]
        if isinstance(own, dict) and name in own and found[0] not in str(own[name]):
            return found[0]  # The server fills it in from its own `env`, as mcp-remote does.
        raise ValueError(f"the variable {name} is not set")

    return json.loads(_VARIABLE.sub(value, json.dumps(server)))


class _File(BaseModel):
    mcpServers: dict[str, Annotated[ServerConfig, BeforeValidator(_with_variables)]]


def read_servers(
    command: list[str] | None, file: Path | None, name: str
) -> dict[str, ServerConfig]:
    if command and not file:
        return {name: ServerConfig(command=command[0], args=command[1:])}
    if command or not file:
        raise KyvvuConfigError("Give either a server's command after --, or --config FILE")
    try:
        listed = _File.model_validate_json(file.read_bytes().removeprefix(BOM_UTF8)).mcpServers
    except ValidationError as error:
        found = (f"{'.'.join(map(str, each['loc']))} {each['msg']}" for each in error.errors())
        raise KyvvuConfigError(f"{file}: {'; '.join(found).strip()}") from None
    servers = {key: each for key, each in listed.items() if not each.disabled}
    for name, server in servers.items():
        if bool(server.command) == bool(server.url):
            raise KyvvuConfigError(f"{file}: mcpServers.{name} needs either a command or a url")
        if "mcp" in server.args and os.path.realpath(file) in map(os.path.realpath, server.args):
            raise KyvvuConfigError(f"{file}: mcpServers.{name} is this proxy itself. Remove it.")
    if not servers:
        raise KyvvuConfigError(f"{file}: mcpServers names no server that is enabled")
    return servers
