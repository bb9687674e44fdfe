"""`check`, `diff` and `replay` on policies in the short form."""

import json
import random
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import pytest
from support import client, kyvvu, rule, write_yaml

from kyvvu_core import KyvvuBlockedError
from kyvvu_core.analysis.check import Checker
from kyvvu_core.analysis.diff import compare
from kyvvu_core.trial.loaded_policies import LoadedPolicies
from kyvvu_core.trial.run import Trial
from kyvvu_core.trial.steps_file import StepsFile

pytestmark = pytest.mark.filterwarnings("ignore::kyvvu_core.KyvvuWarning")
ORDER = {"order": {"tool": "get_order", "key": "result.id"}}
WITHIN_TOTAL = "input.amount <= order(input.id).total"
PASSES_EVERY_REFUND = rule("field_in_list", field="step_name", values=["refund"])
NEVER_VIOLATED = rule("field_in_list", field="kind", values=["step.resource"])


def manifest(file="m.yaml", *, define=None, remember=None, more=(), **policy):
    shared = {"define": define or {}, "remember": remember or {}}
    policies = [{"name": "Refunds", "tool": "refund", **policy}, *more]
    return write_yaml(file, {"name": "shop", **shared, "policies": policies})


def report(*arguments):
    return json.loads(kyvvu(*arguments, "--json").stdout)


def diff(old, new, *options):
    return report("diff", manifest("old.yaml", **old), manifest("new.yaml", **new), *options)


def test_a_path_that_no_agent_could_declare_is_unknown_and_ends_no_check():
    seen = {"seen": {"tool": "refund", "when": "step.name == 'refund'", "value": "1"}}
    more = [{"name": "No models", "kind": "step.model"}]
    file = manifest(when="step.name == 'Refund' && seen() == 1", remember=seen, more=more)
    assert [each["result"] for each in report("check", file)["policies"]] == ["unknown", "found"]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"when": "input.amount > 200"}, {"input": {"amount": 201}}),
        ({"when": "input.amount < -5"}, {"input": {"amount": -6}}),
        ({"when": "input.amount > 0.1 && input.amount < 0.3"}, {"input": {"amount": 0.2}}),
        ({"when": "large", "define": {"cap": 9, "large": "input.n > cap"}}, {"input": {"n": 10}}),
        ({"require": 'input.to.country in ["NL"]'}, {"input": {"to": {"country": "other"}}}),
        ({"when": 'input.note.matches("^x[0-9]$")'}, {"input": {"note": "x0"}}),
        ({"when": 'user.role == "guest"'}, {"user": {"role": "guest"}}),
        ({"when": "now.getHours() == 3"}, {"timestamp": "2030-01-08T03:00:00+00:00"}),
        ({"tool": "delete_*"}, {"step_name": "delete_a"}),
    ],
    ids=str,
)
def test_check_tries_an_expressions_constants_and_their_neighbours(policy, expected):
    [found] = report("check", manifest(**policy))["policies"]
    [step] = found["path"]["steps"]
    assert {key: step.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("old", "new", "changes", "last"),
    [
        ({"when": "input.n > 200"}, {"when": "input.n > 300"}, [("block", "allow")], {"n": 201}),
        ({"when": "input.n > 200"}, {"when": "input.n >= 200"}, [("allow", "block")], {"n": 200}),
        (
            {"when": "input.n > cap", "define": {"cap": 5}},
            {"when": "input.n > cap", "define": {"cap": 4}},
            [("allow", "block")],
            {"n": 5},
        ),
        ({}, {"then": "ask"}, [("block", "ask")], None),
        ({"then": "ask"}, {"then": "warn"}, [("ask", "warn")], None),
        ({"then": "ask"}, {"then": "ask", "approvers": "leads"}, [("ask", "ask leads")], None),
        (
            {"then": "ask", "approvers": "leads"},
            {"then": "ask", "approvers": ["leads", "all"]},
            [("ask leads", "ask all or leads")],
            None,
        ),
    ],
    ids=str,
)
def test_diff_gives_an_example_of_a_changed_policy(old, new, changes, last):
    differences = diff(old, new)["differences"]
    assert [(each["old"], each["new"]) for each in differences] == changes
    assert differences[0]["path"]["steps"][-1].get("input") == last


def test_diff_follows_a_changed_remember_through_a_lookup():
    other = {"order": {**ORDER["order"], "tool": ["get_order", "find_order"]}}
    found = diff(*({"require": WITHIN_TOTAL, "remember": each} for each in (ORDER, other)))
    [difference] = found["differences"]
    assert difference["direction"] == "looser"
    assert [step["step_name"] for step in difference["path"]["steps"]] == ["find_order", "refund"]


def test_only_equal_expressions_are_the_same():
    old = {"when": "input.n > 200"}
    assert diff(old, {"when": "input.n>200 // Two hundred."})["result"] == "same"
    assert diff(old, {"when": "200 < input.n"})["result"] == "unknown"
    assert diff(old, {"when": "input.n > 200 || input.n * 3.0 == 21.75"})["result"] == "unknown"


def test_a_rule_that_never_fires_is_no_proof_under_a_when_that_may_fail():
    either = [PASSES_EVERY_REFUND, rule("not", condition=PASSES_EVERY_REFUND)]
    kept = {"then": "block", **rule("any_of", conditions=either)}
    assert report("check", manifest(**kept))["policies"][0]["result"] == "never"
    assert report("check", manifest(when="input.n > 2", **kept))["result"] != "failed"
    assert diff(kept, {"when": "input.n > 2", **kept})["result"] != "same"


def random_short_form(rng, name):
    tests = ["input.n > 2", "input.n * input.n == 49.0", "said(input.n)", "order(input.n) == null"]
    policy = {
        "name": name,
        "tool": rng.choice(["refund", "re*"]),
        "kind": "step.resource",
        "then": "block",
    }
    if rng.random() < 0.7:
        policy["when"] = rng.choice(tests)
    gate = rule("step_requires_gate", target_kinds=["step.resource"])
    return policy | rng.choice([{}, {"require": rng.choice(tests)}, NEVER_VIOLATED, gate])


def random_path(rng):
    steps = [
        {"step_name": "ask", "kind": "step.gate", "output": {"decision": "pass"}},
        {"step_name": "user", "kind": "step.message", "verb": "GET", "input": {"text": "7"}},
        *(
            {"step_name": name, "kind": "step.resource", "verb": "POST", "input": input}
            | {"output": {"result": {"id": 7}}}
            for name in ("refund", "repay", "get_order")
            for input in ({"n": 7}, {"n": 1}, {"n": "x"}, None)
        ),
    ]
    return StepsFile.model_validate({"steps": rng.choices(steps, k=6)})


@pytest.fixture
def counted_time(monkeypatch):
    """A search's clock moves each time that it is read, so that any machine gets as far."""
    clock = SimpleNamespace(thread_time=count(step=2e-5).__next__)
    monkeypatch.setattr("kyvvu_core.analysis.search_bounds.time", clock)


def test_check_says_when_its_example_only_fails():
    [found] = report("check", manifest(when="input.amount * 2 > 5"))["policies"]
    assert "write 2.0 for 2" in found["failure"]
    assert report("check", manifest(when="input.amount > 5"))["policies"][0]["failure"] is None


def test_diff_shows_a_change_by_itself_where_other_policies_hide_it(counted_time):
    more = [{"name": "Hard", "tool": "refund", "require": "input.code * input.code == 49.0"}]
    found = diff(*({"when": "input.n > cap", "define": {"cap": n}, "more": more} for n in (30, 60)))
    assert found["result"] == "unknown"
    assert 'ends in refund with the input {"n": 31}' in found["unknown"][0]["reason"]


def test_no_proof_about_expressions_is_refuted_by_a_path(counted_time):
    proofs = set()
    for seed in range(16):
        rng = random.Random(seed)
        shared, *others = (random_short_form(rng, name) for name in "abb")
        old, new = (
            LoadedPolicies.from_files(
                [write_yaml("m.yaml", {"name": "m", "remember": ORDER, "policies": [shared, each]})]
            )
            for each in others
        )
        is_same = compare(old, new, 0.05).result == "same"
        assessed = list(Checker(old, 0.05).assessments())
        proofs |= {"same"} if is_same else set()
        proofs |= {each.fires.result for each in assessed}
        for path in (random_path(rng) for _ in range(8)):
            for before, after in zip(Trial(old, path).run(), Trial(new, path).run(), strict=True):
                assert not is_same or before.result.action == after.result.action, seed
                for each in (each for each in assessed if each.policy in before.violated):
                    assert each.fires.result != "never", seed
                    assert each.covered_by in (None, *before.violated), seed
    assert proofs >= {"same", "never", "found"}


def record(payloads="metadata_only", **policy):
    kv = client(
        policy_file=manifest("old.yaml", **policy), log_location="j.db", log_payloads=payloads
    )
    with kv.acting_for({"id": "u1", "role": "clerk"}), kv.runner.turn(text="Refund o1") as turn:
        turn.tool("get_order", {"id": "o1"}).run(lambda id: {"id": id, "total": 300})
        for amount in (100, 250, 400):
            with suppress(KyvvuBlockedError):
                turn.tool("refund", {"id": "o1", "amount": amount}).run(lambda **_: "done")


def replay(**policy):
    found = report("replay", "-m", manifest(**policy), "--log-location", "j.db")
    return sorted((each["old"], each["new"], each["steps"]) for each in found["policies"])


@pytest.mark.parametrize(
    ("policy", "violations"),
    [
        ({"when": "input.amount > 200"}, 2),
        ({"require": WITHIN_TOTAL, "remember": ORDER}, 1),
        ({"require": 'user.role == "admin"'}, 3),
        ({"when": "input.missing > 1"}, 3),
    ],
    ids=str,
)
def test_an_unchanged_expression_keeps_its_recorded_answer(policy, violations):
    record(**policy)
    assert replay(**policy, name="Renamed") == []
    assert replay(**policy, then="warn") == [("block", "warn", violations)]


@pytest.mark.parametrize(
    ("policy", "from_payloads"),
    [
        ({"when": "input.amount > 300"}, 1),
        ({"require": WITHIN_TOTAL, "remember": ORDER}, 1),
        ({"require": 'order("o1").total < 300', "remember": ORDER}, 3),
        ({"require": 'said("o2")'}, 3),
        ({"when": "input.missing > 1", "then": "block", **PASSES_EVERY_REFUND}, 3),
        ({"require": 'user.role == "clerk"'}, None),
        ({"require": 'agent.owner_id == "ann"'}, None),
        (
            {
                "require": "seen()",
                "remember": {"seen": {"tool": "get_*", "value": "has(agent.name)"}},
            },
            None,
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("payloads", ["metadata_only", "full"])
def test_a_new_expression_is_judged_on_stored_payloads_or_is_unknown(
    policy, from_payloads, payloads
):
    record(payloads, tool="other")
    is_known = payloads == "full" and from_payloads
    assert replay(**policy) == [
        ("allow", "block", from_payloads) if is_known else ("allow", "unknown", 3)
    ]


def test_an_expression_on_what_is_always_on_record_needs_no_payload():
    record(tool="other")
    assert replay(when='user.id == "u1" && agent.environment != "qa"') == [("allow", "block", 3)]
