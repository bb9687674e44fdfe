"""Runs an agent of either SDK against a scripted model, which answers on loopback.

A reply is a text, or a list of texts and items such as `call(...)`. A stream is cut at each `|`.
"""

import asyncio
import itertools
import json
import re
import threading
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import agents
import pydantic_ai
from openai import AsyncOpenAI
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from kyvvu_core import Approval
from kyvvu_core.testing import Script
from kyvvu_openai import KyvvuOpenAIRunner
from kyvvu_pydantic_ai import KyvvuCapability

_numbers = itertools.count()
_models = {}


def call(tool, /, **arguments):
    id = f"call-{next(_numbers)}"
    return {
        "type": "function_call",
        "call_id": id,
        "name": tool,
        "arguments": json.dumps(arguments),
    }


class Model:
    """`requests` has the body of each request that it got."""

    def __init__(self, *replies):
        self.name, self.replies, self.requests = f"model-{next(_numbers)}", list(replies), []
        _models[self.name] = self

    @property
    def told(self):
        """The tools' results in its last request."""
        items = self.requests[-1]["input"]
        return [json.dumps(each["output"]) for each in items if "output" in each]

    def for_openai(self):
        return agents.OpenAIResponsesModel(self.name, _client())

    def for_pydantic_ai(self):
        return OpenAIResponsesModel(self.name, provider=OpenAIProvider(openai_client=_client()))


@cache
def _client():
    server = ThreadingHTTPServer(("127.0.0.1", 0), _ResponsesApi)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    return AsyncOpenAI(base_url=url, api_key="none", max_retries=0)


class _ResponsesApi(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model = _models[body["model"]]
        model.requests.append(body)
        reply = model.replies.pop(0)
        items = [_item(each) for each in (reply if isinstance(reply, list) else [reply])]
        usage = {**Script.usage, "input_tokens_details": {"cached_tokens": 0}}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        response = {"id": f"r{next(_numbers)}", "object": "response", "model": model.name}
        response |= {"created_at": 1, "status": "completed", "output": items, "usage": usage}
        if body.get("stream"):
            events = enumerate(_events(response))
            text = "".join(
                f"data: {json.dumps({**each, 'sequence_number': at})}\n\n" for at, each in events
            )
        else:
            text = json.dumps(response)
        self.send_response(200)
        self.send_header(
            "Content-Type", "text/event-stream" if body.get("stream") else "application/json"
        )
        self.end_headers()
        with suppress(ConnectionError):  # The reader may have left.
            self.wfile.write(text.replace("|", "").encode())

    def log_message(self, *arguments):
        pass


def _item(given):
    if isinstance(given, str):
        content = [{"type": "output_text", "text": given, "annotations": []}]
        given = {"type": "message", "role": "assistant", "content": content}
    return {"id": f"item-{next(_numbers)}", "status": "completed", **given}


def _events(response):
    yield {"type": "response.created", "response": {**response, "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        at = {"output_index": index, "item_id": item["id"], "content_index": 0}
        if item["type"] == "message":
            empty, sort, text = {"content": []}, "output_text", item["content"][0]["text"]
        else:
            empty, sort, text = {"arguments": ""}, "function_call_arguments", item.get("arguments")
        yield {"type": "response.output_item.added", "item": item | empty, **at}
        for piece in text.split("|") if text else ():
            yield {"type": f"response.{sort}.delta", "delta": piece, "logprobs": [], **at}
        yield {"type": "response.output_item.done", "item": item, **at}
    yield {"type": "response.completed", "response": response}


def wait(awaitable):
    """Unlike `asyncio.run`, this leaves the thread's own loop to the SDKs' `run_sync`."""
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(awaitable)
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


class OpenAI:
    """One conversation with an agent. `saved` is the JSON text of a run that has paused."""

    def __init__(self, kv, model, tools=(), **settings):
        self.runner = KyvvuOpenAIRunner(kv, **settings)
        tools = [agents.function_tool(each) if callable(each) else each for each in tools]
        self.agent = agents.Agent("Shop", model=model.for_openai(), tools=tools)
        self.options, self.saved = {}, None

    def remember(self):
        self.options["session"] = agents.SQLiteSession("chat")

    def end(self):
        self.runner.end_conversation("chat")

    def run(self, request="Help."):
        return self._output(self.runner.run_sync(self.agent, request, **self.options))

    async def stream(self, request="Help."):
        result = self.runner.run_streamed(self.agent, request, **self.options)
        async for event in result.stream_events():
            if (
                event.type == "raw_response_event"
                and event.data.type == "response.output_text.delta"
            ):
                yield event.data.delta
        self._output(result)

    def resume(self, saved, approved=True, **person):
        async def resume():
            if not all(isinstance(each, agents.FunctionTool) for each in self.agent.tools):
                self.runner.prepare(self.agent)
            state = await agents.RunState.from_string(self.agent, saved)
            for each in state.get_interruptions():
                (state.approve if approved else state.reject)(each)
            by = Approval(**person) if person else None
            return await self.runner.run(self.agent, state, approved_by=by, **self.options)

        return self._output(wait(resume()))

    def _output(self, result):
        self.saved = result.to_state().to_string() if result.interruptions else None
        return result.final_output


class PydanticAI:
    """The same for Pydantic AI."""

    def __init__(self, kv, model, tools=(), **settings):
        self.capability = KyvvuCapability(kv, **settings)
        self.agent = pydantic_ai.Agent(
            model.for_pydantic_ai(),
            tools=tools,
            capabilities=[self.capability],
            output_type=[str, pydantic_ai.DeferredToolRequests],
        )
        self.history, self.saved, self.remembers = None, None, False
        self.id = f"chat-{next(_numbers)}"

    def remember(self):
        self.remembers = True

    def end(self):
        self.capability.end_conversation(self.id)

    def run(self, request="Help."):
        options = (
            {"message_history": self.history} if self.history else {"conversation_id": self.id}
        )
        return self._output(wait(self.agent.run(request, **options)))

    async def stream(self, request="Help."):
        async with self.agent.run_stream(request, conversation_id=self.id) as result:
            async for piece in result.stream_text(delta=True, debounce_by=None):
                yield piece

    def resume(self, saved, approved=True, **person):
        ids, messages = json.loads(saved)
        results = pydantic_ai.DeferredToolResults(
            approvals=dict.fromkeys(ids, approved), metadata=dict.fromkeys(ids, person)
        )
        history = ModelMessagesTypeAdapter.validate_json(messages)
        return self._output(
            self.agent.run_sync(message_history=history, deferred_tool_results=results)
        )

    def _output(self, result):
        self.history, self.saved = result.all_messages() if self.remembers else None, None
        if not isinstance(result.output, pydantic_ai.DeferredToolRequests):
            return result.output
        ids = [each.tool_call_id for each in result.output.approvals]
        self.saved = json.dumps([ids, result.all_messages_json().decode()])
        return None


def read(stream, pieces):
    """Put a stream's pieces in a list, which keeps them if it raises."""

    async def collect():
        async for piece in stream:
            pieces.append(piece)

    wait(collect())
    return pieces


def scripted(script):
    """The model of a conformance script, which streams its answer word by word."""
    calls = [[call(name, **arguments) for name, arguments in each] for each in script.calls]
    return Model(*calls, re.sub(" ", " |", script.answer))


def shop(ran):
    """Two tools that add their calls to `ran`."""

    def look_up(order: str) -> dict:
        """Reads an order."""
        ran.append(order)
        return {"order": order, "total": 900}

    def refund(amount: int, currency: str = "EUR") -> str:
        """Pays money back."""
        ran.append(amount)
        return "paid"

    return [look_up, refund]


def statuses(kv, name):
    return [each["output"].get("status") for each in kv.records if each["step_name"] == name]


NO_BIG_REFUND = {"name": "No big refund", "tool": "refund", "when": "input.amount > 200"}
ASK = {**NO_BIG_REFUND, "name": "Big refunds need a person", "then": "ask"}
NO_REFUND_AFTER_LOOK_UP = {
    "name": "No refund after a look-up",
    "tool": "refund",
    "then": "block",
    "rule_type": "tainted_path_block",
    "params": {
        "taint_kind": "step.resource",
        "taint_verb": "GET",
        "target_kinds": ["step.resource"],
    },
}
