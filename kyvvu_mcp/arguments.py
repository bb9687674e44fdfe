"""A tool's arguments in the one form that both the policies and the server get."""

import json
from contextlib import suppress
from typing import Any

import jsonschema_rs

from kyvvu_core import converted_arguments
from kyvvu_mcp.protocol import Json

_MAY_ALLOW_MORE = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


class InputSchema:
    def __init__(self, schema: Json) -> None:
        self._schema, self._named = schema, schema.get("properties") or {}
        self._names_all = self._named and _MAY_ALLOW_MORE.isdisjoint(schema)
        # Offline, so that a `$ref` cannot make us fetch a URL or read a file.
        self._validator = jsonschema_rs.validator_for(schema, validate_formats=False, offline=True)

    def read(self, given: Json) -> tuple[Json, Json]:
        """The arguments to send, and the same with defaults. A misfit is a `ValueError`."""
        known = {key: given[key] for key in given if key in self._named or not self._names_all}
        # Python servers read JSON text as the list or object in it, wherever that would fit.
        for arguments in ({key: self._unquoted(key, known[key]) for key in known}, known):
            complete = converted_arguments(arguments, self._schema)
            sent = _without_defaults(complete, arguments)
            json.dumps(sent, allow_nan=False)  # No comparison is true of NaN, so it is refused.
            if self._validator.is_valid(sent):
                return sent, complete
        misfit = next(self._validator.iter_errors(sent))
        # The reason goes on record, so it quotes the schema and never the value.
        raise ValueError(f"they do not fit its schema at {'.'.join(map(str, misfit.schema_path))}")

    def _unquoted(self, key: str, value: Any) -> Any:
        schema = self._named.get(key)
        if isinstance(value, str) and isinstance(schema, dict) and schema.get("type") != "string":
            with suppress(ValueError, RecursionError):
                if isinstance(inner := json.loads(value), list | dict | None):
                    return inner
        return value


def _without_defaults(complete: Any, given: Any) -> Any:
    """Many a default, such as null for a text, does not fit its own schema."""
    if isinstance(given, dict):
        return {key: _without_defaults(complete[key], item) for key, item in given.items()}
    return list(map(_without_defaults, complete, given)) if isinstance(given, list) else complete
