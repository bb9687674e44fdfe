"""The rule on which files a step may touch."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass

from pydantic import model_validator

from kyvvu_core.rules.base import FieldName, Kind, TargetedRule, VerbName, field_path
from kyvvu_core.rules.conditions import Condition, ContextTest
from kyvvu_core.rules.fields import FieldRule
from kyvvu_core.rules.matching import OneOf
from kyvvu_core.vocabulary.step import Context, Step
from kyvvu_core.vocabulary.values import Path

MAX_PATH_LENGTH = 32_768
# Forms that a shell, Windows or a URL opener would take elsewhere than the text says.
_ELSEWHERE = re.compile(r"\A(?:[~$]|file:|[a-z]:/)|[\\\x00]", re.IGNORECASE | re.ASCII)


def _inside(path: str, root: str) -> bool:
    return root == "/" or path == root or path.startswith(root + "/")


@dataclass(frozen=True)
class InsideRoot(ContextTest):
    path: Path

    def holds(self, step: Step, context: Context) -> bool:
        if self.path[0] == "input" and self.path[1] not in (step.input or ()):
            return True  # Every such rule asks at every step, and most steps name no path.
        value = step.value(self.path)
        if value is None or value == "":
            return True
        root = context.project_root
        if not root or not root.startswith("/") or not isinstance(value, str):
            return False
        if len(value) > MAX_PATH_LENGTH or _ELSEWHERE.search(value):
            return False
        joined = posixpath.join(root, value)
        if not _inside(posixpath.normpath(joined), posixpath.normpath(root)):
            return False
        resolve = context.resolve_links
        return resolve is None or _inside(resolve(joined), resolve(root))


class PathWithinRoot(FieldRule, TargetedRule):
    r"""A target passes if the path in `field` is inside the agent's `project_root`.

    A step that names no path passes. A relative path is joined to the root. It violates if there
    is no absolute root, or if the value is not text, has a `\` or NUL, or begins with `~`, `$`,
    `file:` or a drive letter. A live run also follows links on disk. `target_verbs` leaves out
    steps with another verb, and keeps steps that have none.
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
