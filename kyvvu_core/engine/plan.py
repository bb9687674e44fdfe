"""Judges the steps of one kind and verb, by only those policies that can fail on them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

from kyvvu_core.engine.compiled import CompiledPolicies
from kyvvu_core.engine.formula import FALSE, TRUE, Formula, indexes
from kyvvu_core.engine.memo import Memo
from kyvvu_core.engine.moves import Moves, Transitions
from kyvvu_core.engine.reader import Reader
from kyvvu_core.engine.verdict import Verdict, Violation
from kyvvu_core.expressions.limits import OverLimit
from kyvvu_core.rules.conditions import (
    Check,
    Condition,
    ContextTest,
    Machine,
    Meter,
    Screen,
    ValueTest,
)
from kyvvu_core.vocabulary.behavior import Pair
from kyvvu_core.vocabulary.step import Context, Outcome, Step, is_known
from kyvvu_core.vocabulary.values import Path

_NO_OUTCOME = Outcome()


class Named(NamedTuple):
    """What concerns the steps of one name, by index."""

    keepers: list[tuple[int, Meter]]
    checks: list[tuple[int, Check]]
    screen: Screen | None
    """For all the checks but the limits, which come last."""
    limits: Mapping[str, OverLimit] = {}


class _FactAnswers:
    """Answers a machine's questions about a step from the step's facts."""

    def __init__(self, program: CompiledPolicies, facts: int, pending: int, approval: bool) -> None:
        self.watched = program.watched
        true, false, unknown = program.truth(facts)
        self.true, self.false, self.unknown = true & ~pending, false & ~pending, unknown & ~pending
        self.pending = pending
        self.approval = approval

    def meets(self, condition: Condition, *, if_unknown: bool) -> bool:
        either = self.unknown if if_unknown else 0
        return self.watched(condition).passes(self.true | either, self.false | either)

    def may_meet(self, condition: Condition) -> bool:
        either = self.unknown | self.pending
        return self.watched(condition).passes(self.true | either, self.false | either)


class Plan:
    """Reads the facts of a step, and remembers the verdict and the moves for each set of facts."""

    def __init__(self, program: CompiledPolicies, pair: Pair) -> None:
        self.program = program
        true = fixed = 0
        for root, value in zip(("kind", "verb"), pair, strict=True):
            reader = self._reader(program.by_root.get(root, 0))
            true |= reader.absent ^ reader.flips({root: value})
            fixed |= reader.bits
        true, false, _ = program.truth(true)
        false &= fixed

        self.policies = []
        judged = 0
        for policy, formula in zip(program.policies, program.formulas, strict=True):
            if (left := formula.folded(true, false)) != TRUE:
                self.policies.append((policy, left, formula.atoms()))
                judged |= left.atoms()
        watched = program.unfinished
        self.meters: list[tuple[int, Meter]] = []
        self._by_their_name: list[tuple[int, Formula]] = []
        for index, formulas in program.watches.items():
            left_over = [formula.folded(true, false) for formula in formulas]
            if not isinstance(atom := program.atoms[index], Meter):
                for left in left_over:
                    watched |= left.atoms()
            elif left_over[0] != FALSE:
                if atom.keeps or isinstance(atom, Check):
                    self._by_their_name.append((index, left_over[0]))
                if not isinstance(atom, Check):
                    self.meters.append((index, atom))

        self.plain_meters = [(index, meter) for index, meter in self.meters if not meter.keeps]
        self.reads_results = any(meter.reads_results for _, meter in self.plain_meters)
        self.named = Memo(self._named) if self._by_their_name else None
        """The meters that keep something, and the checks, by the name of the step."""
        limits = [limit for _, limit in program.each(OverLimit, judged)]
        self.has_limits = bool(limits)
        self.counts_after = any(limit.terms.counts_after for limit in limits)
        self.fixed = fixed
        meters = program.each(Meter, judged)
        self.judged_meters = [(at, each) for at, each in meters if not isinstance(each, Check)]
        asked = list(program.each(ContextTest, judged))
        self.context_tests = [(test, 1 << index) for index, test in asked if test.reads_values]
        arguments = {test.argument() for test, _ in self.context_tests}
        self._arguments_tested = None if None in arguments else arguments
        self._context_bits = sum(bit for _, bit in self.context_tests)
        self.name_tests = [(test, 1 << index) for index, test in asked if not test.reads_values]
        self._by_name: tuple[Context | None, float, dict[str, int]] = (None, 0, {})
        reader = self._reader(judged | watched)
        self.tests = reader.bits
        self.base = true | reader.absent
        self.outcome = program.by_root["output"] & watched
        self.readers = reader.children
        self.step_readers = [item for item in reader.children.items() if item[0] != "output"]
        self.watched = watched

        # Only the bits that an answer depends on go into its key, so that keys repeat.
        self.evaluated = judged | fixed
        self.verdict_key = program.all_bands(self.evaluated)
        self.completion_key = program.all_bands(watched | fixed)
        self.admission_key = self.completion_key & ~program.all_bands(self.outcome)
        self._unevaluated = program.unknown(program.every & ~self.evaluated)
        self._hidden = lru_cache(maxsize=256)(self._find_hidden)
        self._concerning = lru_cache(maxsize=256)(self._find_concerning)
        self.check_answers = Memo(self._check_answers)
        """For the journal, by a step's name and its verdict's facts."""
        self._last_judged: tuple[int, dict[int, Violation]] = (-1, {})
        self.verdicts = Memo(self._verdict)
        self.admissions = Memo(lambda facts: self.moves(facts, admitting=True))
        self.completions = Memo(self.moves)

    def _reader(self, bits: int) -> Reader:
        tests = self.program.each(ValueTest, bits)
        return Reader([(test, 1 << index) for index, test in tests], self.program.raised)

    def _named(self, name: str) -> Named:
        reader = self._name_reader
        true, false, _ = self.program.truth(reader.absent ^ reader.flips({"step_name": name}))
        seeing = ((at, sees.folded(true, false & reader.bits)) for at, sees in self._by_their_name)
        return self._concerning(sum(1 << index for index, left in seeing if left != FALSE))

    @cached_property
    def _name_reader(self) -> Reader:
        return self._reader(self.program.by_root.get("step_name", 0))

    def _find_concerning(self, bits: int) -> Named:
        limits = dict(self.program.each(OverLimit, bits & self.evaluated))
        every = self.program.each(Check, bits & self.evaluated)
        checks = [(index, check) for index, check in every if index not in limits]
        keepers = [(index, meter) for index, meter in self.program.each(Meter, bits) if meter.keeps]
        sorts = {type(check) for _, check in checks}
        screen = sorts.pop().screen([check for _, check in checks]) if len(sorts) == 1 else None
        by_name = {limit.terms.name: limit for limit in limits.values()}
        return Named(keepers, [*checks, *limits.items()], screen, by_name)

    def limits_on(self, step: Step) -> Mapping[str, OverLimit]:
        """The limits that select the step, by name."""
        return self.named[step.step_name].limits if self.named is not None else {}

    def read(self, step: Step, context: Context | None) -> int:
        """The facts of a step before it runs. Without a context, only those that history needs."""
        facts = self.base
        for root, reader in self.step_readers:
            facts ^= reader.flips(getattr(step, root))
        if context is not None:
            tested = self._arguments_tested
            if tested is not None and (not tested or tested.isdisjoint(step.input or ())):
                facts |= self._context_bits
            else:
                facts |= self._context_facts(self.context_tests, step, context)
            # These read only the name, the agent and the clock, so answers keep for a second.
            last_context, second, by_name = self._by_name
            if last_context is not context or second != step.at // 1:
                *_, by_name = self._by_name = (context, step.at // 1, {})
            if (bits := by_name.get(step.step_name)) is None:
                bits = by_name[step.step_name] = self._context_facts(self.name_tests, step, context)
            facts |= bits
        return (
            self._with_stored_answers(step, facts, self.tests & ~self.outcome)
            if step.withheld
            else facts
        )

    def _context_facts(
        self, tests: list[tuple[ContextTest, int]], step: Step, context: Context
    ) -> int:
        bits = 0
        for test, bit in tests:
            try:
                if test.holds(step, context):
                    bits |= bit
            except Exception:
                bits |= self.program.raised(bit)
        return bits

    def read_outcome(self, step: Step, facts: int) -> int:
        """`facts` with what the outcome revealed."""
        output, late_properties, _, _ = step.outcome or _NO_OUTCOME
        facts ^= self.readers["output"].flips(output)
        if step.approved:
            facts |= self.program.approved
        revealed = self.outcome
        if late_properties and (reader := self.readers.get("properties")):
            facts &= ~self.program.all_bands(reader.bits)
            facts |= reader.absent ^ reader.flips(step.final_properties)
            revealed |= reader.bits
        return self._with_stored_answers(step, facts, revealed) if step.withheld else facts

    def _with_stored_answers(self, step: Step, facts: int, among: int) -> int:
        """A test on a withheld value has the answer that was recorded for it, or is unknown."""
        hidden, tests = self._hidden(among, step.withheld, tuple(step.output or ()))
        if not hidden:
            return facts
        facts &= ~self.program.all_bands(hidden)
        for digest, answer in (step.answers or {}).items():
            bit = tests.get(digest, 0)
            facts, hidden = facts | bit * answer, hidden & ~bit
        return facts | self.program.unknown(hidden)

    def answers(
        self, facts: int, withheld: tuple[Path, ...], kept_output: tuple[str, ...] | None
    ) -> dict[str, bool]:
        """What history tests answered on the `withheld` values. With no output, it has not run."""
        among = self.watched & ~self.outcome if kept_output is None else self.watched
        hidden, tests = self._hidden(among, withheld, kept_output or ())
        if not hidden:
            return {}
        unknown = facts >> self.program.width
        return {digest: bool(facts & bit) for digest, bit in tests.items() if not unknown & bit}

    def _check_answers(self, key: tuple[str, int]) -> dict[str, str]:
        """The ids of the checks that were asked, under `true`, `false` and `failed`."""
        name, facts = key
        true, false, _ = self.program.truth(facts)
        found: dict[str, list[str]] = {}
        for index, check in self.named[name].checks if self.named is not None else ():
            answer = "true" if true >> index & 1 else "false" if false >> index & 1 else "failed"
            found.setdefault(answer, []).append(check.id)
        return {answer: " ".join(ids) for answer, ids in found.items()}

    def _find_hidden(
        self, among: int, withheld: tuple[Path, ...], kept_output: tuple[str, ...]
    ) -> tuple[int, dict[str, int]]:
        tests = {
            test.digest: 1 << index
            for index, test in self.program.each(ValueTest, among)
            if not is_known(test.path, withheld, kept_output)
        }
        return sum(tests.values()), tests

    def _verdict(self, facts: int) -> Verdict:
        """Of many policies, only those on atoms that differ from the last time are judged again."""
        program = self.program
        last_facts, violations = self._last_judged
        changed = facts ^ last_facts
        for_all = last_facts < 0 or changed >> program.width
        true, false, _ = program.truth(facts)
        raised, violations = facts >> 2 * program.width, violations.copy()
        for number, (policy, formula, atoms) in enumerate(self.policies):
            if not (for_all or raised or changed & atoms):
                continue
            if raised & atoms and not program.spares(policy, true, false):
                stateful = tuple(at for at in indexes(raised & atoms) if at in program.watches)
                violations[number] = Violation(policy, stateful, raised=True)
            elif formula.passes(true, false):
                violations.pop(number, None)
            else:
                # What happened (a taint) explains a block better than what is missing (a gate).
                culprits, negated = formula.culprits(true, false), program.negated
                ranked = (*indexes(culprits & negated), *indexes(culprits & ~negated))
                stateful = tuple(index for index in ranked if index in program.watches)
                violations[number] = Violation(policy, stateful)
        self._last_judged = (facts, violations)
        in_order = [violations[number] for number in sorted(violations)]
        return Verdict(in_order, program, facts | self._unevaluated)

    def still_blocking(
        self, verdict: Verdict, may_hold: int, may_fail: int, must_hold: int = 0, must_fail: int = 0
    ) -> frozenset[str]:
        """The policies that would block the step of `verdict`, whichever way these atoms went."""
        true, false, _ = self.program.truth(verdict.facts)
        true = (true | may_hold | must_hold) & ~must_fail
        false = (false | may_fail | must_fail) & ~must_hold
        raised = verdict.facts >> 2 * self.program.width & ~may_hold & ~may_fail
        return frozenset(
            policy.name
            for policy, formula, atoms in self.policies
            if policy.blocks
            and (
                not formula.passes(true, false)
                or (raised & atoms and not self.program.spares(policy, true, false))
            )
        )

    def moves(self, facts: int, admitting: bool = False, approval: bool = False) -> Moves:
        """What the admission, or else the completion, of a step with these facts does."""
        program = self.program
        answers = _FactAnswers(program, facts, program.by_root["output"] * admitting, approval)
        each = []
        doubts, raised = sum(admitting << index for index, _ in self.meters), 0
        for index, machine in program.each(Machine, program.machines):
            try:
                move = machine.on_admit(answers) if admitting else machine.on_complete(answers)
                doubts |= (admitting and machine.in_doubt(answers)) << index
                if move:
                    each.append(Transitions(index, machine, move))
            except Exception:
                raised |= program.raised(1 << index)
        return Moves(each, doubts, raised)
