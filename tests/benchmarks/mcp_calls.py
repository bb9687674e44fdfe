"""What `kyvvu mcp` adds to a tool call over stdio, beside what FastMCP's proxy adds.

One server is called directly and through each proxy, in alternating rounds. Ours judges each call
under 100 policies, ten of which select it, and stores it in the default journal. Times are wall.
"""

import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

from side_by_side import bare_environment, setting

CALLS, TARGET = 100, 0.2
POLICIES = [
    {"name": f"{tool} {n}", "tool": tool, "when": f"input.text.contains('secret-{n}')"}
    for tool in ("echo", *"abcdefghi")
    for n in range(10)
]
SERVER = """
from mcp.server import MCPServer
app = MCPServer("echo", log_level="ERROR")
@app.tool()
async def echo(text: str) -> str:
    return text
app.run()
"""
PEER_PROXY = """
import sys
from fastmcp.server import create_proxy
server = {"command": sys.argv[1], "args": sys.argv[2:]}
create_proxy({"mcpServers": {"echo": server}}).run(show_banner=False, log_level="ERROR")
"""


class Host:
    def __init__(self, process):
        self.process, self.id = process, 0
        about = {"name": "benchmark", "version": "1"}
        self.ask("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=about)
        self.tell(method="notifications/initialized")
        self.ask("tools/list")

    def tell(self, **message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self.process.stdin, flush=True)

    def ask(self, method, **params):
        self.id += 1
        self.tell(id=self.id, method=method, params=params)
        while (reply := json.loads(self.process.stdout.readline())).get("id") != self.id:
            pass
        return reply["result"]

    def time_a_call(self):
        text, began = f"Call {self.id}. ".ljust(200, "x"), time.perf_counter()
        result = self.ask("tools/call", name="echo", arguments={"text": text})
        took = time.perf_counter() - began
        assert result["content"][0]["text"] == text, result
        return took * 1000


with setting(__doc__, peer="fastmcp==4.2.12") as (options, folder), ExitStack() as running:
    (folder / "p.yaml").write_text(json.dumps({"name": "bench", "policies": POLICIES}))
    server = [options.peer, "-c", SERVER]
    ours = [sys.executable, "-m", "kyvvu_core", "mcp", "-m", "p.yaml", "--"]
    commands = [server, [*ours, *server], [options.peer, "-c", PEER_PROXY, *server]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
    environment = bare_environment(folder) | {"FASTMCP_CHECK_FOR_UPDATES": "off"}
    processes = (subprocess.Popen(each, env=environment, **pipes) for each in commands)
    times = {Host(running.enter_context(process)): [] for process in processes}
    for _ in range(options.rounds):
        for host, taken in times.items():
            taken += [host.time_a_call() for _ in range(CALLS)]

direct, through_us, through_peer = map(statistics.median, times.values())
added, peer_added = through_us - direct, through_peer - direct
print(f"A direct call takes {direct:.2f} ms. FastMCP's proxy adds {peer_added:.2f} ms.")
print(f"We add {added:.2f} ms, which is {added / peer_added:.2f} of that. The target is {TARGET}.")
