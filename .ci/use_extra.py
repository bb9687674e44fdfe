"""`use_extra.py EXTRA`: uses one extra as a user would, where nothing else is installed."""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from kyvvu_core import Kyvvu, KyvvuBlockedError

KYVVU = str(Path(sys.executable).with_name("kyvvu"))
POLICY = {"name": "No refunds", "tool": "refund"}
kv = Kyvvu(agent_id="shop", policies=[POLICY])


def refund(amount: int) -> None:
    """Pay money back."""
    sys.exit("A blocked call ran.")


def kyvvu(*arguments, **options):
    done = subprocess.run([KYVVU, *arguments], text=True, capture_output=True, **options)
    return done.stdout + done.stderr


def import_all(name):
    """Integrations load on first use, so their imports alone would show nothing."""
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        importlib.import_module(module.name)


@contextmanager
def blocked():
    with suppress(KyvvuBlockedError):
        yield
        sys.exit("Nothing was blocked.")


def none():
    assert "run_script is now ALLOW" in kyvvu("try")
    assert "Usage" in kyvvu("--help")
    assert "name: crewai" in kyvvu("template", "show", "crewai")
    assert "needs the `mcp` extra" in kyvvu("mcp", "--", "true")
    assert "KvKey-" in kyvvu("keys", "create", "ci", "--role", "viewer")
    kyvvu("init", "hello")
    assert b"blocked" in subprocess.check_output([sys.executable, "hello/agent.py"])
    kyvvu("test", "hello", check=True)
    import_all("kyvvu_core.parsers")


def claude():
    from claude_agent_sdk import ClaudeAgentOptions

    from kyvvu_claude import governed

    import_all("kyvvu_claude")
    assert governed(kv, ClaudeAgentOptions()).hooks["PreToolUse"]


def crewai():
    from kyvvu_crewai import KyvvuCrewAIListener

    import_all("kyvvu_crewai")
    KyvvuCrewAIListener(kv).close()  # It refuses a CrewAI that lacks what it wraps.


def langchain():
    from langchain_core.tools import tool

    from kyvvu_langchain import KyvvuLangChainHandler

    with blocked():
        tool(refund).invoke({"amount": 1}, {"callbacks": [KyvvuLangChainHandler(kv)]})


def mcp():
    import_all("kyvvu_mcp")
    Path("m.yaml").write_text(json.dumps({"name": "m", "policies": [POLICY]}))
    Path("s.json").write_text('{"tools": [{"name": "refund", "inputSchema": {"type": "object"}}]}')
    server = Path(__file__).parents[1] / "tests/mcp_proxy/scripted_server.py"
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "ci"}}
    command = [KYVVU, "mcp", "-m", "m.yaml", "--", sys.executable, server, "s.json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as proxy:
        for method, params in {"initialize": hello, "tools/call": {"name": "refund"}}.items():
            request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
            proxy.stdin.write(json.dumps(request).encode() + b"\n")
            proxy.stdin.flush()
            answer = proxy.stdout.readline()
    assert b"No refunds" in answer, answer


def openai():
    from kyvvu_openai import KyvvuOpenAIRunner

    import_all("kyvvu_openai")
    KyvvuOpenAIRunner(kv)


def pydantic_ai():
    from pydantic_ai import Agent

    from kyvvu_pydantic_ai import KyvvuCapability

    with blocked():  # Its test model calls every tool.
        Agent("test", tools=[refund], capabilities=[KyvvuCapability(kv)]).run_sync("Refund me.")


def remote():
    import_all("kyvvu_core.remote")


def server():
    import httpx

    command = [KYVVU, "serve", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = (re.search(r"serving on (\S+:\d+)", line) for line in process.stderr)
            url = next(filter(None, said))[1]
            assert "<form" in httpx.get(url, trust_env=False, timeout=60).text  # To sign in.
        finally:
            process.terminate()


def postgres():
    importlib.import_module("kyvvu_core.journal.postgres")


def otel():
    from kyvvu_core.otel import OpenTelemetry

    traced = Kyvvu(agent_id="shop", policies=[POLICY], plugins=[OpenTelemetry()])
    with traced.task(), blocked():
        traced.step()(refund)(1)


globals()[sys.argv[1].replace("-", "_")]()
