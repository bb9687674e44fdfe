"""The HTTP endpoint: who may call, and which task a request belongs to."""

from contextlib import contextmanager

import httpx
from mcp_support import HELLO, KYVVU_MCP, Scripted, is_blocked, listening, manifest, stateless, tool
from server_support import eventually
from starlette.testclient import TestClient
from support import client, kyvvu, policy

from kyvvu_mcp import http
from kyvvu_mcp.proxy import Proxy

ONE_CALL = policy("execution_max_steps", kind="step.resource", max_steps=1)
HEADERS = {"mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call", "mcp-name": "look"}
LOOK = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "look"}}
STATELESS_LOOK = {**LOOK, "params": {"name": "look", "_meta": stateless()}}


@contextmanager
def endpoint(kv, server, needs_key=False, task_header=""):
    proxy = Proxy(kv, {"server": server.config}, None, None)
    app = http.Endpoint(proxy.session, needs_key, task_header).app
    with TestClient(app, "http://127.0.0.1") as caller:
        yield caller


def look(caller, **headers):
    return caller.post("/mcp", json=STATELESS_LOOK, headers=HEADERS | headers)


def open_session(caller, **headers):
    hello = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": HELLO}
    reply = caller.post("/mcp", json=hello, headers=headers)
    return {"mcp-session-id": reply.headers["mcp-session-id"]}


def test_a_new_request_or_session_is_no_new_task():
    with endpoint(client(ONE_CALL), server := Scripted("look")) as caller:
        assert not is_blocked(look(caller).json())
        assert is_blocked(look(caller).json())
        session = open_session(caller)
        assert is_blocked(caller.post("/mcp", json=LOOK, headers=session).json())
        assert caller.delete("/mcp", headers=session).status_code == 200
        assert caller.post("/mcp", json=LOOK, headers=session).status_code == 404
    assert server.ran == ["look"]


def test_the_header_names_the_task_which_outlasts_its_session(monkeypatch):
    monkeypatch.setattr(http, "MAX_SESSIONS", 1)
    with endpoint(client(ONE_CALL), Scripted("look"), task_header="chat") as caller:
        assert [is_blocked(look(caller, chat=each).json()) for each in "aba"] == [
            False,
            False,
            True,
        ]
        assert look(caller).status_code == 400


def test_a_key_gives_the_user_and_a_task_of_its_own():
    def key(name, role="agent"):
        secret = kyvvu("keys", "create", name, "--role", role).stdout.strip()
        return {"authorization": f"Bearer {secret}", "chat": "same"}

    ann, bob, viewer = key("ann"), key("bob"), key("eve", "viewer")
    with endpoint(kv := client(ONE_CALL), server := Scripted("look"), True, "chat") as caller:
        for headers in ({}, viewer, {"authorization": "Bearer KvKey-0"}):
            assert look(caller, **headers).status_code == 401
        assert [is_blocked(look(caller, **each).json()) for each in (ann, bob, ann)] == [
            False,
            False,
            True,
        ]
        anns = open_session(caller, **ann)
        assert caller.post("/mcp", json=LOOK, headers=anns | bob).status_code == 404
        kyvvu("keys", "revoke", "bob")
        assert look(caller, **bob).status_code == 401
    users = [each["meta"]["kyvvu.user"]["id"] for each in kv.records if each["step_name"] == "look"]
    assert users == ["ann", "bob", "ann"] and len(server.ran) == 2


def test_foreign_origins_and_bad_requests_forward_nothing(monkeypatch):
    monkeypatch.setattr(http, "MAX_BYTES", 1000)
    with endpoint(client(ONE_CALL), server := Scripted("look")) as caller:
        for origin in ("https://example.com", "http://localhost.example.com", "null"):
            assert look(caller, origin=origin).status_code == 403
        assert look(caller, host="example.com").status_code == 403
        for header in HEADERS:
            reply = look(caller, **{header: "other"})
            assert (reply.status_code, reply.json()["error"]["code"]) == (400, -32020)
        assert caller.post("/mcp", json=LOOK).json()["error"]["code"] == -32602
        assert caller.post("/mcp", json=[STATELESS_LOOK], headers=HEADERS).status_code == 400
        assert caller.post("/mcp", content=" " * 1001).status_code == 413
        assert server.lines == []
        assert not is_blocked(look(caller, origin="http://localhost:6274").json())


def test_an_argument_that_a_header_repeats_must_match_it():
    server = Scripted(tool("look", {"region": {"type": "string", "x-mcp-header": "Region"}}))
    params = {**STATELESS_LOOK["params"], "arguments": {"region": "eu"}}
    with endpoint(client(), server) as caller:
        look(caller)
        for given, status in (("eu", 200), ("=?base64?ZXU=?=", 200), ("us", 400)):
            headers = HEADERS | {"mcp-param-region": given}
            reply = caller.post("/mcp", json=LOOK | {"params": params}, headers=headers)
            assert reply.status_code == status
        assert look(caller, **{"mcp-param-region": "eu"}).status_code == 400


def test_beyond_loopback_a_key_is_needed(monkeypatch):
    statuses = []

    async def serve(uvicorn):
        statuses.append(look(TestClient(uvicorn.config.app, "http://127.0.0.1")).status_code)

    monkeypatch.setattr("uvicorn.Server.serve", serve)  # So that nothing listens there.
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    Proxy(client(), {}).serve_http("0.0.0.0", 0, "")
    assert statuses == [401]


def test_progress_is_streamed_and_hanging_up_cancels_a_stateless_call():
    progress = {"method": "notifications/progress", "params": {"progressToken": 7, "progress": 1}}
    server = Scripted("look", replies={"look": [progress]})
    body = {**LOOK, "params": {"name": "look", "_meta": {**stateless(), "progressToken": 7}}}
    options = ["-m", manifest(ONE_CALL), "--task", "t", "--http", "PORT"]
    with listening(*KYVVU_MCP, *options, "--", *server.command) as url:
        with httpx.stream(
            "POST", url, json=body, headers=HEADERS, trust_env=False, timeout=60
        ) as reply:
            assert "notifications/progress" in next(reply.iter_lines())
        eventually(lambda: server.got("notifications/cancelled"))
    assert "failed" in kyvvu("log", "show", "t").stdout
