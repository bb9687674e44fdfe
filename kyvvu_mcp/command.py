"""`kyvvu mcp`. What only the extra installs is imported when a command runs."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option, Typer, confirm, echo
from typer.core import TyperGroup

from kyvvu_core import Kyvvu, KyvvuConfigError, missing_extra, printable
from kyvvu_mcp.config import read_servers


class _RunByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_named = args and args[0] in self.commands
        return super().parse_args(ctx, args if is_named else ["run", *args])


mcp = Typer(cls=_RunByDefault, help="Govern what an MCP host asks of its servers.")
Command = Annotated[list[str] | None, Argument(metavar="-- COMMAND...", help="Starts a server.")]
Config = Annotated[Path | None, Option(help="A JSON file with `mcpServers`, instead of COMMAND.")]
Name = Annotated[str, Option(help="The name of COMMAND's server, for policies.")]


def _require_extra() -> None:
    if not all(map(find_spec, ("httpx_sse", "jsonschema_rs", "starlette", "uvicorn"))):
        raise missing_extra("kyvvu mcp", "mcp")


@mcp.command()
def run(
    command: Command = None,
    manifest: Annotated[list[str] | None, Option("--manifest", "-m", help="Repeatable.")] = None,
    config: Config = None,
    name: Name = "server",
    agent: Annotated[str | None, Option(help="Default: KV_AGENT_KEY, or mcp.")] = None,
    task: Annotated[str | None, Option(help="Proxies with one id share a history.")] = None,
    acting_for: Annotated[str, Option(metavar="JSON", help="The `user` of policies.")] = "null",
    template: Annotated[Path | None, Option(help="A template that extends mcp.")] = None,
    inbox: Annotated[bool, Option("--inbox", help="Ask in the inbox at KV_API_URL.")] = False,
    http: Annotated[int | None, Option(min=0, max=65535, help="Serve HTTP on this port.")] = None,
    host: Annotated[str, Option(help="Beyond loopback, each request needs a key.")] = "127.0.0.1",
    task_header: Annotated[str, Option(help="The HTTP header that names the task.")] = "",
) -> None:
    """Stand between a host and its servers. See also `kyvvu mcp init` and `kyvvu mcp trust`."""
    _require_extra()
    from kyvvu_mcp.proxy import Proxy

    servers = read_servers(command, config, name)
    try:
        user = json.loads(acting_for)
    except ValueError as error:
        raise BadParameter(f"it is not JSON: {error}", param_hint="--acting-for") from None
    if task == "":  # As from a variable that is not set. The history would silently be empty.
        raise BadParameter("it is empty", param_hint="--task")
    if task_header and http is None:
        raise BadParameter("it needs --http", param_hint="--task-header")
    # From here on, whatever a plugin prints goes to stderr.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    kv = Kyvvu(agent_key=agent, policy_file=manifest, approver="inbox" if inbox else None)
    kv.register_agent(kv.agent_key or "mcp", "Calls the tools of MCP servers for their host")
    with kv.acting_for(user):  # Refuses a bad user now, and not at the first request.
        proxy = Proxy(kv, servers, task, user, template)
    if http is None:
        proxy.serve_stdio(output)
    else:
        proxy.serve_http(host, http, task_header)


@mcp.command()
def init(
    command: Command = None,
    config: Config = None,
    name: Name = "server",
    output: Annotated[Path, Option("--output", "-o")] = Path("policies.yaml"),
) -> None:
    """Write a starting manifest from a server's tools, in which every write asks a person."""
    _require_extra()
    import asyncio

    from kyvvu_mcp.scaffold import starting_manifest

    if output.exists():
        raise KyvvuConfigError(f"{output} exists already. Name another file with --output.")
    output.write_text(asyncio.run(starting_manifest(read_servers(command, config, name))))
    echo(printable(f"Wrote {output}. Review it, and pass it to `kyvvu mcp` with -m."))


@mcp.command()
def trust(yes: Annotated[bool, Option("--yes", "-y", help="Accept all, unasked.")] = False) -> None:
    """Show how each withheld tool has changed, and ask to accept it."""
    from kyvvu_mcp.pins import changes

    refused = 0
    for diff, accept in changes():
        echo("\n".join(map(printable, diff)))
        if yes or confirm("Accept this change?"):
            accept()
        else:
            refused += 1
    echo(f"Tools still withheld: {refused}")
    raise Exit(1 if refused else 0)
