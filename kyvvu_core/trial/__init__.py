"""Judging a path that a file describes, for `kyvvu try`, `kyvvu test` and the analysis."""

SUFFIXES = (".kyvvu.yaml", ".kyvvu.yml")
"""How the name of a test file ends."""
