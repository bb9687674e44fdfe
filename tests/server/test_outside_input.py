"""Whatever a caller sends, the server answers, and the pages and `kyvvu log` go on working."""

import itertools
import json
import socket
from collections import Counter
from contextlib import suppress
from hashlib import sha256

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from journal_support import database, log
from server_support import serving
from support import client, kyvvu, yes_once

from kyvvu_core import KyvvuBlockedError

ODD = [None, True, -1, 0, 1, 3, 1.5, 1e300, 2**63, "", "\0<x>", "task.end", [], [[]], [1], {}]
ODD += [{"approval": {"by": {}}}, {"status": [], "result": 1}, {"kyvvu.approved_by": [1]}]
ODD += [json.loads('{"a":' * 253 + "1" + "}" * 253)]
GONE = object()


def upload(bot, task_id, entries):
    records = [each if isinstance(each, str) else json.dumps(each) for each in entries]
    head = sha256(orjson.dumps(["kyvvu", bot.name, task_id])).digest()
    for record in records:
        head = sha256(head + record.encode()).digest()
    return {"task_id": task_id, "after": 0, "records": records, "head": head.hex()}


def honest_entries(manifest):
    kv = client(policy_file=manifest, log_location="local.db", approver=yes_once())
    with kv.task():
        kv.step("step.credential", "GET", meta={"a": 1})(lambda: None)()
        for verb in ("DELETE", "DELETE", "POST"):
            with suppress(KyvvuBlockedError):
                kv.add_step("step.resource", verb=verb, input={"a": 1})
    rows = database("local.db").rows("SELECT body FROM kyvvu_records ORDER BY position")
    return [json.loads(body) for (body,) in rows]


def variants(value):
    """`value` with one of its parts, at any depth, replaced or left out."""
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        inner = variants(part) if isinstance(part, (dict, list)) else ()
        for odd in itertools.chain(ODD, [GONE], inner):
            changed = value.copy()
            changed[key] = odd
            if odd is GONE:
                del changed[key]
            yield changed


def test_no_upload_breaks_a_page_a_decision_or_the_log(manifest, store):
    honest = honest_entries(manifest)[:-1]
    every = list(variants(honest))
    tasks = [
        honest,
        honest[::-1],
        honest + honest[2:3],
        ["{"],
        *every[:: 7 if "://" in store else 2],
    ]
    with serving(store, "-m", manifest) as server:
        bot, viewer = server.caller("bot"), server.caller("v", "viewer")
        parts = [upload(bot, f"t{number}", entries) for number, entries in enumerate(tasks)]
        receipts = []
        for start in range(0, len(parts), 500):
            body = {"agent_id": "bot", "tasks": parts[start : start + 500]}
            receipts += bot.call("/records", body)["tasks"]
        taken = [
            part["task_id"] for part, r in zip(parts, receipts, strict=True) if not r["refused"]
        ]
        assert taken[0] == "t0"
        assert not {"t1", "t2", "t3"} & set(taken)
        assert len(parts) // 10 < len(taken) < len(parts) * 0.9
        for task_id in taken:
            assert viewer.get(f"/task?agent=bot&id={task_id}").status_code == 200
            body = {"intended": bot.step(task_id, "step.exec"), "context": bot.context}
            assert bot.post("/evaluate", json=body).status_code in (200, 409)
        assert viewer.get("/").status_code == viewer.get("/tasks").status_code == 200
    for task_id in taken[:: 5 if "://" in store else 1]:
        log(store, "show", task_id)
    for command in ("list", "export", "verify", "seal"):
        log(store, command)
    assert kyvvu("replay", "-m", manifest, "--log-location", store).exit_code in (0, 1)


def test_requests_made_from_the_openapi_document_never_give_a_500(server, bot):
    schemathesis = pytest.importorskip("schemathesis", reason="it needs Python 3.11")
    person = server.caller("fuzzer", "approver")
    schema = schemathesis.openapi.from_dict(bot.get("/openapi.json").json())
    reached, numbers = Counter(), itertools.count()
    bot.start("t")

    def make_plausible(body):
        """Random names would never get past the first checks."""
        if "id" in body and "step_name" in body:
            body["id"] = f"{bot.name}-request-{next(numbers)}"
        for part in (body, *body.values()):
            if isinstance(part, dict) and "agent_id" in part:
                part["agent_id"] = bot.name
            if isinstance(part, dict) and "task_id" in part:
                part["task_id"] = "t" if part is not body else bot.start(f"t{next(numbers)}")
            if isinstance(part, dict) and "step_name" in part:
                part["step_name"] = "step"
            if isinstance(part, dict) and "kind" in part and part is not body:
                part.update(
                    kind="step.model", verb=None, action_id=None, aag_version=None, seq=None
                )
                part |= {"output": {}, "timestamp": "2026-01-01T00:00:00Z"}

    for found in schema.get_all_operations():
        operation = found.ok()
        modes = [
            operation.as_strategy(generation_mode=each) for each in schemathesis.GenerationMode
        ]

        def check(case, plausible):
            if plausible and isinstance(case.body, dict):
                make_plausible(case.body)
            if isinstance(case.query, dict):
                case.query.pop("wait", None)
            is_listing = case.operation.label in ("GET /approvals", "GET /stops", "GET /limits")
            is_persons = is_listing or case.path.endswith(("answer", "resume", "reset"))
            headers = {"Authorization": (person if is_persons else bot).headers["Authorization"]}
            status = case.call(base_url=server.url, headers=headers).status_code
            assert status < 500
            reached[case.operation.label] += status == 200

        # The first example is always the simplest, so reaching a route takes no luck.
        valid = operation.as_strategy(generation_mode=schemathesis.GenerationMode.POSITIVE)
        settings(max_examples=5)(given(valid, st.just(True))(check))()
        settings(max_examples=20)(given(st.one_of(modes), st.booleans())(check))()
    assert {label for label, count in reached.items() if not count} <= {
        "POST /records",
        "POST /limits/reset",
        "GET /approvals/{id}",
        "POST /approvals/{id}/answer",
        "POST /approvals/{id}/withdraw",
    }
    assert person.get("/inbox").status_code == person.get("/agents").status_code == 200
    log(server.store, "export", "--agent", bot.name)


def test_a_client_that_offers_http2_as_javas_does_keeps_its_body(sqlite_server, name):
    bot = sqlite_server.caller(name)
    bot.headers.update({"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c"})
    bot.headers["HTTP2-Settings"] = "AAEAAEAA"
    assert not bot.run(bot.step(bot.start("t"), "step.model"))["blocked"]


def test_a_body_saved_on_windows_is_read(sqlite_server, name):
    bot = sqlite_server.caller(name)
    body = json.dumps({"step": bot.step("t", "task.start", "café")}, ensure_ascii=False) + "\r\n"
    reply = bot.post("/record", content=body.encode("utf-8-sig"))
    assert reply.json() == {"seq": 1, "task_id": "t", "blocked": False}


def test_headers_that_do_not_end_are_refused(sqlite_server):
    with socket.create_connection(("127.0.0.1", sqlite_server.port), timeout=60) as line:
        line.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(2**16 + 1, b"x"))
        assert line.recv(1000).startswith(b"HTTP/1.1 400")


def test_a_body_that_is_cut_short_does_nothing(sqlite_server, name):
    bot = sqlite_server.caller(name)
    body = json.dumps({"step": bot.step("t", "task.start")})
    head = f"POST /record HTTP/1.1\r\nAuthorization: Bearer {bot.key}\r\nContent-Length: 999"
    with socket.create_connection(("127.0.0.1", sqlite_server.port), timeout=60) as line:
        line.sendall(f"{head}\r\n\r\n{body}".encode())
        line.shutdown(socket.SHUT_WR)
        assert line.recv(1000) == b""
    bot.start("t")


def test_too_many_values_or_errors_are_refused_before_they_are_built(sqlite_server, name):
    bot, person = sqlite_server.caller(name), sqlite_server.caller("ann", "approver")
    many = b'["\\\\", ' + b"[]," * 2_000_000 + b'"\\""]'
    for caller, path in ((bot, "/evaluate"), (bot, "/records"), (person, "/approvals/x/answer")):
        assert "limit of 2,000,000 values" in caller.post(path, content=many).text
        assert "recursion limit" in caller.post(path, content=b"[" * 300).text
        unknown = dict.fromkeys(map(str, range(2000)))
        assert "fields are wrong" in caller.call(path, unknown, 422)["detail"]
    record = upload(bot, "t", ["[" + "0," * 8_000_000 + "0]"])
    [receipt] = bot.call("/records", {"agent_id": name, "tasks": [record]})["tasks"]
    assert "limit of 8,000,000 values" in receipt["refused"]
    text = bot.step(bot.start("t"), "step.model", input={"text": '",[\\' * 1_100_000})
    assert bot.evaluate(text)["action"] == "allow"


def test_nul_and_surrogates_never_reach_the_database(server, bot):
    person = server.caller("ann", "approver")
    question = {**bot.step("t", "step.exec"), "id": "a" * 8, "arguments": {}, "policies": []}
    for odd in ("\0", "\ud800"):
        for field in ("id", "task_id", "step_name"):
            body = json.dumps({**question, field: question[field] + odd})
            assert bot.post("/approvals", content=body).status_code == 422
        answer = json.dumps({"approved": True, "reason": odd})
        assert person.post("/approvals/abcdefgh/answer", content=answer).status_code == 422
    person.answer("abcdefgh%00", status=422)
    bot.context["project_root"] = "/a\0b"
    assert not bot.run(bot.step(bot.start("t"), "step.model"))["blocked"]


def test_odd_addresses_and_forms_are_answered(server, bot):
    person = server.caller("odd", "approver")
    bot.start("t")
    for path, field in [
        *(("/", name) for name in ("agent", "period")),
        *(
            ("/tasks", name)
            for name in ("agent", "verdict", "from", "to", "user", "policy", "id", "after")
        ),
        *((f"/task?agent={bot.name}&id=t", name) for name in ("id", "step", "after")),
        *(("/inbox", name) for name in ("skip", "shown", "card")),
        ("/approvals/abcdefgh", "wait"),
    ]:
        for value in ("%00", "%ff", "%ED%A0%80", "-1", "9" * 15, "9" * 30, "nan", "'%22<", ""):
            address = f"{path}{'&' if '?' in path else '?'}{field}={value}"
            assert person.get(address).status_code < 500, address
    for body in (b"\xff", b"key=%00&next=%0d%0a", b"answer=approve&reason=%00", b"x" * 20_000):
        for path in ("/signin", "/inbox/abcdefgh", "/inbox/%00"):
            assert person.post(path, content=body).status_code < 500
