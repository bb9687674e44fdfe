"""Rules on what the task has already done: taints, order and predicates."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kyvvu_core.rules.base import (
    Compared,
    Kind,
    Kinds,
    OutputFilter,
    PropertyFilter,
    Rule,
    TargetedRule,
    VerbName,
    step_text,
)
from kyvvu_core.rules.conditions import (
    AllOf,
    Answers,
    AnyOf,
    Condition,
    Finding,
    Machine,
    Move,
    ValueTest,
)
from kyvvu_core.rules.matching import COMPLETED, IsOrLists, OneOf, Since, kind_in, step_matching
from kyvvu_core.rules.payloads import RETURN_FIELDS, is_only_text, values_in_rows
from kyvvu_core.vocabulary.step import HAS_MORE_TEXT, Step
from kyvvu_core.vocabulary.values import JsonObject, Path

_RESULT = ("output", "result")
_MORE_TEXT = OneOf(("output", HAS_MORE_TEXT), (True,))
_FAILED = OneOf(("output", "status"), ("failed",))


class StepNotAfter(TargetedRule):
    """A target violates if any earlier step, even a blocked one, has a forbidden kind."""

    rule_type = "step_not_after"
    forbidden_predecessor_kinds: Kinds
    target_verb: VerbName | None = None

    def requirement(self) -> Condition:
        return ~Since(kind_in(self.forbidden_predecessor_kinds))

    def explain(self) -> str:
        return f"no {step_text(self.forbidden_predecessor_kinds)} comes earlier in the task"


@dataclass(frozen=True)
class OnlyText(ValueTest):
    """Holds if the result is text where these keys would lead into it."""

    keys: Path

    def holds(self, value: Any) -> bool:
        return is_only_text(value, self.keys)


@dataclass(frozen=True)
class Lacks(OnlyText):
    """Holds if the result has no such field."""

    def holds(self, value: Any) -> bool:
        return not values_in_rows(value, self.keys)


@dataclass(frozen=True)
class InSomeRow(IsOrLists):
    """Holds if the keys lead to a match through the result's lists."""

    keys: Path

    def holds(self, value: Any) -> bool:
        return any(map(super().holds, values_in_rows(value, self.keys)))


@dataclass(frozen=True)
class Mentions(ValueTest):
    """Holds if the value is text that has all of these, in any letter case."""

    words: tuple[str, ...]

    def holds(self, value: Any) -> bool:
        return isinstance(value, str) and all(word.lower() in value.lower() for word in self.words)


@dataclass(frozen=True)
class MayHaveMatched(Since):
    """Remembers a step whose result may hide a match in text. That counts against the agent."""

    fields: str = ""
    explains = True

    def holds(self, state: bool) -> bool:
        return state and self.negated

    def findings(self, state: bool, step: Step) -> Iterator[Finding]:
        if state:
            cause = "an earlier result is only text, or was not stored"
            yield Finding(f"{self.fields} is unknown, as {cause} ({RETURN_FIELDS})")


def seen_with_output(step: Condition, output: JsonObject, into_lists: bool = False) -> Condition:
    """Holds once a step that meets `step` has had an output that matches the filter."""
    known, possible, hidden = [step], [step], {}
    for key, value in output.items():
        matches = step_matching(output={key: value}, into_lists=into_lists)
        root, *keys = key.split(".")
        if root == "result" and keys:
            path = tuple(keys)
            is_text = OnlyText(_RESULT, path) | (_MORE_TEXT & Lacks(_RESULT, path))
            hidden[f"output.{key}"] = is_text
            if into_lists:
                in_error = _FAILED & Mentions(("output", "error"), (keys[-1], str(value)))
                matches = matches | InSomeRow(_RESULT, value, path) | in_error
            known.append(matches & ~is_text)
            possible.append(matches | is_text)
        else:
            known.append(matches)
            possible.append(matches)
    if not hidden:
        return Since(AllOf(tuple(known)))
    in_doubt = AllOf((*possible, AnyOf(tuple(hidden.values()))))
    return Since(AllOf(tuple(known))) | MayHaveMatched(in_doubt, fields=" or ".join(hidden))


class TaintedPathBlock(TargetedRule):
    """A target violates if one earlier step meets all the `taint_` params.

    Attempts count, and nothing clears a taint. In both filters a list in the step also matches
    if one of its items does, and `result.<field>` looks in each row of a list. While a step that
    could match `taint_output_filter` is running, the task counts as tainted. It is also tainted by
    a result that is only text, where the filter asks for one of its fields, and by an error that
    names the field and its value. Name the tools that you mean in `taint_property_filter`.
    """

    rule_type = "tainted_path_block"
    taint_kind: Kind
    taint_verb: VerbName | None = None
    taint_property_filter: PropertyFilter = {}
    taint_output_filter: OutputFilter = {}
    target_verb: VerbName | None = None

    def requirement(self) -> Condition:
        properties = self.taint_property_filter
        source = step_matching([self.taint_kind], self.taint_verb, properties, into_lists=True)
        return ~seen_with_output(source, self.taint_output_filter, into_lists=True)

    def explain(self) -> str:
        filters = self.taint_property_filter, self.taint_output_filter
        return f"no {step_text([self.taint_kind], self.taint_verb, *filters)} comes earlier"


@dataclass(frozen=True)
class Subsequence(Machine):
    """Holds once the path has these steps in order. The state is how many it has."""

    steps: tuple[Condition, ...]

    def watched(self) -> list[Condition]:
        return list(self.steps)

    def holds(self, state: int) -> bool:
        return state == len(self.steps)

    def on_admit(self, step: Answers) -> Move | None:
        fits = {
            index
            for index, wanted in enumerate(self.steps)
            if step.meets(wanted, if_unknown=self.negated)
        }
        return (lambda seen, _: seen + (seen in fits)) if fits else None


class SequenceForbidden(Rule):
    """Violated if the kinds of the path, this step included, hold the sequence in order.

    Gaps are allowed. So once the whole sequence is on record, every later step violates,
    `task.end` included.
    """

    rule_type = "sequence_forbidden"
    forbidden_sequence: Kinds

    def passes(self) -> Condition:
        steps = tuple(kind_in([kind]) for kind in self.forbidden_sequence)
        return ~(Subsequence(steps) | (Subsequence(steps[:-1]) & steps[-1]))

    def explain(self) -> str:
        return f"the path does not hold {', then '.join(self.forbidden_sequence)}"


class HistoryContains(Rule):
    """Passes if one earlier step meets all that is given.

    With `count_attempts: false` that step must have completed. Where `output_filter` asks for a
    field of a result that is only text, the step matches only under a `not`.
    """

    rule_type = "history_contains"
    kind: Kind
    count_attempts: bool
    verb: VerbName | None = None
    property_filter: PropertyFilter = {}
    output_filter: OutputFilter = {}

    def passes(self) -> Condition:
        wanted = step_matching([self.kind], self.verb, self.property_filter)
        wanted = wanted if self.count_attempts else wanted & COMPLETED
        return seen_with_output(wanted, self.output_filter)

    def explain(self) -> str:
        wanted = step_text([self.kind], self.verb, self.property_filter, self.output_filter)
        return f"a {'' if self.count_attempts else 'completed '}{wanted} comes earlier"


class CurrentIs(Rule):
    """Passes if this step meets all that is given. Any other step violates."""

    rule_type = "current_is"
    kind: Kind
    verb: VerbName | None = None
    property_filter: PropertyFilter = {}

    def passes(self) -> Condition:
        return step_matching([self.kind], self.verb, self.property_filter)

    def explain(self) -> str:
        return f"the step is a {step_text([self.kind], self.verb, self.property_filter)}"

    def compared(self, step: Step) -> Compared:
        return Compared("kind", step.kind)
