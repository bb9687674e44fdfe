"""The built-in template, as package data."""
