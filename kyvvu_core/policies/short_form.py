"""Lowers a policy's selectors, `when`, `require`, `limit` and `then: ask` to one rule."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from typing import Any

from pydantic import ConfigDict

from kyvvu_core.expressions.checks import Breaks
from kyvvu_core.expressions.language import RESERVED, Expression, InvalidExpression, Language
from kyvvu_core.expressions.limits import SECONDS_IN, OverLimit
from kyvvu_core.expressions.remember import Entry, Memories
from kyvvu_core.expressions.values import Failure, for_cel
from kyvvu_core.parsers.functions import Parsers
from kyvvu_core.policies.entries import Header, LimitEntry, PolicyEntry, RememberEntry
from kyvvu_core.rules.base import Compared, Rule
from kyvvu_core.rules.conditions import ALWAYS, NEVER, Approved, Condition
from kyvvu_core.vocabulary.capture import checked_json
from kyvvu_core.vocabulary.claims import Terms
from kyvvu_core.vocabulary.conversions import MAX_VALUES
from kyvvu_core.vocabulary.errors import KyvvuValidationError
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.validation import Place, Problem
from kyvvu_core.vocabulary.values import place_text

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


class ShortForm(Rule):
    """A step passes unless it is `selected`, `breaks` the expressions and fails any `rule`.

    With a `limit`, that holds the policy's `when`, and stands in the place of `breaks`.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, defer_build=True)
    selected: Condition
    breaks: Breaks | None
    rule: Rule | None
    asks: bool
    limit: OverLimit | None = None

    @property
    def check(self) -> Breaks | OverLimit | None:
        return self.breaks if self.limit is None else self.limit

    def spares(self) -> Condition:
        """The steps that pass without `rule` being asked."""
        return ~self.selected | (~self.check if self.check is not None else NEVER)

    def passes_unasked(self) -> Condition:
        return self.spares() | (self.rule.passes() if self.rule else NEVER)

    def passes(self) -> Condition:
        return self.passes_unasked() | Approved() if self.asks else self.passes_unasked()

    def explain(self) -> str:
        return "the step keeps to the policy"  # engine/explanation.py says which part it broke.

    def children(self) -> Sequence[tuple[Rule, bool]]:
        return [(self.rule, False)] if self.rule else []

    def compared(self, step: Step) -> Compared | None:
        return self.rule.compared(step) if self.rule else None

    def paths(self) -> Iterator[str]:
        yield from super().paths()
        for expression in self.check.expressions if self.check is not None else ():
            uses = (use.path for source in expression.sources for use in source.uses)
            yield from (".".join(p) for p in uses if p[0] in ("input", "properties") and p[1:])


class Lowering:
    """Compiles one manifest's expressions. Each mistake joins `problems`."""

    def __init__(self, header: Header | None, manifest: str | None, parsers: Parsers) -> None:
        define, remember = (header.define, header.remember) if header else ({}, {})
        self.problems: list[Problem] = []
        self._manifest = manifest
        taken: set[str] = set()
        remember = {n: each for n, each in remember.items() if self._is_free(n, "remember", taken)}
        define = {n: each for n, each in define.items() if self._is_free(n, "define", taken)}
        has_keys = {name: entries[0].key is not None for name, entries in remember.items()}
        self._language = Language(has_keys, define.keys(), parsers)
        self.memories = Memories(self._language)
        for name, written in define.items():
            self._language.defines[name] = self._defined(name, written)
        for name, entries in remember.items():
            for index, entry in enumerate(entries):
                self._add_entry(name, entry, ("remember", name, index))

    def rule(self, entry: PolicyEntry, place: Place) -> Rule:
        """The policy as one rule. One in the long form is that rule itself."""
        rule = entry.rule if entry.rule_type else None
        if rule and not (entry.has_selectors or entry.when is not None or entry.then == "ask"):
            return rule
        judges_all = entry.enforcement_point == "agent_registration" or (
            rule and not entry.has_selectors
        )
        selected = ALWAYS if judges_all else entry.selected()
        when = self._compiled(entry.when, (*place, "when"))
        required = [
            self._compiled(text, (*place, "require", index))
            for index, text in enumerate(entry.require or ())
        ]
        requires = tuple(filter(None, required))
        asks = entry.then == "ask"
        if entry.limit:
            terms = self._terms(entry, entry.limit)
            limit = OverLimit(
                selected, terms, when, *self._parts(entry.limit, place), self.memories
            )
            return ShortForm.model_construct(
                selected=selected, breaks=None, rule=None, asks=asks, limit=limit
            )
        breaks = Breaks(selected, when, requires, self.memories) if when or requires else None
        return ShortForm.model_construct(selected=selected, breaks=breaks, rule=rule, asks=asks)

    def _terms(self, entry: PolicyEntry, limit: LimitEntry) -> Terms:
        name = json.dumps([self._manifest, entry.name] if entry.id is None else str(entry.id))
        window = int(limit.window[:-1]) * SECONDS_IN[limit.window[-1]] if limit.window else None
        most, counts_after = Decimal(repr(limit.max)), limit.sum_after is not None
        return Terms(name, entry.name, self._manifest, limit.scope, most, window, counts_after)

    def _parts(
        self, limit: LimitEntry, place: Place
    ) -> tuple[Expression | None, Expression | None]:
        """Its `per`, and its amount."""
        place = (*place, "limit")
        per = self._compiled(_as_one(limit.per), (*place, "per"), is_condition=False)
        before = self._compiled(limit.sum, (*place, "sum"), is_condition=False)
        after = self._compiled(limit.sum_after, (*place, "sum_after"), ("result",), False)
        return per, before or after

    def _is_free(self, name: str, section: str, taken: set[str]) -> bool:
        if not _NAME.fullmatch(name):
            mistake = "is no name. Use letters, digits and _, and begin with a letter"
        elif name in RESERVED or name in taken:
            mistake = "is taken. Choose another name"
        else:
            taken.add(name)
            return True
        self.problems.append(Problem((section, name), f"{section}: {name!r} {mistake}."))
        return False

    def _defined(self, name: str, written: Any) -> Any:
        if isinstance(written, str):
            return self._compiled(written, ("define", name), is_condition=False)
        try:
            return for_cel(checked_json(written, f"define.{name}"), MAX_VALUES)
        except KyvvuValidationError as error:
            self.problems.append(Problem(("define", name), f"{error}."))
        except Failure as failure:
            self.problems.append(Problem(("define", name), f"define.{name}: {failure}."))
        return None

    def _add_entry(self, name: str, entry: RememberEntry, place: Place) -> None:
        if (entry.key is not None) != self._language.lookups[name]:
            text = f"remember.{name}: either all its entries have a key, or none has."
            self.problems.append(Problem(place, text))
        inside = ("result", "item") if entry.each is not None else ("result",)
        key = _as_one(entry.key)
        value = entry.value if entry.value is not None else "result"
        when = self._compiled(entry.when, (*place, "when"), ("result",))
        each = self._compiled(entry.each, (*place, "each"), ("result",), is_condition=False)
        key_of = self._compiled(key, (*place, "key"), inside, is_condition=False)
        if value_of := self._compiled(value, (*place, "value"), inside, is_condition=False):
            parts = (when, each, key_of, value_of, entry.first, self.memories)
            self.memories.entries[name].append(
                Entry(entry.selected(), self._manifest, name, *parts)
            )

    def _compiled(
        self, text: str | None, place: Place, names: Collection[str] = (), is_condition: bool = True
    ) -> Expression | None:
        try:
            return None if text is None else self._language.compile(text, names, is_condition)
        except InvalidExpression as invalid:
            self.problems += [
                Problem(place, f"{place_text(place)}: {each.text}", (text or "", each.at))
                for each in invalid.mistakes
            ]
            return None


def _as_one(code: str | list[str] | None) -> str | None:
    """A list of expressions is the expression of that list."""
    return f"[{', '.join(code)}]" if isinstance(code, list) else code
