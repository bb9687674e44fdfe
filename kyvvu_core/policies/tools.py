"""What a tool is, and the tools that the manifests in force classify."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import ValidationError, model_validator

from kyvvu_core.rules.base import Kind, VerbName
from kyvvu_core.rules.selectors import IsNamed, folded_names
from kyvvu_core.vocabulary.behavior import (
    TASK_BOUNDARY_KINDS,
    VERBS_BY_KIND,
    Pair,
    checked_pair,
    declared_properties,
)
from kyvvu_core.vocabulary.capture import checked_json
from kyvvu_core.vocabulary.errors import KyvvuConfigError, KyvvuValidationError
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.validation import StrictModel, problems
from kyvvu_core.vocabulary.values import JsonObject, deep_merge

UNCLASSIFIED: Pair = ("step.resource", "POST")
_NO_TOOL_CALLS = frozenset({"step.model", "step.gate", "step.message", *TASK_BOUNDARY_KINDS})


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

    def under(self, other: Tool) -> Tool:
        """Both together. Where both say something, `other` wins."""
        pair = other if other.kind or other.verb else self
        properties = deep_merge(self.properties, other.properties)
        return Tool.model_construct(kind=pair.kind, verb=pair.verb, properties=properties)


class ManifestTools:
    """The `tools` of some manifests. Names are compared folded, as in a policy's `tool`."""

    def __init__(self) -> None:
        self.by_name: dict[str, Tool] = {}
        self.selected: set[str] = set()
        """What the `tool` of their policies and `remember` entries say."""
        self.held_back: list[str] = []
        """Those that only a manifest in shadow mode classifies, while other policies enforce."""

    def add(self, name: str, tool: Tool) -> None:
        self.by_name.update(dict.fromkeys(folded_names(name), tool))

    def hold_back(self, name: str) -> None:
        """Leave a tool as it is without the manifests."""
        for form in folded_names(name):
            self.by_name.pop(form, None)
        self.selected.add(name)
        self.held_back.append(name)

    def find(self, name: str) -> Tool | None:
        forms = folded_names(name) & self.by_name.keys()
        return self.by_name[min(forms)] if forms else None

    def mention(self, name: str) -> bool:
        """Whether the manifests describe this tool, or select it."""
        return bool(self.find(name)) or IsNamed(("step_name",), tuple(self.selected)).holds(name)

    def check_names(self, names: Iterable[str]) -> None:
        """Refuse an agent's tools if the manifests name one, and so would mean another too."""
        for pair in folding_alike(names):
            if any(map(self.mention, pair)):
                raise KyvvuConfigError(f"Among the agent's tools, {alike_text(*pair)}")

    def classified(self, step: Step) -> Step:
        """A step that its caller described, with the manifests' last word if it is a tool's."""
        if step.kind in _NO_TOOL_CALLS or not (tool := self.find(step.step_name)):
            return step
        kind, verb = checked_pair(*tool.over(step.pair))
        properties = deep_merge(step.properties, tool.properties)
        return step._replace(kind=kind, verb=verb, properties=properties)


def folding_alike(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Pairs of different names that a manifest could not tell apart."""
    first: dict[str, str] = {}
    for name in names:
        earlier = {first.setdefault(form, name) for form in folded_names(name)} - {name}
        if earlier:
            yield min(earlier), name


def alike_text(one: str, other: str) -> str:
    return (
        f"the tools {one!r} and {other!r} are one name to a manifest, where case and separators "
        "do not matter. Rename one, or spell them alike if they are one tool."
    )
