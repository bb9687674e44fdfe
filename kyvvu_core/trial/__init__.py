"""Running a described path on a real runner, with no agent."""

SUFFIXES = (".kyvvu.yaml", ".kyvvu.yml")
"""How the name of a test file ends."""
