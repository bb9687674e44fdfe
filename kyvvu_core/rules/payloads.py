"""The values in a step's arguments and result, as `argument_provenance` reads them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import lookup, nested_values

UNKNOWN: Any = object()


def result_of(step: Step) -> Any:
    if not step.knows(("output", "result")):
        return UNKNOWN
    result = lookup(step.output, ("result",))
    if isinstance(result, str) and (text := result.lstrip("\ufeff \t\r\n")).startswith(("{", "[")):
        try:
            return json.loads(text, parse_int=str)
        except RecursionError:
            return UNKNOWN
        except ValueError:
            pass
    return result


def reach(root: Any, path: str) -> Iterator[tuple[Any, bool]]:
    """What a path leads to, through lists, and whether it got to its end there."""
    keys = [] if path == "." else path.split(".")
    pending, depths = [root], [0]
    while pending:
        value, depth = pending.pop(), depths.pop()
        while isinstance(value, dict) and depth < len(keys):
            value, depth = value.get(keys[depth]), depth + 1
        if isinstance(value, list):
            pending += reversed(value)
            depths += [depth] * len(value)
        elif value is not None and value != "":
            yield value, depth == len(keys)


def is_value(value: Any) -> bool:
    return isinstance(value, (str, int, float)) and not isinstance(value, bool)


def texts_in(root: Any) -> Iterator[str]:
    """Every string, number and key, at any depth."""
    for value in nested_values(root):
        if isinstance(value, dict):
            yield from value
        elif is_value(value):
            yield str(value)
