"""Ways to talk to `kyvvu mcp`, and the servers to put behind it."""

import asyncio
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import pytest
import yaml
from server_support import eventually
from support import ROOT, client, policy

from kyvvu_mcp.config import ServerConfig
from kyvvu_mcp.protocol import META, encoded, parsed
from kyvvu_mcp.proxy import Proxy
from kyvvu_mcp.runner import McpRunner
from kyvvu_mcp.servers import Server
from kyvvu_mcp.session import Session

HERE = ROOT / "tests" / "mcp_proxy"
KYVVU_MCP = [sys.executable, "-m", "kyvvu_core", "mcp"]
INSTALLED = ROOT / ".venv" / "mcp-servers"
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}
AFTER_READ = policy(
    "tainted_path_block",
    "Nothing leaves after a read",
    taint_kind="step.resource",
    taint_verb="GET",
    target_kinds=["step.resource"],
    target_verb="POST",
)
ASK = {"name": "Sends need a person", "tool": "send", "then": "ask"}


def installed(path):
    if not (INSTALLED / path).exists():
        pytest.skip(f"{path} is missing: run .ci/install-mcp-servers")
    return str(INSTALLED / path)


def node(at_least=18):
    found = shutil.which("node", path=f"{INSTALLED}/node/bin{os.pathsep}{os.environ['PATH']}")
    if not found or int(subprocess.check_output([found, "--version"])[1:3]) < at_least:
        pytest.skip(f"Node {at_least} is not installed")
    return found


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        asyncio.run(asyncio.wait_for(test(*arguments, **named), 120))

    return run


def manifest(*policies, **more):
    Path("p.yaml").write_text(yaml.safe_dump({"name": "p", "policies": list(policies), **more}))
    return "p.yaml"


def governed(*policies, tools=None, **settings):
    file = manifest(*policies, tools={"read": {"verb": "GET"}} if tools is None else tools)
    return client(policy_file=file, log_payloads="full", **settings)


def stateless(**capabilities):
    """The `_meta` of a request in the stateless era."""
    return {META + "protocolVersion": "2026-07-28", META + "clientCapabilities": capabilities}


def tool(name, properties=None, **more):
    schema = {"type": "object", **({"properties": properties} if properties else {})}
    return {"name": name, "description": "A tool.", "inputSchema": schema, **more}


def text(reply):
    return reply["result"]["content"][0]["text"]


def is_blocked(reply):
    return reply["result"].get("isError", False) and "blocked" in text(reply)


class Scripted:
    """A server process that does as `scripted_server.py` says, and notes all that it gets."""

    def __init__(self, *tools, name="server", **script):
        self.name, self._file = name, Path(f"{name}.json").absolute()
        self.command = [sys.executable, "-S", str(HERE / "scripted_server.py"), str(self._file)]
        self.config = ServerConfig(command=self.command[0], args=self.command[1:])
        self.offer(*tools, **script)

    def offer(self, *tools, **script):
        tools = [tool(each) if isinstance(each, str) else each for each in tools]
        self._file.write_text(json.dumps({"tools": tools, **script}))

    @property
    def lines(self):
        log = self._file.with_suffix(".log")
        return log.read_text().splitlines() if log.exists() else []

    def got(self, method="tools/call"):
        messages = map(json.loads, self.lines)
        return [each["params"] for each in messages if each.get("method") == method]

    @property
    def ran(self):
        return [params["name"] for params in self.got()]


class InProcessHost:
    """Speaks raw messages to a session. `answers` has its result for each method it is asked."""

    def __init__(self, **answers):
        self.answers, self.heard, self._replies = answers, [], {}

    async def hear(self, message):
        if "method" not in message:
            return self._replies[message["id"]].set_result(message)
        self.heard.append(message)
        if answer := self.answers.get(message["method"].partition("/")[0]):
            self.tell(id=message["id"], result=answer)

    def tell(self, **message):
        self.session.host.receive(parsed(encoded(message)))

    def ask(self, method, /, **params):
        self.last_id = len(self._replies)
        self._replies[self.last_id] = reply = asyncio.Future()
        self.tell(id=self.last_id, method=method, params=params)
        return reply

    def call(self, name, arguments=None, **more):
        return self.ask("tools/call", name=name, arguments=arguments or {}, **more)

    async def names(self):
        return [each["name"] for each in (await self.ask("tools/list"))["result"]["tools"]]


@asynccontextmanager
async def hosting(kv, *servers, task=None, greets=True, **answers):
    host = InProcessHost(**answers)
    proxy = Proxy(kv, {each.name: each.config for each in servers}, task, None)
    host.session = await proxy.session(host.hear).start()
    try:
        if greets:
            await host.ask("initialize", **HELLO | {"capabilities": {key: {} for key in answers}})
        yield host
    finally:
        await host.session.close()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def listening(*command):
    """Run a command with a free port in the place of `PORT`, and give its URL."""
    port = free_port()

    def is_up():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([str(port) if each == "PORT" else each for each in command]) as process:
        try:
            eventually(is_up)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            process.terminate()


def run_agent(kv, script):
    """Make the calls of a conformance `Script` with the official client, through the proxy, to
    the official server. The proxy sees no request, model or answer, so only the tools are judged.
    """
    return asyncio.run(_run_agent(kv, script))


async def _run_agent(kv, script):
    from mcp import ClientSession
    from mcp.server.fastmcp import FastMCP
    from mcp.shared.memory import create_client_server_memory_streams as streams

    app, runner = FastMCP("tools", log_level="ERROR"), McpRunner(kv)
    for function in script.tools:
        app.add_tool(_in_a_thread(function))
    serve = app._mcp_server
    async with runner.turn() as turn, streams() as (client, front), streams() as (back, server):
        session = Session(runner, turn, {}, _sender(front))
        session.servers.append(Server("tools", ServerConfig(), session._from_server))
        session.servers[0].send = _sender(back)
        work = asyncio.gather(
            serve.run(*server, serve.create_initialization_options()),
            _pump(front, session.host),
            _pump(back, session.servers[0]),
        )
        async with ClientSession(*client) as host:
            await host.initialize()
            for calls in script.calls:
                await asyncio.gather(*(host.call_tool(*each) for each in calls))
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
    return script.answer


def _in_a_thread(function):
    @functools.wraps(function)
    async def run(**arguments):
        return await asyncio.to_thread(function, **arguments)

    return run


def _sender(streams):
    from mcp.shared.message import SessionMessage
    from mcp.types import JSONRPCMessage

    return lambda message: streams[1].send(
        SessionMessage(JSONRPCMessage.model_validate_json(encoded(message)))
    )


async def _pump(streams, peer):
    async for each in streams[0]:
        peer.receive(parsed(each.message.model_dump_json(by_alias=True, exclude_none=True)))
