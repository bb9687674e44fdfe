"""What the journal leaves out unless `log_payloads` is `full`."""

from __future__ import annotations

import re
from typing import Any

from kyvvu_core.vocabulary.values import JsonObject, Path

# The properties that Kyvvu itself fills from prompts, arguments and error texts.
_PAYLOAD_PROPERTIES = {
    ("properties", *path.split("."))
    for path in ("command", "error", "task.error", "message.recipient", "crewai.task_description")
}
_PAYLOAD_KEYS = {path[-1] for path in _PAYLOAD_PROPERTIES}
_AFTER_SCHEME = re.compile(r"(?<=://)(?:[^\s/?#]*@)?(\S*)")
_WHOLE_URL = re.compile(r"((?:[a-zA-Z][a-zA-Z0-9+.:-]*:)?//)(?:[^/?#]*@)?(.*)", re.DOTALL)
_ORIGIN = re.compile(
    r"([a-zA-Z][a-zA-Z0-9+.-]{0,30}://|)(?:[^/?#]*@)?"
    r"((?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::[0-9]+)?)(?:\Z|[/?#](?![^@]*@))"
)
_OUTCOME_DETAILS = ("execution_time_seconds", "error_type")


def kept_output(kind: str, output: JsonObject, whole: bool) -> tuple[JsonObject, list[Path]]:
    """What may be stored, and the paths that it lacks.

    Short of the whole, that is the status, a gate's decision and the timing. A null says that the
    key was absent.
    """
    if whole:
        return output, []
    kept = {}
    for key in ("status", "decision") if kind == "step.gate" else ("status",):
        if _is_label(value := output.get(key)):
            kept[key] = value
    for key in _OUTCOME_DETAILS:
        if key in output and _is_label(output[key]):
            kept[key] = output[key]
    return kept, [("output",)]


def _is_label(value: Any) -> bool:
    if type(value) is str:
        return value == "success" or (len(value) <= 40 and value.isidentifier())
    return type(value) not in (dict, list)


def without_payloads(
    properties: JsonObject, withheld: list[Path], place: Path = ("properties",)
) -> JsonObject:
    """A copy that may be stored. The paths that it lacks, or has in part, join `withheld`."""
    kept = properties.copy()
    if "agent_role_template" in kept and kept.pop("agent_role", None):
        withheld.append((*place, "agent_role"))  # It was filled in from a crew's inputs.
        properties = kept.copy()
    for key, value in properties.items():
        sort = type(value)
        if key in _PAYLOAD_KEYS and (*place, key) in _PAYLOAD_PROPERTIES:
            del kept[key]
            withheld.append((*place, key))
        elif sort is dict:
            kept[key] = without_payloads(value, withheld, (*place, key))
        elif sort is list or (sort is str and (key == "host" or "//" in value)):
            kept[key] = _without_url_secrets(value, key == "host")
            if kept[key] != value:
                withheld.append((*place, key))
    return kept


def _without_url_secrets(value: Any, is_address: bool) -> Any:
    if type(value) is str:
        if is_address:
            return _origin(value)
        if url := _WHOLE_URL.match(value):
            return url[1] + _host_and_path(url[2])
        return _AFTER_SCHEME.sub(lambda found: _host_and_path(found[1]), value)
    if type(value) is list:
        return [_without_url_secrets(item, is_address) for item in value]
    if type(value) is dict:
        return {key: _without_url_secrets(item, is_address) for key, item in value.items()}
    return value


def _origin(address: str) -> str:
    """The scheme, host and port. Templates fill an address from an argument, and a path can be
    a secret too, as a webhook's is."""
    found = _ORIGIN.match(address)
    return found[1] + found[2] if found else ""


def _host_and_path(rest: str) -> str:
    # With another `@` it cannot be told where the password ends.
    return "" if "@" in rest else re.split("[?#]", rest, maxsplit=1)[0]
