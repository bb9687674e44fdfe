"""What the journal leaves out unless `log_payloads` is `full`."""

from __future__ import annotations

import re
from typing import Any

from kyvvu_core.vocabulary.labels import is_label
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject, Path

# These hold arguments and error texts, whoever fills them.
_PAYLOAD_PROPERTIES = {
    ("properties", *path.split("."))
    for path in ("command", "error", "task.error", "message.recipient")
}
_AFTER_SCHEME = re.compile(r"(?<=://)(?:[^\s/?#]*@)?(\S*)")
_WHOLE_URL = re.compile(r"((?:[a-zA-Z][a-zA-Z0-9+.:-]*:)?//)(?:[^/?#]*@)?(.*)", re.DOTALL)
_ORIGIN = re.compile(
    r"([a-zA-Z][a-zA-Z0-9+.-]{0,30}://|)(?:[^/?#]*@)?"
    r"((?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::[0-9]+)?)(?:\Z|[/?#](?![^@]*@))"
)


def stores_whole(step: Step, part: str, full: bool) -> bool:
    """Whether the step's `input` or `output` is stored."""
    return full and not any(path[0] == part for path in step.private)


def output_summary(kind: str, output: JsonObject) -> JsonObject:
    """The status, a gate's decision and the timing. A null says that the key was absent."""
    summary = {}
    for key in ("status", "decision") if kind == "step.gate" else ("status",):
        if _is_word_or_number(value := output.get(key)):
            summary[key] = value
    for key in ("execution_time_seconds", "error_type"):
        if key in output and _is_word_or_number(output[key]):
            summary[key] = output[key]
    return summary


def _is_word_or_number(value: Any) -> bool:
    if type(value) is str:
        return len(value) <= 40 and value.isidentifier()
    return type(value) not in (dict, list)


def without_payloads(
    properties: JsonObject, step: Step, withheld: list[Path], place: Path = ("properties",)
) -> JsonObject:
    """A copy that may be stored. The paths that it lacks, or has in part, join `withheld`."""
    kept, copied = {}, step.copied or {}
    for key, value in properties.items():
        path, sort = (*place, key), type(value)
        # The caller's own properties may have replaced a copied value, or been merged into it.
        is_copied = path in copied and (sort is dict or value == copied[path])
        if (
            path in _PAYLOAD_PROPERTIES
            or path in step.private
            or (is_copied and not _may_keep_copied(key, value))
        ):
            withheld.append(path)
        elif sort is dict:
            kept[key] = without_payloads(value, step, withheld, path)
        elif sort is list or (sort is str and (key == "host" or "//" in value)):
            kept[key] = _without_url_secrets(value, key == "host")
            if kept[key] != value:
                withheld.append(path)
        else:
            kept[key] = value
    return kept


def _may_keep_copied(key: str, value: Any) -> bool:
    if key == "host" and type(value) is str:
        # Only its origin will stay. With no scheme, that could be any token.
        return "://" in value or is_label(_origin(value))
    return is_label(value)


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
    """The scheme, host and port. A path can be a secret too, as a webhook's is."""
    found = _ORIGIN.match(address)
    return found[1] + found[2] if found else ""


def _host_and_path(rest: str) -> str:
    # With another `@` it cannot be told where the password ends.
    return "" if "@" in rest else re.split("[?#]", rest, maxsplit=1)[0]
