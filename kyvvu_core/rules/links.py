"""Finds the links in a text, for `argument_provenance`. Each search takes linear time."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator

LINK_START = r"(?ai:https?://|www\.)"
_REST = r"(?:[^\s<>\"\]]|\](?!\())+"
_LINK = re.compile(f"({LINK_START}){_REST}")
_INNER_START = re.compile(r"(?ai)(?=https?://|(?<!://)www\.)")
# `a.test/x` is an address too. `a.test` alone may be a file's name, as `notes.md` is.
_WRITTEN_LINK = re.compile(
    rf"((?ai:https?://)|(?<![\w@./-])(?:(?ai:www\.)|(?=[\w-]+\.[\w.-]+/))){_REST}"
)
# Where a writer leaves no space after a link: in a list, and at East Asian punctuation.
_TIGHT_BREAK = re.compile(rf"[,;](?={LINK_START})|[\u3001\u3002\uff01\uff09\uff0c\uff1b\uff1f]")
_CLOSING = ".,;:!?)]}'*`\u2019\u201d\u00bb\u3002"

# What opens a link, if anything does, and all that a URL parser reads for its host.
_AUTHORITIES = (
    re.compile(r'(?ai)(["<\[]?)http(?=s?://([^ \t\r\n/?#]+))'),
    re.compile(r'(?ai)(["<\[]?)(?<!://)(www\.[^ \t\r\n/?#]+)'),
)
_END_IN_PROSE = re.compile(r'[\s<>"]|\]\(')
_NEXT_LABEL = re.compile(r"&|[.%\u3002\uff0e\uff61][^\s<>\"]")
# Where Markdown, HTML or CSS expects an address. A plain one with no quotes is read as prose.
MARKUP_TARGET = re.compile(
    r"(?i)(?:\][(:]|=|url\(|(?=<))\s*"
    r"""(?="([^"]*)|'([^']*)|<([^<>]*)|(?!(?a:https?)://)([^\s=\](]+[^ \t\r\n]?))"""
)
_LEAVES_THE_PAGE = re.compile(r"(?ai:https?\\?:|[/\\]{2}).")
_IGNORED_BY_BROWSERS = re.compile(r"\A[\0-\x20\s]+|[\t\r\n]")


def links(text: str) -> Iterator[str]:
    """The links in a text as prose, without the punctuation that follows them."""
    return _found(_LINK, text)


def written_links(text: str) -> set[str]:
    """The links that a person may have meant."""
    readings = {text, _TIGHT_BREAK.sub(" ", text)}
    return {link for reading in readings for link in _found(_WRITTEN_LINK, reading)}


def inner_links(link: str) -> Iterator[str]:
    """Those that begin inside a link, which a reader's program may show apart."""
    for part in _INNER_START.split(link)[2:]:
        yield from links(part)


def disguised_links(text: str) -> Iterator[str]:
    """Those, as written, that a program would follow to another host than the prose shows."""
    for pattern in _AUTHORITIES:
        for opener, authority in pattern.findall(text):
            # Prose ends `a.test"@b.test` and `a.test".b.test` at the quote. A URL parser goes on.
            rest = "".join(_END_IN_PROSE.split(authority, maxsplit=1)[1:])
            if "@" in rest or (not opener and _NEXT_LABEL.search(rest)):
                yield authority
    for target in map("".join, MARKUP_TARGET.findall(text)):
        if leaves_the_page(target):
            yield target


def as_browsers_read(target: str) -> str:
    return _IGNORED_BY_BROWSERS.sub("", html.unescape(target))


def leaves_the_page(target: str) -> bool:
    """Whether a browser takes an address in markup for that of another site."""
    try:
        return bool(_LEAVES_THE_PAGE.match(as_browsers_read(target)))
    except ValueError:  # A character's number with more digits than Python reads.
        return True


def _found(pattern: re.Pattern[str], text: str) -> Iterator[str]:
    for match in pattern.finditer(text):
        link = match[0].rstrip(_CLOSING)
        if link.count("(") > link.count(")") and match[0].startswith(")", len(link)):
            link += ")"
        if len(link) > len(match[1]):
            yield link
