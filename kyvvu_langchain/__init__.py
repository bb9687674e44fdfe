"""Kyvvu for LangChain and LangGraph.

The names load on first use, so that the template can be read without LangChain installed.
"""

from typing import TYPE_CHECKING

from kyvvu_core import __version__, load_on_use

__all__ = ["UNSENT", "KyvvuLangChainHandler", "__version__", "ask_by_interrupt", "tool_replies"]

if TYPE_CHECKING:
    from kyvvu_langchain.approver import ask_by_interrupt
    from kyvvu_langchain.handler import KyvvuLangChainHandler
    from kyvvu_langchain.messages import tool_replies
    from kyvvu_langchain.models import UNSENT

_MODULES = {
    "KyvvuLangChainHandler": "handler",
    "UNSENT": "models",
    "ask_by_interrupt": "approver",
    "tool_replies": "messages",
}
__getattr__ = load_on_use(__name__, _MODULES, "langchain_core", "langchain")
