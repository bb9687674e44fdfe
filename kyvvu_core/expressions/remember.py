"""`remember`: values from earlier steps, which expressions look up by name and key."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import orjson

from kyvvu_core.expressions.evaluation import USER_WORDS, Evaluation, Needs, needs_of
from kyvvu_core.expressions.language import Expression, Language
from kyvvu_core.expressions.values import Failure, for_cel, key_text, storable
from kyvvu_core.rules.conditions import Meter, Surroundings
from kyvvu_core.rules.memory import succeeded, why_lost
from kyvvu_core.vocabulary.conversions import MAX_VALUES
from kyvvu_core.vocabulary.step import NOT_REMEMBERED, Step, StepRef
from kyvvu_core.vocabulary.user import USER_SLOT, with_kept_user
from kyvvu_core.vocabulary.values import JsonObject

MAX_REMEMBERED = 64 * 2**20
"""The bytes of JSON that one entry keeps in one task, replaced values included."""
MAX_VALUES_LISTED = 10_000


class _Value(NamedTuple):
    value: Any
    failure: str | None
    given_by: StepRef
    is_first: bool


class Values:
    """What one entry remembers of one task."""

    size = 0
    lost: str | None = None
    """Why a value may be missing."""
    is_full = False

    def __init__(self) -> None:
        self.by_key: dict[str, _Value] = {}
        self.running: dict[int, str] = {}
        """The names of the steps in flight that it selects, by their `seq`."""


class Memories:
    """The entries of one manifest's `remember`, by name."""

    def __init__(self, language: Language) -> None:
        self.language = language
        self.entries: dict[str, list[Entry]] = {name: [] for name in language.lookups}

    def behind(self, expressions: Iterable[Expression]) -> tuple[Meter, ...]:
        """The meters that these expressions read, directly or by way of an entry."""
        found: dict[str, Meter] = {}
        pending, seen = list(expressions), set[str]()
        while pending:
            for name in sorted(pending.pop().names - seen):
                seen.add(name)
                if name == "said":
                    found[USER_WORDS.key] = USER_WORDS
                for entry in self.entries.get(name, ()):
                    found[entry.key] = entry
                    pending += entry.expressions
        return tuple(found.values())

    def find(
        self, name: str, key: str, around: Surroundings, own_seq: int
    ) -> tuple[Any, StepRef] | None:
        """None means known to be absent. If that is not known, this fails."""
        states = self._states(name, around)
        winner = None
        for state in states:
            if found := state.by_key.get(key):
                winner = _winner([winner, found]) if winner else found
        if winner:
            if winner.is_first:
                _check_complete(name, states, None)  # An earlier value would have won.
            return _read(name, winner), winner.given_by
        _check_complete(name, states, own_seq)
        return None

    def all_values(self, name: str, around: Surroundings, own_seq: int) -> list[Any]:
        states = self._states(name, around)
        _check_complete(name, states, own_seq)
        if sum(len(state.by_key) for state in states) > MAX_VALUES_LISTED:
            raise Failure(f"{name}.values() has more than the limit of {MAX_VALUES_LISTED:,}")
        by_key: dict[str, list[_Value]] = {}
        for state in states:
            for key, value in state.by_key.items():
                by_key.setdefault(key, []).append(value)
        return [_read(name, _winner(found)) for found in by_key.values()]

    def _states(self, name: str, around: Surroundings) -> list[Values]:
        states = []
        for entry in self.entries[name]:
            if state := around.value_of(entry):
                if state.is_full:
                    limit = f"{MAX_REMEMBERED // 2**20} MiB"
                    raise Failure(f"{name} is past its limit of {limit} in this task")
                states.append(state)
        return states


def _winner(found: list[_Value]) -> _Value:
    """Of the values that several entries have for one key. One kept as `first` replaces none."""
    if replacing := [each for each in found if not each.is_first]:
        return max(replacing[::-1], key=lambda each: each.given_by.seq)
    return min(found, key=lambda each: each.given_by.seq)


def _read(name: str, found: _Value) -> Any:
    if found.failure:
        raise Failure(f"{name} could not be read from {found.given_by}: {found.failure}")
    return found.value


def _check_complete(name: str, states: list[Values], own_seq: int | None) -> None:
    """With no `own_seq`, steps that are still running do not matter."""
    for state in states:
        if state.lost:
            raise Failure(f"{name} is not known in full, as {state.lost}")
        for seq, step_name in state.running.items() if own_seq is not None else ():
            if seq != own_seq:
                raise Failure(f"{name} is not known yet, as {StepRef(seq, step_name)} is running")


@dataclass(frozen=True)
class Entry(Meter):
    """One entry of a name under `remember`. Its state is a `Values`, or None."""

    manifest: str | None
    name: str
    when: Expression | None
    each: Expression | None
    key_of: Expression | None
    value_of: Expression
    first: bool
    memories: Memories = field(repr=False, compare=False)
    start = None
    keeps = knows_withheld = True
    knows_polarity = False

    @cached_property
    def expressions(self) -> list[Expression]:
        return [each for each in (self.when, self.each, self.key_of, self.value_of) if each]

    @cached_property
    def needs(self) -> Needs:
        return needs_of(self.expressions)

    def uses(self) -> tuple[Meter, ...]:
        return self.memories.behind(self.expressions)

    def holds(self, state: Any, step: Step) -> bool:
        return True

    def keep(self, step: Step, admitting: bool, around: Surroundings) -> JsonObject:
        input_slot = f"{self.digest} input"
        if admitting:
            # Another process may be the one that completes it.
            kept: JsonObject = {}
            if step.outcome:
                return kept
            if "user" in self.needs and step.user is not None and not step.lacks_user:
                kept[USER_SLOT] = step.user
            if "input" in self.needs and step.knows(("input",)):
                given, keys = step.input or {}, self.needs["input"]
                kept[input_slot] = (
                    given if keys is None else {k: given[k] for k in keys if k in given}
                )
            return kept
        step = with_kept_user(step)
        if input_slot in step.kept and not step.knows(("input",)):
            withheld = tuple(path for path in step.withheld if path != ("input",))
            step = step._replace(input=step.kept[input_slot], withheld=withheld)
        state = around.value_of(self)
        if self.digest in step.kept or not succeeded(step):
            return {}
        if state and state.is_full:
            return {self.digest: []}
        language = self.memories.language
        run = Evaluation(language, self.memories, self.needs, step, around, MAX_VALUES)
        if len(run.data) < len(self.needs):
            return {}
        try:
            return {self.digest: self._rows(run)}
        except Failure as failure:
            return {self.digest: [], f"{NOT_REMEMBERED}{self.name}": str(failure)}

    def _rows(self, run: Evaluation) -> list[list[Any]]:
        """A key, its value and why it has none, for each thing to remember."""
        if self.when and not run.is_true(self.when):
            return []
        if not self.each:
            return [self._row(run)]
        if not isinstance(items := run.value(self.each), list):
            raise Failure("each must give a list")
        rows = []
        for item in items:
            run.with_item(item)
            rows.append(self._row(run))
        return rows

    def _row(self, run: Evaluation) -> list[Any]:
        key = key_text(run.value(self.key_of)) if self.key_of else ""
        try:
            return [key, storable(run.value(self.value_of)), None]
        except Failure as failure:
            return [key, None, str(failure)]

    def admit(self, state: Values | None, step: Step) -> Values:
        state = state or Values()
        state.running[step.seq] = step.step_name
        return state

    def complete(self, state: Values | None, step: Step) -> Values:
        state = state or Values()
        state.running.pop(step.seq, None)
        if not succeeded(step) or state.is_full:
            return state
        if (rows := step.kept.get(self.digest)) is None:
            state.lost = state.lost or why_lost(step)
            return state
        state.size += len(orjson.dumps(rows))
        if state.size > MAX_REMEMBERED:
            state.is_full, state.by_key = True, {}
            return state
        given_by, by_key = StepRef(step.seq, step.step_name), state.by_key
        for key, value, failure in rows:
            # Of steps that overlap, the one that began last has the last word.
            if (old := by_key.get(key)) is None or not (self.first or old.given_by.seq > step.seq):
                by_key[key] = _Value(for_cel(value, MAX_VALUES), failure, given_by, self.first)
        return state
