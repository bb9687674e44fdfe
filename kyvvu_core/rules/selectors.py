"""A policy's `tool`, `kind` and `verb`: which steps it is about."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Annotated, Any
from unicodedata import normalize

from pydantic import BeforeValidator, Field, field_validator, model_validator

from kyvvu_core.rules.base import Kind, VerbName
from kyvvu_core.rules.conditions import AllOf, Condition, ValueTest
from kyvvu_core.rules.matching import OneOf, kind_in
from kyvvu_core.vocabulary.behavior import TASK_BOUNDARY_KINDS, VERBS_BY_KIND, ActionKind
from kyvvu_core.vocabulary.validation import StrictModel

one_or_more = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
NotEmpty = Field(min_length=1)
_SEPARATORS = re.compile(r"(?:[^\w*]|_)+")
_NEW_WORD = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_ACTIONS = [kind.value for kind in ActionKind if kind not in TASK_BOUNDARY_KINDS]


@lru_cache(maxsize=1024)
def folded_names(name: str) -> frozenset[str]:
    """A tool's name in lower case with `_` for any separator, as frameworks respell it.

    Some split `sendEmail` into words and some do not, so it has two forms.
    """
    name = normalize("NFKC", name)  # As Python reads a function's name, accents and all.
    spellings = (name, _NEW_WORD.sub("_", name))
    return frozenset(_SEPARATORS.sub("_", each).strip("_").casefold() or each for each in spellings)


@dataclass(frozen=True)
class IsNamed(ValueTest):
    tools: tuple[str, ...]

    @cached_property
    def patterns(self) -> frozenset[str]:
        return frozenset(pattern for tool in self.tools for pattern in folded_names(tool))

    def holds(self, value: Any) -> bool:
        names = folded_names(value) if isinstance(value, str) else frozenset()
        wild = (pattern for pattern in self.patterns if "*" in pattern)
        return bool(names & self.patterns) or any(fnmatchcase(n, p) for p in wild for n in names)


class Selectors(StrictModel):
    """All that are given must match. With none, every step but the boundaries does."""

    tool: Annotated[list[Annotated[str, NotEmpty]], NotEmpty, one_or_more] | None = None
    kind: Annotated[list[Kind], NotEmpty, one_or_more] | None = None
    verb: Annotated[list[VerbName], NotEmpty, one_or_more] | None = None

    @field_validator("tool")
    @classmethod
    def _one_name_each(cls, tools: list[str] | None) -> list[str] | None:
        for tool in tools or ():
            if "," in tool:
                raise ValueError(f"tool {tool!r} would be one name. Write a list: [{tool}]")
        return tools

    @model_validator(mode="after")
    def _verb_can_match(self) -> Selectors:
        verbs = {verb for kind in self.kind or () for verb in VERBS_BY_KIND[kind]}
        if self.kind and self.verb and verbs.isdisjoint(self.verb):
            kinds, wanted = " or ".join(self.kind), " or ".join(self.verb)
            raise ValueError(f"verb {wanted} can never match: {kinds} does not take it")
        return self

    @property
    def has_selectors(self) -> bool:
        return bool(self.tool or self.kind or self.verb)

    def selected(self) -> Condition:
        parts = [kind_in(self.kind or _ACTIONS)]
        if self.verb:
            parts.append(OneOf(("verb",), tuple(sorted(set(self.verb)))))
        if self.tool:
            parts.append(IsNamed(("step_name",), tuple(sorted(set(self.tool)))))
        return AllOf(tuple(parts))
