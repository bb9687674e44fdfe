"""A file of the tools' JSON Schemas: an MCP `tools/list` result, or an OpenAI list of tools."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from kyvvu_core.loading.document import Document, load
from kyvvu_core.rules.selectors import folded_names
from kyvvu_core.vocabulary.errors import LoadError
from kyvvu_core.vocabulary.validation import Place, Problem
from kyvvu_core.vocabulary.values import JsonObject, lookup

_SCHEMA_KEYS = ("inputSchema", "input_schema", "parameters")
_JSON_TYPES = {bool: {"boolean"}, str: {"string"}}
_NUMBER_TYPES = {"number", "integer"}


class Shape:
    """What a value may be: any one of some schemas. `root` is where a `$ref` leads from."""

    def __init__(self, schemas: Sequence[tuple[Any, JsonObject]]) -> None:
        self._ways = [way for schema, root in schemas for way in _ways(schema, root, set())]

    @classmethod
    def any_of(cls, shapes: Sequence[Shape]) -> Shape:
        return cls([way for shape in shapes for way in shape._ways])

    @property
    def keys(self) -> list[str]:
        return [key for schema, _ in self._objects() for key in _properties(schema)]

    def at(self, key: str) -> Shape | None:
        """None if no such value has this key."""
        found = []
        for schema, root in self._objects():
            others = schema.get("additionalProperties", "properties" not in schema)
            if key in _properties(schema):
                found.append((schema["properties"][key], root))
            elif others is not False or schema.get("patternProperties"):
                found.append(({} if schema.get("patternProperties") else others, root))
        return Shape(found) if found else None

    def may_be(self, value: Any, is_exact: bool) -> bool:
        """Whether it may have the type of `value`, or with `is_exact`, be that very value."""
        wanted = _JSON_TYPES.get(type(value), _NUMBER_TYPES)
        return any(
            (not (types := _types(schema)) or types & wanted)
            and (not is_exact or value in (_listed(schema) or [value]))
            for schema, _ in self._ways
        )

    def __str__(self) -> str:
        told = (
            map(repr, _listed(each)) if _listed(each) else sorted(_types(each))
            for each, _ in self._ways
        )
        return " or ".join(dict.fromkeys(word for words in told for word in words))

    def _objects(self) -> Iterator[tuple[JsonObject, JsonObject]]:
        """A list stands for its items, as in a sink's path."""
        for schema, root in self._ways:
            items = _ways(schema.get("items"), root, set()) if "array" in _types(schema) else ()
            for each in (schema, *(item for item, _ in items)):
                if "object" in (_types(each) or {"object"}):
                    yield each, root


def _ways(schema: Any, root: JsonObject, seen: set[int]) -> Iterator[tuple[JsonObject, JsonObject]]:
    """The schema with its references and alternatives undone. What is not understood allows all."""
    if not isinstance(schema, dict):
        yield {}, root
    elif id(schema) not in seen:
        seen.add(id(schema))
        parts = [each for key in ("anyOf", "oneOf", "allOf") for each in _list(schema.get(key))]
        if isinstance(reference := schema.get("$ref"), str):
            start, *path = reference.split("/")
            parts.append(lookup(root, tuple(path)) if start == "#" else None)
        if not parts or "properties" in schema:
            yield schema, root
        for part in parts:
            yield from _ways(part, root, seen)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _properties(schema: JsonObject) -> JsonObject:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def _types(schema: JsonObject) -> set[str]:
    given = schema.get("type")
    return {each.lower() for each in _list(given) or [given] if isinstance(each, str)}


def _listed(schema: JsonObject) -> list[Any]:
    return [schema["const"]] if "const" in schema else _list(schema.get("enum"))


def load_tools(source: str) -> dict[str, Shape]:
    """The shape of each tool's arguments, by its name."""
    summary = f"Tool list is invalid and was not loaded: {source}"
    document = load(source, summary)
    tools: dict[str, Shape] = {}
    first_spelling: dict[str, str] = {}
    problems = []
    for place, entry in _entries(document):
        # Chat Completions has the tool under its type, and the Responses API has it at the top.
        tool = lookup(entry, (str(lookup(entry, ("type",))),)) or entry
        if not isinstance(name := lookup(tool, ("name",)), str):
            # A provider's own tool, such as `web_search`, has no name and is no step.
            if lookup(entry, ("type",)) in (None, "function", "custom"):
                problems.append(Problem(place, "a tool must be a mapping with a 'name'."))
            continue
        if alike := [first_spelling[each] for each in folded_names(name) if each in first_spelling]:
            text = f"the tools {alike[0]!r} and {name!r} are one name to a policy. Rename one."
            problems.append(Problem(place, text))
        first_spelling |= dict.fromkeys(folded_names(name), name)
        # A function with no schema takes no arguments. Of any other tool, they are not known.
        none: JsonObject = {"properties": {}} if entry.get("type") == "function" else {}
        schema = next((tool[key] for key in _SCHEMA_KEYS if tool.get(key) is not None), none)
        if not isinstance(schema, dict):
            problems.append(Problem(place, f"the schema of {name!r} must be a mapping."))
        tools[name] = Shape([(schema, schema)])
    if not tools and not problems:
        problems.append(Problem((), "it has no tools. Give a list, or a mapping with 'tools'."))
    if problems:
        raise LoadError(summary, list(map(document.report, problems)))
    return tools


def _entries(document: Document) -> list[tuple[Place, Any]]:
    for path in ((), ("tools",), ("result", "tools")):
        if isinstance(found := lookup(document.data, path), list):
            return [((*path, index), entry) for index, entry in enumerate(found)]
    return []
