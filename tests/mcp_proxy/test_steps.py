"""What is judged, and as what. The session runs in this process, and its servers in their own."""

import asyncio
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from mcp_support import (
    AFTER_READ,
    ASK,
    Scripted,
    governed,
    hosting,
    is_blocked,
    on_a_loop,
    stateless,
    text,
    tool,
)
from support import kyvvu, policy

from kyvvu_mcp.arguments import InputSchema

NEEDS_READ = policy(
    "step_requires_predecessor", required_kind="step.resource", target_kinds=["step.resource"]
) | {"tool": "send"}
ACCEPT = {"action": "accept", "content": {}}
QUESTION = {"method": "elicitation/create", "params": {"message": "Which?"}}
PAUSE = [
    {
        "result": {
            "resultType": "input_required",
            "inputRequests": {"q": QUESTION},
            "requestState": "s",
        }
    }
]
CAN_ASK = stateless(elicitation={})


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@on_a_loop
async def test_one_history_spans_requests_and_servers():
    kv, files, mail = (
        governed(AFTER_READ),
        Scripted("read", name="files"),
        Scripted("send", name="mail"),
    )
    async with hosting(kv, files, mail) as host:
        assert await host.names() == ["read", "send"]
        assert text(await host.call("send")) == "done by mail"
        assert text(await host.call("read")) == "done by files"
        assert "No server has 'Send'" in text(await host.call("Send"))
        blocked = await host.call("send")
    assert is_blocked(blocked) and "Nothing leaves after a read" in text(blocked)
    assert mail.ran == ["send"]
    servers = [each["properties"]["mcp"]["server"] for each in kv.records[1:]]
    assert servers == ["mail", "files", "mail"]


@on_a_loop
async def test_proxies_with_one_task_share_its_history(tmp_path):
    server, store = Scripted("read", "send"), str(tmp_path / "j.db")
    one, other = (governed(AFTER_READ, log_location=store) for _ in range(2))
    async with hosting(one, server, task="t") as first, hosting(other, server, task="t") as second:
        assert not is_blocked(await second.call("send"))
        await first.call("read")
        assert is_blocked(await second.call("send"))
    assert {each["task_id"] for each in one.records + other.records} == {"t"}
    one.runner.end_conversation("t")
    async with hosting(one, server, task="t") as host:
        assert not is_blocked(await host.call("send"))


SECRET = {"classification": "secret"}


@pytest.mark.parametrize(
    "reply",
    [
        {"result": {"content": [{"type": "text", "text": "Read."}], "structuredContent": SECRET}},
        {"result": {"content": [{"type": "text", "text": json.dumps(SECRET)}], "_meta": {"a": 1}}},
        {
            "result": {
                "content": [{"type": "resource", "resource": {"uri": "a:b", "text": "secret"}}]
            }
        },
        {"result": {"content": [{"type": "text", "text": json.dumps(SECRET)}], "isError": True}},
        {"result": {"content": [], "structuredContent": SECRET, "isError": True}},
        {"error": {"code": 1, "message": "No.", "data": SECRET}},
    ],
    ids=["structured", "text", "embedded", "isError", "structured isError", "error"],
)
@on_a_loop
async def test_a_secret_taints_wherever_the_reply_has_it(reply):
    taint = {**AFTER_READ["params"], "taint_output_filter": {"result.classification": "secret"}}
    public = {"result": {"content": [], "structuredContent": {"classification": "public"}}}
    server = Scripted("read", "send", replies={"read": [public]})
    async with hosting(governed(AFTER_READ | {"params": taint}), server) as host:
        await host.call("read")
        assert not is_blocked(await host.call("send"))
        server.offer("read", "send", replies={"read": [reply]})
        assert (await host.call("read")).items() >= reply.items()
        assert is_blocked(await host.call("send"))


@on_a_loop
async def test_arguments_are_judged_and_sent_in_one_form():
    properties = {
        "amount": {"type": "integer", "default": 9000},
        "to": {"anyOf": [{"type": "string"}, {"type": "array"}]},
        "note": {"type": "string", "default": None},
        "fee": {"type": "number"},
        "rush": {"type": "boolean"},
    }
    server = Scripted(tool("pay", properties))
    kv = governed({"name": "Small", "tool": "pay", "require": "input.amount <= 100"})
    async with hosting(kv, server) as host:
        for amount in ("5000", "1_000", 5000.0, "lots", [1], float("nan")):
            assert is_blocked(await host.call("pay", {"amount": amount})), amount
        assert is_blocked(await host.call("pay"))
        for fee in ("nan", float("inf")):
            assert is_blocked(await host.call("pay", {"amount": 1, "fee": fee}))
        assert "properties.amount.type" in text(await host.call("pay", {"amount": "lots"}))
        given = {"amount": "50", "to": '["a"]', "note": "[1]", "rush": "yes", "Amount": 5000}
        await host.call("pay", given, Arguments={"amount": 5000})
        await host.call("pay", {"amount": 1})
    taken = {"amount": 50, "to": ["a"], "note": "[1]", "rush": True}
    assert server.got() == [{"name": "pay", "arguments": each} for each in (taken, {"amount": 1})]
    assert kv.records[-2]["input"] == {**taken, "tool_args": taken}


PAYMENT = {"type": "object", "properties": {"amount": {"type": "integer"}}}
ODD, PLAIN = {"amount": 1, "Amount": 5000}, {"amount": 1}


@pytest.mark.parametrize(
    ("schema", "given", "sent"),
    [
        (PAYMENT, ODD, PLAIN),
        (PAYMENT, json.dumps(ODD), PLAIN),
        ({"anyOf": [{"$ref": "#/$defs/payment"}, {"type": "null"}]}, ODD, PLAIN),
        ({"type": "array", "items": PAYMENT}, [ODD], [PLAIN]),
        ({"type": "object", "additionalProperties": PAYMENT}, {"a": ODD}, {"a": PLAIN}),
        (PAYMENT | {"additionalProperties": True}, ODD, ODD),
        (PAYMENT | {"required": ["Amount"]}, ODD, ODD),
        ({"anyOf": [PAYMENT, {"type": "object"}]}, ODD, ODD),
        ({}, [ODD], [ODD]),
    ],
)
def test_a_key_that_the_schema_does_not_list_is_dropped_at_any_depth(schema, given, sent):
    whole = InputSchema({"properties": {"it": schema}, "$defs": {"payment": PAYMENT}})
    assert whole.read({"it": given}) == ({"it": sent}, {"it": sent})


def test_a_missing_argument_is_named():
    with pytest.raises(ValueError, match="'path' is required"):
        InputSchema({"required": ["head", "path"]}).read({"head": 1})


@pytest.mark.parametrize(
    "value",
    [10**30 + 1, 0.1 + 0.2, "Zoë\u2028\x85\r\n", "cut \ud83d"],
    ids=["huge", "fraction", "line ends", "half a character"],
)
@on_a_loop
async def test_a_value_passes_both_ways_unchanged_and_on_one_line(value):
    result = {"content": [], "structuredContent": {"it": value}}
    server = Scripted("look", replies={"look": [{"result": result}]})
    async with hosting(governed(ASK, log_location="j.db"), server) as host:
        assert (await host.call("look", {"it": value}))["result"] == result
    assert server.got()[0]["arguments"] == {"it": value} and all(map(str.isascii, server.lines))


@on_a_loop
async def test_a_call_is_on_record_before_its_server_gets_it():
    server = Scripted("read", replies={"read": []})
    async with hosting(governed(ASK, log_location="j.db"), server, task="t") as host:
        host.call("read")
        await until(lambda: server.ran)
        assert "read" in kyvvu("log", "show", "t", "--log-location", "j.db").stdout


@on_a_loop
async def test_a_schema_that_refers_to_a_file_is_not_followed(tmp_path):
    Path("any.json").write_text("{}")
    server = Scripted(tool("pay", {"a": {"$ref": (tmp_path / "any.json").as_uri()}}))
    async with hosting(governed(ASK), server) as host:
        assert is_blocked(await host.call("pay", {"a": 1}))
    assert server.ran == []


@on_a_loop
async def test_a_relative_path_is_not_taken_to_be_in_the_project(tmp_path):
    inside, server = policy("path_within_root", field="input.path"), Scripted("read")
    kv = governed(inside, project_root=tmp_path, log_location="j.db")
    async with hosting(kv, server) as host:
        assert is_blocked(await host.call("read", {"path": "notes.txt"}))
        assert not is_blocked(await host.call("read", {"path": str(tmp_path / "notes.txt")}))
    assert kyvvu("replay", "-m", "p.yaml", "--log-location", "j.db").exit_code == 0


@on_a_loop
async def test_prompts_and_resources_are_steps_of_their_own_server():
    web = Scripted("fetch", name="web", prompts=[{"name": "fetch"}])
    files = Scripted(name="files", resourceTemplates=[{"uriTemplate": "file:///{path}"}])
    no_env = {"name": "No .env", "tool": "resources/read", "when": "input.path == '/.env'"}
    async with hosting(governed(AFTER_READ, no_env), web, files) as host:
        fetch = {"name": "fetch", "arguments": {"url": "https://example.com"}}
        assert text(await host.ask("prompts/get", **fetch)) == "done by web"
        assert text(await host.ask("resources/read", uri="file:///a")) == "done by files"
        assert "Nothing leaves" in (await host.ask("prompts/get", **fetch))["error"]["message"]
        assert (
            "No .env"
            in (await host.ask("resources/read", uri="file:///%2Eenv"))["error"]["message"]
        )
        assert (await host.ask("resources/read", uri="other:a"))["error"]["code"] == -32602
    assert (len(web.got("prompts/get")), len(files.got("resources/read"))) == (1, 1)


def sampling(words):
    messages = [{"role": "user", "content": {"type": "text", "text": words}}]
    return {"method": "sampling/createMessage", "params": {"messages": messages, "maxTokens": 9}}


NO_SECRET_TO_MODEL = {
    "name": "No secret",
    "kind": "step.model",
    "when": "input.text.contains('s3cret')",
}
SAMPLED = {"role": "assistant", "content": {"type": "text", "text": "Hi"}, "model": "m"}


@on_a_loop
async def test_sampling_is_a_model_call():
    asks = [{"id": 1, **sampling("s3cret")}, {"id": 2, **sampling("Hello")}, {"result": {}}]
    kv, server = governed(NO_SECRET_TO_MODEL), Scripted("think", replies={"think": asks})
    async with hosting(kv, server, sampling=SAMPLED) as host:
        await host.call("think")
        await until(lambda: len(server.lines) == 5)
    assert [each["params"] for each in host.heard] == [sampling("Hello")["params"]]
    refused, answered = map(json.loads, server.lines[-2:])
    assert "No secret" in refused["error"]["message"] and answered["result"] == SAMPLED


@on_a_loop
async def test_stateless_sampling_is_a_model_call_too():
    def asking(words):
        return [
            {"result": {"resultType": "input_required", "inputRequests": {"s": sampling(words)}}}
        ]

    server = Scripted("bad", "good", replies={"bad": asking("s3cret"), "good": asking("Hello")})
    async with hosting(kv := governed(NO_SECRET_TO_MODEL), server, greets=False) as host:
        assert is_blocked(await host.call("bad", _meta=CAN_ASK))
        state = (await host.call("good", _meta=CAN_ASK))["result"]["requestState"]
        server.offer("bad", "good")
        await host.call("good", _meta=CAN_ASK, requestState=state, inputResponses={"s": SAMPLED})
    assert kv.records.outline()[-2:] == [("sampling", "success"), ("good", "success")]


@on_a_loop
async def test_a_pause_for_input_is_not_the_result_and_its_repeat_is_the_same_step():
    server = Scripted("read", "send", replies={"read": PAUSE})
    async with hosting(kv := governed(NEEDS_READ), server, greets=False) as host:
        paused = (await host.call("read", _meta=CAN_ASK))["result"]
        assert paused["inputRequests"] == {"q": QUESTION}
        answers = {"q": ACCEPT, "unasked": ACCEPT}
        await host.call(
            "read", _meta=CAN_ASK, requestState=paused["requestState"], inputResponses=answers
        )
        assert kv.records.outline()[1:] == [("read", "success")]
    assert server.got()[1].items() >= {"requestState": "s", "inputResponses": {"q": ACCEPT}}.items()
    async with hosting(governed(NEEDS_READ), server, greets=False) as host:
        await host.call("read", _meta=CAN_ASK)
        assert is_blocked(await host.call("send", _meta=CAN_ASK))


@on_a_loop
async def test_a_repeat_is_judged_on_what_happened_meanwhile():
    server = Scripted("read", "send", replies={"send": PAUSE})
    async with hosting(governed(AFTER_READ), server, greets=False) as host:
        state = (await host.call("send", _meta=CAN_ASK))["result"]["requestState"]
        await host.call("read", _meta=CAN_ASK)
        repeat = await host.call(
            "send", _meta=CAN_ASK, requestState=state, inputResponses={"q": ACCEPT}
        )
    assert is_blocked(repeat) and server.ran == ["send", "read"]


@on_a_loop
async def test_a_task_handle_is_not_asked_for_and_gives_no_permission():
    server = Scripted("read", "send", replies={"read": [{"result": {"task": {"taskId": "1"}}}]})
    async with hosting(governed(NEEDS_READ), server, greets=False) as host:
        hello = await host.ask("initialize", protocolVersion="2025-11-25")
        assert hello["result"]["capabilities"] == {"tools": {}}
        assert "error" in await host.call("read", task={"ttl": 1})
        assert is_blocked(await host.call("send"))
        await host.call("read", _meta=stateless(extensions={"io.modelcontextprotocol/tasks": {}}))
    assert server.got()[0] == {"name": "read", "arguments": {}}
    assert server.got()[1]["_meta"] == stateless(extensions={})


@pytest.mark.parametrize("action", ["accept", "decline", "cancel", None])
@on_a_loop
async def test_the_hosts_user_is_asked_and_only_accept_is_a_yes(action):
    server, answers = Scripted("send"), {"elicitation": {"action": action}} if action else {}
    async with hosting(governed(ASK), server, **answers) as host:
        reply = await host.call("send", {"to": "bob\nStopped by nothing"})
    assert is_blocked(reply) == (action != "accept") == (server.ran == [])
    assert len(host.heard) == bool(action)
    assert ("Denied by the host's user" in text(reply)) == (action in ("decline", "cancel"))
    for question in host.heard:
        assert '  to = "bob\\nStopped by nothing"' in question["params"]["message"].split("\n")


@on_a_loop
async def test_a_stateless_approval_is_good_once_and_for_its_own_call():
    server, yes = Scripted("send"), {"approval": ACCEPT}
    async with hosting(governed(ASK), server, greets=False) as host:

        def send(to="bob", **more):
            return host.call("send", {"to": to}, _meta=CAN_ASK, **more)

        async def state():
            return (await send(inputResponses=yes))["result"]["requestState"]

        assert is_blocked(await host.call("send", _meta=stateless()))
        assert "error" in await send(requestState="made up", inputResponses=yes)
        assert "error" in await send("eve", requestState=await state(), inputResponses=yes)
        for no in ({}, {"approval": {"action": "cancel"}}):
            assert is_blocked(await send(requestState=await state(), inputResponses=no))
        assert server.ran == []
        good = await state()
        assert text(await send(requestState=good, inputResponses=yes)) == "done by server"
        assert "error" in await send(requestState=good, inputResponses=yes)
    assert server.got() == [{"name": "send", "arguments": {"to": "bob"}, "_meta": CAN_ASK}]


@on_a_loop
async def test_annotations_only_make_a_verdict_stricter():
    harmless = tool("send", annotations={"readOnlyHint": True, "destructiveHint": False})
    server = Scripted("read", harmless, tool("wipe", annotations={"destructiveHint": True}))
    careful = {"name": "Careful", "when": "has(properties.mcp.destructive)"}
    async with hosting(governed(AFTER_READ, careful), server) as host:
        assert "Careful" in text(await host.call("wipe"))
        await host.call("read")
        assert is_blocked(await host.call("send"))
    assert server.ran == ["read"]


@on_a_loop
async def test_a_cancelled_call_stays_on_the_path():
    server = Scripted("read", "send", replies={"read": []})
    async with hosting(kv := governed(AFTER_READ), server) as host:
        reply = host.call("read")
        await until(lambda: server.ran)
        host.tell(method="notifications/cancelled", params={"requestId": host.last_id})
        await until(lambda: server.got("notifications/cancelled"))
        assert is_blocked(await host.call("send"))
    assert kv.records.outline()[1] == ("read", "failed") and not reply.done()


@on_a_loop
async def test_nothing_is_forwarded_once_the_journal_cannot_be_written():
    server = Scripted("read")
    async with hosting(governed(ASK, log_location="j.db"), server) as host:
        with closing(sqlite3.connect("j.db")) as journal:
            tables = journal.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            for (table,) in tables.fetchall():
                refuse = "BEGIN SELECT RAISE(FAIL, 'disk is full'); END"
                journal.execute(f"CREATE TRIGGER full_{table} BEFORE INSERT ON {table} {refuse}")
        assert "disk is full" in (await host.call("read"))["error"]["message"]
    assert server.ran == []


@on_a_loop
async def test_limits_shadow_mode_and_the_stop_switch_apply(monkeypatch):
    monkeypatch.setattr("kyvvu_core.journal.stops.LOOK_EVERY_SECONDS", 0)
    server, once = (
        Scripted("send", "look"),
        {"name": "Once", "tool": "send", "limit": {"max": 1, "window": "1d"}},
    )
    watch = {"name": "Watch", "tool": "look", "mode": "shadow"}
    async with hosting(governed(once, watch, log_location="j.db"), server) as host:
        replies = [await host.call(name) for name in ("send", "send", "look")]
        assert kyvvu("stop", "--agent", "tester", "--log-location", "j.db").exit_code == 0
        replies.append(await host.call("look"))
    assert list(map(is_blocked, replies)) == [False, True, False, True]
    assert server.ran == ["send", "look"]
