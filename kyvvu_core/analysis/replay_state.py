"""The engine, run on stored steps, saying what it does not know.

A live task lets an unknown answer count against the agent. Here it stays unknown: a test on a
withheld value, a question on the agent that the journal cannot answer, and each machine or meter
that such an answer could have moved.

An atom takes what it cannot know one way, and its negated twin takes it the other way. So both are
run, and the truth lies between them: where they agree, the answer is known.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from kyvvu_core.analysis.strictness import blocking
from kyvvu_core.engine import Plan, Program, State, Verdict
from kyvvu_core.engine.formula import indexes
from kyvvu_core.engine.plan import Named
from kyvvu_core.expressions.checks import Breaks
from kyvvu_core.expressions.evaluation import Needs
from kyvvu_core.expressions.limits import OverLimit
from kyvvu_core.expressions.remember import Entry
from kyvvu_core.parsers.functions import READ_THE_PROJECT
from kyvvu_core.policies.manifest import Policy
from kyvvu_core.rules.agent import ClassifiedAs, Declared, DuringHours
from kyvvu_core.rules.conditions import Atom, Check, ContextTest, Machine
from kyvvu_core.rules.counts import WithinBudget
from kyvvu_core.rules.memory import UserWords
from kyvvu_core.rules.paths import InsideRoot
from kyvvu_core.rules.provenance import HasOrigins
from kyvvu_core.vocabulary.step import Context, Step, is_known
from kyvvu_core.vocabulary.values import JsonObject, Path

_remembered = lru_cache(maxsize=16_384)
_NAME = ("step_name",)


class Violated(NamedTuple):
    surely: frozenset[Policy]
    perhaps: frozenset[Policy]
    """Violated or not, depending on what is unknown."""
    failed: frozenset[Policy] = frozenset()
    """Those that are violated by an error, which no approval clears."""


class ReplayProgram(Program):
    """With `has_scope`, the risk class and the environment of `context` are the task's own."""

    def __init__(self, policies: Iterable[Policy], context: Context, has_scope: bool) -> None:
        self.twin_bits: dict[int, int] = {}
        """The bit of each machine's twin, by the machine's bit."""
        super().__init__(policies, context)
        self.has_scope = has_scope
        self.explaining = {}  # Nobody reads the findings of a replayed step.
        self.inside_root = sum(1 << index for index, _ in self.each(InsideRoot, self.every))
        self.checks = sum(isinstance(atom, Check) << at for at, atom in enumerate(self.atoms))
        self.provenance_twins: dict[int, Any] = {
            index: meter.flipped() for index, meter in self.each(HasOrigins, self.every)
        }

    def bit(self, atom: Atom) -> int:
        bit = super().bit(atom)
        # A plugin's machine gets no twin, since nothing says that the truth lies between them.
        if isinstance(atom, Machine) and type(atom).__module__.startswith("kyvvu_core."):
            self.twin_bits[bit] = super().bit(atom.flipped())
        return bit

    @_remembered
    def unanswered(self, withheld: tuple[Path, ...], knows_tools: bool) -> int:
        """The context tests that the record cannot answer."""
        knows = {DuringHours: True, ClassifiedAs: self.has_scope, Declared: knows_tools}
        tests = 0
        for index, test in self.each(ContextTest, self.every):
            is_shown = isinstance(test, InsideRoot) and is_known(test.path, withheld, ())
            tests |= (not knows.get(type(test), is_shown and knows_tools)) << index
        return tests

    @_remembered
    def blind_meters(self, plan: Plan, withheld: tuple[Path, ...]) -> int:
        """The meters that need a withheld value."""
        meters = 0
        for index, meter in plan.meters:
            if isinstance(meter, WithinBudget):
                meters |= (not is_known(("properties", *meter.path), withheld, ())) << index
            elif isinstance(meter, (Entry, UserWords)):
                # These note for themselves what they lose, of the steps that they are shown.
                meters |= (not is_known(_NAME, withheld, ())) << index
            elif withheld and index not in self.provenance_twins:
                meters |= 1 << index
        return meters

    @_remembered
    def watching(self, atoms: int) -> int:
        """The machines that watch any of these atoms."""
        watches = ((index, self.watches[index]) for index in indexes(self.machines))
        return sum(1 << index for index, each in watches if any(f.atoms() & atoms for f in each))

    @_remembered
    def violated(self, plan: Plan, verdict: Verdict) -> Violated:
        """A violation is sure if no answer to the unknown atoms would lift it."""
        true, false, unknown = self.truth(verdict.facts)
        violated = frozenset(each.policy for each in verdict.violations)
        unanswered = unknown & ~(verdict.facts >> 2 * self.width)
        failed = frozenset(each.policy for each in verdict.violations if each.raised)
        surely = {p for p in failed if not self.spares(p, true | unanswered, false | unanswered)}
        for policy, formula, _ in plan.policies:
            if policy in violated and not formula.passes(true | unknown, false | unknown):
                surely.add(policy)
        # A check that is unknown may have failed, which violates its policy whatever else holds.
        open_checks = unanswered & plan.evaluated & self.checks
        violated |= {policy for policy, _, atoms in plan.policies if atoms & open_checks}
        if not self.has_scope:
            surely -= {p for p in surely if p.entry.environment or p.entry.risk_classification}
        return Violated(frozenset(surely), violated - surely, failed)


class ReplayState(State):
    program: ReplayProgram

    def __init__(self, program: ReplayProgram) -> None:
        super().__init__(program)
        self.knows_tools = False
        """Whether `context` has the declared tools and the root from the record."""
        self.unsure = 0
        """The machines and meters that have met something unknown."""
        self.unsure_in_flight: dict[int, int] = {}
        """For a step in flight, the machines that it may or may not put in doubt."""

    def judge_again(self, plan: Plan, step: Step, facts: int, entry: JsonObject) -> Violated:
        program = self.program
        unknown = self._unknown(plan, step)
        if facts & program.inside_root and _left_the_root(entry):
            # The text of the path is inside, so it may have been stopped for a link on disk.
            unknown |= facts & program.inside_root
        facts = facts & ~program.all_bands(unknown) | program.unknown(unknown)
        facts |= self._check_facts(plan, step, entry)
        plain = program.violated(plan, self.judge(plan, step, facts))
        if not step.approved or not blocking(plain.surely | plain.perhaps):
            return plain
        approved = program.violated(plan, self.judge_approved(plan, step, facts))
        if blocking(plain.surely):
            return approved
        # Whether the approval would have been needed is not known.
        warnings = {policy for policy in plain.surely | plain.perhaps if not policy.blocks}
        surely = plain.surely & approved.surely
        return Violated(
            surely, (approved.surely | approved.perhaps | warnings) - surely, plain.failed
        )

    def follow(self, plan: Plan, step: Step, facts: int, admitting: bool) -> None:
        """Admit or complete a step, and note what it leaves unsure."""
        program = self.program
        watched = facts & (plan.admission_key if admitting else plan.completion_key)
        machines = program.watching(watched >> program.width & program.every)
        self.unsure |= machines | program.blind_meters(plan, step.withheld)
        for index, keeper in plan.named[step.step_name].keepers if plan.named is not None else ():
            if isinstance(keeper, Entry) and not self._knows(keeper, keeper.needs, step):
                self.unsure |= 1 << index
        step = self.with_kept(plan, step, admitting)
        if admitting:
            self.unsure_in_flight[step.seq] = machines
            self.admit(plan, step, facts)
        else:
            del self.unsure_in_flight[step.seq]
            self.complete(plan, step, facts)

    def _checked(self, named: Named, step: Step) -> int:
        return 0  # They are among the facts already.

    def _check_facts(self, plan: Plan, step: Step, entry: JsonObject) -> int:
        """A check has its recorded answer. Else it is asked again, if what it reads is known."""
        if plan.named is None:
            return 0
        program, facts = self.program, 0
        recorded = {id: said for said, ids in entry.get("checks", {}).items() for id in ids.split()}
        knows_name = step.knows(_NAME)
        every = program.each(Check, plan.evaluated)
        for index, check in plan.named[step.step_name].checks if knows_name else every:
            bit = 1 << index
            if isinstance(check, OverLimit):
                continue  # It is judged later, with the steps of all tasks in their order.
            if said := recorded.get(check.id):
                facts |= program.raised(bit) if said == "failed" else bit * (said == "true")
            elif (
                knows_name and isinstance(check, Breaks) and self.can_ask(check, check.needs, step)
            ):
                alone = Named([], [(index, check)], None)
                facts |= super()._checked(alone, step._replace(outcome=None))
            else:
                facts |= program.unknown(bit)
        return facts

    def can_ask(self, check: Breaks | OverLimit, needs: Needs, step: Step) -> bool:
        """Whether the check's memories are known, and what it `needs` of the step."""
        for meter in check.uses():
            is_unsure = self.unsure >> self.program.index[meter.key] & 1
            if is_unsure or getattr(self.value_of(meter), "lost", None):
                return False
        return self._knows(check, needs, step)

    def _knows(self, reader: Breaks | Entry | OverLimit, needs: Needs, step: Step) -> bool:
        """Whether the record has all that is needed of the step, its user and its agent."""
        of_agent = {"environment", "risk_classification"} if self.program.has_scope else set()
        of_agent |= {"declared_tools"} if self.knows_tools else set()
        called = reader.memories.language.parsers_in(reader.expressions)
        if called & READ_THE_PROJECT and not self.knows_tools:  # The root is on record with them.
            return False
        if any(each.searches_input for each in reader.expressions) and not step.knows(("input",)):
            return False
        for name, keys in needs.items():
            if name == "agent" or (name == "user" and step.lacks_user):
                known = of_agent if name == "agent" else set(step.user or ())
                if keys is None or not known.issuperset(keys):
                    return False
            elif name in ("input", "properties"):
                paths = [(name,)] if keys is None else [(name, key) for key in keys]
                if not all(map(step.knows, paths)):
                    return False
        return True

    def _unknown(self, plan: Plan, step: Step) -> int:
        program = self.program
        unknown = program.unanswered(step.withheld, self.knows_tools)
        unknown |= program.blind_meters(plan, step.withheld)
        for bit in (1 << index for index in indexes(self.unsure)):
            twin = program.twin_bits.get(bit)
            if twin is None or bool(self.holding & bit) != bool(self.holding & twin):
                unknown |= bit
        for machines in self.unsure_in_flight.values():
            unknown |= machines
        for index, meter in plan.judged_meters:
            if (other := program.provenance_twins.get(index)) is not None:
                state = self.values[index]
                unknown |= (meter.holds(state, step) != other.holds(state, step)) << index
        return unknown


def _left_the_root(entry: JsonObject) -> bool:
    violated = entry.get("violated", ())
    return any("project_root" in str(each.get("violation_details")) for each in violated)
