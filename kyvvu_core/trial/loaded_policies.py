"""Policies that are loaded and compiled once, to judge many paths."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kyvvu_core.engine import REGISTRATION, Program
from kyvvu_core.plugins.manager import plugin_manager, rule_types, with_needed_rules
from kyvvu_core.policies.manifest import Policy, PolicySet, load_manifests
from kyvvu_core.vocabulary.step import Context


class LoadedPolicies:
    def __init__(self, policies: Iterable[Policy]) -> None:
        self.policies = PolicySet(policies)
        enabled = [policy for policy in self.policies if policy.entry.enabled]
        self.at_registration = [p for p in enabled if p.entry.enforcement_point == REGISTRATION]
        self.at_steps = [p for p in enabled if p.entry.enforcement_point != REGISTRATION]
        self._programs: dict[tuple[bool, ...], Program] = {}

    @classmethod
    def from_files(cls, manifests: Sequence[str], mode: str = "enforce") -> LoadedPolicies:
        def load(plugins: list[object]) -> list[Policy]:
            return load_manifests(manifests, rule_types(plugin_manager(plugins))).in_mode(mode)

        return cls(with_needed_rules(load))

    def program(self, context: Context) -> Program:
        applying = tuple(policy.applies_to(context) for policy in self.policies)
        if applying not in self._programs:
            self._programs[applying] = Program(self.policies, context)
        return self._programs[applying]
