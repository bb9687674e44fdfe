"""`{{ path | filter }}` in a template, compiled once to a function of the context."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import orjson

from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.validation import Place, Problem, closest, did_you_mean
from kyvvu_core.vocabulary.values import JsonObject, lookup

Filler = Callable[[JsonObject], Any]
OMITTED = object()

CONTEXT_KEYS = frozenset(
    "event kind verb name name_pattern kwargs args tool_args task task_id crewai_metadata "
    "metadata meta tags serialized data input inputs output outputs model provider".split()
)
_PLACEHOLDER = re.compile(r"\{\{((?:[^'\"{}]|'[^']*'|\"[^\"]*\")*)\}\}")
_PATH = re.compile(r"[\w-]+(?:\.[\w-]+)*")
_DEFAULT = re.compile(r"default\(\s*(?:'([^']*)'|\"([^\"]*)\"|(-?[0-9.]+|true|false))\s*\)")


def misspelling(path: str) -> str | None:
    """Callers may pass context keys of their own, so only near misses count as mistakes."""
    root = path.partition(".")[0]
    meant = {"step_type": "kind", "step_name": "name"}.get(root)
    if root not in CONTEXT_KEYS and (meant := meant or closest(root, CONTEXT_KEYS, 0.75)):
        return f"{root!r} is not a context key. Did you mean {meant!r}?"
    return None


def has_placeholder(value: Any) -> bool:
    return isinstance(value, str) and "{{" in value


def compile_value(value: Any, place: Place, problems: list[Problem]) -> Filler:
    """Each call of the result builds a fresh copy, so callers may change it."""
    if isinstance(value, list):
        items = [compile_value(item, (*place, i), problems) for i, item in enumerate(value)]
        return lambda context: [got for fill in items if (got := fill(context)) is not OMITTED]
    if isinstance(value, dict):
        return _compile_object(value, place, problems)
    if has_placeholder(value):
        try:
            return _compile_text(value)
        except ValueError as error:
            problems.append(Problem(place, f"in {value!r}: {error}"))
    return lambda context: value


def _compile_object(value: JsonObject, place: Place, problems: list[Problem]) -> Filler:
    for key in filter(has_placeholder, value):
        problems.append(Problem((*place, key), f"the key {key!r} cannot hold a placeholder."))
    varying = [
        (key, compile_value(item, (*place, key), problems))
        for key, item in value.items()
        if isinstance(item, (dict, list)) or has_placeholder(item)
    ]

    def fill_object(context: JsonObject) -> JsonObject:
        filled = value.copy()
        for key, fill in varying:
            if (got := fill(context)) is OMITTED:
                del filled[key]
            else:
                filled[key] = got
        return filled

    return fill_object


def _compile_text(text: str) -> Filler:
    pieces = _PLACEHOLDER.split(text)
    literals, fillers = pieces[::2], [_compile_placeholder(each) for each in pieces[1::2]]
    if any("{{" in literal for literal in literals):
        raise ValueError("a placeholder is not closed.")
    if literals == ["", ""]:
        return fillers[0]

    def fill_text(context: JsonObject) -> str:
        values = ("" if (got := fill(context)) is OMITTED else str(got) for fill in fillers)
        return literals[0] + "".join(map(str.__add__, values, literals[1:]))

    return fill_text


def _compile_placeholder(expression: str) -> Filler:
    name, bar, filter_text = (part.strip() for part in expression.partition("|"))
    if not _PATH.fullmatch(name):
        raise ValueError(f"{name!r} is not a dotted path.")
    if mistake := misspelling(name):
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

    def fill(context: JsonObject) -> Any:
        value = lookup(context, path)
        if value is None:
            return fallback
        if type(value) is not str or not value.isascii():
            value = captured(value)
        return OMITTED if fallback is OMITTED and value == "" else value

    return fill
