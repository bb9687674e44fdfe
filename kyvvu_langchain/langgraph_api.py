"""LangGraph's classes, or stand-ins that nothing is an instance of if it is not installed."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from langchain_core.callbacks import BaseCallbackHandler

__all__ = [
    "Command",
    "GraphBubbleUp",
    "GraphCallbackHandler",
    "GraphInterrupt",
    "ParentCommand",
    "interrupt",
]

if TYPE_CHECKING or find_spec("langgraph"):
    from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
    from langgraph.types import Command, interrupt
else:
    Command = GraphBubbleUp = GraphInterrupt = ParentCommand = interrupt = type("Absent", (), {})

if TYPE_CHECKING or (find_spec("langgraph") and find_spec("langgraph.callbacks")):
    from langgraph.callbacks import GraphCallbackHandler
else:
    GraphCallbackHandler = BaseCallbackHandler
