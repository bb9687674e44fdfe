"""What a block says: what failed, and what would pass."""

import pytest
from expressions_support import block, shop
from support import client, kyvvu, policy, rule, write_manifest, write_yaml


def blocked_by(entry, **arguments):
    kv = client(policies=[{"tool": "refund", **entry}])
    kv.start_task()
    return block(kv, "refund", **arguments)


def details(error):
    [violated] = error.result.violated
    return violated.violation_details


def negated(condition):
    return rule("not", condition=condition)


REFUND = rule("field_in_list", field="step_name", values=["refund", "repay"])
IN_EUROS = rule("field_in_list", field="input.currency", values=["EUR", "GBP"])
IN_ROUBLES = rule("field_in_list", field="input.currency", values=["RUB"])
SMALL = rule("field_matches_regex", field="input.amount", pattern=r"^\d\d?$")
LARGE = rule("field_matches_regex", field="input.amount", pattern="1500")
REASON = rule("field_not_empty", field="input.reason")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (
            policy("any_of", conditions=[negated(REFUND), IN_EUROS, REASON]),
            "requires, when step_name is 'refund' or 'repay', that input.currency is 'EUR' or "
            "'GBP', or that input.reason is not empty",
        ),
        (
            policy("not", condition=rule("all_of", conditions=[REFUND, negated(SMALL)])),
            "requires, when step_name is 'refund' or 'repay', that input.amount matches the "
            r"pattern `^\d\d?$`",
        ),
        (
            policy("not", condition=rule("all_of", conditions=[IN_ROUBLES, LARGE])),
            "forbids this step when input.currency is one of the listed values and input.amount "
            "matches the pattern",
        ),
        (
            policy(
                "any_of", conditions=[IN_EUROS, rule("all_of", conditions=[REASON, negated(LARGE)])]
            ),
            "requires that input.currency is 'EUR' or 'GBP', or that input.reason is not empty and "
            "it is not so that input.amount matches the pattern",
        ),
        (policy("all_of", conditions=[REFUND, REASON]), "requires that input.reason is not empty"),
    ],
)
def test_a_compound_says_when_it_applies_and_what_would_pass(entry, expected):
    error = blocked_by(entry, amount=1500, currency="RUB")
    assert details(error) == expected
    assert f"It {expected}." in str(error)
    assert "1500" not in str(error) and "RUB" not in str(error)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "forbids this step"),
        ({"then": "ask"}, "requires that a person approves this call"),
        ({"when": "input.amount > 200"}, "forbids this step when input.amount > 200"),
        (
            {"when": "input.amount > 200", "then": "ask", "approvers": "managers"},
            "requires, when input.amount > 200, that one of managers approves this call",
        ),
        (
            {"require": ["input.amount > 0", "input.amount < 9", "has(input.reason)"]},
            "requires that input.amount < 9 and has(input.reason)",
        ),
        (
            {"when": "input.amount > 200", "require": "has(input.reason)", "then": "ask"},
            "requires, when input.amount > 200, that has(input.reason), or that a person approves "
            "this call",
        ),
        (
            {"when": "input.amount > 200", "then": "block", **REASON},
            "requires, when input.amount > 200, that input.reason is not empty",
        ),
        (
            {"require": "input.total < 9"},
            "could not be checked: input.total < 9 failed, because there is no 'total'",
        ),
    ],
)
def test_the_short_form_names_each_expression_once(keys, expected):
    error = blocked_by({"name": "Refunds", **keys}, amount=1500)
    assert details(error) == expected
    assert str(error).count("input.") == expected.count("input.")
    assert "1500" not in str(error)


def test_a_block_tells_the_description_and_stays_short():
    entries = [
        {"name": f"P{n}", "require": " || ".join(["input.amount < 9"] * 50), "description": text}
        for n, text in enumerate(["Offer a voucher\ninstead", *["word " * 999] * 9])
    ]
    kv = client(policies=entries)
    kv.start_task()
    error = block(kv, "refund", amount=1500)
    assert "Offer a voucher instead. Also: P1." in str(error)
    assert "Also: P9. An approval would not clear it." in str(error)
    assert len(str(error)) < 1600
    assert error.result.violated[0].description == "Offer a voucher\ninstead"


GATE = "rule_type: step_requires_gate, params: {target_kinds: [step.resource]}, then: block"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("when: input.amount > 200", False),
        ("when: input.amount > 200, then: ask", False),
        ("then: ask", False),
        ("require: order() != null", False),
        ("require: review() != null", True),
        ("require: review() != null, then: ask", False),
        (f"when: input.amount > 200, {GATE}", True),
        (f"when: input.total > 200, {GATE}", False),
    ],
)
def test_whether_a_gate_may_clear_the_short_form(keys, expected):
    kv = shop(f"""
        remember: {{order: {{tool: get_order}}, review: {{kind: step.gate, value: true}}}}
        policies:
          - {{name: Refunds, tool: refund, {keys}}}
    """)
    assert block(kv, "refund", amount=1500).result.gate_may_clear is expected


def test_try_shows_the_values_and_the_description():
    large = {"name": "Large", "when": "input.amount > input.paid", "description": "Offer less."}
    refund = {"step_name": "refund", "kind": "step.exec", "input": {"amount": 1500, "paid": 20}}
    steps = {"steps": [refund]}
    shown = kyvvu("try", "-m", write_manifest(large), "--steps", write_yaml("s.yaml", steps)).stdout
    for line in ("Offer less.", "Compared: input.amount = 1500", "Compared: input.paid = 20"):
        assert line in shown
