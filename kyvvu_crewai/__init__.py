"""Kyvvu for CrewAI: a blocked model call, tool call or answer never happens.

CrewAI is imported on first use of a name, so that the template loads without it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kyvvu_core import __version__

__all__ = ["CrewAborted", "CrewBlockedError", "KyvvuCrewAIListener", "__version__"]

if TYPE_CHECKING:
    from kyvvu_crewai.errors import CrewAborted, CrewBlockedError
    from kyvvu_crewai.listener import KyvvuCrewAIListener
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'kyvvu_crewai' has no attribute {name!r}")
        import_module("kyvvu_crewai.compatibility").require_crewai()
        module = "listener" if name == "KyvvuCrewAIListener" else "errors"
        return globals().setdefault(name, getattr(import_module(f"kyvvu_crewai.{module}"), name))
