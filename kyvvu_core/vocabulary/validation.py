"""Strict models for what users write, and their errors in the user's words."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, GetPydanticSchema, ValidationError, model_validator

from kyvvu_core.vocabulary.errors import KyvvuValidationError
from kyvvu_core.vocabulary.values import place_text, shorten

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

Place = tuple[str | int, ...]

_EXPECTED = {
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "list_type": "a list",
    "string_type": "text",
    "int_type": "an integer",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
}


class Problem(NamedTuple):
    place: Place
    text: str
    within: tuple[str, int] | None = None
    """The text at that place, and the index in it where the problem is."""


class _UnknownKey(NamedTuple):
    """Stands in for an unknown key's value, to carry the known keys to the error."""

    known: list[str]


class StrictModel(BaseModel):
    """No unknown keys and no coercion. A null counts as left out."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _mark_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = cls.__pydantic_fields__
        return {
            key: value if key in known else _UnknownKey(list(known))
            for key, value in data.items()
            if value is not None or key not in known
        }


def either(expected: str) -> GetPydanticSchema:
    """Gives a union one error. Pydantic would give one for each member, under its inner name."""
    error = {"custom_error_type": "either", "custom_error_message": f"must be {expected}"}
    return GetPydanticSchema(lambda source, handler: {**handler(source), **error})


def closest(word: object, choices: Iterable[str], cutoff: float = 0.55) -> str | None:
    from difflib import get_close_matches

    by_case = {str(choice).lower(): str(choice) for choice in choices}
    matches = get_close_matches(str(word)[:100].lower(), by_case, 1, cutoff)
    return by_case[matches[0]] if matches else None


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    match = closest(word, choices)
    return f" Did you mean {match!r}?" if match else ""


def not_one_of(name: str, value: object, choices: Iterable[str]) -> str:
    valid = sorted(map(str, choices))
    return (
        f"invalid {name} {shorten(repr(value))}. Must be one of: {', '.join(valid)}."
        + did_you_mean(value, valid)
    )


def problems(error: ValidationError, under: Place = ()) -> list[Problem]:
    """Each of pydantic's findings as a sentence that names its place below `under`."""
    return [
        Problem((*under, *found["loc"]), _sentence(found))
        for found in error.errors(include_url=False)
    ]


def _sentence(found: ErrorDetails) -> str:
    place, kind, value = found["loc"], found["type"], found["input"]
    # Pydantic puts a bad key at `<the key>.[key]`, and our sentence quotes the key itself.
    name = place_text(place[:-2] if place[-1:] == ("[key]",) else place)
    inside = f" in {place_text(place[:-1])}" if len(place) > 1 else ""
    if kind == "missing":
        return f"missing required key {place[-1]!r}{inside}."
    if kind == "extra_forbidden":
        return f"unknown key {shorten(repr(place[-1]))}{inside}.{_hint(str(place[-1]), value)}"
    if kind == "literal_error":
        return not_one_of(name, value, re.findall(r"'(.*?)'", found["ctx"]["expected"]))
    if kind == "too_short" or kind == "string_too_short":
        return f"{name} must not be empty."
    if kind == "value_error":
        cause = str(found["ctx"]["error"])
        cause += "" if cause.endswith((".", "?")) else "."
        return cause if not name or name in cause else f"{name}: {cause}"
    should = found["msg"].replace("Input should", "must")
    expected = f"must be {_EXPECTED[kind]}" if kind in _EXPECTED else should
    return f"{name} {expected}; got {shorten(repr(value), 60)}.".lstrip()


def _hint(key: str, marker: _UnknownKey) -> str:
    if key == "scope" and "enforcement_point" in marker.known:
        return " It is now 'enforcement_point'."
    if "step_type" in key:
        return f" It is now {key.replace('step_type', 'kind')!r}."
    if key in ("action", "mode") and "severity" in marker.known:
        return " A policy blocks, unless it has 'then: warn' or a severity below critical."
    return did_you_mean(key, marker.known) or f" Known keys: {', '.join(marker.known)}."


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise KyvvuValidationError(not_one_of(name, value, choices))
