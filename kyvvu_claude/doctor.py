"""The line of `kyvvu doctor` about the hooks. It only reads files, and starts no program."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from kyvvu_claude.hooks import EVENTS, NO_INLINE_SHELL
from kyvvu_claude.settings import Settings, hook_group, is_on, our_commands, read, settings_file
from kyvvu_core import Kyvvu, KyvvuConfigError

_NEEDED = {"disableAllHooks": False, "allowManagedHooksOnly": False, NO_INLINE_SHELL: True}
_MANAGED = ["/etc/claude-code", "/Library/Application Support/ClaudeCode"]


class _Hook(BaseModel):
    type: str
    command: str = ""
    timeout: float = 0


class _HookGroup(BaseModel):
    matcher: str = ""
    hooks: list[_Hook]


class _Permissions(BaseModel):
    allow: list[object] = []
    ask: list[object] = []
    deny: list[object] = []


class _CommonSettings(BaseModel):
    """One mistyped setting switches off all the hooks of its file."""

    hooks: dict[str, list[_HookGroup]]
    model: str = ""
    cleanupPeriodDays: int = 0
    permissions: _Permissions = _Permissions()


def check() -> str | None:
    """Where the hooks are installed, if anywhere. It raises if they would not govern."""
    layers = _layers()
    if not (installed := [path for path in layers if our_commands(layers[path])]):
        return None
    for variable in ("CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE"):
        if is_on(os.environ.get(variable)):
            raise KyvvuConfigError(f"Steps run without the hooks, because {variable} is set")
    for key, needed in _NEEDED.items():
        paths = [path for path in layers if key in layers[path]]
        if paths and layers[paths[-1]][key] != needed:
            raise KyvvuConfigError(f"Steps run without the hooks, because of {key} in {paths[-1]}")
    for path in installed:
        _check_file(path, layers[path])
    return f"hooks in {', '.join(map(str, installed))}"


def _layers() -> dict[Path, Settings]:
    """Each settings file that applies here. A later one overrules an earlier one."""
    paths = [project := settings_file(user=False), project.with_name("settings.local.json")]
    paths += [Path(folder, "managed-settings.json") for folder in _MANAGED]
    with suppress(KyvvuConfigError):  # With no home folder, the user has no settings.
        paths.insert(0, settings_file(user=True))
    return {path: read(path) for path in paths}


def _check_file(path: Path, settings: Settings) -> None:
    try:
        _CommonSettings.model_validate(settings, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        mistake = f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise KyvvuConfigError(f"A mistake can switch off a file's hooks: {mistake}") from None
    commands = our_commands(settings)
    python, _, _, script, _, _, *manifests = shlex.split(commands[0], comments=True)
    groups = [hook_group(command) for command in commands]
    is_whole = all(any(g in groups for g in settings["hooks"].get(event, ())) for event in EVENTS)
    if not (is_whole and Path(python).exists() and Path(script).exists()):
        raise KyvvuConfigError(f"The hooks in {path} were changed or moved: install them again")
    Kyvvu(policy_file=manifests, log_location="none")  # It raises if a manifest does not load.
