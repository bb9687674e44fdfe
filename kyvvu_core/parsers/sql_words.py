"""Splits a query into words as each database does.

Databases disagree on where a comment or a quoted text ends, and a query can hide a second
statement in the difference. So this does not rest on how the parser reads it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple


class Word(NamedTuple):
    sort: str
    """`name`, `quoted` (a name), `text`, `number`, `comment`, `mark`, or `open` (never closed)."""
    text: str
    start: int
    name: str = ""
    """In lower case, with no quotes."""


def _between(quote: str, has_escapes: bool = False) -> str:
    inside = rf"[^{quote}\\]|\\." if has_escapes else f"[^{quote}]"
    return f"{quote}(?:{inside}|{quote}{quote})*{quote}"


class Spelling(NamedTuple):
    """The patterns by which one database reads a query."""

    texts: tuple[str, ...] = (_between("'"),)
    quoted: tuple[str, ...] = (_between('"'),)
    line_comment: str = "--"
    nests_comments: bool = False


_TEXT, _ESCAPED_TEXT = _between("'"), _between("'", True)
_NAME, _ESCAPED_NAME, _BACKTICKS = _between('"'), _between('"', True), _between("`")
_DOLLARS = r"(?P<tag>\$(?:[^\x00-@\[-^`{-\x7f][^\x00-/:-@\[-^`{-\x7f]*)?\$).*?(?:(?P=tag)|\Z)"
# PostgreSQL joins texts across a line break, and the later ones keep the escapes of the first.
_E_TEXT = rf"[eE]{_ESCAPED_TEXT}(?:[ \t\f]*(?:--[^\r\n]*)?[\r\n]\s*{_ESCAPED_TEXT})*"
_TRIPLE_QUOTES = (r"'''(?:[^\\]|\\.)*?'''", r'"""(?:[^\\]|\\.)*?"""')
_ORACLE_TEXT = r"[nN]?[qQ]'(?:\[.*?\]|\{.*?\}|\(.*?\)|<.*?>|(?P<edge>\S).*?(?P=edge))(?:'|\Z)"
_SQLITE_VARIABLE = r"[$@#:][\w$:]{1,200}\([^\s)]*\)?"

_POSTGRES = Spelling((_E_TEXT, _TEXT, _DOLLARS), nests_comments=True)
_MYSQL = Spelling((_ESCAPED_TEXT, _ESCAPED_NAME), (_BACKTICKS,), r"\#|--(?=[\x00-\x20\x7f]|\Z)")
_REDSHIFT = Spelling((_ESCAPED_TEXT, _DOLLARS), nests_comments=True)
_SPARK = Spelling(
    ("[rR]'[^']*'", '[rR]"[^"]*"', _ESCAPED_TEXT, _ESCAPED_NAME), (_BACKTICKS,), nests_comments=True
)
# By sqlglot's names. Where a setting or a version changes the reading, each one is listed.
SPELLINGS = {
    "postgres": (_POSTGRES,),
    "mysql": (_MYSQL, _MYSQL._replace(texts=(_TEXT,), quoted=(_BACKTICKS, _NAME))),
    "sqlite": (Spelling((_TEXT, _SQLITE_VARIABLE), (_NAME, _BACKTICKS, r"\[[^\]]*\]")),),
    "tsql": (Spelling(quoted=(_NAME, r"\[(?:[^\]]|\]\])*\]"), nests_comments=True),),
    "bigquery": (
        Spelling((*_TRIPLE_QUOTES, _ESCAPED_TEXT, _ESCAPED_NAME), (_between("`", True),), r"--|\#"),
    ),
    "snowflake": (Spelling((_ESCAPED_TEXT, r"\$\$.*?(?:\$\$|\Z)"), line_comment="--|//"),),
    "duckdb": (_POSTGRES,),
    "redshift": (_REDSHIFT, _REDSHIFT._replace(nests_comments=False), _POSTGRES),
    "oracle": (Spelling((_ORACLE_TEXT, _TEXT)),),
    "databricks": (_SPARK,),
    "spark": (_SPARK,),
    "trino": (Spelling(),),
    "clickhouse": (
        Spelling(
            (_ESCAPED_TEXT, _DOLLARS), (_ESCAPED_NAME, _between("`", True)), r"--|//|\#[ !]", True
        ),
    ),
}
EVERY_SPELLING = tuple(dict.fromkeys(each for group in SPELLINGS.values() for each in group))
_DISPUTED = re.compile(r"""[\\"`\[$#@]|--|//|/\*|'''|[qQ]'|:[\w:]{1,200}\(""")
_COMMENT_MARK = re.compile(r"/\*|\*/")


def words(query: str, spelling: Spelling) -> Iterator[Word]:
    pattern, at = _pattern(spelling), 0
    while found := pattern.search(query, at):
        sort, start, at = str(found.lastgroup), found.start(), found.end()
        if sort == "block":
            sort, at = _block_comment(query, at, spelling.nests_comments)
        text = query[start:at]
        yield Word(sort, text, start, (text[1:-1] if sort == "quoted" else text).lower())


def is_spelled_alike(query: str) -> bool:
    """Whether it has none of the quotes, comments and variables on which databases disagree."""
    return not _DISPUTED.search(query)


@cache
def _pattern(spelling: Spelling) -> re.Pattern[str]:
    sorts = {
        "comment": rf"(?:{spelling.line_comment})[^\n]*",
        "block": r"/\*",
        "text": "|".join(spelling.texts),
        "quoted": "|".join(spelling.quoted),
        "open": "['\"`].*",
        # A number ends where a name begins: T-SQL reads `1delete` as two words.
        "number": r"0[xX][0-9a-fA-F]*|[0-9]+\.?[0-9]*(?:[eE][0-9]*)?",
        "name": r"[A-Za-z_\x80-\U0010ffff][\w$\x80-\U0010ffff]*",
        "mark": r":=|[^\x00-\x20]",
    }
    return re.compile("|".join(f"(?P<{sort}>{each})" for sort, each in sorts.items()), re.DOTALL)


def _block_comment(query: str, at: int, nests: bool) -> tuple[str, int]:
    """The sort and the end of the comment that was opened just before `at`."""
    if not nests:
        end = query.find("*/", at)
        return ("comment", end + 2) if end >= 0 else ("open", len(query))
    depth = 1
    for mark in _COMMENT_MARK.finditer(query, at):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return "comment", mark.end()
    return "open", len(query)
