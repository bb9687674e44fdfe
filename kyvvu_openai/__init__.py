"""Kyvvu for the OpenAI Agents SDK."""

from typing import TYPE_CHECKING

from kyvvu_core import __version__, load_on_use

__all__ = ["KyvvuOpenAIRunner", "__version__"]
__getattr__ = load_on_use(__name__, {"KyvvuOpenAIRunner": "runner"}, "agents", "openai")

if TYPE_CHECKING:
    from kyvvu_openai.runner import KyvvuOpenAIRunner
