"""Offers the parsers as functions of expressions, with the tables that manifests extend."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from kyvvu_core.loading.document import parse, read_bytes
from kyvvu_core.parsers.base import Parser
from kyvvu_core.vocabulary.step import Context, Step
from kyvvu_core.vocabulary.validation import Problem, StrictModel, not_one_of, problems
from kyvvu_core.vocabulary.values import JsonObject


class Function(NamedTuple):
    module: str
    """In this folder. It is imported when a manifest first uses the function."""
    class_name: str
    signatures: tuple[tuple[str, ...], ...] = (("text",),)
    """The ways to call it. Each argument is `text`, a `list`, a `map` or `any` value."""
    table: str | None = None
    """The function whose table it reads, if it has none of its own."""


PARSER_FUNCTIONS = {
    "files": Function("shell.functions", "FilesParser", (("map",), ("map", "text")), "shell"),
    "finds": Function("finds", "FindsParser", (("any", "text"),)),
    "path": Function("paths", "PathParser"),
    "shell": Function(
        "shell.functions", "ShellParser", (("text",), ("list",), ("text", "text"), ("list", "text"))
    ),
    "sql": Function("sql", "SqlParser", (("text",), ("text", "text"))),
    "url": Function("urls", "UrlParser"),
}
READ_THE_PROJECT = frozenset(("files", "path", "shell"))
"""Their answers depend on the project's root, and on the links in it."""


def parser_type(name: str) -> type[Parser]:
    function = PARSER_FUNCTIONS[name]
    module = import_module(f"kyvvu_core.parsers.{function.module}")
    found: type[Parser] = getattr(module, function.class_name)
    return found


class Parsers:
    """The parsers of the manifests that are loaded together."""

    def __init__(self) -> None:
        self._additions: dict[str, JsonObject] = {}
        self._parsers: dict[str, Parser] = {}
        self._last: tuple[Step | None, Context | None, dict[Any, Any]] = (None, None, {})

    def extend(self, name: str, addition: JsonObject) -> list[Problem]:
        """Add what a manifest says under `parsers` to a table, unless it has problems."""
        place = ("parsers", name)
        model = parser_type(name).table_model if name in PARSER_FUNCTIONS else None
        if model is None or _table_of(name) != name:
            with_tables = [each for each in PARSER_FUNCTIONS if _table_path(each).exists()]
            return [Problem(place, not_one_of("key of parsers", name, with_tables))]
        try:
            model.model_validate(addition)
        except ValidationError as error:
            return problems(error, place)
        addition = parser_type(name).as_addition(addition)
        self._additions[name] = _extended(self._additions.get(name, {}), addition)
        return []

    def digest(self, names: Iterable[str]) -> str:
        """Of what was added to the tables of these functions. It is empty if nothing was."""
        tables = self._additions.keys() & map(_table_of, names)
        added = [(name, self._additions[name]) for name in sorted(tables)]
        return sha256(ascii(added).encode()).hexdigest()[:16] if added else ""

    def parser(self, name: str) -> Parser:
        """Ask only after the last `extend`."""
        if name not in self._parsers:
            sort, table = parser_type(name), None
            if sort.table_model:
                table = self._table(_table_of(name), sort.table_model)
            self._parsers[name] = sort(table)
        return self._parsers[name]

    def _table(self, name: str, model: type[StrictModel]) -> StrictModel:
        if name not in self._additions:
            return _checked_built_in_table(name, model)
        return model.model_validate(_extended(_built_in_table(name), self._additions[name]))

    def answer(self, name: str, arguments: tuple[Any, ...], step: Step, context: Context) -> Any:
        """Each text is parsed once for a step, however many policies ask."""
        last_step, last_context, answers = self._last
        if last_step is not step or last_context is not context:
            *_, answers = self._last = (step, context, {})
        key = (name, *(_as_key(each, step) for each in arguments))
        if key not in answers:
            answers[key] = self.parser(name).parse(context, *arguments)
        return answers[key]


def _table_of(name: str) -> str:
    return (PARSER_FUNCTIONS[name].table if name in PARSER_FUNCTIONS else None) or name


@cache
def _checked_built_in_table(name: str, model: type[StrictModel]) -> StrictModel:
    return model.model_validate(_built_in_table(name))


def _as_key(argument: Any, step: Step) -> Any:
    if type(argument) is str:
        return argument
    return ("input",) if argument is step.input else (repr(argument),)


def _table_path(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.yaml")


@cache
def _built_in_table(name: str) -> Any:
    path = _table_path(name)
    return parse(read_bytes(path), path.name).data


def _extended(table: Any, addition: Any) -> Any:
    """Mappings merge and lists grow, at every depth. Any other value is replaced."""
    if isinstance(table, dict) and isinstance(addition, dict):
        return table | {key: _extended(table.get(key), each) for key, each in addition.items()}
    if isinstance(table, list) and isinstance(addition, list):
        return table + addition
    return table if addition is None else addition
