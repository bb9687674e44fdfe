"""A field of a result that is only text is unknown, which counts against the agent."""

import json
from contextlib import suppress

import mcp.types as mcp
import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage
from support import client, policy, rule

from kyvvu_core import KyvvuBlockedError
from kyvvu_core.rules.history import OnlyText

RECORD = {"user": {"level": "secret"}}
BLOCK = {"type": "text", "text": "user:\n  level: secret"}
RESOURCE = mcp.TextResourceContents(uri="file:///user", text=json.dumps(RECORD))
TEXTS = [
    "user:\n  level: secret",
    str(RECORD),
    "The user's level is secret.",
    json.dumps(RECORD)[:-1],
    {"user": "level: secret"},
    [{"type": "text", "text": "user:"}, {"type": "text", "text": "  level: secret"}],
    {"user": [{"type": "text", "text": "level: secret"}]},
    [Document(BLOCK["text"])],
    AIMessage(json.dumps(RECORD)),
    {"role": "assistant", "content": BLOCK["text"]},
    {"content": [BLOCK]},
    {"content": [BLOCK], "id": "m1"},
    mcp.CallToolResult(content=[mcp.EmbeddedResource(type="resource", resource=RESOURCE)]),
    mcp.ReadResourceResult(contents=[RESOURCE]),
    mcp.CallToolResult(content=[BLOCK], structuredContent={"count": 1}),
    json.dumps({"content": [BLOCK], "structuredContent": {"result": []}}),
]
FIELDLESS = [
    *[None, "", " \n", [], {}, 7, {"user": None, "note": "text"}, {"id": 1, "text": "Hello"}],
    {"content": [{"type": "text", "text": '{"n": 1}'}], "structuredContent": {"n": 1}},
    {"content": [{"type": "text", "text": "true"}], "structuredContent": {"result": [True]}},
    {"content": [BLOCK], "structuredContent": {"user": {"level": "low"}}},
    {"user": {"level": "low"}},
]
FILTER = {"result.user.level": "secret"}
TAINT = {"target_kinds": ["step.exec"], "taint_kind": "step.resource"}
SEEN = rule("history_contains", kind="step.resource", count_attempts=False, output_filter=FILTER)
NO_EXEC = rule("not", condition=rule("current_is", kind="step.exec"))
FORBIDDING = {
    "taint": policy("tainted_path_block", **TAINT, taint_output_filter=FILTER),
    "history": policy("any_of", conditions=[NO_EXEC, rule("not", condition=SEEN)]),
    "secrets": policy("argument_provenance", sinks={"run": {}}, secrets={"read": ["user.level"]}),
}
REQUIRING = {
    "history": policy("any_of", conditions=[NO_EXEC, SEEN]),
    "sources": policy(
        "argument_provenance",
        sinks={"run": {"args": {"level": "level"}}},
        sources={"read": {"user.level": "level"}},
    ),
}


def block_after(kv, result, **properties):
    """The text of the block on a step that follows the result, or None."""
    kv.start_task()
    kv.step("step.resource", "GET", step_name="read", properties=properties)(lambda: result)()
    return block_now(kv)


def block_now(kv):
    try:
        kv.add_step("step.exec", "run", input={"level": "secret"})
    except KyvvuBlockedError as block:
        return str(block)


@pytest.mark.parametrize("written", FORBIDDING.values(), ids=FORBIDDING)
def test_text_may_hold_what_a_policy_forbids(written):
    kv = client(written)
    for result in TEXTS:
        block = block_after(kv, result)
        assert "only text" in block and "return a dictionary or JSON" in block, result
        assert "user.level" in block and "because of step 2 'read'" in block
    for result in (RECORD, json.dumps(RECORD)):
        assert "only text" not in block_after(kv, result)
    assert [block_after(kv, result) for result in FIELDLESS] == [None] * len(FIELDLESS)


@pytest.mark.parametrize("written", REQUIRING.values(), ids=REQUIRING)
def test_text_gives_no_permission(written):
    kv = client(written)
    assert all("only text" in block_after(kv, result) for result in TEXTS)
    assert all("only text" not in block_after(kv, result) for result in FIELDLESS)
    assert not block_after(kv, RECORD) and not block_after(kv, json.dumps(RECORD))


@pytest.mark.parametrize("name", ["taint", "secrets"])
def test_a_field_is_found_in_any_row(name):
    kv, low = client(FORBIDDING[name]), {"level": "low"}
    for rows in ([{"user": low}, RECORD], {"user": [low, RECORD["user"]]}, [[RECORD]]):
        assert "only text" not in block_after(kv, rows)
    assert not block_after(kv, [{"user": low}, {"user": [low]}])


def start_with_failure(kv, error):
    def read(key):
        raise LookupError(error)

    kv.start_task()
    with suppress(LookupError):
        kv.step("step.resource", "GET")(read)("user-123456")


@pytest.mark.parametrize("name", ["taint", "secrets"])
def test_an_error_may_tell_the_field_and_any_other_stops_nothing(name):
    kv = client(FORBIDDING[name])
    for error in (json.dumps(RECORD), str(RECORD), BLOCK["text"], "Bad row (level=secret)."):
        start_with_failure(kv, error)
        assert block_now(kv), error
    for error in ("No such user", "level", "The secret store is down"):
        start_with_failure(kv, error)
        assert not block_now(kv), error


def test_a_code_in_an_error_is_a_secret_unless_the_call_had_it():
    kv = client(FORBIDDING["secrets"])
    start_with_failure(kv, "P99887766 of user-123456 has expired")
    kv.add_step("step.exec", "run", input={"body": "That of user-123456 has expired"})
    with pytest.raises(KyvvuBlockedError, match="contains a secret"):
        kv.add_step("step.exec", "run", input={"body": "It is P99887766."})


def test_text_does_not_show_that_a_field_is_absent():
    no_error = {**SEEN["params"], "output_filter": {"result.error": None}}
    kv = client(policy("any_of", conditions=[NO_EXEC, rule("history_contains", **no_error)]))
    assert block_after(kv, "error: denied") and not block_after(kv, {"rows": 3})


def test_text_taints_only_where_the_rest_of_the_filter_matches():
    filters = {"taint_property_filter": {"system": "hr"}, "taint_output_filter": FILTER}
    kv = client(policy("tainted_path_block", **TAINT, **filters))
    assert block_after(kv, "sent", system="hr") and not block_after(kv, "sent", system="mail")


@pytest.mark.parametrize("payloads", ["metadata_only", "full"])
@pytest.mark.parametrize(
    ("result", "is_blocked"), [(TEXTS[0], True), (TEXTS[-1], True), (FIELDLESS[-1], False)]
)
def test_a_restart_changes_nothing(payloads, result, is_blocked):
    settings = {"log_location": "journal.db", "log_payloads": payloads}
    first, second = (client(FORBIDDING["taint"], **settings) for _ in range(2))
    block = block_after(first, result)
    second.resume_task(*first.active_task_ids)
    assert block_now(second) == block and bool(block) == is_blocked


def test_a_journal_that_does_not_say_whether_a_result_was_text_is_not_trusted(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(OnlyText, "digest", "that of another test")
        first = client(FORBIDDING["taint"], log_location="journal.db")
        assert not block_after(first, FIELDLESS[-1])
    second = client(FORBIDDING["taint"], log_location="journal.db")
    second.resume_task(*first.active_task_ids)
    assert "or was not stored" in block_now(second)
    second.add_step("step.model")
