"""Runs expressions on one step, and answers what they ask while they run."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timezone
from fractions import Fraction
from typing import Any, Protocol

from kyvvu_core.expressions.language import Expression, Language, running
from kyvvu_core.expressions.messages import run_failure
from kyvvu_core.expressions.source import wanted_keys
from kyvvu_core.expressions.values import Failure, Incomplete, for_cel, key_text
from kyvvu_core.parsers.base import Explained
from kyvvu_core.parsers.functions import parser_type
from kyvvu_core.rules.conditions import Surroundings
from kyvvu_core.rules.memory import UserWords
from kyvvu_core.vocabulary.step import Step, StepRef

MAX_VALUES_READ = 20_000
"""Of one name, by a policy. Comparing each of them with each still takes under a few seconds."""
MAX_LISTED_IN_ALL = 100_000
"""By all the calls of `values()` in one expression, since CEL converts the list each time."""
USER_WORDS = UserWords()
Needs = Mapping[str, Collection[str] | None]
"""The names that expressions read, each with its keys that they read, or None for all."""
_READABLE = ("input", "properties", "step", "user", "agent", "now", "result")


class Lookups(Protocol):
    """The names under a manifest's `remember`. `own_seq` is a step that is being remembered."""

    def find(
        self, name: str, key: str, around: Surroundings, own_seq: int
    ) -> tuple[Any, StepRef] | None: ...

    def all_values(self, name: str, around: Surroundings, own_seq: int) -> list[Any]: ...

    def last_skipped(self, name: str, around: Surroundings) -> str | None: ...


def needs_of(expressions: Iterable[Expression]) -> Needs:
    sources = [source for each in expressions for source in each.sources]
    used = {name for source in sources for name in source.names}
    return {name: wanted_keys(sources, name) for name in _READABLE if name in used}


class Evaluation:
    """Only what `needs` names is converted for CEL, so an argument that nobody reads is free."""

    cause: StepRef | None = None
    """The step that gave the last remembered value that was read."""
    unreadable: Failure | None = None
    """Why one of the names that it needs has no value."""
    notes: tuple[str, ...] = ()
    """What the parsers said about their answers."""
    _listed = 0

    def __init__(
        self,
        language: Language,
        lookups: Lookups,
        needs: Needs,
        step: Step,
        around: Surroundings,
        limit: int = MAX_VALUES_READ,
    ) -> None:
        self._language, self._lookups, self._step, self._around = language, lookups, step, around
        self._defined: dict[str, Any] = {}
        self._failures: dict[str, Failure] = {}
        """Why a name has no value, or a call failed, by the word that stands in CEL's error."""
        self._absent: str | None = None
        self.data = {}
        for name, keys in needs.items():
            try:
                self.data[name] = for_cel(self._value_of(name, keys), limit)
            except Failure as failure:
                self._failures[f'name "{name}"'] = self.unreadable = failure
        self._activation = language.runtime.Activation(self.data)

    def _value_of(self, name: str, keys: Collection[str] | None) -> Any:
        step = self._step
        if name == "now":
            return datetime.fromtimestamp(step.at, timezone.utc)
        if name == "step":
            return {"name": step.step_name, "kind": step.kind, "verb": step.verb}
        if name == "agent":
            return self._around.context.agent_record
        if name == "user":
            if step.lacks_user and (keys is None or set(keys) != {"id"}):
                raise Failure("no more of the user is known than the id, since no more is stored")
            return step.user
        root = ("output", "result") if name == "result" else (name,)
        if step.withheld:
            paths = [root] if keys is None else [(*root, key) for key in keys]
            if not all(map(step.knows, paths)):
                raise Failure(f"{name} was not stored, or is too large")
        if name == "input":
            value = step.input or {}
        else:
            value = step.final_properties if name == "properties" else step.value(root)
        if keys is None or type(value) is not dict:
            return value
        return {key: value[key] for key in keys if key in value}

    def with_item(self, item: Any) -> None:
        """Go on to the next `item` of an entry's `each`."""
        self._activation = self._language.runtime.Activation({**self.data, "item": item})

    def is_true(self, expression: Expression) -> bool:
        self._listed = 0
        if type(value := self.value(expression)) is not bool:
            raise Failure("its result is neither true nor false")
        return value

    def value(self, expression: Expression) -> Any:
        """Raises `Failure`."""
        token = running.set(self)
        try:
            result = expression.program.eval(self._activation)
            value = result.plain_value()
        except Exception as error:
            raise self._explained(str(error), expression) from None
        finally:
            running.reset(token)
        if type(value) is str and result.type().name() == "ERROR":
            raise self._explained(value, expression)
        return value

    def _explained(self, error: str, expression: Expression) -> Failure:
        for word, cause in self._failures.items():
            if word in error:
                return cause
        if "Iteration budget" in error:
            return Incomplete("it loops more than the limit of 10,000 times")
        if "SELECT to non-message" in error or "null_type" in error:
            if "user" in expression.names and self._step.user is None:
                return Failure("there is no user: name one with kv.acting_for")
            if self._absent:
                return Failure(self._why_absent(self._absent))
        written = {token.text.strip("'\"`") for each in expression.sources for token in each.tokens}
        return Failure(run_failure(error, written))

    def _why_absent(self, name: str) -> str:
        such = "such " if self._language.lookups[name] else ""
        advice = self._lookups.last_skipped(name, self._around) or "look it up first"
        return f"no {such}{name} is remembered: {advice}"

    def call(self, function: str, name: str, *arguments: Any) -> Any:
        """CEL calls this for each of our functions."""
        try:
            return getattr(self, f"_{function}")(name, *arguments)
        except Failure as failure:
            word = f"<failure {len(self._failures)}>"
            self._failures[word] = failure
            raise ValueError(word) from None

    def _define(self, name: str) -> Any:
        if name not in self._defined:
            defined = self._language.defines[name]
            self._defined[name] = self.value(defined) if type(defined) is Expression else defined
        return self._defined[name]

    def _look_up(self, name: str, *key: Any) -> Any:
        text = key_text(key[0]) if key else ""
        if found := self._lookups.find(name, text, self._around, self._step.seq):
            value, self.cause = found
            return value
        self._absent = name
        return None

    def _all_values(self, name: str) -> list[Any]:
        if self._listed <= MAX_LISTED_IN_ALL:
            values = self._lookups.all_values(name, self._around, self._step.seq)
            self._listed += len(values)
        if self._listed > MAX_LISTED_IN_ALL:
            raise Incomplete(
                f"its calls of values() list more than the limit of {MAX_LISTED_IN_ALL:,} in all: "
                f"look up by key, or call {name}.values() once with cel.bind"
            )
        return values

    def _said(self, _: str, value: str | float) -> bool:
        words = self._around.value_of(USER_WORDS)
        if words and words.says(value):
            return True
        if words and words.lost:
            raise Incomplete(f"the user's words are not known in full, as {words.lost}")
        return False

    def _parse(self, name: str, *arguments: Any) -> Any:
        choices = parser_type(name).choices if arguments[1:] else ()
        if choices and arguments[1] not in choices:
            raise Failure(f"the second argument of {name}() is not one that it knows")
        try:
            found = self._language.parsers.answer(name, arguments, self._step, self._around.context)
        except Exception as error:  # Its text could hold a value of the step.
            raise Failure(f"{name}() could not read it ({type(error).__name__})") from None
        if not isinstance(found, Explained):
            return found
        if found.note and found.note not in self.notes:
            self.notes += (found.note,)
        return found.answer

    def _search_input(self, name: str, kind: str) -> Any:
        """The input goes straight to the parser, so CEL's limits on values do not bind it."""
        return self._parse(name, self._value_of("input", None), kind)

    def _fail(self, _: str, cause: str) -> None:
        raise Failure(cause)

    def _sum(self, _: str, amounts: list[Any]) -> float:
        """Each is added as it was written, so that 0.1 is one tenth."""
        if not all(type(each) in (int, float) and math.isfinite(each) for each in amounts):
            raise Failure("sum adds only numbers")
        return float(sum(Fraction(repr(each)) for each in amounts))
