"""Governs Claude Code and the Claude Agent SDK, through their hooks."""

from kyvvu_claude.sdk import governed
from kyvvu_core import __version__

__all__ = ["__version__", "governed"]
