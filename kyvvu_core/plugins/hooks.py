"""Calling the hooks of one runner and its client's plugins."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from kyvvu_core.plugins.manager import plugin_manager
from kyvvu_core.process.context_variables import setting
from kyvvu_core.process.waiting import must_not_wait
from kyvvu_core.vocabulary.capture import captured, checked_object
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject, deep_merge

logger = logging.getLogger("kyvvu")


class Hooks:
    def __init__(self, plugins: Iterable[object]) -> None:
        self._relay = plugin_manager(plugins).hook
        self.describes = bool(self._listeners("build_properties"))
        self.on_block = self._listeners("on_block")
        self.on_record = self._listeners("on_record")
        self.ask = self._listeners("ask")

    def _listeners(self, hook: str) -> list[Callable[..., Any]]:
        """Each implementation on its own, in pluggy's order. Call them with keywords."""

        def calling(found: Any) -> Callable[..., Any]:
            @wraps(found.function)
            def call(**arguments: Any) -> Any:
                return found.function(*[arguments[name] for name in found.argnames])

            return call

        return [calling(found) for found in reversed(getattr(self._relay, hook).get_hookimpls())]

    def with_properties(self, step: Step, event: JsonObject, run_id: object) -> Step:
        """The step with what the `build_properties` hooks add."""
        matched = {
            "kind": step.kind,
            "verb": step.verb,
            "step_name": step.step_name,
            "properties": captured(step.properties),
        }
        added = self._relay.build_properties(
            matched=matched, context=event, step_run_id=str(run_id)
        )
        return step._replace(properties=_merged(step.properties, added, "build_properties"))

    def with_gate_properties(self, task_id: str, gate: Step) -> Step:
        """A gate that has its decision, with what the `gate` hooks add."""
        added = self.gate_properties(task_id, gate, gate.value(("output", "decision")))
        return gate._replace(properties=deep_merge(gate.properties, added))

    def gate_properties(self, task_id: str, step: Step, decision: str) -> JsonObject:
        if not self._relay.gate.get_hookimpls():
            return {}
        added = self._relay.gate(
            task_id=task_id,
            name=step.step_name,
            decision=decision,
            kind=step.properties.get("kind"),
            properties=captured(step.properties),
        )
        return _merged({}, added, "gate")


def notify(listeners: Iterable[Callable[..., Any]], **arguments: Any) -> None:
    """One listener that fails does not silence the rest."""
    for listener in listeners:
        try:
            with setting(must_not_wait, False):  # Its own steps could not be tried again.
                listener(**arguments)
        except Exception:
            logger.exception("kyvvu: the hook %s failed", listener.__qualname__)


def _merged(properties: JsonObject, results: list[Any], hook: str) -> JsonObject:
    for result in reversed(results):
        properties = deep_merge(properties, checked_object(result, f"the result of {hook}"))
    return properties
