"""Showing and saving the paths that `check` and `diff` find."""

import json
import re
from itertools import groupby
from pathlib import Path

from kyvvu_core.analysis.confirmed_path import ConfirmedPath
from kyvvu_core.cli.terminal import Report
from kyvvu_core.trial.run import JudgedStep
from kyvvu_core.trial.steps_file import TrialAgent
from kyvvu_core.vocabulary.values import JsonObject, shorten

SCOPE = (
    "Proofs speak of paths taken one step at a time, with no approvals, and of properties that are "
    "known before a step runs."
)
_MOST_LINES = 12


class PathReport(Report):
    def __init__(self, as_json: bool, folder: Path | None) -> None:
        super().__init__(as_json)
        self.folder = folder

    def path(self, example: ConfirmedPath, title: str) -> JsonObject:
        """Prints the path, saves it if a folder was given, and returns it as a steps file."""
        if agent := _agent_text(example.steps_file):
            self.say(agent, "    with ")
        lines = _lines(example)
        numbers, verdicts = (max(len(line[column]) for line in lines) for column in (0, 1))
        for place, actions, text in lines:
            self.say(text, f"    {place:>{numbers}}  {actions:<{verdicts}}  ")
        if not example.is_shortest:
            self.say("A shorter path was not ruled out.", "    ")
        if self.folder:
            file = _save(example.as_yaml().encode(), self.folder, title)
            self.say(str(file), "    Saved as ", whole=True)
        return example.steps_file


def _save(content: bytes, folder: Path, title: str) -> Path:
    """Writes a file named after `title`, with a number if a different file has that name."""
    folder.mkdir(parents=True, exist_ok=True)
    stem = "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:80] or "path"
    file, number = folder / f"{stem}.yaml", 1
    while file.exists() and file.read_bytes() != content:
        number += 1
        file = folder / f"{stem}-{number}.yaml"
    file.write_bytes(content)
    return file


def _lines(example: ConfirmedPath) -> list[tuple[str, str, str]]:
    """The numbers, actions and text of each run of equal steps."""
    texts = (
        (" -> ".join(dict.fromkeys(map(_action_text, verdicts))), _step_text(step))
        for step, *verdicts in zip(example.steps_file["steps"], *example.runs, strict=True)
    )
    lines, last = [], 0
    for (actions, text), run in groupby(texts):
        first, last = last + 1, last + len(list(run))
        lines.append((f"{first}-{last}" if last > first else str(first), actions, text))
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = [("...", "", "")]
    return lines


def _action_text(judged: JudgedStep) -> str:
    result = judged.result
    return f"{result.action} (would {result.would})" if result.would else result.action


def _agent_text(path: JsonObject) -> str:
    """What is unusual about the agent."""
    usual = {**TrialAgent().model_dump(), "environment": "production"}
    given = {**path["agent"], "environment": path["environment"]}
    names = dict.fromkeys(step["step_name"] for step in path["steps"])
    declared = given.pop("allowed_tools")
    undeclared = [name for name in names if name not in declared]
    facts = [f"{key} {value}" for key, value in given.items() if value != usual[key]]
    return ", ".join([*facts, *(f"{name} not among the declared tools" for name in undeclared)])


def _step_text(step: JsonObject) -> str:
    words = [step[key] for key in ("kind", "verb", "step_name") if key in step]
    for key in ("properties", "input", "user", "output"):
        if key in step:
            words.append(f"{key}={shorten(json.dumps(step[key], ensure_ascii=False), 200)}")
    return " ".join([*words, *([f"at {step['timestamp']}"] if "timestamp" in step else [])])
