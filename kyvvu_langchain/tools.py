"""A tool call as the tool will get it, and what the tool says about itself."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.pydantic import get_fields
from pydantic import BaseModel, TypeAdapter, ValidationError

from kyvvu_core import DeclaredStep, Kyvvu, Tool
from kyvvu_langchain.caller import Caller

_JSON_TYPES: dict[str, TypeAdapter[Any]] = {
    "integer": TypeAdapter(int),
    "number": TypeAdapter(float),
    "boolean": TypeAdapter(bool),
}
_CLASSIFICATIONS_REMEMBERED = 1024
_classifications: dict[str, tuple[Any, Tool]] = {}
_injected_names: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def classification(name: str, metadata: Mapping[str, Any] | None) -> Tool | None:
    """What `metadata={"kyvvu": {"kind": ..., "verb": ..., "properties": ...}}` says."""
    written = metadata.get("kyvvu") if metadata else None
    if written is None:
        return None
    known = _classifications.get(name)
    if known is None or known[0] != written:
        if len(_classifications) >= _CLASSIFICATIONS_REMEMBERED:
            _classifications.clear()
        checked = Tool.checked(name, written)
        known = _classifications[name] = deepcopy(written), checked
    return known[1]


def declaration(tool: BaseTool, kyvvu: Kyvvu, is_async: bool) -> DeclaredStep | None:
    """What `@kv.step` says about the function that this call will run."""
    own = vars(tool)
    function = (own.get("coroutine") if is_async else None) or own.get("func")
    if function:
        return DeclaredStep.of(function, kyvvu)
    overridden = is_async and type(tool)._arun is not BaseTool._arun
    return DeclaredStep.of(tool._arun if overridden else tool._run, kyvvu)


def arguments(caller: Caller, given: dict[str, Any] | None, call_id: str | None) -> dict[str, Any]:
    """Converted and completed by the tool's schema. What does not fit it stays as it was given."""
    tool, whole = caller.tool, caller.tool_input
    schema = tool.args_schema if tool else None
    if isinstance(schema, dict):
        typed: dict[str, Any] = _typed(given or {}, schema)
        return typed
    if tool is None or schema is None:
        return given or {}
    try:
        names = _names(schema)
        if isinstance(whole, str):
            given = whole = {names[0]: whole}
        return _validated(tool, schema, given or {}, whole, call_id)
    except Exception:
        # The tool is about to refuse the same input, with its own error.
        return given or {}


@lru_cache(maxsize=1024)
def _names(schema: Any) -> list[str]:
    return list(get_fields(schema))


def _injected(tool: BaseTool, schema: Any) -> Collection[str]:
    """The arguments that the framework fills in, and the model never sees."""
    if schema not in _injected_names:
        shown: Any = tool.tool_call_schema
        _injected_names[schema] = set(_names(schema)).difference(get_fields(shown))
    return _injected_names[schema]


def _validated(
    tool: BaseTool, schema: Any, given: dict[str, Any], whole: Any, call_id: str | None
) -> dict[str, Any]:
    names, streams = _names(schema), []
    values = {**whole}
    for name, value in given.items():
        if type(value) not in (str, int, float, bool):
            found: list[Any] = []
            values[name] = _disposable(value, found)
            streams += [name] * bool(found)
    injected: Collection[str] = ()
    if not all(name in given for name in names):
        injected = _injected(tool, schema)
        values = {**dict.fromkeys(injected, call_id), **values}
    parsed = schema(**values)
    if not isinstance(parsed, BaseModel) or parsed.model_extra:
        names = [name for name, _ in parsed]
    valid = {name: getattr(parsed, name) for name in names if name not in injected}
    return valid | {name: given[name] for name in streams}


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


def _typed(value: Any, schema: Any) -> Any:
    """A tool with a JSON Schema passes its input on, to a server that reads it by that schema."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict):
        known = schema.get("properties") or {}
        return {key: _typed(item, known.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item, schema.get("items")) for item in value]
    kinds = [each.get("type") for each in schema.get("anyOf", [schema]) if isinstance(each, dict)]
    kinds = [kind for each in kinds for kind in (each if isinstance(each, list) else [each])]
    if isinstance(value, str) and "string" not in kinds:
        for adapter in (adapter for kind, adapter in _JSON_TYPES.items() if kind in kinds):
            with suppress(ValidationError):
                return adapter.validate_python(value)
    return value


def result(caller: Caller, output: Any) -> Any:
    """The tool's own return value, not the message that wraps it."""
    if isinstance(output, ToolMessage) and caller.tool:
        output = caller.tool_result(output)
    return output.content if isinstance(output, ToolMessage) else output
