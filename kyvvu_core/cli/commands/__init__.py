"""One module for each command. It holds, under its own name, a function or a Typer group."""
