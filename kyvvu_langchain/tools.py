"""A tool call: its arguments as the tool will get them, its function, and its result's value."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.pydantic import get_fields
from pydantic import BaseModel

from kyvvu_core import KyvvuValidationError, Tool, captured, converted_arguments, result_value
from kyvvu_langchain.frames import ToolCaller
from kyvvu_langchain.langgraph_api import Command

_injected_by_schema: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()


def classification(name: str, metadata: Mapping[str, Any] | None) -> Tool | None:
    """What `metadata={"kyvvu": {"kind": ..., "verb": ..., "properties": ...}}` says."""
    written = metadata.get("kyvvu") if metadata else None
    return None if written is None else Tool.checked(name, written)


def function(tool: BaseTool, is_async: bool) -> object:
    """The function that this call will run, which may be a `@kv.step`."""
    own = vars(tool)
    if wrapped := (is_async and own.get("coroutine")) or own.get("func"):
        return wrapped
    return tool._arun if is_async and type(tool)._arun is not BaseTool._arun else tool._run


def arguments(caller: ToolCaller) -> dict[str, Any]:
    tool, whole, given = caller.tool, caller.tool_input, caller.given or {}
    if tool is None or (schema := tool.args_schema) is None:
        return given
    if isinstance(schema, dict):
        return converted_arguments(given, schema)
    injected = dict.fromkeys(_injected_names(tool, schema), caller.id)
    if isinstance(whole, str):
        names = [name for name in get_fields(schema) if name not in injected]
        given = dict.fromkeys(names[:1], whole)
    elif isinstance(whole, dict) and len(whole) > len(given):
        injected |= {name: value for name, value in whole.items() if name not in given}
    return converted_arguments(given, schema, injected)


def _injected_names(tool: BaseTool, schema: Any) -> list[str]:
    """The arguments that the framework fills in, and the model never sees."""
    if (names := _injected_by_schema.get(schema)) is None:
        shown: Any = tool.tool_call_schema
        # LangChain also leaves out some fields that have an alias, though the caller gives them.
        names = _injected_by_schema[schema] = [
            name
            for name, field in get_fields(schema).items()
            if name not in get_fields(shown) and not getattr(field, "validation_alias", None)
        ]
    return names


def outcome(caller: ToolCaller, output: Any) -> tuple[Any, bool]:
    """The value that the tool returned, and whether it failed."""
    if type(output) is str and caller.tool and caller.tool.response_format == "content":
        return output, False
    has_failed = isinstance(output, ToolMessage) and output.status == "error"
    return unwrapped(*caller.returned(output)), has_failed


def unwrapped(result: Any, artifact: Any = None) -> Any:
    """What a tool returned, out of any message or `Command`, with the fields of its artifact."""
    if isinstance(result, ToolMessage):
        return unwrapped(result.content, result.artifact)
    if isinstance(result, Command):
        state = dict(result.update) if isinstance(result.update, Mapping) else {}
        messages = state.pop("messages", None)
        return unwrapped(messages, state) if messages else result
    if type(result) is list and result and isinstance(result[0], (ToolMessage, Command)):
        result = unwrapped(result[0]) if len(result) == 1 else [*map(unwrapped, result)]
    if not (artifact and isinstance(artifact, (Mapping, BaseModel))):
        return result
    fields = dict(artifact)
    if fields.get("structured_content") is not None and isinstance(result, list):
        return {**fields, "content": result}  # An MCP result, which the core unwraps.
    try:
        value = result_value(captured(result))
    except KyvvuValidationError:
        return result  # Past the limits, so all of it will be unknown.
    if isinstance(value, str):
        # As a text block, so that a field that the artifact lacks is unknown and not absent.
        return {"type": "text", **fields, "text": value}
    return {**fields, **(value if isinstance(value, dict) else {"content": value})}
