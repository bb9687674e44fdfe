"""The names that one manifest's expressions may use, and compiling with them."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from typing import Any, Protocol

from kyvvu_core.expressions.messages import Mistake, compile_mistakes, run_failure
from kyvvu_core.expressions.source import INPUT_SEARCHES, Source, Use, on_one_line
from kyvvu_core.parsers.functions import PARSER_FUNCTIONS, Parsers, parser_type
from kyvvu_core.rules.patterns import checked_pattern
from kyvvu_core.vocabulary.validation import not_one_of

MAX_LENGTH = 10_000
STEP_NAMES = ("input", "properties", "step", "user", "agent", "now")
FUNCTIONS = ("said", "sum")
_CEL_WORDS = (
    "as bool break bytes cel const continue double duration dyn else false for function has if "
    "import in int let list lists loop map matches math namespace null optional package return "
    "size string strings timestamp true type uint var void while"
).split()
RESERVED = frozenset((*STEP_NAMES, *FUNCTIONS, "result", "item", *_CEL_WORDS))

# CEL's `==` is false across types, so `input.force == true` would be skipped for the text "true".
# So data must have the constant's type: its name in a message, and CEL's types, the usual first.
_SAME_TYPE = {
    bool: ("true or false", "bool", "null_type"),
    str: ("text", "string", "null_type"),
    float: ("a number", "double", "int, uint, null_type"),
}
_CONVERSIONS = ("timestamp", "duration", "int", "uint", "double", "bool")


class Callbacks(Protocol):
    """What CEL calls while an expression runs."""

    def call(self, function: str, name: str, *arguments: Any) -> Any: ...


running: ContextVar[Callbacks] = ContextVar("kyvvu_running_expression")


class InvalidExpression(Exception):
    def __init__(self, mistakes: list[Mistake]) -> None:
        self.mistakes = mistakes


@dataclass(frozen=True, eq=False)
class Expression:
    source: Source
    defines: Mapping[str, Any]
    """The manifest's `define`s that it uses itself: an `Expression` each, or a constant."""
    code: str = field(repr=False)
    """The text as it runs."""
    program: Any = field(repr=False)
    result_type: str = "DYN"

    def __repr__(self) -> str:
        """Says all that its value depends on, apart from the step and what is remembered."""
        words = " ".join(token.text for token in self.source.tokens)
        return f"Expression({words!r}, {self.defines_digest})"

    @cached_property
    def defines_digest(self) -> str:
        from hashlib import sha256

        return sha256(repr(sorted(self.defines.items())).encode()).hexdigest()[:16]

    @cached_property
    def sources(self) -> list[Source]:
        """Its own, and those of all the `define`s behind it."""
        inner = (each for each in self.defines.values() if isinstance(each, Expression))
        return list(dict.fromkeys([self.source, *(one for each in inner for one in each.sources)]))

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(name for source in self.sources for name in source.names)

    @property
    def searches_input(self) -> bool:
        return any(source.input_searches for source in self.sources)

    @property
    def text(self) -> str:
        """As it was written, on one line."""
        return on_one_line(self.source.tokens)


class Language:
    """`lookups` are the names under `remember`, each with whether it takes a key."""

    def __init__(
        self, lookups: Mapping[str, bool], define_names: Collection[str], parsers: Parsers
    ) -> None:
        self.lookups, self._define_names, self.parsers = lookups, define_names, parsers
        self.parser_names = PARSER_FUNCTIONS.keys() - {*lookups, *define_names}
        """A manifest may take such a name, as `url`, for something of its own."""
        self.defines: dict[str, Any] = {}
        """Those that are compiled so far, which later expressions may use."""

    def compile(
        self, text: str, extra_names: Collection[str] = (), is_condition: bool = False
    ) -> Expression:
        """`extra_names` are those of `result` and `item` that it may use."""
        if len(text) > MAX_LENGTH:
            raise InvalidExpression(
                [Mistake(f"it is over the limit of {MAX_LENGTH:,} characters.")]
            )
        source = Source(text)
        result = self.program_of(text, self._checker).return_type().name()
        mistakes = list(self._mistakes(source, extra_names))
        if is_condition and result not in ("BOOL", "DYN"):
            mistakes.append(Mistake(f"it must be true or false, and gives a {result.lower()}."))
        if mistakes:
            raise InvalidExpression(mistakes)
        changes: dict[Use, Callable[[str], str]] = {}
        for use, operator, [constant, *_] in source.comparisons():
            is_data = use.path[0] in ("input", "properties", "user", "result", "item")
            is_plain = all(each.text != ".?" for each in source.tokens[use.first : use.last])
            if is_data and is_plain and operator in ("==", "!=", "in") and constant.literal_type:
                changes[use] = partial(_with_type, constant.literal_type)
        for use in source.uses:
            if (name := use.path[0]) in self.defines:
                changes[use] = partial(_with_define, name, self.defines[name])
        if "input" not in _bound_names(source):
            changes |= {
                call: partial(_with_whole_input, call.path[0]) for call in source.input_searches
            }
        code = source.rewritten(changes)
        used = {name: self.defines[name] for name in source.names & self.defines.keys()}
        if len(code) > 10 * MAX_LENGTH:
            raise InvalidExpression([Mistake("with its defines written out, it is too long.")])
        program = self.program_of(code, self.runtime)
        return Expression(source, used, code, program, program.return_type().name())

    def _mistakes(self, source: Source, extra_names: Collection[str]) -> Iterator[Mistake]:
        """What CEL's own checker would let through."""
        is_bound = _bound_names(source)
        for use in source.uses:
            name, start = use.path[0], source.tokens[use.first].start
            if name in is_bound and name in self._define_names:
                yield Mistake(
                    f"{name!r} is taken by a define. Give the variable another name.", start
                )
            elif name in self._define_names and name not in self.defines:
                yield Mistake(
                    f"{name!r} is not defined yet. A define may use earlier ones only.", start
                )
            elif name in ("result", "item") and name not in {*extra_names, *is_bound}:
                yield Mistake(
                    f"{name!r} is not known here, but only in an entry of remember.", start
                )
            elif name == "step" and use.path[1:2] not in ((), ("name",), ("kind",), ("verb",)):
                yield Mistake(f"step has a name, a kind and a verb, and no {use.path[1]!r}.", start)
        yield from self._parser_mistakes(source)
        for pattern in source.patterns():
            try:
                checked_pattern(self.constant(pattern.text))
            except ValueError as error:
                yield Mistake(f"{error}.", pattern.start)
        for function, text in source.constant_calls():
            takes_zone = function.startswith("get") and function not in self.lookups
            if takes_zone or function in _CONVERSIONS:
                call = f"{'timestamp(0).' * takes_zone}{function}({text.text})"
                if (result := self.runtime.compile(call).eval()).type().name() == "ERROR":
                    cause = run_failure(result.value(), ())
                    yield Mistake(f"{function}({text.text}) cannot work: {cause}.", text.start)

    def _parser_mistakes(self, source: Source) -> Iterator[Mistake]:
        for use in source.calls_of(self.parser_names):
            name, start = use.path[0], source.tokens[use.first].start
            parser, keys = parser_type(name), source.keys_after_call(use)
            if keys and keys[0] not in parser.fields:
                yield Mistake(not_one_of(f"field of {name}()", keys[0], parser.fields), start)
            written = source.last_text_argument(use) if parser.choices else None
            if written and (choice := self.constant(written.text)) not in parser.choices:
                mistake = not_one_of(f"second argument of {name}()", choice, parser.choices)
                yield Mistake(mistake, written.start)

    def parsers_in(self, expressions: Iterable[Expression]) -> set[str]:
        """The names of the parsers that these expressions call."""
        sources = (source for each in expressions for source in each.sources)
        return {use.path[0] for source in sources for use in source.calls_of(self.parser_names)}

    def constant(self, literal: str) -> Any:
        """The value of a literal, as CEL reads it."""
        return self.runtime.compile(literal).eval().value()

    def program_with_shared_calls(self, code: str) -> Any:
        """A call into Python costs as much as ten comparisons, so a repeated one is made once."""
        source = Source(code)
        if "input" not in _bound_names(source):
            repeated = source.repeated_calls(self._called_names)
            names = {f"_shared_call_{number}": calls for number, calls in enumerate(repeated)}
            code = source.rewritten({each: name.format for name in names for each in names[name]})
            for name, [call, *_] in names.items():
                written = source.text[source.at(call.first).start : source.at(call.last).end]
                code = f"cel.bind({name}, {written}, {code})"
        return self.program_of(code, self.runtime)

    def program_of(self, code: str, environment: Any) -> Any:
        try:
            return environment.compile(code)
        except (RuntimeError, TypeError, UnicodeError) as error:
            known = (*STEP_NAMES, *FUNCTIONS, *self._called_names)
            if mistakes := compile_mistakes(code, str(error), known):
                raise InvalidExpression(mistakes) from None
        return environment.compile(code, disable_check=True)

    @cached_property
    def _called_names(self) -> set[str]:
        return {*self.lookups, *self._define_names, *self.parser_names}

    @cached_property
    def runtime(self) -> Any:
        return self._environment(variables=(), functions=self._define_names)

    @cached_property
    def _checker(self) -> Any:
        """It takes the text as written, so that a mistake's column is right."""
        return self._environment(self._define_names, ()) if self._define_names else self.runtime

    def _environment(self, variables: Collection[str], functions: Collection[str]) -> Any:
        # Imported only now, since it takes longer than all the rest of loading a manifest.
        from cel_expr_python import cel
        from cel_expr_python.ext import ext_bindings, ext_lists, ext_math, ext_optional, ext_strings

        types = cel.Type
        keys = [[types.STRING], [types.DOUBLE], [types.INT], [types.UINT], [types.LIST]]

        def declared(written: str, function: str, name: str, overloads: list[list[Any]]) -> Any:
            def call(*arguments: Any) -> Any:
                return running.get().call(function, name, *arguments)

            return cel.FunctionDecl(
                written,
                [
                    cel.Overload(f"{written} {number}", types.DYN, parameters, impl=call)
                    for number, parameters in enumerate(overloads)
                ],
            )

        declarations = [
            declared("said", "said", "", keys[:-1]),
            declared("sum", "sum", "", keys[-1:]),
            *(
                declared(f"_{name}_input", "search_input", name, keys[:1])
                for name in INPUT_SEARCHES
            ),
            declared("_fail", "fail", "", keys[:1]),
        ]
        declarations += [declared(name, "define", name, [[]]) for name in functions]
        sorts = {"text": [types.STRING], "list": [types.LIST], "map": [types.MAP]}
        # A function that is declared for DYN would match no value when it runs.
        sorts["any"] = [*(each for [each] in keys), types.MAP, types.BOOL, types.NULL]
        for name in self.parser_names:
            signatures = PARSER_FUNCTIONS[name].signatures
            ways = [
                list(way) for each in signatures for way in product(*map(sorts.__getitem__, each))
            ]
            declarations.append(declared(name, "parse", name, ways))
        for name, takes_key in self.lookups.items():
            declarations.append(declared(name, "look_up", name, keys if takes_key else [[]]))
            declarations.append(declared(f"{name}.values", "all_values", name, [[]]))
        names = dict.fromkeys((*STEP_NAMES, "result", "item", *variables), types.DYN)
        return cel.NewEnv(
            variables={**names, "now": types.TIMESTAMP},
            functions=declarations,
            extensions=[
                ext_bindings.ExtBindings(),
                ext_lists.ExtLists(),
                ext_math.ExtMath(),
                ext_optional.ExtOptional(),
                ext_strings.ExtStrings(),
            ],
        )


def _with_type(wanted: type, path: str) -> str:
    """Code that gives the value at `path`, and fails on one of another type."""
    name, usual, others = _SAME_TYPE[wanted]
    cause = json.dumps(f"{' '.join(path.split())} must be {name}", ensure_ascii=False)
    fits = f"type(dyn({path})) == {usual} || type(dyn({path})) in [{others}]"
    return f"({fits} ? dyn({path}) : _fail({cause}))"


def _with_whole_input(function: str, written: str) -> str:
    return f"_{function}_input("


def _with_define(name: str, defined: Any, written: str) -> str:
    """As a function, a define is evaluated only when it is used, and once for each step.

    A function cannot give a time or an optional value, so such a define is written out instead.
    """
    result = defined.result_type if isinstance(defined, Expression) else ""
    is_plain = not any(sort in result for sort in ("TIMESTAMP", "DURATION", "optional"))
    if "DYN" in result:  # It may be or hold a time, though its type does not say so.
        is_plain &= Source(defined.code).names.isdisjoint(("now", "timestamp", "duration"))
    return (f"{name}()" if is_plain else f"({defined.code}\n)") + written[len(name) :]


def _bound_names(source: Source) -> set[str]:
    return {source.at(at + 2).text for at in range(len(source.tokens)) if _binds(source, at)}


def _binds(source: Source, index: int) -> bool:
    """Whether the token is a macro, such as `all` in `list.all(x, ...)`, that names a variable."""
    macros = (
        "all",
        "exists",
        "exists_one",
        "map",
        "filter",
        "bind",
        "sortBy",
        "optMap",
        "optFlatMap",
    )
    return source.at(index).text in macros and source.at(index + 1).text == "("
