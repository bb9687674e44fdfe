"""Classifying tools in one place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic import ValidationError, model_validator

from kyvvu_core.rules.base import Kind, VerbName
from kyvvu_core.vocabulary.behavior import (
    TASK_BOUNDARY_KINDS,
    VERBS_BY_KIND,
    Pair,
    checked_pair,
    declared_properties,
)
from kyvvu_core.vocabulary.capture import checked_json
from kyvvu_core.vocabulary.errors import KyvvuConfigError, KyvvuValidationError
from kyvvu_core.vocabulary.validation import StrictModel, problems
from kyvvu_core.vocabulary.values import JsonObject, deep_merge

UNCLASSIFIED: Pair = ("step.resource", "POST")


class Tool(StrictModel):
    """What a tool is. What is left out stays as the template or the decorator has it."""

    kind: Kind | None = None
    verb: VerbName | None = None
    properties: JsonObject = {}

    @model_validator(mode="after")
    def _is_a_step(self) -> Tool:
        if self.kind in TASK_BOUNDARY_KINDS:
            raise ValueError(f"a tool is a step, and {self.kind} is a boundary")
        checked_pair(*self.over(UNCLASSIFIED))
        declared_properties(self.properties)
        return self

    @classmethod
    def checked(cls, name: str, written: Any) -> Tool:
        try:
            plain = dict(written) if isinstance(written, Mapping) else written
            return cls.model_validate(checked_json(plain, f"tools[{name!r}]"))
        except KyvvuValidationError as error:
            raise KyvvuConfigError(str(error)) from None
        except ValidationError as error:
            found = " ".join(problem.text for problem in problems(error))
            raise KyvvuConfigError(f"tools[{name!r}]: {found}") from None

    def over(self, pair: Pair) -> Pair:
        kind = self.kind or pair[0]
        if self.verb or not VERBS_BY_KIND[kind]:
            return kind, self.verb
        return kind, pair[1] if pair[1] in VERBS_BY_KIND[kind] else "POST"


class Toolbox:
    """A client's tools under one runner's spelling of their names."""

    def __init__(
        self, tools: Mapping[str, Tool], read_only: Iterable[str], spell: Callable[[str], str]
    ) -> None:
        self.tools = {spell(name): tool for name, tool in tools.items()}
        self.read_only = {spell(name) for name in read_only}

    def pair(self, name: str, pair: Pair, own: Tool | None) -> Pair:
        for tool in (own, self.tools.get(name)):
            pair = tool.over(pair) if tool else pair
        return ("step.resource", "GET") if pair == UNCLASSIFIED and name in self.read_only else pair

    def properties(self, name: str, properties: JsonObject, own: Tool | None) -> JsonObject:
        for tool in (own, self.tools.get(name)):
            properties = deep_merge(properties, tool.properties) if tool else properties
        return properties


def names(setting: str, value: Iterable[str] | None) -> list[str]:
    """A list of tool names. One string is refused, since it would be read as its letters."""
    if value is None:
        return []
    found = None if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if found is None or not all(isinstance(name, str) for name in found):
        raise KyvvuConfigError(f"{setting} must be a list of names; got {value!r}")
    return found
