"""`{{ path | filter }}` in a template, compiled once to a function of the context."""

from __future__ import annotations

import re
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import orjson

from kyvvu_core.events.built_in import installed_context_keys
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.step import Copied
from kyvvu_core.vocabulary.validation import Place, Problem, closest, did_you_mean
from kyvvu_core.vocabulary.values import JsonObject, Path, nested_values

Filler = Callable[[JsonObject, Copied], Any]
"""Gives a value for the context. It adds to `Copied` what it has taken from the call itself."""
OMITTED = object()

NAMING_KEYS = ("event", "kind", "verb", "name")
"""These say which call it is. Any other key of the context may hold its arguments."""
_CORE_KEYS = frozenset(
    "event kind verb name name_pattern kwargs args task task_id meta data input output "
    "model provider".split()
)
_PLACEHOLDER = re.compile(r"\{\{((?:[^'\"{}]|'[^']*'|\"[^\"]*\")*)\}\}")
_PATH = re.compile(r"[\w-]+(?:\.[\w-]+)*")
_DEFAULT = re.compile(r"default\(\s*(?:'([^']*)'|\"([^\"]*)\"|(-?[0-9.]+|true|false))\s*\)")


def misspelling(path: str, declared: Set[str]) -> str | None:
    """Callers may pass context keys of their own, so only near misses count as mistakes."""
    root = path.partition(".")[0]
    if root in _CORE_KEYS or root in declared:
        return None
    known = {*_CORE_KEYS, *declared, *installed_context_keys()}
    meant = {"step_type": "kind", "step_name": "name"}.get(root) or closest(root, known, 0.75)
    if meant and root not in known:
        return f"{root!r} is not a context key. Did you mean {meant!r}?"
    return None


def has_placeholder(value: Any) -> bool:
    return isinstance(value, str) and "{{" in value


def paths_read(value: Any) -> set[str]:
    """Those of all the placeholders in `value`, less the `NAMING_KEYS`."""
    texts = filter(has_placeholder, nested_values(value))
    paths = (found.partition("|")[0] for text in texts for found in _PLACEHOLDER.findall(text))
    return {path.strip() for path in paths}.difference(NAMING_KEYS)


@dataclass
class Compiler:
    """Compiles the parts of one template, and collects their mistakes."""

    context_keys: Set[str]
    problems: list[Problem]

    def compile(self, value: Any, place: Place, path: Path | None) -> Filler:
        """`place` is where `value` is in the file, and `path` where it will be in the step.

        A list's items have no path. Each call of the result builds a fresh copy.
        """
        if isinstance(value, list):
            items = [self.compile(item, (*place, i), None) for i, item in enumerate(value)]
            return lambda *given: [got for fill in items if (got := fill(*given)) is not OMITTED]
        if isinstance(value, dict):
            return self._compile_object(value, place, path)
        if has_placeholder(value):
            try:
                return _compile_text(value, self.context_keys)
            except ValueError as error:
                self.problems.append(Problem(place, f"in {value!r}: {error}"))
        return lambda context, copied: value

    def _compile_object(self, value: JsonObject, place: Place, path: Path | None) -> Filler:
        varying = []
        for key, item in value.items():
            if has_placeholder(key):
                text = f"the key {key!r} cannot hold a placeholder."
                self.problems.append(Problem((*place, key), text))
            if isinstance(item, (dict, list)) or has_placeholder(item):
                inner = None if path is None else (*path, key)
                fill = self.compile(item, (*place, key), inner)
                is_copy = not isinstance(item, dict) and paths_read(item)
                varying.append((key, fill, inner if is_copy else None))

        def fill_object(context: JsonObject, copied: Copied) -> JsonObject:
            filled = value.copy()
            for key, fill, copied_to in varying:
                got = filled[key] = fill(context, copied)
                if got is OMITTED:
                    del filled[key]
                elif copied_to:
                    copied[copied_to] = got
            return filled

        return fill_object


def _compile_text(text: str, context_keys: Set[str]) -> Filler:
    pieces = _PLACEHOLDER.split(text)
    literals = pieces[::2]
    fillers = [_compile_placeholder(each, context_keys) for each in pieces[1::2]]
    if any("{{" in literal for literal in literals):
        raise ValueError("a placeholder is not closed.")
    if literals == ["", ""]:
        return fillers[0]

    def fill_text(context: JsonObject, copied: Copied) -> str:
        values = ("" if (got := fill(context, copied)) is OMITTED else str(got) for fill in fillers)
        return literals[0] + "".join(map(str.__add__, values, literals[1:]))

    return fill_text


def _compile_placeholder(expression: str, context_keys: Set[str]) -> Filler:
    name, bar, filter_text = (part.strip() for part in expression.partition("|"))
    if not _PATH.fullmatch(name):
        raise ValueError(f"{name!r} is not a dotted path.")
    if mistake := misspelling(name, context_keys):
        raise ValueError(mistake)
    fallback: Any = ""
    if default := _DEFAULT.fullmatch(filter_text):
        fallback = orjson.loads(default[3]) if default[3] else default[1] or default[2] or ""
    elif filter_text == "omit_empty":
        fallback = OMITTED
    elif bar:
        hint = did_you_mean(filter_text.partition("(")[0], ("default", "omit_empty"))
        raise ValueError(f"unknown filter {filter_text!r}. Use default('x') or omit_empty.{hint}")
    path = tuple(name.split("."))

    def fill(context: JsonObject, copied: Copied) -> Any:
        value: Any = context
        for key in path:
            if not isinstance(value, dict) or (value := value.get(key)) is None:
                return fallback
        if type(value) is not str or not value.isascii():
            value = captured(value)
        return OMITTED if fallback is OMITTED and value == "" else value

    return fill
