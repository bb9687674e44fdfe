"""A first manifest, from what the servers say of their tools."""

from contextlib import aclosing

import yaml

from kyvvu_core import __version__
from kyvvu_mcp.catalog import Catalog, Offer, ask_briefly
from kyvvu_mcp.config import ServerConfig
from kyvvu_mcp.protocol import NO_METHOD, Json, Request, RpcError
from kyvvu_mcp.servers import Server, new_server

_HEADING = """\
# Review this before you use it: which tools only read (GET) is their server's own claim.
# A read can still reveal a secret, and that needs a policy of yours.
"""


async def starting_manifest(configs: dict[str, ServerConfig]) -> str:
    catalog = Catalog([new_server(*each, _refuse) for each in configs.items()])
    client = {"name": "kyvvu", "version": __version__}
    greeting = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    await catalog.start()
    async with aclosing(catalog):
        for server in catalog.servers:
            await ask_briefly(server, "initialize", greeting)
            await server.send({"method": "notifications/initialized"})
        await catalog.fetch("tools/list", {})
    tools = {
        tool.full_name if catalog.is_shared(tool) else tool.name: {"verb": _verb(tool)}
        for tool in catalog.offers["tools/list"].values()
    }
    # By verb and not by name, so that it also covers a tool that the server adds later.
    writes = {
        "name": "Writes need a person's yes",
        "verb": ["POST", "PATCH", "DELETE"],
        "then": "ask",
    }
    manifest = {"name": "mcp", "tools": tools, "policies": [writes]}
    return _HEADING + yaml.safe_dump(manifest, sort_keys=False, default_flow_style=None)


def _verb(tool: Offer) -> str:
    """A read can carry data out, unless the tool says that it does not reach the open world."""
    hints = tool.definition.get("annotations") or {}
    is_read = hints.get("readOnlyHint") is True and hints.get("openWorldHint") is False
    return "GET" if is_read and tool.is_trusted else "POST"


async def _refuse(server: Server, request: Request) -> Json:
    raise RpcError("No host is connected", NO_METHOD)
