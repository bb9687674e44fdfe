"""What `usage_budget` takes for an amount, and how it adds them."""

import decimal
import json

import pytest
from support import client, policy, rule, try_json, write_manifest, write_yaml

from kyvvu_core import KyvvuBlockedError

UNREADABLE = ["$900", "1,000", "", "nan", "inf", "1e999", "-1e-999", -5, "-5", True, [9], {"n": 9}]


def budget(limit):
    return {"kind": "step.model", "property_path": "cost", "budget": limit}


def actions(written, *amounts):
    steps = [{"step_name": "m", "kind": "step.model", "properties": {"cost": a}} for a in amounts]
    report = try_json(
        "-m", write_manifest(written), "--steps", write_yaml("s.yaml", json.dumps({"steps": steps}))
    )
    return [each["action"] for each in report["decisions"]]


@pytest.mark.parametrize(
    ("limit", "amounts"),
    [
        (1000, [*[100.10] * 9, 99.10]),
        (0.3, [0.1, "0.2", None, 0, "-0"]),
        (1, ["0.999999999999999999999", " 1e-21 "]),
    ],
)
def test_decimals_fill_a_budget_exactly_whatever_the_programs_own_precision(limit, amounts):
    traps = [decimal.Inexact, decimal.Rounded, decimal.FloatOperation, decimal.InvalidOperation]
    traps += [decimal.Clamped, decimal.DivisionByZero, decimal.Overflow]
    traps += [decimal.Subnormal, decimal.Underflow]
    with decimal.localcontext(decimal.Context(prec=2, traps=traps)):
        found = actions(policy("usage_budget", **budget(limit)), *amounts, "1e-999999")
    assert found == ["allow"] * len(amounts) + ["block"]


@pytest.mark.parametrize("amount", UNREADABLE, ids=repr)
def test_an_unreadable_amount_is_more_than_any_budget(amount):
    assert actions(policy("usage_budget", **budget(1e300)), 1, amount, 1) == [
        "allow",
        "block",
        "block",
    ]


def test_an_unreadable_amount_passes_no_policy_that_asks_for_a_spent_budget():
    spent = policy("not", condition=rule("usage_budget", **budget(5)))
    assert actions(spent, "$900", 6) == ["block", "allow"]


@pytest.mark.parametrize("amount", ["$900", -5])
def test_one_that_only_the_outcome_shows_stops_the_next_step_also_after_a_restart(amount):
    def worker():
        return client(policy("usage_budget", **budget(1000)), log_location="journal.db")

    kv = worker()
    task_id = kv.start_task()
    call = kv.runner.turn().open().model("think", "")
    call.admit()
    call.complete("ok", properties={"cost": amount})
    for each in (kv, worker()):
        each.resume_task(task_id)
        with pytest.raises(KyvvuBlockedError, match="because of step 2 'think'"):
            each.add_step("step.model")
