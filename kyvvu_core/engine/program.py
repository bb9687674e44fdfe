"""Compiled policies, with a plan for each kind and verb of step."""

from __future__ import annotations

from functools import cached_property

from kyvvu_core.engine.compiled import CompiledPolicies
from kyvvu_core.engine.memo import Memo
from kyvvu_core.engine.moves import Moves
from kyvvu_core.engine.plan import Plan
from kyvvu_core.rules.conditions import Check
from kyvvu_core.rules.matching import GATE
from kyvvu_core.vocabulary.step import Outcome, Step


class Program(CompiledPolicies):
    """What a task judges its steps by."""

    @cached_property
    def plans(self) -> Memo[Plan]:
        return Memo(lambda pair: Plan(self, pair))

    @cached_property
    def approval_moves(self) -> Moves:
        """What the completion of a passed human gate does."""
        passed = Outcome({"status": "success", "decision": "pass"})
        gate = Step("step.gate", None, "approval", {"kind": "human"}, None, 0.0).ended(passed)
        plan = self.plans[gate.pair]
        return plan.moves(plan.read_outcome(gate, plan.read(gate, None)), approval=True)

    @cached_property
    def watching_gates(self) -> int:
        """The machines that look out for a `step.gate`, and the checks that remember one."""
        is_gate = self.plans["step.gate", None].base & self.by_root.get("kind", 0)
        watching = sum(
            1 << index
            for index, formulas in self.watches.items()
            if self.machines >> index & 1 and any(each.atoms() & is_gate for each in formulas)
        )
        for index, check in self.each(Check, self.every):
            if any(GATE in getattr(meter.sees, "parts", ()) for meter in check.uses()):
                watching |= 1 << index
        return watching
