"""The `kyvvu claude` commands."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from kyvvu_claude import client
from kyvvu_claude.hooks import EVENTS, NO_INLINE_SHELL
from kyvvu_claude.settings import Settings, hook_group, our_commands, read, settings_file
from kyvvu_core import Kyvvu, KyvvuConfigError, printable

claude = typer.Typer(help="Govern Claude Code, through its hooks.")
_User = Annotated[bool, typer.Option("--user", help="For all your projects, not only this one.")]
_Manifests = Annotated[list[str], typer.Option("--manifest", "-m", help="May be repeated.")]
_SETTING_IS_OURS = f" # also sets {NO_INLINE_SHELL}"


@claude.command()
def install(manifests: _Manifests = ["coding-agent"], user: _User = False) -> None:  # noqa: B006
    """Add the hooks to Claude Code's settings, and keep all else that is there."""
    if sys.platform == "win32":
        raise KyvvuConfigError("The hooks need Unix sockets. On Windows, use WSL.")
    files = Kyvvu(policy_file=manifests, log_location="none").agent.source.paths
    arguments = ["claude-code-user" if user else "claude-code", *map(str, files)]
    path = settings_file(user)
    settings = _without_hooks(read(path))
    comment = "" if NO_INLINE_SHELL in settings else _SETTING_IS_OURS
    hooks = settings.setdefault("hooks", {})
    for event in EVENTS:
        command = shlex.join([sys.executable, "-I", "-S", client.__file__, event, *arguments])
        hooks.setdefault(event, []).append(hook_group(command + comment))
    settings.setdefault(NO_INLINE_SHELL, True)
    _write(path, settings)
    typer.echo(printable(f"Added the hooks to {path}. Check them with `kyvvu doctor`."))


@claude.command()
def uninstall(user: _User = False) -> None:
    """Take the hooks out again. The journal stays."""
    path = settings_file(user)
    if our_commands(settings := read(path)):
        _write(path, _without_hooks(settings))
    typer.echo(printable(f"Kyvvu has no hooks in {path} now."))


def _write(path: Path, settings: Settings) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _without_hooks(settings: Settings) -> Settings:
    ours = our_commands(settings)
    if any(command.endswith(_SETTING_IS_OURS) for command in ours):
        settings.pop(NO_INLINE_SHELL, None)
    for event, groups in settings.pop("hooks", {}).items():
        for group in groups:
            group["hooks"] = [hook for hook in group["hooks"] if hook.get("command") not in ours]
            if group["hooks"]:
                settings.setdefault("hooks", {}).setdefault(event, []).append(group)
    return settings
