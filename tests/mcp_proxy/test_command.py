"""The real command over stdio: bad input, faults, and its children."""

import json
import os
import secrets
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from mcp_support import HELLO, KYVVU_MCP, Scripted, is_blocked, manifest, text
from server_support import eventually, serving
from support import kyvvu, policy

from kyvvu_mcp.config import ServerConfig, read_servers
from kyvvu_mcp.protocol import MAX_BYTES

ONE_CALL = policy("execution_max_steps", kind="step.resource", max_steps=1)


def call(name, id=1, **arguments):
    params = {"name": name, "arguments": arguments}
    return json.dumps({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params})


def piped(server, lines, *options, **environment):
    """The replies to some lines, by id. Each line of stdout must be one."""
    hello = json.dumps({"jsonrpc": "2.0", "id": "hello", "method": "initialize", "params": HELLO})
    done = subprocess.run(
        [*KYVVU_MCP, "-m", "p.yaml", *options, "--", *server.command],
        input="\n".join([hello, *lines, ""]).encode(errors="surrogateescape"),
        stdout=subprocess.PIPE,
        env={**os.environ, **environment},
        timeout=120,
        check=True,
    )
    return [each for each in map(json.loads, done.stdout.splitlines()) if each["id"] != "hello"]


def test_bad_messages_are_refused_and_the_next_is_served():
    manifest(
        {"name": "No wipe", "tool": "wipe"}, {"name": "Admins", "require": "user.role == 'admin'"}
    )
    server = Scripted("wipe", "look")
    malformed = [
        "{",
        "\udcff",
        "[" * 100_000,
        f"[{call('wipe')}]",
        "7",
        call("look", a="x" * MAX_BYTES),
    ]
    odd = [
        '{"id": 2, "method": "tools/call", "params": []}',
        '{"id": 3, "method": "tools/call", "params": {"name": ["wipe"]}}',
        '{"id": 4, "method": "tools\\/call", "params": {"name": "look", "name": "wipe"}}',
        '{"method": "tools/call", "params": {"name": "wipe"}}',
        '{"id": 5, "method": "ping", "Method": "tools/call", "params": {"a": "tools/call"}}',
        '{"id": 6, "method": "tools/call", "params": {"name": "wipe", "name": "look"}}',
    ]
    user = ("--acting-for", '{"id": "ann", "role": "admin"}')
    replies = piped(server, [*malformed, *odd], *user, KV_MEMORY_KEY=secrets.token_hex(32))
    assert sum(each["id"] is None and "error" in each for each in replies) == len(malformed)
    by_id = {each["id"]: each for each in replies}
    assert by_id[2]["error"]["code"] == by_id[3]["error"]["code"] == -32602
    assert is_blocked(by_id[4]) and "result" in by_id[5] and text(by_id[6]) == "done by server"
    assert not any("wipe" in line or "Method" in line for line in server.lines)
    assert "KV_MEMORY_KEY" not in Path("server.env").read_text()
    [task] = json.loads(kyvvu("log", "list", "--json").stdout)
    assert task["state"] == "ended"


def test_the_hosts_conversation_outlasts_a_restart_and_task_wins_over_it():
    manifest(ONE_CALL)
    server = Scripted("look")
    runs = [(), (), ("--task", "other")]
    replies = [piped(server, [call("look")], *each, CLAUDE_CODE_SESSION_ID="c-1") for each in runs]
    assert [is_blocked(reply) for [reply] in replies] == [False, True, False]
    assert "look" in kyvvu("log", "show", "c-1").stdout


@contextmanager
def started(server, *options, **environment):
    command = [*KYVVU_MCP, *options, "--", *server.command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env={**os.environ, **environment}, **pipes) as proxy:
        yield proxy


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return bool(state) and "Z" not in state


@pytest.mark.parametrize("how", [None, signal.SIGTERM, signal.SIGKILL])
def test_no_child_outlives_the_proxy(how):
    with started(Scripted("look", stubborn=True), "-m", manifest(ONE_CALL)) as proxy:
        print(call("look"), file=proxy.stdin, flush=True)
        assert "done" in proxy.stdout.readline()
        pids = Path("server.pids").read_text().split()
        assert all(map(is_running, pids))
        proxy.send_signal(how) if how else proxy.stdin.close()
        proxy.wait(60)
    eventually(lambda: not any(map(is_running, pids)))


def test_a_question_can_go_to_the_inbox(tmp_path):
    file = tmp_path / manifest({"name": "Ask", "tool": "send", "then": "ask", "approvers": "ops"})
    server = Scripted("send")
    with serving(tmp_path / "fleet.db", "-m", file) as fleet:
        link = {"KV_API_URL": fleet.url, "KV_API_KEY": fleet.key("desk")}
        person = fleet.caller(key=fleet.key("dana", "approver", ["ops"]))
        with started(server, "--inbox", "--agent", "desk", **link) as proxy:
            print(call("send"), file=proxy.stdin, flush=True)
            [question] = eventually(lambda: person.get("/approvals").json()["pending"])
            assert server.ran == []
            person.call(f"/approvals/{question['id']}/answer", {"approved": True})
            assert text(json.loads(proxy.stdout.readline())) == "done by server"


@pytest.mark.parametrize(
    ("options", "environment", "said"),
    [
        (["-m", "missing.yaml"], {}, "missing.yaml"),
        (["-m", "p.yaml"], {"KV_LOG_LOCATION": "p.yaml/j.db"}, "j.db"),
        (["-m", "p.yaml", "--", "no-such-program"], {}, "no-such-program"),
    ],
)
def test_a_fault_at_the_start_is_an_error_on_stderr(options, environment, said):
    manifest(ONE_CALL)
    server = Scripted("look")
    command = [*KYVVU_MCP, *options, *(() if "--" in options else ("--", *server.command))]
    done = subprocess.run(
        command, input=call("look"), capture_output=True, text=True, env=os.environ | environment
    )
    assert (done.returncode, done.stdout, server.lines) == (1, "", [])
    assert said in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ('{"mcpServers": {\n"a": }}', "line 2"),
        ('{"servers": {}}', "mcpServers"),
        ('{"mcpServers": {"a": {"command": "x", "disabled": true}}}', "no server"),
        ('{"mcpServers": {"a": {}}}', "mcpServers.a needs"),
        ('{"mcpServers": {"a": {"command": "x", "envFile": "none"}}}', "mcpServers.a.envFile"),
        ('{"mcpServers": {"a": {"command": "x", "args": "y"}}}', "mcpServers.a.args"),
        ('{"mcpServers": {"a": {"type": "sse", "url": "http://localhost"}}}', "mcpServers.a.type"),
        ('{"mcpServers": {"a": {"command": "${NOT_SET}"}}}', "NOT_SET"),
        ('{"mcpServers": {"a": {"command": "x", "env": {"KEY": "${KEY}"}}}}', "KEY is not set"),
        ('{"mcpServers": {"a": {"command": "Zo\xeb"}}}', "line 1"),
        ('{"mcpServers": {"a": {"command": "x", "args": ["mcp", "servers.json"]}}}', "itself"),
    ],
)
def test_a_bad_configuration_names_the_file_and_the_place(written, said):
    Path("servers.json").write_text(written, "latin-1")
    result = kyvvu("mcp", "--config", "servers.json")
    assert result.exit_code == 1 and "servers.json" in result.stderr and said in result.stderr


def test_a_configuration_takes_variables(monkeypatch):
    monkeypatch.setenv("TOKEN", 'a"b\\')
    arguments = ["${TOKEN}", "${NOT_SET:-a b}", "${userHome}"]
    server = {"command": "x", "args": arguments, "env": {"T": "${env:TOKEN}", "PORT": 80}}
    (file := Path("s.json")).write_text(json.dumps({"mcpServers": {"a": server}}), "utf-8-sig")
    found = read_servers(None, file, "")["a"]
    assert found.args == ['a"b\\', "a b", str(Path.home())]
    assert found.env == {"T": 'a"b\\', "PORT": "80"}


def test_a_variable_that_is_not_ours_to_fill_in_need_not_be_set():
    remote = {"command": "npx", "args": ["Authorization:${AUTH}"], "env": {"AUTH": "Bearer a"}}
    unused = {"type": "sse", "url": "${NOT_SET}", "disabled": True}
    written = {"mcpServers": {"remote": remote, "unused": unused}, "preferences": "${NOT_SET}"}
    (file := Path("s.json")).write_text(json.dumps(written))
    assert read_servers(None, file, "") == {"remote": ServerConfig(**remote)}


def test_a_server_gets_its_env_file_and_none_of_our_settings(monkeypatch):
    monkeypatch.setenv("KV_API_KEY", "secret")
    Path("s.env").write_bytes("NAME=Zoë\r\n\r\nPORT=1\r\n".encode("utf-8-sig"))
    found = ServerConfig(envFile="s.env", env={"PORT": "2"}).environment()
    assert (found["NAME"], found["PORT"]) == ("Zoë", "2") and "KV_API_KEY" not in found


def test_an_empty_task_is_refused():
    assert "it is empty" in kyvvu("mcp", "--task", "", "--", "true").stderr


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr("kyvvu_mcp.command.find_spec", lambda name: None)
    assert "kyvvu-suite[mcp]" in kyvvu("mcp", "--", "true").stderr


def test_the_input_may_be_a_file_and_a_template_may_be_given():
    reads = {"id": "reads", "match": {"name": "look"}, "behavior": {"kind": "step.exec"}}
    Path("t.yaml").write_text(json.dumps({"name": "t", "extends": "mcp", "rules": [reads]}))
    Path("input").write_text(call("look"))
    options = ["-m", manifest({"name": "No code", "kind": "step.exec"}), "--template", "t.yaml"]
    with open("input") as file:
        command = [*KYVVU_MCP, *options, "--", *Scripted("look").command]
        assert "No code" in text(json.loads(subprocess.check_output(command, stdin=file)))
