"""A restored step for a plugin's rule, in which reading a withheld value raises."""

from __future__ import annotations

from typing import Any, NoReturn

from kyvvu_core.rules.conditions import Unknown
from kyvvu_core.vocabulary.step import Outcome, Step
from kyvvu_core.vocabulary.values import JsonObject, Path


class _Partial(dict[str, Any]):
    """The keys of an object that were stored. Any question about the rest raises."""

    def _unknown(self, *_: Any) -> NoReturn:
        raise Unknown("its rule reads a value of an earlier step that was not stored")

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._unknown()

    def __bool__(self) -> bool:
        return True

    __missing__ = __iter__ = __len__ = __repr__ = __eq__ = _unknown
    keys = values = items = copy = _unknown


class _Lacking(dict[str, Any]):
    """An object of which only some named keys are withheld."""

    lacking: frozenset[str]

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key) if key in self else default

    def __contains__(self, key: object) -> bool:
        return _Partial()._unknown() if key in self.lacking else super().__contains__(key)

    def __missing__(self, key: str) -> NoReturn:
        raise _Partial()._unknown() if key in self.lacking else KeyError(key)


def guarded(step: Step) -> Step:
    """A rule that does not ask `step.knows` would take a withheld value for an absent one."""
    input = _Partial() if ("input",) in step.withheld else step.input
    hidden = [path[1:] for path in step.withheld if path[0] == "properties"]
    step = step._replace(input=input, properties=_without(step.properties, hidden))
    if ("output",) not in step.withheld:
        return step
    outcome = (step.outcome or Outcome())._replace(output=_Partial(step.output or {}))
    return step._replace(outcome=outcome)


def _without(value: JsonObject, paths: list[Path]) -> JsonObject:
    if not paths:
        return value
    rest = _Lacking(value)
    rest.lacking = frozenset(path[0] for path in paths if len(path) == 1)
    for key, item in value.items():
        if key in rest.lacking:
            del rest[key]
        elif isinstance(item, dict):
            rest[key] = _without(item, [path[1:] for path in paths if path[0] == key])
    return rest
