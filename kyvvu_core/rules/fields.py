"""Rules on one field of the step, or of the agent record."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

from pydantic import AfterValidator

from kyvvu_core.rules.base import Compared, FieldName, JsonValue, Rule, field_path
from kyvvu_core.rules.conditions import BatchedTest, Condition, ValueTest
from kyvvu_core.rules.patterns import checked_pattern, ignoring_last_newlines, pattern_search
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import nested_values

_LONGEST_QUOTED = 120
"""A longer list or pattern is left out of an explanation."""
_NEVER_ARGUMENTS = (
    *("kind", "verb", "step_name"),
    *("properties.data.classification", "properties.target.trust"),
    "properties.target.resource_type",
)


class FieldRule(Rule):
    at_registration = True
    field: FieldName

    def compared(self, step: Step) -> Compared:
        return Compared(self.field, step.value(field_path(self.field)))


@dataclass(frozen=True)
class NotEmpty(ValueTest):
    def holds(self, value: Any) -> bool:
        if isinstance(value, str):
            return bool(value) and not value.isspace()
        return value not in (None, [], {})


class FieldNotEmpty(FieldRule):
    """Passes unless `field` is null, `[]`, `{}` or only white space. `0` and `false` pass."""

    rule_type = "field_not_empty"

    def passes(self) -> Condition:
        return NotEmpty(field_path(self.field))

    def explain(self) -> str:
        return f"{self.field} is not empty"


@dataclass(frozen=True)
class InList(ValueTest):
    values: tuple[Any, ...]
    knows_polarity = True

    def holds(self, value: Any) -> bool:
        if self.negated or isinstance(value, str):
            return value in self.values
        is_bool = isinstance(value, bool)
        return any(item == value and isinstance(item, bool) == is_bool for item in self.values)


class FieldInList(FieldRule):
    """Passes if the whole value of `field` equals one of `values`.

    In an allow list `true` is not `1`. Under a `not`, where the list denies, it is.
    """

    rule_type = "field_in_list"
    values: list[JsonValue]

    def passes(self) -> Condition:
        return InList(field_path(self.field), tuple(self.values))

    def explain(self) -> str:
        listed = " or ".join(map(repr, self.values[:_LONGEST_QUOTED]))
        return f"{self.field} is {listed}" if 0 < len(listed) <= _LONGEST_QUOTED else self._unquoted

    def explain_denial(self) -> str:
        return self.explain() if self.field in _NEVER_ARGUMENTS else self._unquoted

    @property
    def _unquoted(self) -> str:
        return f"{self.field} is one of the listed values"


def _texts_inside(value: Any) -> Iterator[str]:
    for item in nested_values(value):
        if isinstance(item, str):
            yield item
        elif isinstance(item, list) and len(item) != 1 and all(isinstance(i, str) for i in item):
            yield " ".join(item)


@dataclass(frozen=True)
class Matches(BatchedTest):
    pattern: str
    knows_polarity = True

    @cached_property
    def regex(self) -> str:
        """What is searched for. A shell ignores a last newline, so it must not beat a denial."""
        return ignoring_last_newlines(self.pattern) if self.negated else self.pattern

    @cached_property
    def key(self) -> str:
        return repr(replace(self, pattern=self.regex))

    @classmethod
    def together(cls, tests: Sequence[tuple[Matches, int]]) -> Callable[[Any], int]:
        search = pattern_search(tuple(test.regex for test, _ in tests))
        bits = [bit for _, bit in tests]
        denying = sum(bit for test, bit in tests if test.negated)

        def answer(value: Any) -> int:
            found = 0
            for index in search("" if value is None else str(value)):
                found |= bits[index]
            if denying and isinstance(value, (list, dict)):
                for text in _texts_inside(value):
                    for index in search(text):
                        found |= bits[index] & denying
            return found

        return answer


class FieldMatchesRegex(FieldRule):
    r"""Passes if the RE2 `pattern` is found anywhere in the text of `field`.

    Null is the empty text, and any other value is Python's `str()` of it. Under a `not`, a list or
    object also matches if any string inside it does, or the items of an all-string list joined by
    spaces: `["rm", "-rf"]` is `rm -rf`. There `$` also matches before any `\n` and `\r` that end
    the text. Elsewhere it matches only at the very end, as `\z` always does.

    | Unlike in Python's `re` | Write |
    |---|---|
    | `.` matches a newline | `[^\n]` for one line |
    | `\d`, `\w`, `\s`, `\b` are ASCII; `\s` lacks `\v` | `\p{Nd}`, `[\pL\pN_]`, `[\s\v\pZ]` |
    | `(?i)` acts from where it stands, and `i` does not match Turkish `\x{130}` | `(?i)` first |
    | `\Z`, `\u00e9` and `{,3}` are refused | `\z`, `\x{e9}`, `{0,3}` |
    | `\b` beside a letter outside ASCII is refused | `\PL`, `^` or `$` |
    | lookaround, backreferences, `(?x)` and counts over 1,000 are refused | several rules |
    """

    rule_type = "field_matches_regex"
    pattern: Annotated[str, AfterValidator(checked_pattern)]

    def passes(self) -> Condition:
        return Matches(field_path(self.field), self.pattern)

    def explain(self) -> str:
        is_short = len(self.pattern) <= _LONGEST_QUOTED
        return f"{self.field} matches the pattern" + f" `{self.pattern}`" * is_short

    def explain_denial(self) -> str:
        return (
            self.explain()
            if self.field in _NEVER_ARGUMENTS
            else f"{self.field} matches the pattern"
        )
