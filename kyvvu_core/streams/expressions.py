"""Judges a policy's expressions on a growing text, for a stream that cannot hold a piece back.

The text so far is judged as if it were whole, with one exception: a test that only waits for more,
such as a required `input.text.contains("Sources:")`, counts as met. So the expressions are taken
apart at `&&`, `||` and `!`. A test against a constant text becomes a pattern, which reads each
character once. Any other test reads the text so far again with each piece.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import re2

from kyvvu_core.expressions.checks import Breaks
from kyvvu_core.expressions.evaluation import Evaluation, needs_of
from kyvvu_core.expressions.language import Expression, InvalidExpression
from kyvvu_core.expressions.source import Token, on_one_line
from kyvvu_core.expressions.values import Failure
from kyvvu_core.parsers.functions import READ_THE_PROJECT
from kyvvu_core.rules.conditions import Surroundings
from kyvvu_core.streams.patterns import PatternStream
from kyvvu_core.vocabulary.step import Step

# These match a test's shape: its tokens with no spaces, `"` for a text and `0` for a number.
_TEXT = r"input\.(?P<field>\w+)(?P<lower>\.lowerAscii\(\))?"
_AGAINST_A_CONSTANT = re.compile(rf'{_TEXT}(?:\.(?P<method>\w+)\("\)|==")')
_WITH_ANY_PART = re.compile(rf"{_TEXT}\.(?:contains|endsWith)\([\w.]+\)")
_SIZE = re.compile(r"(?:size\(input\.(\w+)\)|input\.(\w+)\.size\(\))([<>])=?0")
_AS_PATTERN = {"contains": "{}", "startsWith": r"\A{}", "endsWith": r"{}\z", None: r"\A{}\z"}
_START_ANCHOR = re.compile(r"(?<![\[\\])\^|\\A")
_COMPARISONS = frozenset(("==", "!=", "<", "<=", ">", ">=", "in"))
_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


def reads_text(expressions: Sequence[Expression], fields: Collection[str]) -> bool:
    keys = needs_of(expressions).get("input", ())
    is_searched = any(each.searches_input for each in expressions)
    return keys is None or is_searched or any(field in keys for field in fields)


def depends_on_text(
    check: Breaks, step: Step, fields: Collection[str], around: Surroundings
) -> bool:
    """Not if its `when` is false for this step, whatever the text and whenever it is asked."""
    when, language = check.when, check.memories.language
    changing = {"now", "said", *READ_THE_PROJECT, *language.lookups}
    if when and not reads_text([when], fields) and when.names.isdisjoint(changing):
        with suppress(Failure):
            if not Evaluation(language, check.memories, needs_of([when]), step, around).is_true(
                when
            ):
                return False
    return reads_text(check.expressions, fields)


class ExpressionStream:
    """One check's view of a text that stands in each of the `fields` of the input of `step`."""

    def __init__(self, check: Breaks, step: Step, fields: Collection[str]) -> None:
        self._check, self._step, self._fields = check, step, fields
        self._language = check.memories.language
        self._patterns: list[tuple[PatternStream, bool]] = []
        """Each with whether a match is wanted. The code reads their answers from `item`."""
        self._passes: Expression | None = None

    def breaks(self, piece: str, text: Callable[[], str], around: Surroundings) -> bool:
        """Take one more piece. `text` gives all so far."""
        passes = self._passes = self._passes or self._compiled()
        answers = []
        for stream, is_wanted in self._patterns:
            stream.add(piece)
            answers.append(bool(stream.matching_now()) or (is_wanted and stream.is_under_way()))
        step, needs = self._step, needs_of([passes])
        if reads_text([passes], self._fields):
            step = step._replace(input=(step.input or {}) | dict.fromkeys(self._fields, text()))
        run = Evaluation(self._language, self._check.memories, needs, step, around)
        run.with_item(answers)
        try:
            return not run.is_true(passes)
        except Failure:
            return True

    def forget_matches(self) -> None:
        for stream, is_wanted in self._patterns:
            if not is_wanted:
                stream.forget_matches()

    def _compiled(self) -> Expression:
        when, requires = self._check.when, self._check.requires
        code = " && ".join(self._code(each.source.tokens, True) for each in requires) or "false"
        if when:
            code = f"{self._code(when.source.tokens, False)} ? {code} : true"
        try:
            return self._language.compile(code, ("item",))
        except InvalidExpression:  # It is past a limit, and nothing but stopping is safe.
            return self._language.compile("false")

    def _code(self, tokens: list[Token], wanted: bool) -> str:
        """The code for a part of an expression, whose value must be `wanted` for a step to pass."""
        outer = _outside_brackets(tokens)
        marks = [tokens[at].text for at in outer]
        if "?" in marks:
            return _written(tokens)
        for operator in ("||", "&&"):
            if cuts := [at for at in outer if tokens[at].text == operator]:
                spans = zip([-1, *cuts], [*cuts, len(tokens)], strict=True)
                parts = (self._code(tokens[start + 1 : end], wanted) for start, end in spans)
                return f"({f' {operator} '.join(parts)})"
        if marks[0] == "!" and _COMPARISONS.isdisjoint(marks):
            return f"(!{self._code(tokens[1:], not wanted)})"
        if marks == ["("]:
            return self._code(tokens[1:-1], wanted)
        if len(tokens) == 1 and type(defined := self._language.defines.get(marks[0])) is Expression:
            return self._code(defined.source.tokens, wanted)
        return self._code_of_test(tokens, wanted) or _written(tokens)

    def _code_of_test(self, tokens: list[Token], wanted: bool) -> str | None:
        shape = "".join({"text": '"', "number": "0"}.get(each.sort, each.text) for each in tokens)
        if (size := _SIZE.fullmatch(shape)) and (size[1] or size[2]) in self._fields:
            return str(wanted).lower() if (size[3] == ">") == wanted else None
        if (test := _WITH_ANY_PART.fullmatch(shape)) and test["field"] in self._fields:
            return "true" if wanted else None
        if not (test := _AGAINST_A_CONSTANT.fullmatch(shape)) or test["field"] not in self._fields:
            return None
        [literal] = [each.text for each in tokens if each.sort == "text"]
        pattern = _pattern(test["method"], self._language.constant(literal), bool(test["lower"]))
        if pattern is None:
            return None
        if wanted and not _START_ANCHOR.search(pattern):
            return "true"
        self._patterns.append((PatternStream((pattern,)), wanted))
        return f"item[{len(self._patterns) - 1}]"


def _pattern(method: str | None, constant: str, is_lowered: bool) -> str | None:
    """The pattern that says the same as a test, if there is one. No `method` is `==`."""
    if method == "matches" and not is_lowered:
        return f"(?-s){constant}"
    if method not in _AS_PATTERN or (is_lowered and re.search("[A-Z]", constant)):
        return None
    letters = (
        f"[{each}{each.upper()}]" if is_lowered and "a" <= each <= "z" else re2.escape(each)
        for each in constant
    )
    return _AS_PATTERN[method].format("".join(letters))


def _outside_brackets(tokens: list[Token]) -> list[int]:
    """The indexes of the tokens that stand in no brackets, opening brackets included."""
    found, depth = [], 0
    for at, token in enumerate(tokens):
        if depth == 0:
            found.append(at)
        depth += _DEPTH.get(token.text, 0)
    return found


def _written(tokens: list[Token]) -> str:
    return f"({on_one_line(tokens)})"
