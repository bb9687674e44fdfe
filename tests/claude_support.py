"""The real Claude Code program, which the SDK bundles, with a scripted model on loopback."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

CLAUDE = str(Path(find_spec("claude_agent_sdk").origin).with_name("_bundled") / "claude")
USAGE = {"input_tokens": 11, "output_tokens": 7}


class Model(ThreadingHTTPServer):
    """Gives the replies that were scripted for the latest prompt, or else the system prompt.

    A reply is a text, a `(tool, arguments)` pair, or a list of pairs.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scripts, self.requests = {}, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def script(self, prompt, *replies):
        self.scripts[prompt] = iter(replies)
        return prompt

    def reply(self, request):
        self.requests.append(request)
        said = [block.get("text", "") for block in [*request["system"], *_from_user(request)]]
        scripts = (self.scripts[key] for text in said[::-1] for key in self.scripts if key in text)
        return next(next(scripts, iter(())), "Done.") if request.get("tools") else "A summary."

    @property
    def seen(self):
        """All that the model was sent in its messages."""
        return json.dumps([request["messages"] for request in self.requests])

    def environment(self, home):
        """All that Claude Code gets. Nothing comes from the machine."""
        address = f"http://127.0.0.1:{self.server_port}"
        return {
            "PATH": os.defpath,
            "HOME": str(home),
            "TMPDIR": str(home),
            "ANTHROPIC_BASE_URL": address,
            # Whatever is meant for another host ends here too, and is refused.
            "HTTPS_PROXY": address,
            "ANTHROPIC_API_KEY": "dummy",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "DISABLE_TELEMETRY": "1",
        }


def _from_user(request):
    for message in request["messages"]:
        if message["role"] == "user":
            content = message["content"]
            yield from [{"text": content}] if isinstance(content, str) else content


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not request.get("stream"):
            return self.send_error(404)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in _events(self.server.reply(request), request["model"]):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, *arguments):
        pass


def _events(reply, model):
    about = {"id": f"msg_{uuid4().hex}", "role": "assistant", "model": model, "usage": USAGE}
    yield {"type": "message_start", "message": {"type": "message", "content": [], **about}}
    for index, part in enumerate(reply if isinstance(reply, list) else [reply]):
        if isinstance(part, str):
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": part}
        else:
            block = {"type": "tool_use", "id": f"toolu_{uuid4().hex}", "name": part[0], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(part[1])}
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    reason = "end_turn" if isinstance(reply, str) else "tool_use"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": USAGE}
    yield {"type": "message_stop"}
