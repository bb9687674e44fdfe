"""The hooks that plugins take part in, and how they are found and called."""
