"""One client's classification of its tools: by the manifests, and by its own settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from kyvvu_core.policies.tools import UNCLASSIFIED, ManifestTools, Tool
from kyvvu_core.vocabulary.behavior import Pair
from kyvvu_core.vocabulary.errors import KyvvuConfigError


class Toolbox:
    """A client's tools under one runner's spelling of their names."""

    def __init__(
        self,
        tools: Mapping[str, Tool],
        read_only: Iterable[str],
        spell: Callable[[str], str],
        in_force: Callable[[], ManifestTools],
    ) -> None:
        self._given = {spell(name): tool for name, tool in tools.items()}
        self._in_force = in_force
        self.read_only = {spell(name) for name in read_only}

    def find(self, name: str) -> Tool | None:
        """What the settings and the manifests say of a tool. The settings win."""
        given, in_force = self._given.get(name), self._in_force()
        written = in_force.find(name) if in_force.by_name else None
        return written.under(given) if written and given else given or written

    def pair(self, name: str, pair: Pair, tools: Iterable[Tool]) -> Pair:
        for tool in tools:
            pair = tool.over(pair)
        return ("step.resource", "GET") if pair == UNCLASSIFIED and name in self.read_only else pair


def names(setting: str, value: Iterable[str] | None) -> list[str]:
    """A list of tool names. One string is refused, since it would be read as its letters."""
    if value is None:
        return []
    found = None if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if found is None or not all(isinstance(name, str) for name in found):
        raise KyvvuConfigError(f"{setting} must be a list of names; got {value!r}")
    return found
