"""A tool call as the tool will get it, and what the tool says about itself."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.pydantic import get_fields
from pydantic import BaseModel, TypeAdapter, ValidationError

from kyvvu_core import DeclaredStep, Kyvvu, Tool
from kyvvu_langchain.frames import ToolCaller

_JSON_TYPES: dict[str, TypeAdapter[Any]] = {
    "integer": TypeAdapter(int),
    "number": TypeAdapter(float),
    "boolean": TypeAdapter(bool),
}
_SCALARS = frozenset((str, int, float, bool, type(None)))
_BARE = [{"type": name} for name in ("str", "int", "float", "bool")]
_HARMLESS = {"title", "extra_fields_behavior"}
_CLASSIFICATIONS_REMEMBERED = 1024
_classifications: dict[str, tuple[Any, Tool]] = {}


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
    own = tool.__dict__
    function = (is_async and own.get("coroutine")) or own.get("func")
    if function:
        return DeclaredStep.of(function, kyvvu)
    overridden = is_async and type(tool)._arun is not BaseTool._arun
    return DeclaredStep.of(tool._arun if overridden else tool._run, kyvvu)


def arguments(caller: ToolCaller) -> dict[str, Any]:
    """Converted and completed by the tool's schema. What does not fit it stays as it was given."""
    tool, whole, given = caller.tool, caller.tool_input, caller.given or {}
    schema = tool.args_schema if tool else None
    if isinstance(schema, dict):
        typed: dict[str, Any] = _typed(given, schema)
        return typed
    if tool is None or schema is None:
        return given
    try:
        shape = _shapes.get(schema) or _shapes.setdefault(schema, _Shape(tool, schema))
        if isinstance(whole, str):
            given = whole = {shape.names[0]: whole}
        if given and shape.takes_as_is(given):
            return shape.defaults | given
        return shape.validated(schema, given, whole, caller.id)
    except Exception:
        # The tool is about to refuse the same input, with its own error.
        return given


class _Shape:
    def __init__(self, tool: BaseTool, schema: Any) -> None:
        shown: Any = tool.tool_call_schema
        # LangChain also leaves out some fields that have an alias, though the caller gives them.
        self.injected = {
            name
            for name, field in get_fields(schema).items()
            if name not in get_fields(shown) and not getattr(field, "validation_alias", None)
        }
        """The arguments that the framework fills in, and the model never sees."""
        self.names = [name for name in get_fields(schema) if name not in self.injected]
        self.plain_types: dict[str, type] = {}
        self.defaults: dict[str, Any] = {}
        if _only_checks_types(schema):
            for name in self.names:
                field = schema.model_fields[name]
                self.plain_types[name] = field.annotation
                if not field.is_required():
                    self.defaults[name] = field.default

    def takes_as_is(self, given: dict[str, Any]) -> bool:
        """Whether validating would only add the defaults, as it does for most calls."""
        types = self.plain_types
        for name, value in given.items():  # noqa: SIM110 (a generator costs more)
            if type(value) is not types.get(name):
                return False
        return True

    def validated(
        self, schema: Any, given: dict[str, Any], whole: Any, call_id: str | None
    ) -> dict[str, Any]:
        values = dict.fromkeys(self.injected, call_id) | whole
        unread = {}
        for name, value in given.items():
            if type(value) not in _SCALARS:
                streams: list[Any] = []
                values[name] = _disposable(value, streams)
                if streams:
                    unread[name] = value
        parsed = schema(**values)
        valid = {**vars(parsed), **(getattr(parsed, "__pydantic_extra__", None) or {}), **unread}
        for name in self.injected:
            del valid[name]
        return valid


_shapes: WeakKeyDictionary[Any, _Shape] = WeakKeyDictionary()


def _only_checks_types(schema: Any) -> bool:
    """Whether its fields are bare scalars, with no validator, alias or setting to change one."""
    model = getattr(schema, "__pydantic_core_schema__", {})
    if model.get("type") != "model" or model["schema"]["type"] != "model-fields":
        return False
    if model.get("custom_init") or model.get("post_init") or model["config"].keys() - _HARMLESS:
        return False
    for field in model["schema"]["fields"].values():
        value = field["schema"]
        if value.keys() == {"type", "schema", "default"} and type(value["default"]) in _SCALARS:
            value = value["schema"]
        if "validation_alias" in field or value not in _BARE:
            return False
    return True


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


def outcome(caller: ToolCaller, output: Any) -> tuple[Any, bool]:
    """The tool's own return value, not the message that wraps it, and whether it failed."""
    if type(output) in _SCALARS or not isinstance(output, ToolMessage):
        return output, False
    result = caller.tool_result(output)
    return (output.content if result is output else result), output.status == "error"
