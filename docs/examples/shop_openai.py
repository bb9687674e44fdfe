"""A support agent in the OpenAI Agents SDK. It has no Kyvvu in it, and needs no provider."""

from agents import Agent, function_tool
from sdk_models import openai_model
from shop_tools import get_order, refund, replies


def support_agent(refunds):
    tools = [function_tool(get_order), function_tool(refund)]
    return Agent("Clerk", model=openai_model(*replies(refunds)), tools=tools)
