"""Settings, registration, and policies that change."""

import time
from pathlib import Path

import pytest
from support import EXEC_NEEDS_GATE, client, deny_text, policy, write_manifest, write_yaml

from kyvvu_core import Kyvvu, KyvvuBlockedError, KyvvuConfigError, KyvvuWarning
from kyvvu_core.policies import source as policy_source

NEEDS_OWNER = policy(
    "field_not_empty", "needs an owner", point="agent_registration", field="owner_id"
)
ONE_MODEL_CALL = policy("execution_max_steps", kind="step.model", max_steps=1)


def runs(kv, kind, **details):
    try:
        kv.add_step(kind, **details)
    except KyvvuBlockedError:
        return False
    return True


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"environment": "prod"}, "Did you mean 'production'"),
        ({"risk_classification": "hihg"}, "Did you mean 'high'"),
        ({"policy_file": "absent.yaml"}, "absent.yaml"),
        ({"policy_file": ""}, "names no file"),
        ({"policies": "m.yaml"}, "must be a list"),
        ({"declared_tools": "one"}, "list of names"),
        ({"agent_id": "my agent"}, "agent_id"),
        ({"log_location": "stdot"}, "log_location"),
        ({"log_payloads": "some"}, "log_payloads"),
        ({"policy_ttl_seconds": -1}, "seconds"),
        ({"tools": {"sh": {"kind": "step.exec", "verb": "GET"}}}, "takes no verb"),
        ({"tools": {"sh": {"propertes": {}}}}, "Did you mean 'properties'"),
        ({"plugins": ["pkg.plugin"]}, "no method named after a hook"),
        ({"project_root": 1}, "project_root"),
        ({"policy_file": "~nobody-here/m.yaml"}, "No such file"),
        ({"template": "absent.yaml"}, "template"),
    ],
)
def test_a_bad_setting_fails_in_the_constructor(settings, message):
    with pytest.raises(KyvvuConfigError, match=message):
        Kyvvu(**settings)


def test_with_no_source_the_baseline_enforces():
    kv = Kyvvu(agent_key="Support Bot", log_location="none")
    with pytest.warns(KyvvuWarning, match="designated owner"):
        agent = kv.register_agent(
            "Support", "Answers questions about orders and refunds", declared_tools=["sh"]
        )
    assert (kv.policy_status().policy_count, kv.registration_result.action) == (15, "warn")
    assert agent["agent_id"] == kv.agent_id == "Support_Bot-" + agent["agent_id"][-24:]
    with kv.task():
        assert not runs(kv, "step.exec", step_name="sh")
        kv.gate("review", decision="pass")
        assert runs(kv, "step.exec", step_name="sh")
        with pytest.warns(KyvvuWarning):
            kv.set_declared_tools(["other"])
        assert not runs(kv, "step.exec", step_name="sh")


def test_after_a_blocked_registration_no_step_runs_until_one_passes():
    kv = client(NEEDS_OWNER, agent_id=None)
    with pytest.raises(KyvvuBlockedError, match="needs an owner"):
        kv.register_agent("bot")
    with kv.task():
        assert not runs(kv, "step.model")
        kv.register_agent("bot", owner_id="ops")
        assert runs(kv, "step.model")


def test_an_empty_source_runs_every_step_and_says_so_once(capsys):
    kv = client()
    for _ in range(2):
        with kv.task():
            assert runs(kv, "step.exec")
    assert kv.policy_load_state == "none_configured"
    assert capsys.readouterr().err.count("nothing is enforced") == 1


def test_a_source_that_does_not_answer_blocks_until_it_has_and_then_goes_stale():
    answers = {}
    kv = client(policies=lambda: answers["policies"], policy_ttl_seconds=0)
    kv.start_task()
    assert (kv.policy_load_state, runs(kv, "step.model")) == ("unavailable", False)
    answers["policies"] = [EXEC_NEEDS_GATE]
    assert (kv.policy_load_state, runs(kv, "step.model")) == ("enforcing", True)
    answers.clear()
    assert (kv.policy_load_state, runs(kv, "step.model"), runs(kv, "step.exec")) == (
        "stale_cache",
        True,
        False,
    )
    answers["policies"] = [EXEC_NEEDS_GATE]
    assert kv.policy_load_state == "enforcing"


@pytest.fixture
def watching(monkeypatch):
    monkeypatch.setattr(policy_source, "SETTLE_SECONDS", 0)
    kv = client(policy_file=write_manifest(EXEC_NEEDS_GATE), policy_ttl_seconds=0)
    kv.start_task()
    return kv


def test_a_changed_manifest_judges_the_path_so_far(watching):
    assert runs(watching, "step.model")
    watching.gate("review", decision="pass")
    write_manifest(EXEC_NEEDS_GATE, ONE_MODEL_CALL)
    assert (runs(watching, "step.model"), runs(watching, "step.exec")) == (False, True)


def test_a_changed_manifest_judges_the_registration_again(watching):
    watching.register_agent("bot")
    write_manifest(NEEDS_OWNER)
    assert not runs(watching, "step.model")
    assert watching.policy_status().registration_blocked_by == ("needs an owner",)
    write_manifest(EXEC_NEEDS_GATE)
    assert runs(watching, "step.model")


@pytest.mark.parametrize(
    "spoil", [lambda: write_yaml("manifest.yaml", "name: ["), Path("manifest.yaml").unlink]
)
def test_a_broken_edit_keeps_the_last_good_set(watching, spoil, caplog):
    spoil()
    assert (runs(watching, "step.exec"), runs(watching, "step.model")) == (False, True)
    assert watching.policy_load_state == "stale_cache"
    assert caplog.text.count("the last good set enforces") == 1
    write_manifest(EXEC_NEEDS_GATE)
    assert watching.policy_load_state == "enforcing"


def test_half_a_file_is_not_read_until_it_stands_still(watching, monkeypatch):
    monkeypatch.setattr(policy_source, "SETTLE_SECONDS", 1000)
    write_manifest(deny_text("input.text", "x"))
    assert not runs(watching, "step.exec")
    later = time.time() + 2000
    monkeypatch.setattr(time, "time", lambda: later)
    assert runs(watching, "step.exec")


def test_a_policy_for_one_agent_may_name_its_key():
    kv = client({**EXEC_NEEDS_GATE, "agent_id": "Support Bot"}, agent_id=None)
    kv.register_agent("Support Bot")
    with kv.task():
        assert not runs(kv, "step.exec")


def test_declaring_tools_does_not_make_tasks_read_their_history_again():
    kv = client(EXEC_NEEDS_GATE)
    kv.register_agent("bot")
    program = kv.agent.program
    kv.set_declared_tools(["a"])
    assert kv.agent.program is program


def test_a_task_resumed_in_a_with_block_is_current_only_there():
    kv = client(EXEC_NEEDS_GATE)
    first, second = kv.start_task(), kv.start_task()
    with kv.resume_task(first):
        assert kv.current_task_id == first
    assert kv.current_task_id == second


def test_a_risk_class_in_the_environment_brings_its_policies(monkeypatch):
    monkeypatch.setenv("KV_RISK_CLASSIFICATION", "high")
    kv = client({**EXEC_NEEDS_GATE, "risk_classification": "high"})
    with kv.task(), pytest.raises(KyvvuBlockedError):
        kv.add_step("step.exec")
