"""Kyvvu for LangChain and LangGraph.

The names load on first use, so that the template can be read without LangChain installed.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

import kyvvu_core
from kyvvu_core import __version__

__all__ = ["UNSENT", "KyvvuLangChainHandler", "__version__", "ask_by_interrupt", "tool_replies"]

if TYPE_CHECKING:
    from kyvvu_langchain.approver import ask_by_interrupt
    from kyvvu_langchain.handler import KyvvuLangChainHandler
    from kyvvu_langchain.messages import tool_replies
    from kyvvu_langchain.models import UNSENT
else:
    _MODULES = {
        "KyvvuLangChainHandler": "handler",
        "UNSENT": "models",
        "ask_by_interrupt": "approver",
        "tool_replies": "messages",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'kyvvu_langchain' has no attribute {name!r}")
        if find_spec("langchain_core") is None:
            raise kyvvu_core.missing_extra("kyvvu_langchain", "langchain")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
