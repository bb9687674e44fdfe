"""A tool's arguments in the one form that both the policies and the server get."""

import json
import math
from contextlib import suppress
from typing import Any

import jsonschema_rs

from kyvvu_core import converted_arguments, schema_choices
from kyvvu_mcp.protocol import Json

_ABOUT_OTHER_KEYS = {
    "additionalProperties",
    "unevaluatedProperties",
    "patternProperties",
    "dependentSchemas",
    "dependencies",
    "if",
}


class InputSchema:
    def __init__(self, schema: Json) -> None:
        self._schema = schema
        # Offline, so that a `$ref` cannot make us fetch a URL or read a file.
        self._validator = jsonschema_rs.validator_for(schema, validate_formats=False, offline=True)

    def read(self, given: Json) -> tuple[Json, Json]:
        """The arguments to send, and the same with defaults. A misfit is a `ValueError`."""
        # Python servers read JSON text as the list or object in it, wherever that would fit.
        for reading in ({key: self._unquoted(key, given[key]) for key in given}, given):
            arguments = self._listed_only(reading, self._schema)
            complete = converted_arguments(arguments, self._schema)
            sent = _to_send(complete, arguments)
            if self._validator.is_valid(sent):
                return sent, complete
        misfit = next(self._validator.iter_errors(sent))
        # The reason goes on record, so it quotes the schema and never the value.
        if isinstance(misfit.kind, jsonschema_rs.ValidationErrorKind.Required):
            raise ValueError(f"{misfit.kind.property!r} is required")
        raise ValueError(f"they do not fit its schema at {'.'.join(map(str, misfit.schema_path))}")

    def _unquoted(self, key: str, value: Any) -> Any:
        schema = self._schema.get("properties", {}).get(key)
        if isinstance(value, str) and isinstance(schema, dict) and schema.get("type") != "string":
            with suppress(ValueError, RecursionError):
                if isinstance(inner := json.loads(value), list | dict | None):
                    return inner
        return value

    def _listed_only(self, value: Any, schema: Json) -> Any:
        """Without the keys that the schema does not list, at any depth. One server ignores such a
        key and another reads it as a listed one, so a policy could not tell what will happen."""
        if not isinstance(value, dict | list):
            return value
        choices = schema_choices(schema, self._schema)
        if isinstance(value, list):
            items = [each.get("items") for each in choices if "prefixItems" not in each]
            return [self._listed_only(item, {"anyOf": items}) for item in value]
        kept, listings = {}, [each.get("properties", {}) for each in choices]
        for key, item in value.items():
            named = [each[key] for each in listings if key in each]
            if named or _takes_unlisted(key, choices):
                inner = named or [each.get("additionalProperties") for each in choices]
                kept[key] = self._listed_only(item, {"anyOf": inner})
        return kept


def _takes_unlisted(key: str, choices: list[Any]) -> bool:
    """An object does if it lists no keys, or if it has a rule of its own for this one."""
    objects = [each for each in choices if each.get("type") == "object" or "properties" in each]
    if not objects or not all(each.get("properties") for each in objects):
        return True
    return any(key in each.get("required", ()) or _ABOUT_OTHER_KEYS & {*each} for each in choices)


def _to_send(complete: Any, given: Any) -> Any:
    """Without the defaults, since many do not fit their own schema, such as null for a text."""
    if isinstance(given, dict):
        return {key: _to_send(complete[key], item) for key, item in given.items()}
    if isinstance(given, list):
        return list(map(_to_send, complete, given))
    if isinstance(complete, float) and not math.isfinite(complete):
        raise ValueError("a number in them is not finite")  # No comparison is true of NaN.
    return complete
