"""Finds where a manifest names a tool, an argument or a value that the agent's tools lack."""

from collections.abc import Iterator, Sequence
from typing import Any

from kyvvu_core.analysis.tool_list import Shape
from kyvvu_core.expressions.language import Language
from kyvvu_core.expressions.source import Source
from kyvvu_core.loading.document import parse
from kyvvu_core.parsers.functions import Parsers
from kyvvu_core.policies.manifest import manifest_path, read_manifest
from kyvvu_core.rules.selectors import IsNamed
from kyvvu_core.vocabulary.validation import Place, Problem, did_you_mean
from kyvvu_core.vocabulary.values import JsonObject, Path, place_text

_OTHER_STEPS = dict.fromkeys(("user_input", "agent_response"), Shape([({}, {})]))
"""The steps that every integration names for itself."""
_TEXT = Shape([({"properties": {"text": {"type": "string"}}}, {})])
"""What messages and model calls have, which a policy with no `tool` also judges."""
_TOOL_KINDS = {"step.resource", "step.exec", "step.credential", "step.self", "step.unknown"}
_EXPRESSION_KEYS = ("when", "require", "each", "key", "value")


def tool_problems(manifests: Sequence[str], tools: dict[str, Shape]) -> list[str]:
    """Each with its file and line. The manifests must have loaded."""
    found = []
    for source in manifests:
        document = parse(read_manifest(source, manifest_path(source)).content, source)
        for place, text, within in _ManifestCheck(document.data, tools).problems():
            problem = Problem(place, f"{place_text(place)}: {text}", within)
            found.append(document.report(problem, "policies", "name"))
    return list(dict.fromkeys(found))


class _ManifestCheck:
    """Reads the manifest as it is written, which keeps the place of everything."""

    def __init__(self, manifest: JsonObject, tools: dict[str, Shape]) -> None:
        self._manifest, self._tools = manifest, tools
        self._defines = manifest.get("define") or {}
        self._constant = Language({}, (), Parsers()).constant

    def problems(self) -> Iterator[Problem]:
        for name in self._manifest.get("tools") or ():
            yield from self._name(name, ("tools", name))
        for name, entries in (self._manifest.get("remember") or {}).items():
            for place, entry in _each(entries, ("remember", name)):
                yield from self._entry(entry, place)
        for place, policy in _each(self._manifest["policies"], ("policies",)):
            if policy.get("enforcement_point") != "agent_registration":
                yield from self._entry(policy, place)

    def _entry(self, entry: JsonObject, place: Place) -> Iterator[Problem]:
        """A policy, or an entry of `remember`."""
        kinds = {kind for _, kind in _each(entry.get("kind"), ())}
        names = _each(entry.get("tool"), (*place, "tool"))
        is_of_tools = not kinds or not kinds.isdisjoint(_TOOL_KINDS)
        if is_of_tools or (names and "step.message" in kinds):
            for at, name in names:
                yield from self._name(name, at)
        if names:
            input = self._input_of([name for _, name in names])
        else:
            input = Shape.any_of([*self._tools.values(), _TEXT]) if is_of_tools else None
        seen: set[str] = set()
        for key in _EXPRESSION_KEYS:
            for at, text in _each(entry.get(key), (*place, key)):
                yield from self._expression(str(text), at, input, seen)
        yield from self._params(entry.get("params"), (*place, "params"), input)

    def _input_of(self, names: list[str]) -> Shape | None:
        selector = IsNamed(("step_name",), tuple(names))
        found = [
            each for name, each in (_OTHER_STEPS | self._tools).items() if selector.holds(name)
        ]
        return Shape.any_of(found) if found else None

    def _name(self, name: Any, place: Place, within: Any = None) -> Iterator[Problem]:
        if isinstance(name, str) and self._input_of([name]) is None:
            text = f"no tool is named {name!r}.{did_you_mean(name, self._tools)}"
            yield Problem(place, text, within)

    def _expression(
        self, text: str, place: Place, input: Shape | None, seen: set[str]
    ) -> Iterator[Problem]:
        """`seen` are the defines that were checked for this entry."""
        source = Source(text)
        compared = {each.use: each for each in source.comparisons()}
        for use in source.uses:
            (root, *keys), within = use.path, (text, source.tokens[use.first].start)
            _, operator, tokens = compared.get(use) or (use, "", [])
            constants = [self._constant(each.text) for each in tokens]
            if isinstance(self._defines.get(root), str) and root not in seen:
                seen.add(root)
                yield from self._expression(self._defines[root], ("define", root), input, seen)
            elif use.path == ("step", "name") and operator in ("==", "!=", "in"):
                for name in constants:
                    yield from self._name(name, place, within)
            elif root == "input":
                is_exact = operator in ("==", "!=", "in")
                for each in [[constant] for constant in constants] or [[]]:
                    if mistake := _mistake(input, tuple(keys), each, is_exact):
                        yield Problem(place, mistake, within)

    def _params(self, params: Any, place: Place, input: Shape | None) -> Iterator[Problem]:
        """Those of a rule, and of all the rules inside it."""
        if not isinstance(params, dict):
            return
        field, values = str(params.get("field")), params.get("values")
        if field.startswith("input."):
            plain = [each for _, each in _each(values, ()) if isinstance(each, (str, int, float))]
            if mistake := _mistake(input, tuple(field.split(".")[1:]), plain, is_exact=True):
                yield Problem((*place, "field"), mistake)
        for key in ("step_name", "untrusted", *(["values"] if field == "step_name" else [])):
            for at, name in _each(params.get(key), (*place, key)):
                yield from self._name(name, at)
        for key in ("sinks", "sources", "secrets"):
            for name in params[key] if isinstance(params.get(key), dict) else ():
                yield from self._name(name, (*place, key, name))
        for name, sink in params["sinks"].items() if isinstance(params.get("sinks"), dict) else ():
            yield from self._sink(name, sink or {}, (*place, "sinks", name))
        for key in ("condition", "conditions"):
            for at, child in _each(params.get(key), (*place, key)):
                if isinstance(child, dict):
                    yield from self._params(child.get("params"), (*at, "params"), input)

    def _sink(self, name: str, sink: JsonObject, place: Place) -> Iterator[Problem]:
        paths = [((*place, "args", path), path) for path in sink.get("args") or ()]
        for at, path in [*paths, *_each(sink.get("links_in"), (*place, "links_in"))]:
            keys = tuple(filter(None, path.split(".")))
            if mistake := _mistake(self._input_of([name]), keys):
                yield Problem(at, mistake)


def _each(value: Any, place: Place) -> list[tuple[Place, Any]]:
    """The items of a key that takes one value or a list, with their places."""
    if isinstance(value, list):
        return [((*place, index), item) for index, item in enumerate(value)]
    return [] if value is None else [(place, value)]


def _mistake(
    shape: Shape | None, keys: Path, compared: Sequence[Any] = (), is_exact: bool = False
) -> str | None:
    """Why the input cannot have this path, or there any of the values that it is compared with."""
    if shape is None:
        return None
    path = "input"
    for key in keys:
        if (inner := shape.at(key)) is None:
            hint = did_you_mean(key, shape.keys)
            return f"no tool that it is about has {path}.{key}.{hint}"
        shape, path = inner, f"{path}.{key}"
    if compared and not any(shape.may_be(each, is_exact) for each in compared):
        return f"{path} is {shape}, so it cannot be compared with {compared[0]!r}."
    return None
