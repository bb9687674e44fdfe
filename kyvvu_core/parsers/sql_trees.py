"""Parses a statement with sqlglot, and reads from its tree what it does and to which tables."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from itertools import pairwise

from sqlglot import Dialect, exp

from kyvvu_core.parsers.sql_words import Word

_QUERIES = (exp.Query, exp.Values, exp.Subquery, exp.Pivot)
_CHANGES = (exp.DML, exp.DDL, exp.Drop, exp.Alter, exp.TruncateTable, exp.Into)
_DEFINITIONS = (exp.Create, exp.Drop, exp.Alter)
_LOCK_HINTS = {"updlock", "xlock", "tablock", "tablockx", "holdlock", "paglock"}
_LOCK_HINTS |= {"serializable", "repeatableread"}
# DuckDB and Spark read a file that stands where a table would, and Snowflake a stage.
_FILE = re.compile(
    r"(?i)\A[@~]|[/\\]|\.(?:[ct]sv|txt|(?:nd)?json|jsonl|parquet|avro|xlsx|(?:duck)?db|gz|zst)\Z"
)
_PLAIN_OPERATOR = re.compile(r"(pg_catalog\.)?\W+")
_FILE_FORMATS = ("csv", "json", "parquet", "orc", "avro", "text", "binaryfile", "delta")
# The parser goes back and tries again, which on nested input would take exponential time.
_NODES_FOR_EACH_WORD = 20
# Without this after a call, the parser drops those arguments that it does not expect.
_KEEP_ARGUMENTS = "/* sqlglot.anonymous */"

_is_parsing = ContextVar("kyvvu_parsing_sql", default=False)
# sqlglot logs the text of a statement that it does not know, and that may hold a password.
logging.getLogger("sqlglot").addFilter(lambda record: not _is_parsing.get())


def parsed(code: list[Word], dialect: str) -> exp.Expr | None:
    """None if it is not one whole query, or change to tables, in that dialect."""
    token = _is_parsing.set(True)
    try:
        most = 200 + _NODES_FOR_EACH_WORD * len(code)
        [tree] = Dialect.get_or_raise(dialect).parse(_joined(code), max_nodes=most)
    except Exception:  # Odd input raises much besides sqlglot's own errors.
        return None
    finally:
        _is_parsing.reset(token)
    return tree if isinstance(tree, _QUERIES + _CHANGES) and not tree.find(exp.Command) else None


def _joined(code: list[Word]) -> str:
    """The text of these words, with a space for whatever stood between two of them."""
    pieces = [code[0].text]
    for before, word in pairwise(code):
        if before.text == "%" and word.sort == "number":
            pieces[-1] = "/"  # The parser takes `LIMIT 5 % 2` for a percentage.
        if pieces[-2:] in (["<", "#"], [" <", "#"]) and word.text == ">":
            pieces[-1] = "-"  # The parser knows pgvector's `<->`, and not its `<#>`.
        space = " " * (word.start > before.start + len(before.text))
        pieces.append(space + word.text + _KEEP_ARGUMENTS * (word.text == ")"))
    return "".join(pieces)


def effect_of(nodes: list[exp.Expr]) -> str | None:
    """What the statement's own syntax does, beyond reading."""
    for node in nodes:
        if isinstance(node, _CHANGES):
            return "it writes"
        hints = node.expressions if isinstance(node, exp.WithTableHint) else ()
        if isinstance(node, exp.Lock) or any(each.name.lower() in _LOCK_HINTS for each in hints):
            return "it takes a lock"
        if isinstance(node, exp.NextValueFor):
            return "it advances a sequence"
        if node.args.get("settings"):
            return "it changes a setting"
    return None


def is_built_in(function: str, dialect: str) -> bool:
    return function.upper() in Dialect.get_or_raise(dialect).parser_class.FUNCTIONS


def calls_in(nodes: list[exp.Expr]) -> Iterator[tuple[str, str]]:
    """Each one's schema and name. One with a syntax of its own, such as `CAST`, has no name."""
    for call in (node for node in nodes if isinstance(node, exp.Func)):
        parent, schema = call.parent, ""
        if isinstance(parent, exp.Dot) and parent.expression is call:
            # In the order of the text, as a tree of dots leans left.
            schema = ".".join(each.name for each in parent.this.find_all(exp.Identifier, bfs=False))
            schema = schema if schema and not isinstance(parent.this, exp.Subquery) else "(value)"
        elif isinstance(parent, exp.Table) and parent.this is call:
            schema = ".".join(filter(None, (parent.catalog, parent.db)))
        elif isinstance(parent, exp.NetFunc):
            schema = "net"
        is_named = isinstance(call, (exp.Anonymous, exp.AnonymousAggFunc))
        yield schema.lower(), call.name.lower() if is_named else ""


def unknown_in(nodes: list[exp.Expr], may_be_duckdb: bool) -> str | None:
    """What in the statement, apart from a function, could do anything to any table."""
    for node in nodes:
        if isinstance(node, exp.Operator) and not _PLAIN_OPERATOR.fullmatch(node.text("operator")):
            return "it names a schema's operator, which could be any function"
        if isinstance(node, exp.QueryTransform):
            return "it runs a program"
        defines = node.args.get("kind") if isinstance(node, _DEFINITIONS) else "TABLE"
        if str(defines).upper() not in ("TABLE", "VIEW", "INDEX") or node.args.get("cascade"):
            return "it changes more than the tables that it names"
        is_rows = isinstance(node, exp.TableFromRows) and not isinstance(node.this, exp.Func)
        if is_rows or isinstance(node, exp.DynamicIdentifier):
            return "it computes a name"
        if isinstance(node, exp.Table) and _is_file(node, may_be_duckdb):
            return "it reads a file"
    return None


def _is_file(table: exp.Table, may_be_duckdb: bool) -> bool:
    if isinstance(table.this, exp.Func):
        return False
    is_quoted = isinstance(table.this, exp.Identifier) and table.this.quoted
    is_stage = isinstance(table.this, exp.Parameter)
    if is_stage or (is_quoted and table.db.lower() in _FILE_FORMATS):
        return True
    # DuckDB takes even `data.csv`, with no quotes, for a file.
    name = _name_of(table) if may_be_duckdb else table.name
    return isinstance(table.this, exp.Literal) or bool(_FILE.search(name))


def tables_of(nodes: list[exp.Expr]) -> tuple[set[str], set[str]]:
    """The names of the tables that it reads, and of those that it writes."""
    written = [table for node in nodes if isinstance(node, _CHANGES) for table in _targets(node)]
    is_written = set(map(id, written))
    read = (
        each for each in _tables_among(nodes) if id(each) not in is_written and not _is_cte(each)
    )
    return set(map(_name_of, read)), set(map(_name_of, written))


def _tables_in(node: exp.Expr) -> Iterator[exp.Table]:
    return _tables_among(node.walk())


def _tables_among(nodes: Iterable[exp.Expr]) -> Iterator[exp.Table]:
    tables = (node for node in nodes if isinstance(node, exp.Table))
    return (each for each in tables if not isinstance(each.this, exp.Func))


def _name_of(table: exp.Table) -> str:
    return ".".join(part.name for part in table.parts).lower()


def _targets(change: exp.Expr) -> Iterator[exp.Table]:
    """Where a statement joins its target to other tables, it may write to any of them."""
    if isinstance(change, (exp.Drop, exp.Alter, exp.TruncateTable, exp.Copy)):
        yield from _tables_in(change)
        return
    named = [each for each in (change.this, *(change.args.get("tables") or ())) if each]
    tables = [table for each in named for table in _tables_in(each)]
    # `UPDATE u ... FROM users AS u` writes to `users`, and so does an update of a CTE on it.
    by_alias = {each.alias.lower(): each for each in _tables_in(change) if each.alias}
    for table in tables:
        yield by_alias.get(_name_of(table), table)
        yield table
        if _is_cte(table):
            yield from _tables_in(change.root())


def _is_cte(table: exp.Table) -> bool:
    """Whether the name is that of a `WITH` query that can be seen from where it stands."""
    if table.db or not isinstance(table.this, exp.Identifier):
        return False
    inner: exp.Expr = table
    while outer := inner.parent:
        visible = []
        if isinstance(outer, exp.With):
            visible = outer.expressions[: None if outer.recursive else inner.index]
        elif (clause := outer.args.get("with_")) and clause is not inner:
            visible = clause.expressions
        if any(_spelled(cte.args["alias"].this) == _spelled(table.this) for cte in visible):
            return True
        inner = outer
    return False


def _spelled(name: exp.Expr) -> str:
    return name.name if name.args.get("quoted") else name.name.lower()
