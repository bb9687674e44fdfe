"""The hooks that plugins and runner subclasses take part in."""

from __future__ import annotations

from collections.abc import Iterable

import pluggy

from kyvvu_core.approvals.asking import ApprovalRequest, Decision
from kyvvu_core.engine import KyvvuBlockedError
from kyvvu_core.rules.base import Rule
from kyvvu_core.vocabulary.values import JsonObject

hookspec = pluggy.HookspecMarker("kyvvu")
hookimpl = pluggy.HookimplMarker("kyvvu")


@hookspec
def build_properties(
    matched: JsonObject, context: JsonObject, step_run_id: str
) -> JsonObject | None:
    """Properties to merge into a step before it is judged. If this raises, it does not run."""


@hookspec
def on_block(task_id: str, exc: KyvvuBlockedError) -> None:
    """A block was recorded. An error here is logged, and the block stands."""


@hookspec
def gate(
    task_id: str, name: str, decision: str, kind: str, properties: JsonObject
) -> JsonObject | None:
    """Properties to add to a gate, such as who decided. If this raises, the gate gives nothing."""


@hookspec(firstresult=True)
def ask(request: ApprovalRequest) -> bool | Decision | None:
    """An approval would clear a block. The first answer wins, and none is a no. May be async."""


@hookspec
def on_record(record: JsonObject) -> None:
    """A finished or blocked step was stored. An error here is logged."""


@hookspec
def rule_types() -> Iterable[type[Rule]] | None:
    """Rule types that manifests may use besides the built-in ones."""
