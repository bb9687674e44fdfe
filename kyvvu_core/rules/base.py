"""`Rule`: the one declaration behind validation, enforcement and the reference page."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, ConfigDict, Field, ValidationInfo, model_validator

from kyvvu_core.rules.conditions import Compared as Compared
from kyvvu_core.rules.conditions import Condition
from kyvvu_core.rules.conditions import Finding as Finding
from kyvvu_core.rules.matching import step_matching
from kyvvu_core.vocabulary.behavior import VERBS_BY_KIND, ActionKind, Verb
from kyvvu_core.vocabulary.capture import checked_json
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.validation import StrictModel, closest, did_you_mean
from kyvvu_core.vocabulary.values import JsonObject, Path

AGENT_RECORD_KEYS = (
    "agent_id",
    "agent_key",
    "name",
    "description",
    "purpose",
    "owner_id",
    "maintainer_id",
    "environment",
    "risk_classification",
    "declared_tools",
    "metadata",
)
_STEP_LEAVES = ("kind", "verb", "step_name")
_STEP_OBJECTS = ("input", "properties")
_FILLED_PROPERTIES = (
    "command model provider data.classification target.host target.trust target.resource_type"
).split()
_NOT_A_KEY = re.compile(r"\[[\d*]*\]|(?:^|\.)\*(?:\.|$)|,|^\s|\s$")


class ParamsContext(NamedTuple):
    """What checking a rule's params needs to know of the policy around them."""

    rule_types: Mapping[str, type[Rule]]
    at_registration: bool = False
    depth: int = 0


def field_path(field: str) -> Path:
    """Where a field is on a step. The agent record is judged as the input of a step."""
    path = tuple(field.split("."))
    return ("input", *path) if path[0] in AGENT_RECORD_KEYS else path


def _checked_keys(path: str) -> str:
    if _NOT_A_KEY.search(path):
        raise ValueError(
            f"{path!r} would lead nowhere. A path is keys joined by dots: no index, wildcard, "
            "comma or outer space"
        )
    return path


def _checked_field(field: str, info: ValidationInfo) -> str:
    root, *rest = _checked_keys(field).split(".")
    if info.context and info.context.at_registration:
        if root not in AGENT_RECORD_KEYS or "" in rest:
            raise ValueError(
                f"{field!r} is not a field of the agent record, which has: "
                f"{', '.join(AGENT_RECORD_KEYS)}.{did_you_mean(root, AGENT_RECORD_KEYS)}"
            )
    elif root not in (_STEP_OBJECTS if rest else _STEP_LEAVES) or "" in rest:
        raise ValueError(
            f"{field!r} is not a step field. Use kind, verb, step_name, input.<path> or "
            f"properties.<path>.{_field_hint(field)}"
        )
    return field


def _field_hint(field: str) -> str:
    """Proposes only what a step really has, as any other path would load and never match."""
    root, *rest = field.split(".")
    if root in AGENT_RECORD_KEYS:
        return " It is a field of the agent record, for enforcement_point: agent_registration."
    if field in _FILLED_PROPERTIES:
        return f" Did you mean 'properties.{field}'?"
    meant = closest(root, _STEP_OBJECTS if rest else _STEP_LEAVES, cutoff=0.75)
    return f" Did you mean {'.'.join([meant, *rest])!r}?" if meant and "" not in rest else ""


def path_below(root: str) -> AfterValidator:
    """Checks a path that is written from `root` on."""

    def check(path: str) -> str:
        if path.startswith(f"{root}."):
            inner = path.removeprefix(f"{root}.")
            raise ValueError(f"{path!r} already starts at {root}. Did you mean {inner!r}?")
        if path != "." and "" in path.split("."):
            raise ValueError(f"{path!r} is not a dot path")
        return _checked_keys(path)

    return AfterValidator(check)


def _checked_property(path: str) -> str:
    if path == "step_name" or path.startswith("input."):
        raise ValueError(
            f"{path!r} is not in properties, and only they are read here. Give the step a "
            "property with tools= or a template"
        )
    return path


if TYPE_CHECKING:
    Kind = str
    VerbName = str
else:
    Kind = Literal[tuple(kind.value for kind in ActionKind)]
    VerbName = Literal[tuple(verb.value for verb in Verb)]

Kinds = Annotated[list[Kind], Field(min_length=1)]
JsonValue = Annotated[Any, AfterValidator(lambda value: checked_json(value, "the value"))]
FieldName = Annotated[str, AfterValidator(_checked_field)]
PropertyPath = Annotated[str, path_below("properties"), AfterValidator(_checked_property)]
PropertyFilter = dict[PropertyPath, JsonValue]
OutputFilter = dict[Annotated[str, path_below("output")], JsonValue]


class Rule(StrictModel):
    """A rule type. Its fields are its params, and its docstring is its reference entry."""

    # Every client loads a manifest, so validators are built with the import, not at first use.
    model_config = ConfigDict(defer_build=False)

    rule_type: ClassVar[str]
    at_registration: ClassVar[bool] = False
    """Whether the rule also works at `agent_registration`."""

    @abstractmethod
    def passes(self) -> Condition:
        """What must hold for a step to pass."""

    @abstractmethod
    def explain(self) -> str:
        """What passing means, as a clause, from the params alone."""

    def explain_denial(self) -> str:
        """The same of a step that passed it, under a `not`. It must give away no argument."""
        return self.explain()

    def compared(self, step: Step) -> Compared | None:
        return None

    def children(self) -> Sequence[tuple[Rule, bool]]:
        """The rules inside this one, each with whether this one negates it."""
        return ()

    def paths(self) -> Iterator[str]:
        """The step fields that the author named, in this rule and those inside it."""
        for name, value in self:
            if name == "field":
                yield value
            elif name == "property_path":
                yield f"properties.{value}"
            elif name.endswith("property_filter"):
                yield from (f"properties.{key}" for key in value)
        for child, _ in self.children():
            yield from child.paths()

    @model_validator(mode="after")
    def _verbs_can_match(self) -> Rule:
        params = self.__dict__
        for prefix in ("", "target_", "taint_", "forbidden_"):
            verb, kind = params.get(f"{prefix}verb"), params.get(f"{prefix}kind")
            kinds = [kind] if kind else params.get(f"{prefix}kinds")
            if verb and kinds and not any(verb in VERBS_BY_KIND[each] for each in kinds):
                raise ValueError(
                    f"{prefix}verb {verb!r} can never match: {' or '.join(kinds)} does not take it"
                )
        return self


class TargetedRule(Rule):
    """A rule that passes every step but its targets."""

    target_kinds: Kinds

    @abstractmethod
    def requirement(self) -> Condition:
        """What must hold for a target to pass."""

    def targets(self) -> Condition:
        params = self.__dict__
        return step_matching(
            self.target_kinds, params.get("target_verb"), params.get("target_property_filter")
        )

    def passes(self) -> Condition:
        return ~self.targets() | self.requirement()


def step_text(
    kinds: Sequence[str],
    verb: str | None = None,
    properties: JsonObject | None = None,
    output: JsonObject | None = None,
) -> str:
    """Describes steps in an explanation: `step.resource GET with target.trust = 'external'`."""
    text = " or ".join(kinds) + (f" {verb}" if verb else "")
    if properties:
        text += " with " + ", ".join(f"{key} = {value!r}" for key, value in properties.items())
    # Explanations are logged, and the output that matched would be a part of the payload.
    return f"{text} and a matching output.{', output.'.join(output)}" if output else text
