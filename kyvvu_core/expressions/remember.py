"""`remember`: values from earlier steps, which expressions look up by name and key."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import orjson

from kyvvu_core.expressions.evaluation import USER_WORDS, Evaluation, Needs, needs_of
from kyvvu_core.expressions.language import Expression, Language
from kyvvu_core.expressions.source import wanted_keys
from kyvvu_core.expressions.values import Failure, Incomplete, for_cel, key_text, storable
from kyvvu_core.rules.conditions import Meter, Surroundings
from kyvvu_core.rules.memory import keep_input, succeeded, why_lost, with_kept_input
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
    lost_seq = 0
    """The last step of which something is lost. It may have replaced any older value."""
    skipped: str | None = None
    """Why the last step that it selected gave no value, if an expression failed."""
    is_full = False

    def __init__(self) -> None:
        self.by_key: dict[str, _Value] = {}
        self.running: dict[int, str] = {}
        """The names of the steps in flight that it selects, by their `seq`."""

    def lose(self, step: Step, why: str) -> None:
        if step.seq >= self.lost_seq:
            self.lost, self.lost_seq = why, step.seq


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

    def digest_behind(self, expressions: Sequence[Expression]) -> str:
        """Changes with any entry or parser's table that these expressions read."""
        tables = self.language.parsers.digest(name for each in expressions for name in each.names)
        return f"{[meter.digest for meter in self.behind(expressions)]}{tables}"

    def reads_user(self, expressions: Sequence[Expression]) -> bool:
        entries = (getattr(meter, "needs", ()) for meter in self.behind(expressions))
        return any("user" in needs for needs in (needs_of(expressions), *entries))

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
            for state in states:
                if state.lost_seq > winner.given_by.seq:
                    raise Incomplete(f"{name} may be out of date, as {state.lost}")
            return _read(name, winner), winner.given_by
        _check_complete(name, states, own_seq)
        return None

    def all_values(self, name: str, around: Surroundings, own_seq: int) -> list[Any]:
        states = self._states(name, around)
        _check_complete(name, states, own_seq)
        if sum(len(state.by_key) for state in states) > MAX_VALUES_LISTED:
            raise Incomplete(f"{name}.values() has more than the limit of {MAX_VALUES_LISTED:,}")
        by_key: dict[str, list[_Value]] = {}
        for state in states:
            for key, value in state.by_key.items():
                by_key.setdefault(key, []).append(value)
        return [_read(name, _winner(found)) for found in by_key.values()]

    def last_skipped(self, name: str, around: Surroundings) -> str | None:
        return next((each.skipped for each in self._states(name, around) if each.skipped), None)

    def _states(self, name: str, around: Surroundings) -> list[Values]:
        states = []
        for entry in self.entries[name]:
            if state := around.value_of(entry):
                if state.is_full:
                    limit = f"{MAX_REMEMBERED // 2**20} MiB"
                    raise Incomplete(f"{name} is past its limit of {limit} in this task")
                states.append(state)
        return states


def _winner(found: list[_Value]) -> _Value:
    """Of the values that several entries have for one key. One kept as `first` replaces none."""
    if replacing := [each for each in found if not each.is_first]:
        return max(replacing[::-1], key=lambda each: each.given_by.seq)
    return min(found, key=lambda each: each.given_by.seq)


def _read(name: str, found: _Value) -> Any:
    if found.failure:
        raise Incomplete(f"{name} could not be read from {found.given_by}: {found.failure}")
    return found.value


def _check_complete(name: str, states: list[Values], own_seq: int | None) -> None:
    """With no `own_seq`, steps that are still running do not matter."""
    for state in states:
        if state.lost:
            raise Incomplete(f"{name} is not known in full, as {state.lost}")
        for seq, step_name in state.running.items() if own_seq is not None else ():
            if seq != own_seq:
                raise Incomplete(
                    f"{name} is not known yet, as {StepRef(seq, step_name)} is running"
                )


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
        if admitting:
            # Another process may be the one that completes it.
            kept: JsonObject = {}
            has_user = step.user is not None and not step.lacks_user
            if "user" in self.needs and has_user and not step.outcome:
                kept[USER_SLOT] = step.user
            if "input" in self.needs:
                kept |= keep_input(self.digest, step, self.needs["input"])
            return kept
        step = with_kept_input(self.digest, with_kept_user(step))
        state = around.value_of(self)
        if self.digest in step.kept or not succeeded(step):
            return {}
        if state and state.is_full:
            return {self.digest: []}
        language = self.memories.language
        run = Evaluation(language, self.memories, self.needs, step, around, MAX_VALUES)
        if run.unreadable:
            is_partial = step.withheld or step.lacks_user  # Another process may have had it whole.
            return {} if is_partial else self._failed([], run.unreadable, is_lost=True)
        try:
            return self._facts(run)
        except Failure as failure:
            is_lost = isinstance(failure, Incomplete) or self._is_meant_for(run.data.get("result"))
            return self._failed([], failure, is_lost)

    def _facts(self, run: Evaluation) -> JsonObject:
        """What to keep: a key, its value and why it has none, for each thing to remember."""
        if self.when and not run.is_true(self.when):
            return {self.digest: []}
        if not self.each:
            return {self.digest: [self._row(run)]}
        if not isinstance(items := run.value(self.each), list):
            raise Failure("each must give a list")
        rows, failed = [], None
        for item in items:
            run.with_item(item)
            try:
                rows.append(self._row(run))
            except Failure as failure:
                failed = failed or failure
        return self._failed(rows, failed, is_lost=True) if failed else {self.digest: rows}

    def _is_meant_for(self, result: Any) -> bool:
        """False for an answer of another sort, such as "Error: not found", which holds no facts."""
        deciding = filter(None, (self.when, self.each, self.key_of))
        keys = wanted_keys([source for each in deciding for source in each.sources], "result")
        if isinstance(result, dict):
            return any(result.get(key) is not None for key in keys or ())
        return isinstance(result, list) and bool(result) and keys is None

    def _failed(self, rows: list[list[Any]], failure: Failure, is_lost: bool) -> JsonObject:
        slot = f"{self.digest} {'lost' if is_lost else 'skipped'}"
        return {self.digest: rows, slot: str(failure), f"{NOT_REMEMBERED}{self.name}": str(failure)}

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
            state.lose(step, why_lost(step))
            return state
        state.size += len(orjson.dumps(rows))
        if state.size > MAX_REMEMBERED:
            state.is_full, state.by_key = True, {}
            return state
        given_by, by_key = StepRef(step.seq, step.step_name), state.by_key
        if cause := step.kept.get(f"{self.digest} lost"):
            state.lose(step, f"{given_by} could not be remembered: {cause}")
        cause = step.kept.get(f"{self.digest} skipped")
        state.skipped = cause and f"{given_by} gave none, because {cause}"
        for key, value, failure in rows:
            # Of steps that overlap, the one that began last has the last word.
            if (old := by_key.get(key)) is None or not (self.first or old.given_by.seq > step.seq):
                by_key[key] = _Value(for_cel(value, MAX_VALUES), failure, given_by, self.first)
        return state
