"""How `check` and `diff` show and save the paths that they find."""

from __future__ import annotations

import json
import re
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from kyvvu_core.analysis.witness import Witness
from kyvvu_core.cli.terminal import say
from kyvvu_core.trial.steps_file import TrialAgent
from kyvvu_core.values import JsonObject, shorten

CANNOT_RUN = 2
EXIT_CODES = {"same": 0, "passed": 0, "different": 1, "failed": 1, "unknown": 3}
_MOST_LINES = 12

Seconds = Annotated[float, typer.Option(min=0.001, help="The time limit of each search.")]
SaveIn = Annotated[
    Path | None, typer.Option("--save", help="Write each path to this folder, for `kyvvu try`.")
]


class Paths:
    """Saves paths under names of their own, and never over a different file."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def save(self, witness: Witness, title: str) -> Path | None:
        if self.folder is None:
            return None
        self.folder.mkdir(parents=True, exist_ok=True)
        stem, content = "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:80], witness.as_yaml()
        file, number = self.folder / f"{stem or 'path'}.yaml", 1
        while file.exists() and file.read_bytes() != content.encode():
            number += 1
            file = self.folder / f"{stem or 'path'}-{number}.yaml"
        file.write_bytes(content.encode())
        return file

    def as_json(self, witness: Witness | None, title: str) -> JsonObject | None:
        if witness is None:
            return None
        self.save(witness, title)
        return witness.path

    def show(self, witness: Witness, title: str, indent: str = "    ") -> None:
        if agent := _agent_text(witness.path):
            say(agent, f"{indent}with ")
        steps = zip(witness.path["steps"], *witness.runs, strict=True)
        texts = [
            (" -> ".join(dict.fromkeys(each.result.action for each in verdicts)), _step_text(step))
            for step, *verdicts in steps
        ]
        lines, number = [], 1
        for (actions, text), run in groupby(texts):
            last = number + len(list(run)) - 1
            lines.append((f"{number}-{last}" if last > number else str(number), actions, text))
            number = last + 1
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = [("...", "", "")]
        numbers, verdicts_width = (max(len(line[column]) for line in lines) for column in (0, 1))
        for place, actions, text in lines:
            say(text, f"{indent}{place:>{numbers}}  {actions:<{verdicts_width}}  ")
        if not witness.is_shortest:
            say("A shorter path was not ruled out.", indent)
        if file := self.save(witness, title):
            say(str(file), f"{indent}Saved as ", whole=True)


def steps_text(witness: Witness) -> str:
    return "1 step" if len(witness) == 1 else f"{len(witness):,} steps"


def _agent_text(path: JsonObject) -> str:
    """What is unusual about the agent."""
    usual = {**TrialAgent().model_dump(), "environment": "production"}
    given = {**path["agent"], "environment": path.get("environment", "production")}
    names = dict.fromkeys(step["step_name"] for step in path["steps"])
    undeclared = [name for name in names if name not in given["allowed_tools"]]
    del given["allowed_tools"]
    facts = [f"{key} {value}" for key, value in given.items() if value != usual[key]]
    return ", ".join([*facts, *(f"{name} not among the declared tools" for name in undeclared)])


def _step_text(step: JsonObject) -> str:
    words = [step[key] for key in ("kind", "verb", "step_name") if key in step]
    for key in ("properties", "input", "output"):
        if key in step:
            words.append(f"{key}={shorten(json.dumps(step[key], ensure_ascii=False), 200)}")
    return " ".join([*words, *([f"at {step['timestamp']}"] if "timestamp" in step else [])])
