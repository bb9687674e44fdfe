"""What the paths in manifests/tests cannot show: registration, approvals and the command."""

import json

import pytest
import yaml
from support import ROOT, client, kyvvu, write_yaml, yes_once

from kyvvu_core import KyvvuBlockedError, KyvvuWarning
from kyvvu_core.policies.manifest import BASELINE, bundled_manifests, load_manifests

NAMES = list(bundled_manifests())


@pytest.mark.parametrize("name", NAMES)
def test_every_step_policy_is_fired_by_a_path(name):
    suite = yaml.safe_load((ROOT / "manifests" / "tests" / f"{name}.kyvvu.yaml").read_bytes())
    steps = [step for path in suite["paths"] for step in path["steps"]]
    policies = [p for p in load_manifests([name]) if p.entry.enforcement_point == "step_execution"]
    assert {each for step in steps for each in step.get("violates", ())} == {
        policy.name for policy in policies
    }
    assert any(step.get("expect") == "allow" for step in steps)


def test_the_command_lists_them_and_prints_a_copy_that_loads():
    listed = json.loads(kyvvu("manifests", "--json").stdout)
    assert [each["name"] for each in listed] == NAMES
    for each in listed:
        assert each["name"] in kyvvu("manifests").stdout
        assert each["baseline"] == (each["name"] in BASELINE)
        assert each["baseline"] or "needs to be told" in each["description"]
        copy = write_yaml("copy.yaml", kyvvu("manifests", each["name"]).stdout)
        assert len(load_manifests([copy])) == each["policies"]
    typo = kyvvu("manifests", "payment")
    assert typo.exit_code == 1 and "Did you mean 'payments'?" in typo.stderr


def test_registration_asks_for_the_people_in_charge():
    record = {
        "name": "Screener",
        "purpose": "Ranks applications for a recruiter.",
        "owner_id": "hr",
    }
    kv = client(policy_file="eu-ai-act-high-risk", risk_classification="high")
    with pytest.raises(KyvvuBlockedError, match="a maintainer"):
        kv.register_agent(**record)
    kv.register_agent(**record, maintainer_id="platform")
    with pytest.warns(KyvvuWarning, match="a purpose and an owner"):
        client(policy_file="gdpr-personal-data").register_agent(name="Screener")


def test_a_disclosure_unlocks_no_code_and_a_person_does():
    kv, ran = client(policy_file=BASELINE, declared_tools=["run"]), []
    run = kv.step("step.exec", step_name="run")(lambda command: ran.append(command))
    with kv.task():
        kv.gate("ai_disclosure", kind="guardrail", decision="pass")
        with pytest.raises(KyvvuBlockedError) as blocked:
            run("drop database")
        kv.gate("review", decision="pass")
        run("ls")
    assert ran == ["ls"]
    assert "not a guardrail's" in blocked.value.result.violated[0].violation_details


def test_each_warning_that_asks_for_a_disclosure_says_to_record_it_as_a_guardrails():
    kv = client(policy_file="eu-ai-act-minimal")
    with kv.task(), pytest.warns(KyvvuWarning) as warned:
        kv.add_step("step.model", "ask")
        kv.add_step("step.message", "answer", verb="POST")
    assert str(warned[-1].message).count('kind="guardrail"') == 2


@pytest.mark.parametrize(
    ("name", "properties"),
    [
        ("payments", {"target": {"resource_type": "payment"}, "money": {"amount": 5}}),
        ("eu-ai-act-high-risk", {"decision": {"affects_person": True}}),
        ("data-exfiltration", {}),
        ("prompt-injection", {}),
        ("coding-agent", {}),
    ],
)
def test_an_approval_admits_one_call_and_a_guardrail_none(name, properties):
    about = {"risk_classification": "high", "declared_tools": ["read", "act"]}
    kv = client(policy_file=name, approver=yes_once(), **about)
    ran = []

    @kv.step(properties=properties)
    def act(command):
        ran.append(command)

    with kv.task():
        kv.add_step(
            "step.resource", "read", verb="GET", properties={"data": {"classification": "pii"}}
        )
        act("git push")
        assert kv.records[-1]["meta"]["kyvvu.approved_by"] == "reviewer"
        with pytest.raises(KyvvuBlockedError):
            act("git push")
        kv.gate("ai_disclosure", kind="guardrail", decision="pass")
        with pytest.raises(KyvvuBlockedError):
            act("git push")
    assert ran == ["git push"]


def test_payments_totals_arguments_across_workers_and_running_payments():
    tools = {"pay": {"properties": {"target": {"resource_type": "payment"}}}}
    settings = {"policy_file": "payments", "log_location": "journal.db", "tools": tools}
    first, second = (client(approver=lambda request: True, **settings) for _ in range(2))
    second.resume_task(first.start_task())

    def pay(kv, amount):
        call = kv.runner.turn().open().tool("pay", {"amount": amount})
        call.admit()
        return call

    running = pay(first, 600)
    with pytest.raises(KyvvuBlockedError, match="at most 1,000"):
        pay(second, 600)
    running.complete("paid")
    with pytest.raises(KyvvuBlockedError, match="at most 1,000"):
        pay(second, 600)
    assert pay(second, 400).complete("paid")
