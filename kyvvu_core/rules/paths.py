"""The rule on which files a step may touch."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import model_validator

from kyvvu_core.parsers.paths import locate
from kyvvu_core.rules.base import FieldName, Kind, TargetedRule, VerbName, field_path
from kyvvu_core.rules.conditions import Condition, ContextTest
from kyvvu_core.rules.fields import FieldRule
from kyvvu_core.rules.matching import OneOf
from kyvvu_core.vocabulary.step import Context, Step
from kyvvu_core.vocabulary.values import Path


@dataclass(frozen=True)
class InsideRoot(ContextTest):
    path: Path

    def argument(self) -> str | None:
        return self.path[1] if self.path[0] == "input" else None

    def holds(self, step: Step, context: Context) -> bool:
        value = step.value(self.path)
        paths = value if isinstance(value, list) else [value]
        return all(each in (None, "") or _is_inside(each, context) for each in paths)


def _is_inside(path: object, context: Context) -> bool:
    found = locate(path, context) if isinstance(path, str) else None
    return found is not None and found.inside


class PathWithinRoot(FieldRule, TargetedRule):
    """A target passes if the path in `field`, or each of a list, is inside the `project_root`.

    A step that names no path passes. A relative path is joined to the root, and a live run follows
    links on disk. It violates if there is no absolute root, if a path is not text, or if
    where it leads is unknown, as for `~x` or `$X`. `target_verbs` leaves out steps with another
    verb, and keeps steps that have none.
    """

    rule_type = "path_within_root"
    at_registration = False
    field: FieldName = "properties.target.host"
    target_kinds: list[Kind] = []
    target_verb: VerbName | None = None
    target_verbs: list[VerbName] = []

    @model_validator(mode="after")
    def _verbs_agree(self) -> PathWithinRoot:
        if self.target_verb and self.target_verbs and self.target_verb not in self.target_verbs:
            raise ValueError(f"target_verb {self.target_verb!r} is not among target_verbs")
        return self

    def targets(self) -> Condition:
        if not self.target_verbs:
            return super().targets()
        return super().targets() & OneOf(("verb",), (*self.target_verbs, None))

    def requirement(self) -> Condition:
        return InsideRoot(field_path(self.field))

    def explain(self) -> str:
        return f"{self.field} is inside the agent's project_root"
