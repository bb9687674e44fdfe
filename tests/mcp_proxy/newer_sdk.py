"""Runs under version 2 of the official SDK, which has the stateless era.

With `serve` and perhaps a port, it is a server. Otherwise it is a host for each job in a JSON list,
says yes to whatever it is asked, and prints what came of each job's calls.
"""

import asyncio
import json
import os
import sys
from typing import Annotated

from mcp import Client, StdioServerParameters, types
from mcp.server import MCPServer
from pydantic import Field


def serve(port=None):
    app = MCPServer("bank", log_level="ERROR")

    @app.tool()
    def pay(
        amount: int, to: Annotated[str, Field(json_schema_extra={"x-mcp-header": "To"})]
    ) -> str:
        return f"Paid {amount} to {to}"

    app.run("streamable-http", port=int(port)) if port else app.run()


async def host(server, calls):
    asked = []

    async def agree(context, question):
        asked.append(question.message)
        return types.ElicitResult(action="accept", content={})

    if isinstance(server, list):
        server = StdioServerParameters(command=server[0], args=server[1:], env=dict(os.environ))
    async with Client(server, elicitation_callback=agree) as client:
        await client.list_tools()
        texts = [(await client.call_tool(*each)).content[0].text for each in calls]
        return {"version": client.protocol_version, "asked": len(asked), "texts": texts}


if sys.argv[1] == "serve":
    serve(*sys.argv[2:])
else:
    print(json.dumps([asyncio.run(host(*job)) for job in json.loads(sys.argv[1])]))
