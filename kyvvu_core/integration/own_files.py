"""Keeps an agent away from what governs it, whatever its manifests say."""

from __future__ import annotations

import re
from typing import Any

from kyvvu_core.parsers.functions import Parsers
from kyvvu_core.vocabulary.step import Context, Refusal, Step

OWN_FILES = Refusal("own_files", "the agent may not change its own manifest, hooks or journal")
_CHANGING_COMMANDS = frozenset(("install", "uninstall", "resume", "reset", "reset-memory", "prune"))
"""Those of `kyvvu`."""
_WORD = re.compile(r"[\w./~-]+")
_parsers = Parsers()


def changes_own_files(step: Step, context: Context) -> bool:
    def names_one(arguments: Any) -> bool:
        return bool(_parsers.parser("files").parse(context, arguments)["own"])

    if step.verb != "GET" and names_one(step.input):
        return True
    if not isinstance(command := step.value(("input", "command")), str):
        return False
    effects, _ = _parsers.parser("shell").parse(context, command, step.properties.get("cwd", ""))
    if effects["own_files"] or any(map(_changes_kyvvu, effects["programs"])):
        return True
    # A command that we cannot follow may change any file that it mentions.
    return bool(effects["unknown"]) and names_one({"paths": list({*_WORD.findall(command)})})


def _changes_kyvvu(program: dict[str, Any]) -> bool:
    arguments = program["args"]
    is_kyvvu = program["name"] == "kyvvu" or "kyvvu_core" in arguments
    return is_kyvvu and not _CHANGING_COMMANDS.isdisjoint(arguments)
