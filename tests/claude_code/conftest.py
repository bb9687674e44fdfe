import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from claude_support import CLAUDE, Model
from support import kyvvu


class Project:
    """A scratch folder, in which Claude Code runs with a scratch home."""

    def __init__(self, model):
        self.model, self.home, self.root = model, Path.home(), Path.cwd()
        self.settings_file = self.root / ".claude" / "settings.json"
        self.environment = model.environment(self.home)

    def manifest(self, *policies):
        manifest = {"name": "test", "policies": list(policies)}
        Path("policies.yaml").write_text(yaml.safe_dump(manifest))
        return "policies.yaml"

    def install(self, *policies):
        options = ["-m", self.manifest(*policies)] if policies else []
        installed = kyvvu("claude", "install", *options)
        assert installed.exit_code == 0, installed.output

    @property
    def settings(self):
        return json.loads(self.settings_file.read_text())

    def set(self, **settings):
        self.settings_file.parent.mkdir(exist_ok=True)
        before = self.settings if self.settings_file.exists() else {}
        self.settings_file.write_text(json.dumps(before | settings))

    def add_hook(self, event, answer):
        """Someone else's hook, which always gives this answer."""
        (script := self.home / "answer.json").write_text(json.dumps(answer))
        hooks = self.settings["hooks"]
        hooks[event].append({"hooks": [{"type": "command", "command": f"cat {script}"}]})
        self.set(hooks=hooks)

    def run(self, *replies, prompt=None, options=(), allowed="Bash,Read,Write,Edit,Agent,Skill"):
        """One headless run, in which the model gives these replies."""
        prompt = self.model.script(prompt or f"Job {len(self.model.scripts)}.", *replies)
        command = [CLAUDE, "-p", prompt, "--output-format=json", f"--allowedTools={allowed}"]
        return json.loads(self._output([*command, *options], ""))

    def hook(self, event, **fields):
        """Run an installed hook as Claude Code would, and give its answer."""
        about = {"session_id": "one", "transcript_path": "none", "cwd": str(self.root)}
        command = self.settings["hooks"][event][0]["hooks"][0]["command"]
        event = json.dumps({"hook_event_name": event, **about, **fields})
        return json.loads(self._output(["sh", "-c", command], event))

    def _output(self, command, input):
        options = {"capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(command, input=input, env=self.environment, **options).stdout

    def records(self, name=None):
        records = map(json.loads, kyvvu("log", "export").stdout.splitlines())
        return [record for record in records if name in (None, record["step_name"])]

    def residents(self):
        return [int(file.read_text()) for file in self.home.glob(".kyvvu/claude/*.pid")]

    def kill_residents(self):
        for pid in self.residents():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for file in self.home.glob(".kyvvu/claude/*.pid"):
            file.unlink(missing_ok=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    with Model() as model, pytest.MonkeyPatch.context() as patch:
        project = Project(model)
        # The SDK hands this process's whole environment to Claude Code.
        for name in os.environ.keys() - {"PYTEST_CURRENT_TEST"}:
            patch.delenv(name)
        for name, value in project.environment.items():
            patch.setenv(name, value)
        yield project
        project.kill_residents()
