"""Says which policies a step's growing text already breaks."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import lru_cache, reduce
from operator import or_

from kyvvu_core.engine import Program, State, Verdict
from kyvvu_core.expressions.checks import Breaks
from kyvvu_core.rules.conditions import ValueTest
from kyvvu_core.rules.fields import Matches
from kyvvu_core.rules.origins import Origins
from kyvvu_core.rules.provenance import HasOrigins
from kyvvu_core.streams.expressions import ExpressionStream, depends_on_text
from kyvvu_core.streams.origins import OriginStream
from kyvvu_core.streams.patterns import PatternStream
from kyvvu_core.vocabulary.step import Step


class TextStream:
    """The text will stand in each of the `fields` of the input of `step`.

    Deny patterns, links, secrets and expressions are followed. Any other test of the input is
    left open.
    """

    def __init__(self, program: Program, step: Step, fields: Collection[str]) -> None:
        self.program = program
        plan = program.plans[step.pair]
        self._still_blocking = lru_cache(maxsize=16)(plan.still_blocking)
        tests = program.each(ValueTest, plan.evaluated)
        self._on_input = sum(1 << index for index, test in tests if test.path[0] == "input")
        # Nothing is held back for a policy that only warns, or is in shadow mode.
        may_block = reduce(or_, (atoms for each, _, atoms in plan.policies if each.blocks), 0)
        followed = plan.evaluated & may_block
        paths = {("input", field) for field in fields}
        denying = program.each(Matches, followed & program.negated)
        regexes = {1 << index: test.regex for index, test in denying if test.path in paths}
        self._pattern_bits, self._patterns = list(regexes), PatternStream(tuple(regexes.values()))
        # These deny a text for what it lacks, so holding text back would hide nothing.
        self._matching_no_text = self._patterns.matching_now()
        self._origins = [
            (index, OriginStream(origins, sink, fields))
            for index, origins in program.each(HasOrigins, followed & ~program.negated)
            for sink in origins.role(step.step_name).sinks
        ]
        self._unfit_to_show = 0
        """The provenance rules that must not see the unfinished end of the text go out."""
        checks = plan.named[step.step_name].checks if plan.named is not None else ()
        self._expressions = {
            1 << index: ExpressionStream(check, step, fields)
            for index, check in checks
            if may_block >> index & 1
            and isinstance(check, Breaks)
            and depends_on_text(check, step, fields, State(program))
        }
        self._on_input |= sum(self._expressions)
        self._broken = 0
        """The checks that the text so far breaks."""

    @property
    def needs_whole_text(self) -> bool:
        """Whether an expression reads the text. What it says of a part does not bind the whole."""
        return bool(self._expressions)

    def add(self, piece: str, text: Callable[[], str], can_hold: bool, state: State) -> None:
        """`text` gives all of it so far, with `piece`."""
        if piece and not can_hold:
            following = self._expressions.items()
            self._broken = sum(bit for bit, each in following if each.breaks(piece, text, state))
        self._patterns.add(piece)
        self._unfit_to_show = 0
        for index, stream in self._origins:
            memory = state.value_of(self.program.atoms[index]) or Origins()
            stream.add(piece, memory)
            if not can_hold and not stream.may_show_unfinished(memory):
                self._unfit_to_show |= 1 << index

    @property
    def unfinished_length(self) -> int:
        return max((stream.unfinished_length for _, stream in self._origins), default=0)

    @property
    def has_too_long_a_link(self) -> bool:
        return any(stream.is_too_long for _, stream in self._origins)

    def blocking(self, verdict: Verdict, may_hold: int, for_good: bool) -> frozenset[str]:
        """The policies that the text breaks as it stands, or with `for_good`, however it goes on.

        `verdict` is that on the step with no text, and `may_hold` are atoms that may yet hold.
        """
        matching, found, failed = self._patterns.matching_for_good(), 0, 0
        if not for_good:
            matching |= self._patterns.matching_now() - self._matching_no_text
            found, failed = self._broken, self._unfit_to_show
        for index, stream in self._origins:
            failed |= stream.has_failed << index
        found |= sum(self._pattern_bits[index] for index in matching)
        either = self._on_input
        return self._still_blocking(verdict, either | may_hold, either, found, failed)

    def forget_findings(self) -> None:
        self._patterns.forget_matches()
        for each in self._expressions.values():
            each.forget_matches()
        for _, stream in self._origins:
            stream.forget_failure()
