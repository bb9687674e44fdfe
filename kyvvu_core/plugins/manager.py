"""Finding plugins, and refusing a bad one when it registers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

import pluggy

from kyvvu_core.plugins import hookspecs
from kyvvu_core.rules import RULE_TYPES
from kyvvu_core.rules.base import Rule
from kyvvu_core.vocabulary.errors import KyvvuConfigError, PolicyLoadError

LoadedT = TypeVar("LoadedT")
_HOOK_OF_METHOD = {
    "build_properties": "build_properties",
    "on_block": "on_block",
    "on_gate": "gate",
    "gate": "gate",
    "ask": "ask",
    "on_record": "on_record",
    "rule_types": "rule_types",
}


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        """A method with a hook's name takes part without a marker, as an override does."""
        method = inspect.getattr_static(plugin, name, None)
        if getattr(method, "not_a_hook", False) or not inspect.isroutine(method):
            return None
        if name == "gate" and hasattr(plugin, "on_gate"):
            return None  # On a runner, `gate` records a gate, and `on_gate` is the hook.
        options: Any = super().parse_hookimpl_opts(plugin, name)
        if options is None and name in _HOOK_OF_METHOD:
            options = {"specname": _HOOK_OF_METHOD[name]}
        must_be_plain = options is not None and (options.get("specname") or name) != "ask"
        if must_be_plain and inspect.iscoroutinefunction(getattr(plugin, name)):
            raise KyvvuConfigError(
                f"Hook {name} of {plugin!r} is async, and would never be awaited"
            )
        return options


@cache
def installed_plugins() -> tuple[object, ...]:
    """The plugins in the entry-point group `kyvvu`. A class is instantiated."""
    from importlib.metadata import entry_points

    found = []
    for entry in entry_points(group="kyvvu"):
        try:
            plugin = entry.load()
            found.append(plugin() if isinstance(plugin, type) else plugin)
        except Exception as error:
            raise KyvvuConfigError(f"Plugin {entry.name!r} failed to load: {error!r}") from error
    return tuple(found)


def plugin_manager(plugins: Iterable[object]) -> pluggy.PluginManager:
    manager = _Manager("kyvvu")
    manager.add_hookspecs(hookspecs)
    try:
        for plugin in plugins:
            if isinstance(plugin, type):
                raise KyvvuConfigError(f"Pass an instance of the plugin {plugin.__name__}")
            if not manager.is_registered(plugin):
                manager.register(plugin, f"{type(plugin).__name__}-{id(plugin)}")
                if not manager.get_hookcallers(plugin) and not hasattr(plugin, "on_gate"):
                    raise KyvvuConfigError(
                        f"The plugin {plugin!r} has no method named after a hook"
                    )
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise KyvvuConfigError(str(error)) from error
    return manager


def rule_types(manager: pluggy.PluginManager) -> dict[str, type[Rule]]:
    known = dict(RULE_TYPES)
    for added in manager.hook.rule_types():
        for rule in added:
            if known.setdefault(rule.rule_type, rule) is not rule:
                raise KyvvuConfigError(f"A plugin declares rule type {rule.rule_type!r} again")
    return known


def with_needed_rules(load: Callable[[list[object]], LoadedT]) -> LoadedT:
    """Call `load` with no plugins, and with the installed rule types only if it needs one."""
    try:
        return load([])
    except PolicyLoadError as error:
        if not any("unknown rule_type" in problem for problem in error.errors):
            raise
    return load([_RulesOnly()])


class _RulesOnly:
    def rule_types(self) -> Iterable[type[Rule]]:
        return rule_types(plugin_manager(installed_plugins())).values()
