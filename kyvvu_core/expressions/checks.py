"""A policy's `when` and `require`, as one question about the steps that it selects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from kyvvu_core.expressions.evaluation import Evaluation, Needs, needs_of
from kyvvu_core.expressions.language import Expression, InvalidExpression, Language
from kyvvu_core.expressions.remember import Memories
from kyvvu_core.expressions.source import Source
from kyvvu_core.expressions.values import Failure
from kyvvu_core.parsers.functions import parser_type
from kyvvu_core.rules.conditions import Check, Compared, Finding, Meter, Screen, Surroundings
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.step import Step

_VALUES_SHOWN = 8
_GROUPS = 16


@dataclass(frozen=True)
class Breaks(Check):
    """Holds if `when` is true, unless there are `requires` and all of them are true too."""

    when: Expression | None
    requires: tuple[Expression, ...]
    memories: Memories = field(repr=False, compare=False)

    @cached_property
    def key(self) -> str:
        return f"{self!r} with {self.memories.digest_behind(self.expressions)}"

    @cached_property
    def expressions(self) -> tuple[Expression, ...]:
        return (self.when, *self.requires) if self.when else self.requires

    @cached_property
    def needs(self) -> Needs:
        return needs_of(self.expressions)

    @cached_property
    def parser_names(self) -> set[str]:
        return self.memories.language.parsers_in(self.expressions)

    @property
    def reads_user(self) -> bool:
        return self.memories.reads_user(self.expressions)

    def uses(self) -> tuple[Meter, ...]:
        return self.memories.behind(self.expressions)

    def holds(self, state: Surroundings, step: Step) -> bool:
        run = self._evaluation(step, state)
        if self.when and not run.is_true(self.when):
            return False
        # Each is evaluated, since one that fails is worse than one that is false.
        answers = [run.is_true(each) for each in self.requires]
        return not (answers and all(answers))

    @classmethod
    def screen(cls, checks: Sequence[Any]) -> Screen | None:
        """One joined expression finds the few that may hold, in a fraction of the time.

        It gives a number with one bit for each group of checks.
        """
        memories = checks[0].memories
        if len(checks) < 2 or any(each.memories is not memories for each in checks):
            return None
        language, needs = (
            memories.language,
            needs_of(x for each in checks for x in each.expressions),
        )
        groups = [checks[bit::_GROUPS] for bit in range(min(len(checks), _GROUPS))]
        passing = (" && ".join(each._code_of_passing() for each in group) for group in groups)
        code = " + ".join(f"({each} ? 0 : {1 << bit})" for bit, each in enumerate(passing))
        try:
            joined = Expression(Source(""), {}, code, language.program_with_shared_calls(code))
        except InvalidExpression:
            return None  # Together they are past one of CEL's limits.

        def suspects(step: Step, around: Surroundings) -> Sequence[int]:
            bits = Evaluation(language, memories, needs, step, around).value(joined)
            return [at for at in range(len(checks)) if bits >> at % _GROUPS & 1] if bits else ()

        return suspects

    def _code_of_passing(self) -> str:
        # On lines of their own, as one may end in a comment.
        required = " && ".join(f"({each.code}\n)" for each in self.requires) or "false"
        return f"(({self.when.code}\n) ? ({required}) : true)" if self.when else required

    def findings(self, state: Surroundings, step: Step) -> Iterator[Finding]:
        for expression in self.expressions:
            run, is_when = self._evaluation(step, state), expression is self.when
            try:
                if run.is_true(expression) != (is_when and not self.requires):
                    continue
                reason = f"{expression.text} is {'true' if is_when else 'false'}"
            except Failure as failure:
                reason = f"{expression.text} failed, because {failure}"
            cause, values = run.cause, tuple(self._values(expression, run))
            yield Finding(reason, next(iter(values), None), cause, values, expression.text)
            yield from map(Finding, run.notes)
            if is_when:
                return

    def _values(self, expression: Expression, run: Evaluation) -> Iterator[Compared]:
        """The parts of an expression that are data, with their values."""
        language = self.memories.language
        if any(parser_type(name).reads_secrets for name in language.parsers_in([expression])):
            return
        for text in list(dict.fromkeys(_data_in(expression.source, language)))[:_VALUES_SHOWN]:
            with suppress(Failure, InvalidExpression):
                yield Compared(text, _plain(captured(run.value(_compiled(language, text)))))

    def _evaluation(self, step: Step, around: Surroundings) -> Evaluation:
        return Evaluation(self.memories.language, self.memories, self.needs, step, around)


def _data_in(source: Source, language: Language) -> Iterator[str]:
    parsed = set(source.calls_of(language.parser_names))
    for use in source.uses:
        name = use.path[0]
        if name in language.lookups or use in parsed:
            yield source.call_text(use)
        elif name in ("input", "properties", "user", "agent") or name in language.defines:
            yield source.path_text(use)


@lru_cache(maxsize=1024)
def _compiled(language: Language, text: str) -> Expression:
    return language.compile(text)


def _plain(value: Any) -> Any:
    """`1500`, as it was probably written, and not `1500.0`."""
    return int(value) if type(value) is float and value.is_integer() else value
