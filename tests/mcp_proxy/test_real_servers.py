"""The official clients, servers and conformance suite, through the real command."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp_support import HERE, KYVVU_MCP, Scripted, installed, listening, manifest, node, on_a_loop
from support import ROOT, kyvvu

PACKAGES = "node_modules/@modelcontextprotocol"


def configuration(**servers):
    Path("servers.json").write_text(json.dumps({"mcpServers": servers}))
    return ["--config", "servers.json"]


def git(*arguments):
    return subprocess.check_output(["git", "-C", "project", *arguments], text=True)


@pytest.fixture
def files_and_git(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / ".env").write_text("TOKEN=s3cret")
    git("init", "--quiet")
    files = installed(f"{PACKAGES}/server-filesystem/dist/index.js")
    return configuration(
        files={"command": node(), "args": [files, str(project)]},
        git={"command": installed("python/bin/mcp-server-git")},
    )


@on_a_loop
async def test_after_a_secret_is_read_on_one_server_the_other_commits_nothing(files_and_git):
    """With the manifest that the guide starts with."""
    guide = (ROOT / "docs" / "guides" / "mcp.md").read_text(encoding="utf-8")
    Path("p.yaml").write_text(re.search(r"```yaml\n(.*?)```", guide, re.S)[1])
    arguments, project = (
        [*KYVVU_MCP[1:], "-m", "p.yaml", *files_and_git],
        os.path.abspath("project"),
    )
    proxy = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    async with stdio_client(proxy, sys.__stderr__) as streams, ClientSession(*streams) as host:

        async def commit(name):
            await host.call_tool("write_file", {"path": f"{project}/{name}", "content": name})
            git("add", "--all")
            return await host.call_tool("git_commit", {"repo_path": project, "message": name})

        await host.initialize()
        assert not (await commit("first")).isError
        await host.call_tool("read_text_file", {"path": f"{project}/first"})
        assert not (await commit("second")).isError
        secret = await host.call_tool("read_text_file", {"path": f"{project}/.env"})
        assert secret.structuredContent == {"content": "TOKEN=s3cret"}
        blocked = await commit("third")
    assert blocked.isError and "Nothing leaves after a secret is read" in blocked.content[0].text
    assert git("log", "--format=%s").split() == ["second", "first"]
    assert kyvvu("log", "verify").exit_code == 0


def test_init_writes_a_manifest_in_which_writes_ask(files_and_git):
    assert kyvvu("mcp", "init", *files_and_git).exit_code == 0
    written = yaml.safe_load(Path("policies.yaml").read_text())
    verbs = [written["tools"][name]["verb"] for name in ("read_file", "write_file", "git_commit")]
    assert verbs == ["GET", "POST", "POST"] and written["policies"][0]["then"] == "ask"
    assert kyvvu("check", "policies.yaml").exit_code == 0
    assert "exists already" in kyvvu("mcp", "init", *files_and_git).stderr


def test_the_newer_client_gets_the_stateless_era_or_falls_back():
    newer = [installed("python/bin/python"), str(HERE / "newer_sdk.py")]
    ask = {"name": "Large", "tool": "pay", "when": "input.amount > 100", "then": "ask"}
    proxy = [
        *KYVVU_MCP,
        "-m",
        manifest(ask, {"name": "Huge", "tool": "pay", "when": "input.amount > 900"}),
    ]
    calls = [["pay", {"amount": amount, "to": "Zoë"}] for amount in (5, "500", "5000")]
    mixed = configuration(
        bank={"command": newer[0], "args": [newer[1], "serve"]},
        old=Scripted("look").config.model_dump(exclude_defaults=True),
    )
    with listening(*newer, "serve", "PORT") as bank:
        Path("bank.json").write_text(json.dumps({"mcpServers": {"bank": {"url": bank}}}))
        with listening(*proxy, "--http", "PORT", "--config", "bank.json") as url:
            jobs = json.dumps([[url, calls], [[*proxy, *mixed], calls]])
            results = json.loads(subprocess.check_output([*newer, jobs], timeout=120))
    assert [each["version"] for each in results] == ["2026-07-28", "2025-11-25"]
    for result in results:
        assert result["texts"][:2] == ["Paid 5 to Zoë", "Paid 500 to Zoë"]
        assert "Huge" in result["texts"][2] and result["asked"] == 1


def test_every_scenario_of_the_official_conformance_suite_passes():
    suite = [node(22), installed(f"{PACKAGES}/conformance/dist/index.js"), "server", "--url"]
    proxy = [*KYVVU_MCP, "-m", manifest({"name": "No wipe", "tool": "wipe"}), "--http", "PORT"]
    with (
        listening(sys.executable, HERE / "conformance_server.py", "PORT") as server,
        listening(*proxy, *configuration(example={"url": server})) as url,
    ):
        done = subprocess.run([*suite, url], capture_output=True, text=True, timeout=240)
    passed = re.findall(r"^✓ [\w-]+: \d+ passed, 0 failed", done.stdout, re.M)
    assert (len(passed), done.returncode) == (30, 0), done.stdout + done.stderr
