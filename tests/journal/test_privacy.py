"""What a template copies from arguments is judged whole, and stored only if it is a label."""

import json
import random
import string
import urllib.request
import uuid
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import httpx
import pytest
from journal_support import database, exported
from support import EXEC_NEEDS_GATE, client, deny_text, policy, yes_once

from kyvvu_core import BehaviorTemplate, KyvvuBlockedError
from kyvvu_core.vocabulary.labels import is_label

SECRET = "Zq8xT2mW9vLk4Rb7"
WEBHOOK = f"https://hooks.a.test/services/T0/{SECRET}"


@dataclass
class Settings:
    url: str = "https://a.test"
    api_key: str = SECRET


def template(**behavior):
    own = {"id": "own", "match": {"name": "pay"}, "behavior": {"kind": "step.exec", **behavior}}
    return BehaviorTemplate({"extends": "decorator", "rules": [own]})


def pay(value):
    return "paid"


def all_that_was_stored(kv):
    bodies = [body for (body,) in database("j.db").rows("SELECT body FROM kyvvu_records")]
    return f"{bodies} {Path('j.jsonl').read_text()} {json.dumps(kv.records)}"


@pytest.mark.parametrize(
    "value",
    [
        *["gpt-4o", "us.anthropic.claude-3-5-sonnet-20241022-v2:0", "claude-3-5-sonnet@20240620"],
        *[
            "mistralai/Mixtral-8x22B-Instruct-v0.1",
            "llama3.1:8b-instruct-q4_K_M",
            "AzureChatOpenAI",
        ],
        *["accounts/fireworks/models/llama-v3p1-405b-instruct", "text-embedding-3-small"],
        *["#general", "OPENAI_API_KEY", "EUR", "", "100.10", 0.7, -25, 2_500_000_000, True],
        *["gpt-4o-mini-2024-07-18", "gemini-2.5-flash-lite-preview-09-2025", "o3-2025-04-16"],
        *["Qwen/Qwen3-235B-A22B-Instruct-2507", "grok-code-fast-1", "#team-help-desk", 1234567.89],
    ],
)
def test_a_label(value):
    assert is_label(value)


@pytest.mark.parametrize(
    "value",
    [
        *["sk-test", "xoxb-1-2-abc", "AKIAIOSFODNN7EXAMPLE", "eyJhbGciOiJIUzI1NiJ9.e30.abc"],
        *["s3cr3t", "abcdefghijklmnop", "Bearer abc", "my address is here", "gpt-4o\n"],
        *["ann@a.test", "+31612345678", "555-123-4567", "4111111111111111", 4111111111111111],
        *["hooks.a.test/services/T0/B0", "redis://a", "/etc/passwd", "a-" * 50 + "a", ["a"], {}],
        *[
            "abcd-efgh-ijkl-mnop",
            "AB12-CD34-EF56-GH78",
            "AB12-CD34-EF56",
            "key_abcde.fghij.klmno.pqrst",
        ],
        *["DE89-3704-0044-0532-0130-00", "NL91-ABNA-0417-1643-00", "tel:415-555-0123"],
        *["14155550123", 14155550123, "078051120", 78051120, "ssn-078-05-1120"],
    ],
)
def test_no_label(value):
    assert not is_label(value)


def test_no_random_token_is_a_label():
    rng = random.Random(0)
    alphabets = [string.hexdigits[:16], string.ascii_letters + string.digits + "-_"]
    alphabets.append(string.ascii_uppercase + "234567")
    tokens = ["".join(rng.choices(each, k=32)) for each in alphabets for _ in range(2000)]
    tokens += [str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(2000)]
    assert not list(filter(is_label, tokens))


@pytest.mark.parametrize(
    ("kind", "verb", "argument"),
    [
        *[("step.model", None, name) for name in ("model", "provider", "temperature")],
        *[("step.resource", "GET", name) for name in ("url", "resource_type")],
        ("step.message", "POST", "channel"),
        ("step.credential", "GET", "name"),
    ],
)
def test_no_argument_is_stored_whatever_object_it_is(kind, verb, argument):
    kv = client(log_location="j.db, j.jsonl")
    headers = {"Authorization": SECRET}
    values = [SECRET, WEBHOOK, Settings(), [SECRET], {SECRET: 1}, SECRET.encode()]
    values += [httpx.URL(WEBHOOK), httpx.Request("GET", WEBHOOK, headers=headers)]
    values += [urllib.request.Request(WEBHOOK, headers=headers), f"a.test/{SECRET}"]
    with kv.task():
        for value in values:
            kv.step(kind, verb, step_name="call")(lambda **arguments: None)(**{argument: value})
    assert SECRET not in all_that_was_stored(kv)
    if argument == "url":
        hosts = {each["properties"]["target"].get("host") for each in kv.records[1:-1]}
        assert hosts == {None, "", "https://hooks.a.test", "a.test"}


def test_every_placeholder_of_ones_own_template_is_covered_and_judged_whole():
    properties = {
        "whole": "{{ kwargs }}",
        "in": {"text": "key={{ kwargs.value }}", "list": [{"a": "{{ kwargs.value }}"}]},
        "named": "the {{ name }} step",
        "fixed": "a text of its own",
    }
    kv = client(
        deny_text("properties.in.text", SECRET),
        template=template(properties=properties),
        log_location="j.db, j.jsonl",
    )
    with kv.task(), pytest.raises(KyvvuBlockedError):
        kv.step(properties={"whole": {"more": 1}})(pay)(SECRET)
    assert SECRET not in all_that_was_stored(kv)
    record = kv.records[1]
    assert record["properties"] == {"in": {}, "named": "the pay step", "fixed": "a text of its own"}
    withheld = {"properties.whole", "properties.in.text", "properties.in.list"}
    assert withheld < set(record["meta"]["kyvvu.withheld"])


@pytest.mark.parametrize("amount", [123_456_789, "123456789.25"])
def test_a_long_amount_is_stored_only_where_a_budget_sums_it(amount):
    budget = policy("usage_budget", kind="step.exec", property_path="sum", budget=3e8)
    filled = template(properties=dict.fromkeys(("sum", "other"), "{{ kwargs.value }}"))
    first, second = (client(budget, template=filled, log_location="j.db") for _ in range(2))
    task = first.start_task()
    first.step()(pay)(amount)
    assert first.records[1]["properties"] == {"sum": amount}
    second.resume_task(task)
    second.step()(pay)(amount)
    with pytest.raises(KyvvuBlockedError):
        second.step()(pay)(amount)


def test_a_property_that_the_caller_lays_over_a_copied_one_is_stored():
    kv = client()
    send = kv.step("step.message", "POST", properties={"message": {"channel": "Our inbox"}})
    with kv.task():
        send(lambda channel: None)(WEBHOOK)
    assert kv.records[1]["properties"] == {"message": {"channel": "Our inbox"}}


def test_a_decorated_function_that_is_a_frameworks_tool_is_covered_too():
    kv = client(log_location="j.db, j.jsonl")
    send = kv.step("step.message", "POST")(lambda channel: None)
    with kv.runner.turn() as turn:
        turn.tool("send", {"channel": WEBHOOK}, pair=("step.exec", None)).run(send)
        private = (("properties", "app", "prompt"),)
        properties = {"app": {"prompt": SECRET, "page": "home"}}
        turn.call("step.model", None, "ask", properties=properties, private=private).record()
    assert SECRET not in all_that_was_stored(kv)
    assert kv.records[-2]["properties"]["app"] == {"page": "home"}


def test_amounts_and_taints_survive_a_restart(store):
    policies = [
        policy("usage_budget", "budget", kind="step.exec", property_path="value", budget=300),
        policy(
            "tainted_path_block",
            "taint",
            taint_kind="step.message",
            taint_property_filter={"message.channel": WEBHOOK},
            target_kinds=["step.model"],
        ),
    ]
    settings = {
        "log_location": store,
        "template": template(properties={"value": "{{ kwargs.value }}"}),
    }

    def restarted():
        (kv := client(*policies, **settings)).resume_task("t")
        return kv

    client(*policies, **settings).start_task("t")
    for amount in (100, 99.9, Decimal("100.10")):
        restarted().step()(pay)(amount)
    with pytest.raises(KyvvuBlockedError, match="budget"):
        restarted().step()(pay)(0.01)
    restarted().step("step.message", "POST")(lambda channel: None)(f"{WEBHOOK}2")
    restarted().add_step("step.model")
    restarted().step("step.message", "POST")(lambda channel: None)(WEBHOOK)
    with pytest.raises(KyvvuBlockedError, match="taint"):
        restarted().add_step("step.model")


def test_a_name_made_of_arguments_is_neither_stored_nor_shown():
    taint = policy("tainted_path_block", taint_kind="step.exec", target_kinds=["step.model"])
    settings = {
        "log_location": "j.db, j.jsonl",
        "template": template(step_name="{{ kwargs.value }}"),
    }
    kv = client(taint, EXEC_NEEDS_GATE, approver=yes_once(), **settings)
    with kv.task():
        kv.step()(pay)(SECRET)
        with pytest.raises(KyvvuBlockedError, match="because of step 2 'pay'"):
            kv.add_step("step.model")
        for value, shown in ((SECRET, "pay"), ("rent", "rent")):
            with pytest.raises(KyvvuBlockedError, match=f"Step '{shown}' blocked"):
                kv.step()(pay)(value)
    assert SECRET not in all_that_was_stored(kv)
    names = [each["step_name"] for each in exported("j.db") if each["kind"] == "step.exec"]
    assert names == ["pay", "pay", "rent"]


def test_a_name_made_of_arguments_is_judged_whole_after_a_restart_too():
    once = policy("execution_max_steps", kind="step.exec", step_name="the rent", max_steps=1)
    settings = {"log_location": "j.db", "template": template(step_name="{{ kwargs.value }}")}
    kv, restarted = client(once, **settings), client(once, **settings)
    kv.start_task("t")
    kv.step()(pay)("the bill")
    restarted.resume_task("t")
    restarted.step()(pay)("the rent")
    with pytest.raises(KyvvuBlockedError):
        kv.step()(pay)("the rent")


def test_after_a_restart_a_step_whose_name_was_withheld_may_have_read_a_secret():
    sinks = {"send": {"args": {"to": "email"}}}
    secrets = {"Read the vault": ["key"]}
    guard = policy("argument_provenance", sinks=sinks, secrets=secrets)
    settings = {"log_location": "j.db", "template": template(step_name="{{ kwargs.value }}")}
    kv = client(guard, **settings)
    kv.start_task("t")
    kv.step(step_name="pay")(lambda value: {"key": SECRET})("Read the vault")
    for each in (kv, client(guard, **settings)):
        with pytest.raises(KyvvuBlockedError):
            each.add_step("step.exec", "send", input={"text": SECRET}, task_id="t")


def test_full_payloads_hold_what_was_copied():
    own = template(step_name="{{ kwargs.value }}", properties={"value": "{{ kwargs.value }}"})
    kv = client(log_payloads="full", template=own)
    with kv.task():
        kv.step()(pay)(SECRET)
        kv.step(capture_input=False)(pay)(SECRET)
    assert (kv.records[1]["step_name"], kv.records[1]["properties"]) == (SECRET, {"value": SECRET})
    assert SECRET not in json.dumps(kv.records[2])
