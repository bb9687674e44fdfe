"""Scripted models for the examples of the OpenAI Agents SDK and Pydantic AI. They need no key.

A reply is a text, or a tool's name and arguments.
"""

import json
import os
from uuid import uuid4

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", PYDANTIC_AI_NO_VERSION_CHECK="1")


def openai_model(*replies):
    from agents import Model, ModelResponse, Usage
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage

    def item(reply):
        if isinstance(reply, str):
            content = [{"type": "output_text", "text": reply, "annotations": []}]
            return ResponseOutputMessage(
                type="message", id="m", role="assistant", status="completed", content=content
            )
        name, arguments = reply
        return ResponseFunctionToolCall(
            type="function_call", call_id=str(uuid4()), name=name, arguments=json.dumps(arguments)
        )

    class Scripted(Model):
        items = map(item, replies)

        async def get_response(self, *arguments, **options):
            return ModelResponse([next(self.items)], Usage(), None)

        def stream_response(self, *arguments, **options):
            raise NotImplementedError("This model does not stream")

    return Scripted()


def pydantic_ai_model(*replies):
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    parts = (TextPart(each) if isinstance(each, str) else ToolCallPart(*each) for each in replies)

    def scripted(messages, info):
        return ModelResponse([next(parts)])

    return FunctionModel(scripted)
