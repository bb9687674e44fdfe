"""An approval clears one call, once, and nothing else."""

import pytest
from support import client, policy, yes_once

from kyvvu_core import KyvvuBlockedError

PAYMENTS = {"target_kinds": ["step.resource"]}
NEEDS_GATE = policy("step_requires_gate", gate_kind="human", **PAYMENTS)
TRIGGER = {
    "trigger_kinds": ["step.model"],
    "trigger_condition": {"field": "kind", "op": "contains", "value": "model"},
}


class Till:
    def __init__(self, *policies, **settings):
        self.kv, self.paid = client(*policies, **settings), []
        self.pay = self.kv.step("step.resource", "POST", step_name="pay")(
            lambda amount: self.paid.append(amount)
        )
        self.kv.start_task()
        self.kv.add_step("step.model")

    def blocked(self, amount):
        with pytest.raises(KyvvuBlockedError) as caught:
            self.pay(amount)
        return caught.value


@pytest.mark.parametrize(
    "needs_a_person",
    [
        NEEDS_GATE,
        policy("step_requires_gate", max_steps_since_gate=1, **PAYMENTS),
        policy("step_requires_predecessor", required_kind="step.gate", **PAYMENTS),
        policy("step_directly_preceded_by", required_kind="step.gate", **PAYMENTS),
        policy("step_requires_dedicated_predecessor", required_kind="step.gate", **PAYMENTS),
        policy("conditional_successor_required", required_kind="step.gate", **TRIGGER),
    ],
    ids=lambda each: each["name"],
)
def test_it_clears_exactly_that_call_once(needs_a_person):
    till = Till(needs_a_person, approver=yes_once("finance"))
    till.pay(600)
    answer, payment = till.kv.records[-2:]
    assert answer["properties"]["approval"]["by"] == payment["meta"]["kyvvu.approved_by"]
    assert payment["meta"]["kyvvu.approved_by"] == "finance"
    till.blocked(600)
    assert till.paid == [600]


@pytest.mark.parametrize(
    "beyond_a_person",
    [
        policy("tainted_path_block", taint_kind="step.model", **PAYMENTS),
        policy("execution_max_steps", kind="step.resource", max_steps=0),
        policy("max_consecutive_same_type", kind="step.resource", max_consecutive=0),
        policy("step_name_in_allowlist", agent_field="declared_tools", **PAYMENTS),
        policy("step_requires_gate", "guardrail", gate_kind="guardrail", **PAYMENTS),
        policy("conditional_successor_required", required_kind="step.self", **TRIGGER),
    ],
    ids=lambda each: each["name"],
)
def test_it_clears_no_taint_count_allowlist_or_guardrail(beyond_a_person):
    asked = []
    till = Till(NEEDS_GATE, beyond_a_person, approver=asked.append)
    assert not till.blocked(1).approvable
    assert not asked


def test_it_covers_only_the_policies_that_were_shown():
    policies = [NEEDS_GATE]

    def slow_yes(request):
        policies.append({**NEEDS_GATE, "name": "newer"})
        return True

    Till(policies=lambda: policies, policy_ttl_seconds=0, approver=slow_yes).blocked(1)


def test_an_approved_call_is_no_successor_after_the_policies_change():
    successor = policy("conditional_successor_required", required_kind="step.gate", **TRIGGER)
    policies = [NEEDS_GATE]
    till = Till(policies=lambda: policies, policy_ttl_seconds=0, approver=yes_once())
    till.pay(1)
    policies[:] = [successor]
    till.blocked(2)
