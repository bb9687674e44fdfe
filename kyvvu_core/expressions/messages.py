"""CEL's errors in a policy author's words. Those of a running expression hold no value."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from kyvvu_core.vocabulary.validation import did_you_mean

_PLACED = re.compile(r"ERROR: <input>:(\d+):(\d+): (.*)")
_UNDECLARED = re.compile(r"undeclared reference to '(\w+)(?:\.(\w+))?")
_NOT_DECLARED_FOR = re.compile(r"found no matching overload for '(.+?)' applied to '\((.*)\)'")
_NOT_MADE_FOR = re.compile(r"No matching overloads found : ([^(]+)(?:\((.*)\))?")
_MISSING_KEY = re.compile(r'Key not found in map : "?(.*?)"?$', re.DOTALL)
_NUMBERS = {"double", "int", "int64", "uint", "uint64"}
_TYPE_NAMES = {
    "string": "text",
    "double": "a number",
    "int64": "a whole number",
    "bool": "a boolean",
}
_TYPE_NAMES |= {"null_type": "null", "list": "a list", "map": "a map", "int": "a whole number"}
_COMPARISONS = ("_<_", "_<=_", "_>_", "_>=_", "_==_", "_!=_")
_OPERATORS = {"@in": "in", "<iter_range>": "a loop", "<ternary_condition>": "a condition"}
# By how CEL's own text begins.
_CAUSES = {
    "String to Duration": 'a duration is written in h, m, s or ms, as in "720h"',
    "String to Timestamp": 'a timestamp is written in full, as in "2030-01-31T09:00:00Z"',
    "Invalid timezone": "there is no such time zone",
    "Type conversion error": "a value cannot be converted to that type",
    "Index error": "a list has no item at that index",
    "math.@": "math.greatest and math.least take only numbers, and at least one",
    "sort": "only items of one type that has an order can be sorted",
    "optional.none()": "value() was asked of an optional that has none",
    "<string>.": "a position is outside the text",
}
_FUNCTIONS = (
    "has size all exists exists_one map filter contains startsWith endsWith matches lowerAscii "
    "upperAscii trim split join replace substring indexOf distinct flatten slice sort sortBy "
    "orValue hasValue double int string bool timestamp duration type getHours getDayOfWeek"
).split()


class Mistake(NamedTuple):
    """What is wrong with an expression."""

    text: str
    at: int = 0
    """Where it is in the expression's text."""


def compile_mistakes(code: str, error: str, known: Collection[str]) -> list[Mistake]:
    """None at all if the checker objects only to comparing a double with an integer, which runs."""
    mistakes = []
    for line, column, text in _PLACED.findall(error) or [(1, 1, _first_words(error))]:
        above = code.split("\n")[: max(int(line) - 1, 0)]
        index = sum(len(each) + 1 for each in above) + max(int(column) - 1, 0)
        if unknown := _UNDECLARED.match(text):
            index = max(code.rfind(unknown[1], 0, index + len(unknown[1])), 0)
            hint = did_you_mean(unknown[1], {*known, *_FUNCTIONS} - {unknown[1]})
            text = f"unknown name {unknown[1]!r}.{hint}"
            if unknown[1] in known:
                text = f"{unknown[1]} is used wrongly: check its brackets, and what it takes."
        elif misused := _NOT_DECLARED_FOR.match(text):
            types = misused[2].split(", ")
            are_numbers = set(re.findall(r"\w+", misused[2])) - {"list"} <= _NUMBERS
            is_comparison = misused[1] in _COMPARISONS and set(types) <= _NUMBERS
            if is_comparison or (misused[1] == "@in" and are_numbers):
                continue
            text = _misuse(misused[1], types)
        elif "unterminated string" in text:
            text = "a quote is not closed. YAML ends a value at ' #', so quote one that holds it."
        mistakes.append(Mistake(text if text.endswith((".", "?")) else f"{text}.", index))
    return mistakes


def run_failure(error: str, written: Collection[str]) -> str:
    """`written` are the words of the expression itself, which are safe to repeat."""
    if missing := _MISSING_KEY.search(error):
        return f"there is no {missing[1]!r}" if missing[1] in written else "a key is missing"
    if misused := _NOT_MADE_FOR.search(error):
        return _misuse(misused[1], misused[2].split(", ") if misused[2] else [])
    if "SELECT to non-message" in error:
        return "it reads a field of null, or of something that has no fields"
    return _first_words(error)


def _misuse(function: str, types: list[str]) -> str:
    name = _OPERATORS.get(function, function.strip("_").replace("_", ""))
    given = " and ".join(_TYPE_NAMES.get(each, each) for each in types) or "a value of that type"
    is_mixed = len(types) == 2 and set(types) <= _NUMBERS
    hint = ". Numbers from data are doubles: write 2.0 for 2, or double(...)" if is_mixed else ""
    if name == "%":
        hint = ". It takes whole numbers, and numbers from data are doubles: write int(...) % 2"
    return f"{name if name[0].isalpha() else repr(name)} does not work on {given}{hint}"


def _first_words(error: str) -> str:
    """CEL puts any value after a colon, a quote or a sign."""
    text = re.sub(r"^(?:[A-Z_]+: )*", "", error)
    known = next((cause for start, cause in _CAUSES.items() if text.startswith(start)), None)
    return known or re.split(r"[^A-Za-z <>.,()-]", text)[0].strip() or "it could not be evaluated"
