import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    EXEC_NEEDS_GATE,
    client,
    deny_text,
    kyvvu,
    policy,
    try_json,
    write_manifest,
    write_yaml,
)

from kyvvu_core.trial.run import implied_start

RUN = {"step_name": "run", "kind": "step.exec"}


def steps(*path, **agent):
    return write_yaml("steps.yaml", {"agent": agent, "steps": list(path)})


def report(*arguments, **options):
    result = kyvvu("try", *arguments, **options)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_the_demo_blocks_the_script_and_a_gate_clears_it():
    result = kyvvu("try")
    assert (result.exit_code, result.stderr) == (0, "")
    for line in (
        "  Policy source   bundled frozen baseline (owasp-agentic-default, eu-ai-act-minimal)",
        "  Policies        15 offered, 15 enforcing (state=enforcing)",
        "                  7 evaluated per step, 8 at agent registration",
        "  Environment     production   (set KV_ENVIRONMENT=development to change)",
        "1  ALLOW     0.00  step.resource GET fetch_user_data  —",
        "BLOCKED — run_script was stopped before it ran (risk 1.00)",
        "    run_script is now ALLOW (risk 0.00)",
    ):
        assert line in result.stdout.splitlines()
    assert try_json()["counts"] == {"allow": 2, "warn": 1, "block": 1}
    assert not any(Path.home().iterdir())


def test_the_report_fits_80_columns():
    assert max(map(len, report(env={"COLUMNS": "80"}).splitlines())) <= 80


def test_the_environment_comes_from_dotenv():
    Path(".env").write_text("KV_ENVIRONMENT=development\n")
    assert "  Environment     development" in report().splitlines()


def test_it_stays_offline_whatever_is_exported():
    script = """
import sys
def refuse(event, arguments):
    if event.startswith("socket."):
        import os; os._exit(9)
sys.addaudithook(refuse)
from kyvvu_core.cli import app
app(["try", "--json"])
"""
    exported = {
        "KV_API_KEY": "KvKey-x",
        "KV_API_URL": "http://127.0.0.1:1",
        "KV_LOG_LOCATION": "log.jsonl",
        "KV_POLICY_FILE": write_manifest(),
        "KV_TEMPLATE_LOCATION": "absent.yaml",
    }
    done = subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, **exported}, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["policies_enforcing"] == 15
    assert not Path("log.jsonl").exists()


def test_a_gate_that_does_not_help_is_said_not_to():
    taint = policy(
        "step_not_after",
        "Taint",
        forbidden_predecessor_kinds=["step.model"],
        target_kinds=["step.exec"],
    )
    text = report("-m", write_manifest(taint))
    assert "The gate did not change the verdict: run_script is still BLOCK." in text
    assert (
        "Policy Taint blocks it, and an approval gate is not one of its clearing conditions."
        in text
    )
    assert "Caused by the earlier step call_llm." in text
    text = report("-m", write_manifest({**taint, "severity": "low"}, EXEC_NEEDS_GATE))
    assert "still WARN" in text
    assert "Policy Taint warns on it" in text
    assert "approval gate" not in report("-m", write_manifest({**taint, "severity": "low"}))


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (
            policy("field_in_list", field="input.request.region", values=["eu"]),
            'input.request.region = "forbidden-zone"',
        ),
        (
            policy("domain_allowlist", allowed_domains=["a.test"], target_kinds=["step.exec"]),
            'host = "b.test"',
        ),
        (policy("current_is", kind="step.model"), 'kind = "step.exec"'),
    ],
)
def test_the_blocked_line_shows_the_compared_value(written, shown):
    step = {
        **RUN,
        "input": {"request": {"region": "forbidden-zone"}},
        "properties": {"target": {"host": "https://B.test/x"}},
    }
    text = report("-m", write_manifest(written), "--steps", steps(step))
    assert f"BLOCKED — run was stopped before it ran (risk 1.00): {shown}\n" in text


def test_a_long_value_is_shortened_on_that_line_only_and_stays_text():
    value = "\x1b[2J[red]" + "x" * 500
    arguments = [
        "-m",
        write_manifest(policy("field_in_list", "\x1b[31m", field="input.a", values=[])),
        "--steps",
        steps({**RUN, "input": {"a": value}}),
    ]
    text = report(*arguments, color=True, env={"NO_COLOR": "1"})
    assert text.count("x" * 500) == 1
    assert "\x1b" not in text
    assert try_json(*arguments)["decisions"][0]["violated"][0]["compared"] == {
        "field": "input.a",
        "value": value,
    }


def test_placeholder_hosts_are_reported():
    hosts = ["api.example.com", "myexample.com", "example.com.au", "a.test"]
    manifest = write_manifest(
        policy("domain_allowlist", "Hosts", allowed_domains=hosts, target_kinds=["step.exec"])
    )
    warning = "Policy 'Hosts' contains placeholder host 'api.example.com'; replace it before use."
    assert try_json("-m", manifest)["warnings"] == [warning]
    assert f"Warning: {warning}" in report("-m", manifest)


def test_a_path_that_no_step_has_is_reported_on_stderr():
    manifest = write_manifest(
        deny_text("input.request.hots", "x", name="Typo"), deny_text("input.request.host", "x")
    )
    result = kyvvu(
        "try",
        "--json",
        "-m",
        manifest,
        "--steps",
        steps(RUN, {**RUN, "input": {"request": {"host": "a"}}}),
    )
    [warning] = result.stderr.splitlines()
    assert "Policy 'Typo' reads 'input.request.hots'" in warning
    assert (result.exit_code, json.loads(result.stdout)["blocked"]) == (0, False)


def test_the_agent_block_sets_the_clock_root_class_and_registration():
    manifest = write_manifest(
        policy("working_hours_only", start_hour=9, end_hour=17),
        policy("path_within_root", field="input.path"),
        policy("field_not_empty", point="agent_registration", field="owner_id"),
    )
    noon = {**RUN, "timestamp": "2026-01-05T12:00:00Z"}
    path = steps(
        {**noon, "input": {"path": "/srv/a"}},
        {**RUN, "timestamp": "2026-01-05T12:00:00-08:00"},
        project_root="/srv",
        risk_classification="hihg",
    )
    found = try_json("-m", manifest, "--steps", path)
    assert [each["action"] for each in found["decisions"]] == ["allow", "block"]
    assert found["registration"]["action"] == "block"
    assert "unclassified" in found["warnings"][0]


def test_the_implied_start_is_the_one_that_a_client_records():
    kv = client(EXEC_NEEDS_GATE, risk_classification="high", environment="staging")
    kv.start_task()
    assert implied_start(kv.agent.context).properties == kv.records[0]["properties"]


def test_a_class_registers_in_any_letter_case():
    known = policy(
        "field_in_list", point="agent_registration", field="risk_classification", values=["high"]
    )
    found = try_json("-m", write_manifest(known), "--steps", steps(RUN, risk_classification="High"))
    assert (found["registration"]["action"], found["warnings"]) == ("allow", [])


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (lambda: ["-m", "absent.yaml"], 1, "absent.yaml"),
        (lambda: ["-m", write_manifest()], 1, "nothing is enforced"),
        (
            lambda: ["-m", write_manifest({**EXEC_NEEDS_GATE, "enabled": False})],
            1,
            "nothing is enforced",
        ),
        (lambda: ["--steps", "."], 1, "cannot read"),
        (
            lambda: ["--steps", steps({**RUN, "verb": "POST"})],
            1,
            "steps[0] (run): Invalid behavior combination",
        ),
        (
            lambda: ["--steps", steps({**RUN, "propertes": {}})],
            1,
            "Did you mean 'properties'? [steps.yaml:5]",
        ),
        (lambda: ["--steps", steps(RUN, alowed_tools=[])], 1, "Did you mean 'allowed_tools'"),
        (
            lambda: ["--steps", steps({**RUN, "kind": "task.end"}, RUN)],
            1,
            "steps[1] (run): the task ended",
        ),
        (lambda: ["--no-such-flag"], 2, "no-such-flag"),
    ],
)
def test_exit_codes(arguments, code, message):
    result = kyvvu("try", "--json", *arguments())
    assert result.exit_code == code
    assert message in result.stderr
    assert not result.stdout or json.loads(result.stdout)["load_state"] == "none_configured"


def test_the_trial_marker_is_opt_in_and_holds_no_content():
    path = Path.home() / ".kyvvu" / "try-marker.json"
    report("--record-trial", "--steps", steps({"step_name": "think", "kind": "step.model"}))
    first = json.loads(path.read_text())
    report("--record-trial", "-m", write_manifest(EXEC_NEEDS_GATE))
    second = json.loads(path.read_text())
    assert (first["first_block_at"], first["policy_source"], first["blocked"]) == (
        None,
        "baseline",
        False,
    )
    assert second == {
        **first,
        "last_run_at": second["last_run_at"],
        "first_block_at": second["last_run_at"],
        "run_count": 2,
        "policy_source": "manifest",
        "decisions": {"allow": 3, "warn": 0, "block": 1},
        "blocked": True,
    }
    report("--forget-trial")
    assert not path.exists()
