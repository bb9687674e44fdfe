"""Calling the hooks of one runner and its client's plugins."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from kyvvu_core.plugins.manager import plugin_manager
from kyvvu_core.vocabulary.capture import captured, checked_object
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject, deep_merge

logger = logging.getLogger("kyvvu")


class Hooks:
    def __init__(self, plugins: Iterable[object]) -> None:
        self._relay = plugin_manager(plugins).hook
        self.builds_properties = bool(self.listeners("build_properties"))

    def listeners(self, hook: str) -> list[Callable[..., Any]]:
        """Each implementation on its own, in pluggy's order. Call them with keywords."""

        def calling(found: Any) -> Callable[..., Any]:
            @wraps(found.function)
            def call(**arguments: Any) -> Any:
                return found.function(*[arguments[name] for name in found.argnames])

            return call

        return [calling(found) for found in reversed(getattr(self._relay, hook).get_hookimpls())]

    def add_properties(self, step: Step, context: JsonObject, step_run_id: str) -> None:
        matched = {
            "kind": step.kind,
            "verb": step.verb,
            "step_name": step.step_name,
            "properties": captured(step.properties),
        }
        added = self._relay.build_properties(
            matched=matched, context=context, step_run_id=step_run_id
        )
        step.properties = _merged(step.properties, added, "build_properties")

    def gate_properties(self, task_id: str, step: Step, decision: str) -> JsonObject:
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
            listener(**arguments)
        except Exception:
            logger.exception("kyvvu: the hook %s failed", listener.__qualname__)


def _merged(properties: JsonObject, results: list[Any], hook: str) -> JsonObject:
    for result in reversed(results):
        properties = deep_merge(properties, checked_object(result, f"the result of {hook}"))
    return properties
