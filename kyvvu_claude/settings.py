"""Claude Code's settings files, and our hooks in them."""

import json
import os
from pathlib import Path
from typing import Any

from kyvvu_claude.client import TIMEOUT_SECONDS
from kyvvu_core import KyvvuConfigError

Settings = dict[str, Any]


def is_on(variable: str | None) -> bool:
    """How Claude Code reads a switch in its environment."""
    return (variable or "").strip().lower() in ("1", "true", "yes", "on")


def settings_file(user: bool) -> Path:
    """The user's own, or else that of the project in this folder."""
    if not user:
        return Path(".claude", "settings.json").absolute()
    try:
        folder = os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude"
    except RuntimeError:
        raise KyvvuConfigError("This user has no home folder. Set HOME.") from None
    return Path(folder, "settings.json").absolute()


def read(path: Path) -> Settings:
    try:
        settings: Settings = json.loads(path.read_bytes().strip() or "{}") if path.exists() else {}
        our_commands(settings)
    except (ValueError, AttributeError, LookupError, TypeError) as error:
        raise KyvvuConfigError(f"{path} is not valid JSON with valid hooks: {error!r}") from None
    return settings


def hook_group(command: str) -> Settings:
    hook = {"type": "command", "command": command, "timeout": TIMEOUT_SECONDS}
    return {"hooks": [{**hook, "onFailure": "block"}]}


def our_commands(settings: Settings) -> list[str]:
    groups = [group for groups in settings.get("hooks", {}).values() for group in groups]
    commands = [hook.get("command", "") for group in groups for hook in group["hooks"]]
    return [command for command in commands if "kyvvu_claude/client.py" in command]
