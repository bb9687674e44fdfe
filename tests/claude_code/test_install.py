"""`kyvvu claude install` and `uninstall`, and what `kyvvu doctor` says of the hooks."""

import json
from pathlib import Path

import pytest
from support import kyvvu

THEIRS = {"matcher": "Bash", "hooks": [{"type": "command", "command": "echo é"}]}


def diagnosis():
    checks = json.loads(kyvvu("doctor", "--json").stdout)["checks"]
    return next(((c["status"], c["detail"]) for c in checks if c["name"] == "Claude Code"), None)


@pytest.mark.parametrize(
    "before",
    [{}, {"model": "x", "hooks": {"PreToolUse": [THEIRS]}, "disableSkillShellExecution": True}],
)
def test_it_keeps_what_is_there_can_be_run_twice_and_undone(project, before):
    project.set(**before)
    project.install()
    once = project.settings
    project.install()
    assert project.settings == once and once.get("model") == before.get("model")
    assert once["hooks"]["PreToolUse"][:-1] == before.get("hooks", {}).get("PreToolUse", [])
    for _ in range(2):
        assert kyvvu("claude", "uninstall").exit_code == 0
        assert project.settings == before


@pytest.mark.parametrize("text", ["{", "[]", '{"hooks": []}', '{"hooks": {"Stop": [{}]}}', "\xff"])
def test_settings_that_cannot_be_read_are_left_alone(project, text):
    project.set()
    project.settings_file.write_text(text, encoding="latin-1")
    result = kyvvu("claude", "install")
    assert result.exit_code == 1 and str(project.settings_file) in result.output
    assert project.settings_file.read_text(encoding="latin-1") == text


def test_a_bad_manifest_installs_nothing(project):
    result = kyvvu("claude", "install", "-m", "coding-agnet")
    assert result.exit_code == 1 and "coding-agent" in result.output
    assert not project.settings_file.exists()


def test_the_users_hooks_govern_each_project_unless_it_switches_them_off(project):
    assert diagnosis() is None
    assert kyvvu("claude", "install", "--user").exit_code == 0
    assert not project.settings_file.exists() and diagnosis()[0] == "ok"
    writes = [("Write", {"file_path": name, "content": ""}) for name in ("inside", "../outside")]
    project.run(*writes, options=["--add-dir", ".."])
    assert Path("inside").exists() and not Path("../outside").exists()

    project.set(disableAllHooks=True)
    project.run(writes[1], options=["--add-dir", ".."])
    status, detail = diagnosis()
    assert Path("../outside").exists() and status == "fail" and "disableAllHooks" in detail


def test_doctor_starts_no_program(project, monkeypatch):
    (program := project.home / "claude").write_text("#!/bin/sh\ntouch started\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(project.home), prepend=":")
    project.install()
    assert diagnosis()[0] == "ok" and not Path("started").exists()


def test_a_mistyped_setting_switches_the_hooks_off_and_doctor_says_so(project):
    project.install({"name": "No shell", "tool": "Bash"})
    project.set(cleanupPeriodDays="30")
    project.run(("Bash", {"command": "touch made"}))
    status, detail = diagnosis()
    assert Path("made").exists() and status == "fail" and "cleanupPeriodDays" in detail


def test_safe_mode_switches_the_hooks_off_and_doctor_says_so(project, monkeypatch):
    project.install({"name": "No shell", "tool": "Bash"})
    project.run(("Bash", {"command": "touch made"}), options=["--safe-mode"])
    assert Path("made").exists()
    for variable in ("CLAUDE_CODE_SAFE_MODE", "CLAUDE_CODE_SIMPLE"):
        monkeypatch.setenv(variable, "1")
        assert variable in diagnosis()[1]


def test_doctor_finds_hooks_that_would_not_govern(project, monkeypatch):
    project.install({"name": "No shell", "tool": "Bash"})
    good, hooks = project.settings, project.settings["hooks"]
    assert diagnosis() == ("ok", f"hooks in {project.settings_file}")
    [ours] = hooks["PreToolUse"][0]["hooks"]
    for change, cause in [
        ({"model": 5}, "model: Input should be a valid string"),
        ({"permissions": {"allow": "Bash"}}, "permissions.allow"),
        ({"hooks": hooks | {"PreToolUse": [{"hooks": [{"command": "true"}]}]}}, "0.type"),
        ({"hooks": hooks | {"PreToolUse": [THEIRS | {"matcher": ["Bash"]}]}}, "0.matcher"),
        ({"disableSkillShellExecution": False}, "disableSkillShellExecution"),
        ({"hooks": hooks | {"PreToolUse": []}}, "install them again"),
        ({"hooks": hooks | {"PreToolUse": [{"hooks": [ours | {"async": True}]}]}}, "again"),
    ]:
        project.settings_file.write_text(json.dumps(good | change))
        status, detail = diagnosis()
        assert status == "fail" and cause in detail
    project.settings_file.write_text(json.dumps(good))
    with monkeypatch.context() as patch:
        patch.setattr("kyvvu_claude.doctor._MANAGED", [project.home])
        (project.home / "managed-settings.json").write_text('{"allowManagedHooksOnly": true}')
        assert "allowManagedHooksOnly" in diagnosis()[1]
    Path("policies.yaml").unlink()
    assert "cannot read the file" in diagnosis()[1]
