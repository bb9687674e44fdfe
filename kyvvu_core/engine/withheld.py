"""A restored step for a plugin's rule, in which reading a withheld value raises."""

from __future__ import annotations

from typing import Any, NoReturn

from kyvvu_core.rules.conditions import Unknown
from kyvvu_core.vocabulary.step import Outcome, Step
from kyvvu_core.vocabulary.values import JsonObject, Path


class _Partial(dict[Any, Any]):
    """What was stored of an object. Asking for a withheld key, or about the whole, raises."""

    def __init__(self, stored: JsonObject, withheld: set[str] | None = None) -> None:
        """With no `withheld`, every key that was not stored may have been."""
        super().__init__(stored)
        # JSON encoders ask an empty dict nothing, and this entry is one that none can write.
        self[object()] = object()
        self._withheld = withheld

    def _unknown(self, *_: Any) -> NoReturn:
        raise Unknown("its rule reads a value of an earlier step that was not stored")

    def __contains__(self, key: object) -> bool:
        if super().__contains__(key):
            return True
        if self._withheld is None or key in self._withheld:
            self._unknown()
        return False

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key) if key in self else default

    def __bool__(self) -> bool:
        return True

    __iter__ = __reversed__ = __len__ = __repr__ = __eq__ = __ne__ = _unknown
    keys = values = items = copy = _unknown


class _GuardedStep(Step):
    final_properties: JsonObject = {}
    """Merged beforehand, since merging asks about the whole."""


def guarded(step: Step) -> Step:
    """A rule that does not ask `step.knows` would take a withheld value for an absent one."""
    hidden = [path[1:] for path in step.withheld if path[0] == "properties"]
    changes: dict[str, Any] = {"properties": _without(step.properties, hidden)}
    if ("input",) in step.withheld:
        changes["input"] = changes["arguments"] = _Partial({})
    if step.outcome:
        output, late, size, withheld = step.outcome
        if ("output",) in step.withheld:
            output = _Partial(output or {})
        late = None if late is None else _without(late, hidden)
        changes["outcome"] = Outcome(output, late, size, withheld)
    shown = _GuardedStep(*step._replace(**changes))
    shown.final_properties = _without(step.final_properties, hidden)
    return shown


def _without(value: JsonObject, paths: list[Path]) -> JsonObject:
    if not paths:
        return value
    withheld = {path[0] for path in paths if len(path) == 1}
    stored = {key: item for key, item in value.items() if key not in withheld}
    for key, item in stored.items():
        if isinstance(item, dict):
            stored[key] = _without(item, [path[1:] for path in paths if path[0] == key])
    return _Partial(stored, withheld)
