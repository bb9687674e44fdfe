"""Kyvvu for Pydantic AI."""

from typing import TYPE_CHECKING

from kyvvu_core import __version__, load_on_use

__all__ = ["KyvvuCapability", "__version__"]
__getattr__ = load_on_use(__name__, {"KyvvuCapability": "capability"}, "pydantic_ai", "pydantic-ai")

if TYPE_CHECKING:
    from kyvvu_pydantic_ai.capability import KyvvuCapability
