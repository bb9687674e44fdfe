"""Asks a person about one blocked call, and waits for the answer."""
