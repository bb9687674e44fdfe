"""`kyvvu mcp`: a proxy that governs what an MCP host asks of its servers."""
