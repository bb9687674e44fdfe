"""An MCP server over stdio. It adds each payment to the file that its argument names."""

import sys

try:
    from mcp.server.mcpserver import MCPServer as Server
except ImportError:  # Its name before mcp 2.
    from mcp.server.fastmcp import FastMCP as Server

server = Server("bank", log_level="ERROR")


@server.tool()
def refund(amount: int, currency: str = "EUR") -> dict:
    """Pays money back."""
    with open(sys.argv[1], "a") as file:
        print(amount, file=file)
    if amount == 13:
        raise ValueError("The bank is closed")
    return {"paid": amount}


server.run()
