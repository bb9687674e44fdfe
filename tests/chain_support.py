"""A scripted chat model, and tools that note when they run."""

import asyncio
import itertools
import json
import re

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field
from support import policy

USAGE = {"input_tokens": 70, "output_tokens": 30, "total_tokens": 100}
_ids = itertools.count(1)


def call(name, /, **arguments):
    return {"name": name, "args": arguments, "id": f"call_{next(_ids)}", "type": "tool_call"}


class ScriptedModel(BaseChatModel):
    """Gives each of `replies` in turn, and then the last one for ever.

    A reply is a text, a tuple of the tokens of a text, a `call(...)`, a list of calls, or a
    function that makes one of those from the messages. `sent` has the messages of each request.
    """

    replies: list
    sent: list = Field(default_factory=list)
    model_name: str = "scripted-1"
    delay: float = 0
    usage: dict | None = USAGE

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self.bind(tools=[convert_to_openai_tool(each) for each in tools])

    def _next(self, messages):
        self.sent.append(messages)
        reply = self.replies[min(len(self.sent), len(self.replies)) - 1]
        reply = reply(messages) if callable(reply) else reply
        if isinstance(reply, (str, tuple)):
            return re.findall(r"\s*\S+", reply) if isinstance(reply, str) else reply, []
        calls = reply if isinstance(reply, list) else [reply]
        return [], [call(each["name"], **each["args"]) for each in calls]

    def _generate(self, messages, stop=None, run_manager=None, **options):
        tokens, calls = self._next(messages)
        message = AIMessage("".join(tokens), tool_calls=calls, usage_metadata=self.usage)
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(self, messages, stop=None, run_manager=None, **options):
        result = self._generate(messages)
        await asyncio.sleep(self.delay)
        return result

    def _stream(self, messages, stop=None, run_manager=None, **options):
        tokens, calls = self._next(messages)
        for token in tokens:
            yield ChatGenerationChunk(message=AIMessageChunk(token))
        chunks = [
            {"name": each["name"], "args": json.dumps(each["args"]), "id": each["id"], "index": at}
            for at, each in enumerate(calls)
        ]
        last = AIMessageChunk("", tool_call_chunks=chunks, usage_metadata=self.usage)
        yield ChatGenerationChunk(message=last)


def scripted(*replies, **settings):
    return ScriptedModel(replies=list(replies), **settings)


class Desk:
    """`read_crm` gives personal data, `send_email` sends, `pay` pays. `ran` lists the calls."""

    def __init__(self):
        self.ran = []

        @tool
        def read_crm(customer: str = "c-1") -> dict:
            """Reads a customer's record."""
            self.ran.append("read_crm")
            return {"email": "ada@example.test"}

        @tool
        def send_email(to: str = "someone@example.test") -> str:
            """Sends an e-mail."""
            self.ran.append("send_email")
            return "sent"

        @tool
        def pay(amount: int) -> str:
            """Pays an amount."""
            self.ran.append(f"pay {amount}")
            return "paid"

        personal = {"data": {"classification": "pii"}}
        read_crm.metadata = {"kyvvu": {"verb": "GET", "properties": personal}}
        self.read_crm, self.send_email, self.pay = self.tools = [read_crm, send_email, pay]


NO_WRITE_AFTER_PII = policy(
    "tainted_path_block",
    "no write after personal data",
    taint_kind="step.resource",
    taint_verb="GET",
    taint_property_filter={"data.classification": "pii"},
    target_kinds=["step.resource"],
    target_verb="POST",
)
WRITES_NEED_GATE = policy(
    "step_requires_gate", "writes need a gate", target_kinds=["step.resource"], target_verb="POST"
)
