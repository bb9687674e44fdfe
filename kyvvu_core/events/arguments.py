"""A tool's arguments as the tool will get them: converted by its schema, and with its defaults."""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, reduce
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from kyvvu_core.vocabulary.values import JsonObject

_SCALARS = frozenset((str, int, float, bool, type(None)))
_JSON_TYPES = {"integer": int, "number": float, "boolean": bool}
_adapter = cache(TypeAdapter)


def parsed_arguments(text: str) -> JsonObject:
    """What is no JSON object is kept as `input`, since a tool may still act on it."""
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError):
        value = text
    return value if isinstance(value, dict) else {"input": value}


def converted_arguments(
    arguments: Mapping[str, Any], schema: Any, injected: Mapping[str, Any] | None = None
) -> JsonObject:
    """`schema` is a pydantic model, a JSON Schema or the function. What does not fit it stays.

    `injected` are arguments that the framework adds: the model needs them, and policies do not.
    """
    try:
        if isinstance(schema, type):
            return _validated(arguments, schema, injected or {})
        if isinstance(schema, Mapping):
            typed: JsonObject = _typed(dict(arguments), schema, schema)
            return typed
        return {**arguments, **missing_defaults(schema, arguments)}
    except Exception:
        # The tool is about to refuse the same input, with its own error.
        return dict(arguments)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """From Python 3.14 an annotation may name what is not defined yet, or only for a checker."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def missing_defaults(function: Callable[..., Any], arguments: Mapping[str, Any]) -> JsonObject:
    """The defaults that `function` would take for the arguments that are not given."""
    try:
        parameters = signature_of(function).parameters.values()
    except ValueError:  # A built-in may have no signature.
        return {}
    named = (each for each in parameters if each.kind is not each.POSITIONAL_ONLY)
    left_out = (each for each in named if each.name not in arguments)
    return {each.name: each.default for each in left_out if each.default is not each.empty}


def _validated(given: Mapping[str, Any], model: Any, injected: Mapping[str, Any]) -> JsonObject:
    values, unread = {**injected, **given}, {}
    for name, value in given.items():
        if type(value) not in _SCALARS:
            streams: list[Any] = []
            values[name] = _disposable(value, streams)
            if streams:
                unread[name] = value
    parsed = model.model_validate(values) if hasattr(model, "model_validate") else model(**values)
    valid = {**vars(parsed), **(getattr(parsed, "__pydantic_extra__", None) or {}), **unread}
    for name in injected:
        valid.pop(name, None)
    return valid


def _disposable(value: Any, streams: list[Any], parents: tuple[int, ...] = ()) -> Any:
    """A copy that a validator may change. What can be read only once is left for the tool."""
    if id(value) in parents:
        return value
    inside = (*parents, id(value))
    if type(value) is dict:
        return {key: _disposable(item, streams, inside) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_disposable(item, streams, inside) for item in value)
    if isinstance(value, Iterable) and not isinstance(value, (Collection, BaseModel)):
        streams.append(value)
        return iter(())
    return value


def _typed(value: Any, schema: Any, root: Any) -> Any:
    """A tool with a JSON Schema passes its input on, to a server that reads it by that schema."""
    choices = schema_choices(schema, root)
    if isinstance(value, dict):
        known: JsonObject = next(
            (each["properties"] for each in choices if "properties" in each), {}
        )
        described = {name: each for name, each in known.items() if isinstance(each, Mapping)}
        defaults = {name: each["default"] for name, each in described.items() if "default" in each}
        return defaults | {key: _typed(item, known.get(key), root) for key, item in value.items()}
    if isinstance(value, list):
        items = next((each["items"] for each in choices if "items" in each), None)
        return [_typed(item, items, root) for item in value]
    types = [each.get("type") for each in choices]
    types = [name for each in types for name in (each if isinstance(each, list) else [each])]
    if isinstance(value, str) and "string" not in types:
        for sort in (sort for name, sort in _JSON_TYPES.items() if name in types):
            with suppress(ValidationError):
                return _adapter(sort).validate_python(value)
    return value


def schema_choices(schema: Any, root: Any) -> list[Mapping[str, Any]]:
    """The schema and those that it refers to, or offers a choice of."""
    if not isinstance(schema, Mapping):
        return []
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
    if schema.get("$ref", "").startswith("#"):
        inner.append(reduce(lambda at, key: at.get(key, {}), schema["$ref"].split("/")[1:], root))
    return [schema, *(choice for each in inner for choice in schema_choices(each, root))]
