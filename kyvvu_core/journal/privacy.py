"""What the journal leaves out unless `log_payloads` is `full`."""

from __future__ import annotations

import re
from typing import Any

from kyvvu_core.engine import Program
from kyvvu_core.rules.counts import WithinBudget, amount
from kyvvu_core.vocabulary.labels import is_label
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject, Path, lookup

# These hold arguments and error texts, whoever fills them.
_PAYLOAD_PROPERTIES = {
    ("properties", *path.split("."))
    for path in ("command", "error", "task.error", "message.recipient")
}
_PAYLOAD_KEYS = {path[-1] for path in _PAYLOAD_PROPERTIES}
_AFTER_SCHEME = re.compile(r"(?<=://)(?:[^\s/?#]*@)?(\S*)")
_WHOLE_URL = re.compile(r"((?:[a-zA-Z][a-zA-Z0-9+.:-]*:)?//)(?:[^/?#]*@)?(.*)", re.DOTALL)
_ORIGIN = re.compile(
    r"([a-zA-Z][a-zA-Z0-9+.-]{0,30}://|)(?:[^/?#]*@)?"
    r"((?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::[0-9]+)?)(?:\Z|[/?#](?![^@]*@))"
)


def is_private(step: Step, part: str) -> bool:
    """Whether the step keeps any of its `input`, or of its `output`, out of every log."""
    return any(path[0] == part for path in step.private)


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
    properties: JsonObject, step: Step, withheld: list[Path], program: object = None
) -> JsonObject:
    """A copy that may be stored. The paths that it lacks, or has in part, join `withheld`."""
    hidden = list(step.private)
    for path, value in step.copied.items() if step.copied else ():
        if not _may_keep_copied(path[-1], value) and not _is_summed(path, value, program):
            # The caller's own properties may have replaced it, or been merged into it.
            found = lookup(properties, path[1:])
            if found == value or type(found) is dict:
                hidden.append(path)
    return _without(properties, hidden, withheld, ("properties",))


def _may_keep_copied(key: str, value: Any) -> bool:
    if key == "host" and type(value) is str:
        # Only its origin will stay. With no scheme, that could be any token.
        return "://" in value or is_label(_origin(value))
    return is_label(value)


def _is_summed(path: Path, value: Any, program: object) -> bool:
    """A budget needs its amounts after a restart, however long they are."""
    if not isinstance(program, Program) or (type(value) is str and not value[:1].isdigit()):
        return False
    budgets = (atom for atom in program.atoms if type(atom) is WithinBudget)
    return amount(value) is not None and any(each.path == path[1:] for each in budgets)


def _without(
    values: JsonObject, hidden: list[Path], withheld: list[Path], place: Path
) -> JsonObject:
    kept = values.copy()
    for key, value in values.items():
        sort = type(value)
        if (key in _PAYLOAD_KEYS and (*place, key) in _PAYLOAD_PROPERTIES) or (
            hidden and (*place, key) in hidden
        ):
            del kept[key]
            withheld.append((*place, key))
        elif sort is dict:
            kept[key] = _without(value, hidden, withheld, (*place, key))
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
    """The scheme, host and port. A path can be a secret too, as a webhook's is."""
    found = _ORIGIN.match(address)
    return found[1] + found[2] if found else ""


def _host_and_path(rest: str) -> str:
    # With another `@` it cannot be told where the password ends.
    return "" if "@" in rest else re.split("[?#]", rest, maxsplit=1)[0]
