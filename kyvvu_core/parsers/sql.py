"""`sql(text)`: whether a query only reads, and which tables it reads and writes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import translate
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from sqlglot.dialects import DIALECT_MODULE_NAMES

from kyvvu_core.parsers.base import Explained, Parser
from kyvvu_core.parsers.sql_trees import (
    calls_in,
    effect_of,
    is_built_in,
    parsed,
    tables_of,
    unknown_in,
)
from kyvvu_core.parsers.sql_words import (
    EVERY_SPELLING,
    SPELLINGS,
    Spelling,
    Word,
    is_spelled_alike,
    words,
)
from kyvvu_core.vocabulary.step import Context
from kyvvu_core.vocabulary.validation import StrictModel

MAX_LENGTH = 100_000
MAX_WORDS = 20_000
MAX_DEPTH = 40
_DEPTH = {"(": 1, "[": 1, ")": -1, "]": -1}
_UNREADABLE = "it cannot be read as a query"
_NOTHING = Word("mark", "", 0)
# MySQL runs what is in the first, and the second changes a setting.
_LIVE_COMMENT = re.compile(r"(?is)/\*M?!|/\*\+.*\b(?:set_var|resource_group)\b")
# The words that may stand between `EXPLAIN` or `DESCRIBE` and its statement.
_EXPLAIN_OPTIONS = set(
    """analyze analyse verbose query plan for format = json tree traditional text tabular using
    extended formatted partitions cost codegen logical ast syntax pipeline estimate""".split()
)
_CLAUSES = ("from", "join", "into", "for", "lock", ":=")
_STARTS_A_QUERY = ("select", "with", "values", "table", "from", "(")
# T-SQL needs no `;`, so `SELECT 1 SHUTDOWN` is two statements. After these, none can begin.
_EXPECTS_MORE = set(
    """. , ( = < > + - / @ as select distinct by where having and or not on from join case when then
    else""".split()
)


class SqlTable(StrictModel):
    """`sql.yaml` says what each key means."""

    functions: list[str] = []
    functions_with_effects: list[str] = []
    functions_as_fields: list[str] = []
    function_schemas: list[str] = []
    secret_tables: list[str] = []
    statements: list[str] = []
    pragmas: list[str] = []
    pragmas_with_argument: list[str] = []


class _Names:
    """Entries of the table. Each holds names with spaces between them, where `*` is a wildcard."""

    def __init__(self, entries: Iterable[str]) -> None:
        names = {name for entry in entries for name in entry.lower().split()}
        self._plain = {name for name in names if "*" not in name}
        self._wild = re.compile("|".join(map(translate, names - self._plain)) or "(?!)")

    def __contains__(self, name: str) -> bool:
        return name in self._plain or bool(self._wild.match(name))


class _Dialect(NamedTuple):
    name: str
    is_guess: bool

    def may_be(self, *names: str) -> bool:
        return self.is_guess or self.name in names


class _Reading(NamedTuple):
    problem: str | None
    """Why it is not read-only."""
    tables: tuple[set[str], set[str]] | None = None
    """Those read and those written, if we know them."""


class SqlParser(Parser):
    fields = ("read_only", "tables", "reads", "writes")
    choices = DIALECT_MODULE_NAMES
    table_model = SqlTable
    examples = ("SELECT * FROM other", "DELETE FROM other")

    def __init__(self, table: SqlTable) -> None:
        self._functions = _Names(table.functions)
        self._effects = _Names(table.functions_with_effects)
        self._effects_as_fields = _Names(table.functions_as_fields)
        self._schemas = _Names(table.function_schemas)
        self._secret_tables = _Names(table.secret_tables)
        self._statements = _Names(table.statements)
        self._pragmas = _Names(table.pragmas)
        self._pragmas_with_argument = _Names(table.pragmas_with_argument)

    def parse(self, context: Context, *arguments: Any) -> Explained:
        problem, tables = self._read(*arguments)
        answer: dict[str, Any] = {"read_only": problem is None}
        if tables:
            read, written = tables
            answer |= {"reads": sorted(read), "writes": sorted(written)}
            answer["tables"] = sorted(read | written)
        return Explained(answer, problem and f"the query is not read-only, as {problem}")

    def _read(self, query: str, dialect: str | None = None) -> _Reading:
        """With no dialect, the first counts that can parse it and sees all that others would."""
        if len(query) > MAX_LENGTH:
            return _Reading(f"it is over the limit of {MAX_LENGTH:,} characters")
        tried, problem = 0, _UNREADABLE
        for candidate in [dialect] if dialect else SPELLINGS:
            spelling = SPELLINGS.get(candidate, (Spelling(),))[0]
            found = list(words(query, spelling))
            reading = self._read_words(found, _Dialect(candidate, is_guess=not dialect))
            if reading.problem != _UNREADABLE:
                others = set(SPELLINGS.get(dialect or "", EVERY_SPELLING)) - {spelling}
                if not (reading.tables and self._hides_more(query, found, others)):
                    return reading
                problem = "databases differ on where its quotes or comments end"
            tried += len(found)
            if tried > MAX_WORDS:  # Each dialect's try takes as long again.
                break
        return _Reading(problem)

    def _hides_more(self, query: str, found: list[Word], others: set[Spelling]) -> bool:
        if not others or is_spelled_alike(query):
            return False
        unlike = {tuple(words(query, other)) for other in others} - {tuple(found)}
        seen = set(self._telling(found)) if unlike else set()
        return not all(seen.issuperset(self._telling(each)) for each in unlike)

    def _telling(self, found: Sequence[Word]) -> Iterator[Word]:
        """The words that could make a query do more, or read more."""
        yield from filter(_is_live_comment, found)
        code = [word for word in found if word.sort != "comment"]
        for word, after in pairwise([*code, _NOTHING]):
            is_stacked = word.text == ";" and after.text not in (";", "")
            is_keyword = word.text.lower() in _CLAUSES or word.text.lower() in self._statements
            is_call = word.sort in ("name", "quoted") and after.text == "("
            is_call |= word.text == "." and after.name in self._effects_as_fields
            if is_stacked or is_keyword or is_call or word.name in self._secret_tables:
                yield word

    def _read_words(self, found: list[Word], dialect: _Dialect) -> _Reading:
        if any(map(_is_live_comment, found)):
            return _Reading("a database may run what is in its comment")
        if len(found) > MAX_WORDS:
            return _Reading(f"it is over the limit of {MAX_WORDS:,} words and signs")
        if max(accumulate(_DEPTH.get(word.text, 0) for word in found), default=0) > MAX_DEPTH:
            return _Reading(f"its brackets are over the limit of {MAX_DEPTH} deep")
        statements = _statements_in(found)
        if not statements or any(word.sort == "open" for word in found):
            return _Reading(_UNREADABLE)
        read: set[str] = set()
        written: set[str] = set()
        for statement in statements:
            problem, tables = self._read_statement(statement, dialect)
            if tables is None:
                return _Reading(problem)
            read, written = read | tables[0], written | tables[1]
        return _Reading("it has several statements" if statements[1:] else problem, (read, written))

    def _read_statement(self, code: list[Word], dialect: _Dialect) -> _Reading:
        if effect := self._effect_in_words(code):
            return _Reading(effect)
        first = code[0].name
        if first in ("show", "pragma"):  # The parser knows few of these.
            only_shows = self._is_plain_show if first == "show" else self._is_reading_pragma
            if only_shows(code):
                return _Reading(None, (set(), set()))
            return _Reading("it may do more than show")
        if first in ("explain", "describe", "desc", "summarize"):
            code = _explained(code)
        if not code or not (tree := parsed(code, dialect.name)):
            return _Reading(_UNREADABLE)
        nodes = list(tree.walk())
        if not all(self._is_known_function(*call, dialect) for call in calls_in(nodes)):
            return _Reading("it calls a function that is not known to be harmless")
        if unknown := unknown_in(nodes, dialect.may_be("duckdb")):
            return _Reading(unknown)
        read, written = tables = tables_of(nodes)
        if effect := effect_of(nodes):
            return _Reading(effect, tables)
        if dialect.may_be("tsql", "fabric") and self._begins_another_statement(code):
            return _Reading("it has several statements")
        if any(map(self._is_secret, read | written)):
            return _Reading("it reads a table of secrets or files", tables)
        return _Reading(None, tables)

    def _is_reading_pragma(self, code: list[Word]) -> bool:
        names = [word.name for word in code]
        after_schema = names[3:] if names[2:3] == ["."] else names[1:]
        name, *rest = after_schema or [""]
        has_argument = len(rest) == 3 and rest[0] + rest[2] == "()"
        if name in self._pragmas_with_argument:
            return has_argument or not rest
        return name in self._pragmas and not rest

    def _is_plain_show(self, code: list[Word]) -> bool:
        """Its condition could call or query anything, and Snowflake's `->>` adds a statement."""
        names = [word.name for word in code]
        calls = {before for before, name in pairwise(names) if name == "("} - {"in", "count"}
        calls -= {"current_user"}
        goes_on = calls or {"select", "into", ":="} & set(names) or ("-", ">") in pairwise(names)
        if any(word.sort in ("text", "quoted") for word in code[1:2]):
            return False  # DuckDB describes a file of that name.
        shows_password = names[1:3] == ["create", "user"]
        return not (goes_on or shows_password or self._begins_another_statement(code[1:]))

    def _effect_in_words(self, code: list[Word]) -> str | None:
        """What the parser would take for a column, an argument or a function that it knows."""
        texts = ["", "", *(word.text for word in code), ""]
        for at, word in enumerate(code):
            two_before, before, _, after = texts[at : at + 4]
            if word.text == ":=" and two_before not in ("(", ","):
                return "it sets a variable"
            is_call = after == "(" and word.name in self._effects
            is_field = before == "." and two_before.lower() not in self._schemas
            if is_call or (is_field and word.name in self._effects_as_fields):
                return "it calls a function that has effects"
        return None

    def _is_known_function(self, schema: str, name: str, dialect: _Dialect) -> bool:
        if schema and schema not in self._schemas:
            return f"{schema}.{name}" in self._functions
        dialects = SPELLINGS if dialect.is_guess else [dialect.name]
        return not name or name in self._functions or any(is_built_in(name, d) for d in dialects)

    def _is_secret(self, table: str) -> bool:
        parts = table.split(".")
        return parts[-1] in self._secret_tables or ".".join(parts[-2:]) in self._secret_tables

    def _begins_another_statement(self, code: list[Word]) -> bool:
        return any(
            word.sort == "name"
            and word.name in self._statements
            and (before.sort == "quoted" or before.name not in _EXPECTS_MORE)
            and (before.name, word.name) != ("character", "set")
            for before, word in pairwise(code)
        )


def _is_live_comment(word: Word) -> bool:
    if word.sort != "comment":
        return False
    if word.text.startswith("/*"):
        return bool(_LIVE_COMMENT.match(word.text))
    # Databases disagree on whether a line break other than `\n` ends a comment.
    return len(word.text.rstrip().splitlines()) > 1


def _statements_in(found: list[Word]) -> list[list[Word]]:
    """Without their comments."""
    statements: list[list[Word]] = [[]]
    for word in found:
        if word.text == ";":
            statements.append([])
        elif word.sort != "comment":
            statements[-1].append(word)
    return [each for each in statements if each]


def _explained(code: list[Word]) -> list[Word]:
    """The statement that an `EXPLAIN` may run. To describe a table is to read it."""
    texts, at = [word.text.lower() for word in code], 1
    if texts[1:2] == ["("] and ")" in texts and texts[2] not in _STARTS_A_QUERY:
        at = texts.index(")") + 1
    while at < len(code) - 1 and texts[at] in _EXPLAIN_OPTIONS:
        at += 1
    at += texts[at : at + 1] in (["table"], ["view"])
    is_table = code[at + 1 : at + 2] == [] or texts[at + 1] == "."
    return [Word("name", "SELECT * FROM ", 0), *code[at:]] if is_table else code[at:]
