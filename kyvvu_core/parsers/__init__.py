"""What a command, a query, a path or an address would do. Nothing here runs it, or connects."""
