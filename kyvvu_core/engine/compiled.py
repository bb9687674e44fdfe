"""Policies compiled for one agent: every distinct atom numbered, every policy a formula."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, TypeVar

from kyvvu_core.engine.formula import Formula, indexes, to_formula
from kyvvu_core.expressions.limits import OverLimit
from kyvvu_core.policies.manifest import Policy, PolicySet, policies_digest
from kyvvu_core.policies.short_form import ShortForm
from kyvvu_core.rules.conditions import (
    Approved,
    Atom,
    Check,
    Condition,
    Machine,
    Meter,
    Stateful,
    ValueTest,
)
from kyvvu_core.rules.matching import UNFINISHED
from kyvvu_core.vocabulary.claims import Terms
from kyvvu_core.vocabulary.step import Context

AtomT = TypeVar("AtomT")


class CompiledPolicies:
    """The policies of one enforcement point that apply in one context.

    The *facts* of a step are one integer with three bands of `width` bits: the atoms that hold,
    those that are unknown, and those that raised an error.
    """

    def __init__(
        self, policies: Iterable[Policy], context: Context, point: str = "step_execution"
    ) -> None:
        self.offered = PolicySet(policies)
        applying = (
            policy
            for policy in self.offered
            if policy.entry.enforcement_point == point and policy.applies_to(context)
        )
        self.policies = sorted(applying, key=lambda policy: policy.name)
        self.atoms: list[Atom] = []
        self.index: dict[str, int] = {}
        self._watched: dict[int, Formula] = {}
        self.watches: dict[int, list[Formula]] = {}
        self.unfinished = self.bit(UNFINISHED)
        self.approved = self.bit(Approved())
        self.formulas = [to_formula(self.passing(policy), self.bit) for policy in self.policies]
        for meter in self.always_kept():
            self.bit(meter)
        self.context = context
        self.width = len(self.atoms)
        self.every = (1 << self.width) - 1

        self.start_values: list[Any] = [getattr(atom, "start", None) for atom in self.atoms]
        self.machines = self.holding_at_start = self.needing_latest = self.negated = 0
        for index, machine in self.each(Machine, self.every):
            bit = 1 << index
            self.machines |= bit
            self.holding_at_start |= bit * machine.holds(machine.start)
            self.needing_latest |= bit * machine.needs_latest()
        self.explaining = {i: atom for i, atom in self.each(Stateful, self.every) if atom.explains}
        self.by_root: dict[str, int] = {}
        for index, atom in enumerate(self.atoms):
            self.negated |= atom.negated << index
            if isinstance(atom, ValueTest):
                self.by_root[atom.path[0]] = self.by_root.get(atom.path[0], 0) | 1 << index

    @cached_property
    def has_memory(self) -> bool:
        """Whether its tasks keep something that the log does not hold."""
        return self.reads_user or any(meter.keeps for _, meter in self.each(Meter, self.every))

    @cached_property
    def needs_memory(self) -> bool:
        """Whether that is for a policy that enforces, so that no step may run without it."""
        enforcing = [policy for policy in self.policies if policy.mode == "enforce"]
        if len(enforcing) == len(self.policies):
            return self.has_memory
        return CompiledPolicies(enforcing, self.context).has_memory

    @cached_property
    def limit_terms(self) -> list[Terms]:
        return [limit.terms for _, limit in self.each(OverLimit, self.every)]

    @cached_property
    def has_task_limits(self) -> bool:
        return any(terms.scope == "task" for terms in self.limit_terms)

    @cached_property
    def shared_names(self) -> set[str]:
        """Those that policies of several manifests have."""
        return {name for name, times in Counter(p.name for p in self.offered).items() if times > 1}

    @cached_property
    def reads_user(self) -> bool:
        return any(check.reads_user for _, check in self.each(Check, self.every))

    @cached_property
    def digest(self) -> str:
        """Identifies the whole policy set in the journal."""
        return policies_digest(self.offered)

    def spares(self, policy: Policy, true: int, false: int) -> bool:
        """Whether selectors or `when` leave the step out, so that a failed rule does not matter."""
        rule = policy.rule
        if not isinstance(rule, ShortForm):
            return False
        return to_formula(rule.spares(), self.bit).passes(true, false)

    def always_kept(self) -> Iterable[Meter]:
        """What a manifest remembers is kept even while no policy reads it, for a later one."""
        return dict.fromkeys(each for policy in self.policies for each in policy.memories)

    def passing(self, policy: Policy) -> Condition:
        return policy.rule.passes()

    def bit(self, atom: Atom) -> int:
        """The bit of an atom. A new atom gets the next one."""
        index = self.index.get(atom.key)
        if index is None:
            index = self.index[atom.key] = len(self.atoms)
            self.atoms.append(atom)
            if isinstance(atom, Stateful):
                self.watches[index] = [self._watch(condition) for condition in atom.watched()]
            for used in atom.uses() if isinstance(atom, Meter) else ():
                self.bit(used)
        return 1 << index

    def _watch(self, condition: Condition) -> Formula:
        # `atoms` keeps the condition alive, so its id stays its own.
        formula = self._watched[id(condition)] = to_formula(condition, self.bit)
        return formula

    def watched(self, condition: Condition) -> Formula:
        """The formula of a condition that a machine declared. Any other is the machine's error."""
        return self._watched[id(condition)]

    def each(self, sort: type[AtomT], among: int) -> Iterator[tuple[int, AtomT]]:
        """The atoms of one class among these bits, with their indexes."""
        for index in indexes(among):
            if isinstance(atom := self.atoms[index], sort):
                yield index, atom

    def unknown(self, bits: int) -> int:
        return bits << self.width

    def raised(self, bits: int) -> int:
        return bits << self.width | bits << 2 * self.width

    def all_bands(self, bits: int) -> int:
        return bits | self.raised(bits)

    def truth(self, facts: int) -> tuple[int, int, int]:
        """The atoms that are true, false and unknown."""
        unknown = facts >> self.width & self.every
        return facts & self.every & ~unknown, self.every & ~facts & ~unknown, unknown
