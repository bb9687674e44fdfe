"""Finds what the rules deny in a text that arrives in pieces, in linear time."""
