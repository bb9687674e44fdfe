"""Manifests read once, for many paths."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kyvvu_core.engine import Program
from kyvvu_core.plugins.manager import plugin_manager, rule_types, with_needed_rules
from kyvvu_core.policies.manifest import Policy, load_manifests
from kyvvu_core.vocabulary.step import Context


class Loaded:
    def __init__(self, policies: Iterable[Policy]) -> None:
        self.policies = list(policies)
        self._programs: dict[tuple[bool, ...], Program] = {}

    @classmethod
    def from_files(cls, manifests: Sequence[str]) -> Loaded:
        def load(plugins: list[object]) -> list[Policy]:
            return load_manifests(manifests, rule_types(plugin_manager(plugins)))

        return cls(with_needed_rules(load))

    def at(self, point: str = "step_execution") -> list[Policy]:
        """The enabled policies of one enforcement point."""
        return [p for p in self.policies if p.entry.enabled and p.entry.enforcement_point == point]

    def program(self, context: Context) -> Program:
        applying = tuple(policy.applies_to(context) for policy in self.policies)
        if applying not in self._programs:
            self._programs[applying] = Program(self.policies, context)
        return self._programs[applying]
