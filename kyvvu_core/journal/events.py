"""What the journal holds, and what it leaves out."""

from __future__ import annotations

import re
from enum import Enum
from typing import Any

from kyvvu_core.step import Step
from kyvvu_core.values import JsonObject, Path


class Event(Enum):
    """A step is an admission and an outcome, which may be stored together."""

    ADMISSION = (True, False)
    OUTCOME = (False, True)
    WHOLE = (True, True)
    NOTE = (False, False)
    """On record, and seen by no rule: a blocked boundary, or an approval."""

    def __init__(self, admits: bool, completes: bool) -> None:
        self.admits = admits
        self.completes = completes


# The properties that Kyvvu itself fills from prompts, arguments and error texts.
_PAYLOAD_PROPERTIES: tuple[Path, ...] = (
    ("command",),
    ("error",),
    ("task", "error"),
    ("message", "recipient"),
    ("crewai", "task_description"),
)
_HOST = ("target", "host")
_URL_SECRETS = re.compile(r"(?<=://)[^/?#]*@|\A[^/?#]*@|[?#].*", re.DOTALL)
_KEPT_OUTPUT = ("execution_time_seconds", "error_type")


def stored_copy(step: Step, full: bool) -> Step:
    """The step with only what may be stored. `withheld` names the rest."""
    stored = Step(step.pair, step.step_name, step.final_properties, step.input, step.at)
    stored.seq, stored.action_id, stored.meta = step.seq, step.action_id, step.meta
    stored.input_size, stored.output_size = step.input_size, step.output_size
    stored.output = step.output
    withheld = list(step.withheld)
    if step.input is not None and (not full or "input" in step.private):
        stored.input = None
        withheld.append(("input",))
    if step.output is not None and (not full or "output" in step.private):
        stored.output = outline(step.kind, step.output)
        withheld.append(("output",))
    if not full or "input" in step.private:
        stored.properties = _without_payloads(stored.properties, (), withheld)
    stored.withheld = tuple(dict.fromkeys(withheld))
    return stored


def outline(kind: str, output: JsonObject) -> JsonObject:
    """The status, a gate's decision and the timing. A null says that the key was absent."""
    kept = {key: output[key] for key in _KEPT_OUTPUT if key in output and _is_label(output[key])}
    for key in ("status", "decision") if kind == "step.gate" else ("status",):
        if _is_label(value := output.get(key)):
            kept[key] = value
    return kept


def _is_label(value: Any) -> bool:
    return len(value) <= 40 if isinstance(value, str) else not isinstance(value, (dict, list))


def _without_payloads(properties: JsonObject, place: Path, withheld: list[Path]) -> JsonObject:
    kept = {}
    for key, value in properties.items():
        path = (*place, key)
        if path in _PAYLOAD_PROPERTIES:
            withheld.append(("properties", *path))
        elif type(value) is dict:
            kept[key] = _without_payloads(value, path, withheld)
        else:
            kept[key] = _without_url_secrets(value, path == _HOST)
            if kept[key] != value:
                withheld.append(("properties", *path))
    return kept


def _without_url_secrets(value: Any, is_address: bool) -> Any:
    if type(value) is str:
        return _URL_SECRETS.sub("", value) if is_address or "://" in value else value
    if type(value) is list:
        return [_without_url_secrets(item, is_address) for item in value]
    if type(value) is dict:
        return {key: _without_url_secrets(item, is_address) for key, item in value.items()}
    return value
