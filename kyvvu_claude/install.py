"""`kyvvu claude`, which puts the hooks in Claude Code's settings, and their check in `doctor`."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kyvvu_claude import client
from kyvvu_claude.hooks import EVENTS, NO_INLINE_SHELL
from kyvvu_core import Kyvvu, KyvvuConfigError, printable

Settings = dict[str, Any]
claude = typer.Typer(help="Govern Claude Code, through its hooks.")
_User = Annotated[bool, typer.Option("--user", help="For all your projects, not only this one.")]
_Manifests = Annotated[list[str], typer.Option("--manifest", "-m", help="May be repeated.")]
_NEEDED = {"disableAllHooks": False, "allowManagedHooksOnly": False, NO_INLINE_SHELL: True}
_MANAGED = ["/etc/claude-code", "/Library/Application Support/ClaudeCode"]
_SETTING_IS_OURS = f" # also sets {NO_INLINE_SHELL}"


@claude.command()
def install(manifests: _Manifests = ["coding-agent"], user: _User = False) -> None:  # noqa: B006
    """Add the hooks to Claude Code's settings, and keep all else that is there."""
    if sys.platform == "win32":
        raise KyvvuConfigError("The hooks need Unix sockets. On Windows, use WSL.")
    files = Kyvvu(policy_file=manifests, log_location="none").agent.source.paths
    arguments = ["claude-code-user" if user else "claude-code", *map(str, files)]
    settings = _without_hooks(_read(path := _path(user)))
    comment = "" if NO_INLINE_SHELL in settings else _SETTING_IS_OURS
    for event in EVENTS:
        command = shlex.join([sys.executable, "-I", "-S", client.__file__, event, *arguments])
        settings.setdefault("hooks", {}).setdefault(event, []).append(_group(command + comment))
    settings.setdefault(NO_INLINE_SHELL, True)
    _write(path, settings)
    typer.echo(printable(f"Added the hooks to {path}. Check them with `kyvvu doctor`."))


@claude.command()
def uninstall(user: _User = False) -> None:
    """Take the hooks out again. The journal stays."""
    if _our_commands(settings := _read(path := _path(user))):
        _write(path, _without_hooks(settings))
    typer.echo(printable(f"Kyvvu has no hooks in {path} now."))


def check() -> str | None:
    """Where the hooks are installed, if anywhere. It raises if they would not govern."""
    managed = [Path(folder, "managed-settings.json") for folder in _MANAGED]
    layers = {p: _read(p) for p in (_path(True), _path(False), _path(False, ".local"), *managed)}
    if not (installed := [path for path in layers if _our_commands(layers[path])]):
        return None
    for key, needed in _NEEDED.items():
        paths = [path for path in layers if key in layers[path]]
        if paths and layers[paths[-1]][key] != needed:
            raise KyvvuConfigError(f"Steps run without the hooks, because of {key} in {paths[-1]}")
    for path in installed:
        commands, hooks = _our_commands(layers[path]), layers[path]["hooks"]
        python, _, _, script, _, _, *manifests = shlex.split(commands[0], comments=True)
        is_whole = all(any(_group(c) in hooks.get(event, ()) for c in commands) for event in EVENTS)
        if not (is_whole and Path(python).exists() and Path(script).exists()):
            raise KyvvuConfigError(f"The hooks in {path} were changed or moved: install them again")
        Kyvvu(policy_file=manifests, log_location="none")
    # One mistyped setting switches off all the hooks of its file. Only Claude Code knows them all.
    if not (program := shutil.which("claude")):
        return f"hooks in {installed[-1]}; `claude` is not on PATH, so it could not check that file"
    report = subprocess.run([program, "doctor"], input="", capture_output=True, text=True).stdout
    for path in installed:
        if mistake := re.search(rf"^- ({re.escape(str(path))} .*)", report, re.MULTILINE):
            raise KyvvuConfigError(f"A mistake can switch off a file's hooks: {mistake[1]}")
    return f"hooks in {', '.join(map(str, installed))}"


def _group(command: str) -> Settings:
    hook = {"type": "command", "command": command, "timeout": client.TIMEOUT_SECONDS}
    return {"hooks": [{**hook, "onFailure": "block"}]}


def _our_commands(settings: Settings) -> list[str]:
    groups = [group for groups in settings.get("hooks", {}).values() for group in groups]
    commands = [hook.get("command", "") for group in groups for hook in group["hooks"]]
    return [command for command in commands if "kyvvu_claude/client.py" in command]


def _without_hooks(settings: Settings) -> Settings:
    ours = _our_commands(settings)
    if any(command.endswith(_SETTING_IS_OURS) for command in ours):
        settings.pop(NO_INLINE_SHELL, None)
    for event, groups in settings.pop("hooks", {}).items():
        for group in groups:
            group["hooks"] = [hook for hook in group["hooks"] if hook.get("command") not in ours]
            if group["hooks"]:
                settings.setdefault("hooks", {}).setdefault(event, []).append(group)
    return settings


def _path(user: bool, suffix: str = "") -> Path:
    home = os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude"
    return Path(home if user else ".claude", f"settings{suffix}.json").absolute()


def _read(path: Path) -> Settings:
    try:
        settings: Settings = json.loads(path.read_bytes().strip() or "{}") if path.exists() else {}
        _our_commands(settings)
    except (ValueError, AttributeError, LookupError, TypeError) as error:
        raise KyvvuConfigError(f"{path} is not valid JSON with valid hooks: {error!r}") from None
    return settings


def _write(path: Path, settings: Settings) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
