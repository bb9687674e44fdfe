"""`kyvvu test`, and the pytest plugin."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import EXEC_NEEDS_GATE, kyvvu, policy, try_json, write_manifest, write_yaml

from kyvvu_core import KyvvuBlockedError

ONE_MODEL = policy("execution_max_steps", "one model", "high", kind="step.model", max_steps=1)
SUITE = """\
manifests: [../manifest.yaml]
paths:
  - name: gated
    steps:
      - {step_name: ok, kind: step.gate, output: {decision: pass}, expect: allow, violates: []}
      - {step_name: run, kind: step.exec, expect: allow}
  - name: ungated
    steps:
      - {step_name: think, kind: step.model}
      - {step_name: run, kind: step.exec, expect: block, violates: [exec needs a gate]}
"""


@pytest.fixture(autouse=True)
def _project():
    write_manifest(EXEC_NEEDS_GATE, ONE_MODEL)
    Path("checks").mkdir()
    write_yaml("checks/a.kyvvu.yaml", SUITE)


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-p", "kyvvu_core.pytest_plugin", *arguments]
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_it_finds_files_and_names_the_policies_that_never_fired():
    Path(".venv").mkdir()
    write_yaml(".venv/other.kyvvu.yaml", "not: ours")
    result = kyvvu("test")
    assert result.exit_code == 0
    assert result.stdout.splitlines() == [
        "No test made these policies fire:",
        "  - one model (m)",
        "2 passed, 0 failed; 1 of 2 step policies fired.",
    ]


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("expect: block", "expect: warn", "expected warn, got block from 'exec needs a gate'"),
        ("[exec needs a gate]", "[]", "'exec needs a gate' was violated too"),
        ("a gate]", "a gate, one model]", "'one model' was not violated"),
        ("a gate]", "a gat]", "no policy is named 'exec needs a gat'. Did you mean"),
    ],
)
def test_a_failure_has_its_file_and_line(old, new, text):
    write_yaml("checks/a.kyvvu.yaml", SUITE.replace(old, new))
    result = kyvvu("test", "checks")
    assert result.exit_code == 1
    assert f"FAIL  checks/a.kyvvu.yaml:10: ungated: step 2 run: {text}" in result.stdout
    assert "1 passed, 1 failed" in result.stdout


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("expect: block", "expects: block", "Did you mean 'expect'? [checks/a.kyvvu.yaml:10]"),
        ("../manifest", "manifest", "No such file or directory. [checks/manifest.yaml]"),
        ("kind: step.model", "kind: task.end", "a.kyvvu.yaml:7: ungated: cannot run"),
    ],
)
def test_a_broken_file_fails(old, new, text):
    write_yaml("checks/a.kyvvu.yaml", SUITE.replace(old, new))
    result = kyvvu("test")
    assert result.exit_code == 1
    assert text in result.stdout


def test_a_path_whose_tools_are_spelt_alike_fails_alone_with_its_line():
    write_manifest({"name": "no runs", "tool": "run"}, file="tools.yaml")
    agent = "name: gated\n    agent: {allowed_tools: [run, Run]}"
    write_yaml("checks/a.kyvvu.yaml", SUITE.replace("name: gated", agent))
    lines = kyvvu("test", "-m", "tools.yaml", "-m", "manifest.yaml").stdout.splitlines()
    assert "a.kyvvu.yaml:3: gated: cannot run: Among the agent's tools" in lines[0]
    assert "a.kyvvu.yaml:11: ungated: step 2 run: 'no runs' was violated too" in lines[1]


def test_finding_no_file_is_a_failure():
    assert kyvvu("test", "home").exit_code == 1
    assert kyvvu("test", "missing.yaml").exit_code == 1


def test_a_steps_file_is_a_test_and_still_runs_under_try():
    write_yaml("s.yaml", {"steps": [{"step_name": "x", "kind": "step.exec", "expect": "block"}]})
    assert kyvvu("test", "s.yaml", "-m", "manifest.yaml").exit_code == 0
    other = write_manifest(ONE_MODEL, file="other.yaml")
    assert kyvvu("test", "s.yaml", "-m", other).exit_code == 1
    assert kyvvu("test", "checks", "-m", other).exit_code == 1
    assert try_json("--steps", "s.yaml", "-m", "manifest.yaml")["blocked"]


def test_a_path_may_have_its_own_agent_and_environment():
    write_manifest({**EXEC_NEEDS_GATE, "agent_id": "a", "environment": "staging"})

    def path(expect, **own):
        step = {"step_name": "x", "kind": "step.exec", "expect": expect}
        return {"name": expect, "steps": [step], **own}

    paths = [path("block"), path("allow", agent={}), path("allow", environment="production")]
    shared = {"agent": {"agent_id": "a"}, "environment": "staging"}
    write_yaml("t.yaml", {"manifests": ["manifest.yaml"], **shared, "paths": paths})
    assert "3 passed, 0 failed" in kyvvu("test", "t.yaml").stdout


def test_pytest_collects_each_path():
    write_yaml("checks/a.kyvvu.yaml", SUITE.replace("expect: block", "expect: warn"))
    done = run_pytest()
    assert "1 failed, 1 passed" in done.stdout
    assert "a.kyvvu.yaml:10: ungated: step 2 run: expected warn" in done.stdout
    write_yaml("checks/a.kyvvu.yaml", "paths: []")
    done = run_pytest()
    assert done.returncode == 2
    assert "paths must not be empty" in done.stdout


def test_the_plugin_loads_no_engine_until_it_is_needed():
    Path("test_light.py").write_text(
        "import sys\n"
        "def test_light():\n"
        "    assert 'kyvvu_core.pytest_plugin' in sys.modules\n"
        "    assert not {'pydantic', 'yaml', 'kyvvu_core.api'} & set(sys.modules)\n"
        "def test_fixture(kyvvu_client):\n"
        "    assert kyvvu_client().policy_load_state == 'enforcing'\n"
    )
    assert "2 passed" in run_pytest("test_light.py").stdout


@pytest.mark.filterwarnings("ignore::kyvvu_core.KyvvuWarning")
def test_the_offline_client_records_a_path_to_assert_on(monkeypatch):
    from kyvvu_core.testing import OfflineKyvvu

    monkeypatch.setenv("KV_LOG_LOCATION", "log.jsonl")
    kv = OfflineKyvvu("manifest.yaml")
    with kv.task():
        kv.add_step("step.model", "plan")
        kv.path.assert_no_violations()
        kv.add_step("step.model", "think")
        with pytest.raises(KyvvuBlockedError):
            kv.add_step("step.exec", "run")
    path = kv.path
    path.assert_ran("plan", "think")
    path.assert_warned("think", by="one model")
    path.assert_blocked("run", by="exec needs a gate")
    path.assert_never_ran("run")
    for wrong in [
        lambda: path.assert_ran("think", "plan"),
        lambda: path.assert_ran("run"),
        lambda: path.assert_never_ran("think"),
        lambda: path.assert_blocked("run", by="one model"),
        lambda: path.assert_warned("run"),
        path.assert_no_violations,
    ]:
        with pytest.raises(AssertionError, match=r"4\. block  step.exec run: exec needs a gate"):
            wrong()
    assert not Path("log.jsonl").exists()
    assert not list(Path("home").iterdir())


def test_a_failed_assertion_points_at_the_users_test():
    Path("test_mine.py").write_text(
        "def test_mine(kyvvu_client):\n    kyvvu_client().path.assert_ran('x')\n"
    )
    shown = run_pytest("test_mine.py").stdout
    assert "test_mine.py:2: AssertionError" in shown
    assert "testing.py" not in shown


def test_a_path_that_expects_nothing_fails():
    write_yaml("steps.yaml", "steps: [{step_name: run, kind: step.exec, expect: }]")
    result = kyvvu("test", "steps.yaml")
    assert result.exit_code == 1
    assert "steps.yaml:1: steps.yaml: no step has `expect` or `violates`" in result.stdout


@pytest.mark.parametrize(
    ("amount", "approvable", "failure"),
    [
        (300, True, None),
        ("many", False, None),
        (300, False, "an approval would clear it"),
        ("many", True, "an approval would not clear it"),
        (5, False, "`approvable` expects a block, got allow"),
    ],
)
def test_a_step_can_expect_that_its_block_is_approvable(amount, approvable, failure):
    asks = {"name": "Large", "tool": "refund", "when": "input.amount > 200", "then": "ask"}
    step = {"step_name": "refund", "kind": "step.resource", "verb": "POST"}
    steps = [{**step, "input": {"amount": amount}, "approvable": approvable}]
    result = kyvvu("test", write_yaml("s.yaml", {"steps": steps}), "-m", write_manifest(asks))
    assert result.exit_code == bool(failure) and (failure or "") in result.stdout
