"""A support agent in LangChain. It has no Kyvvu in it, and needs no provider."""

from langchain.agents import create_agent
from langchain_model import scripted
from langgraph.checkpoint.memory import InMemorySaver
from shop_tools import get_order, refund, replies


def support_agent(refunds):
    model = scripted(*replies(refunds))
    return create_agent(model, [get_order, refund], checkpointer=InMemorySaver())
