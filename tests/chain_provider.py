"""A server on loopback that answers as OpenAI's two APIs and Anthropic's do."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SENT, WRITTEN = 900, 40
"""The tokens that it says each request used."""


class Provider(ThreadingHTTPServer):
    """`requests` has each body. Set `text`, `finish` and `breaks` to change the next replies."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def reset(self):
        self.requests, self.text, self.finish, self.breaks = [], "Fine.", "stop", False
        self.arguments = []
        """The pieces of a tool call to stream, in the place of `text`."""
        self.may_finish = threading.Event()
        self.may_finish.set()

    def chat_completion(self, body):
        message = {"role": "assistant", "content": self.text}
        choices = [
            {"index": at, "message": message, "finish_reason": self.finish}
            for at in range(body.get("n", 1))
        ]
        return {"id": "c", "model": "m", "choices": choices, "usage": _OPENAI_USAGE}

    def chat_chunks(self, body):
        """There is usage only for a request that asks for it."""
        for at, piece in enumerate(self.arguments):
            function = {"arguments": piece, **({} if at else {"name": "Reply"})}
            call = {"index": 0, "function": function, **({} if at else {"id": "c"})}
            yield _chunk([{"index": 0, "delta": {"role": "assistant", "tool_calls": [call]}}])
        for word in [] if self.arguments else self.text.split(" "):
            delta = {"role": "assistant", "content": f"{word} "}
            yield _chunk([{"index": 0, "delta": delta}])
        self.may_finish.wait(30)
        if self.breaks:
            yield {"error": {"message": "The server fell over"}}
        yield _chunk([{"index": 0, "delta": {}, "finish_reason": self.finish}])
        if body.get("stream_options", {}).get("include_usage"):
            yield {**_chunk([]), "usage": _OPENAI_USAGE}

    def text_completion(self, body):
        choices = [{"index": at, "text": self.text} for at, _ in enumerate(body["prompt"])]
        return {"id": "c", "model": "m", "choices": choices, "usage": _OPENAI_USAGE}

    def response(self, body):
        content = [{"type": "output_text", "text": self.text, "annotations": []}]
        output = [{"type": "message", "id": "m", "role": "assistant", "content": content}]
        usage = {"input_tokens": SENT, "output_tokens": WRITTEN, "total_tokens": SENT + WRITTEN}
        return {"id": "r", "model": "m", "status": "completed", "output": output, "usage": usage}

    def message(self, body):
        usage = {"input_tokens": SENT - 500, "cache_read_input_tokens": 500}
        content = [{"type": "text", "text": self.text}]
        reply = {"id": "m", "type": "message", "role": "assistant", "model": "m"}
        return {**reply, "content": content, "usage": {**usage, "output_tokens": WRITTEN}}


_OPENAI_USAGE = {
    "prompt_tokens": SENT,
    "completion_tokens": WRITTEN,
    "total_tokens": SENT + WRITTEN,
}


def _chunk(choices):
    return {"id": "c", "object": "chat.completion.chunk", "model": "m", "choices": choices}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        provider = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        provider.requests.append(body)
        self.send_response(200)
        is_stream = body.get("stream")
        self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
        self.end_headers()
        if is_stream:
            with suppress(ConnectionError):  # The reader may have left.
                for chunk in provider.chat_chunks(body):
                    self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            return
        answer = {
            "/chat/completions": provider.chat_completion,
            "/completions": provider.text_completion,
            "/responses": provider.response,
            "/v1/messages": provider.message,
            "/v1/messages/count_tokens": lambda body: {"input_tokens": SENT},
        }[self.path.partition("?")[0]]
        self.wfile.write(json.dumps(answer(body)).encode())

    def log_message(self, *arguments):
        pass
