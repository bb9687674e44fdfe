"""When two spellings are the same target: for `argument_provenance`."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

import re2

_SCHEME = re.compile("https?://", re.I | re.A)
_HOST = re.compile(r"[^/?#\\]*")
_LINK_START = r"(?ai:https?://|www\.)"
_LINK_REST = r"(?:[^\s<>\"\]]|\](?!\())+"
_LINK = re.compile(f"({_LINK_START}){_LINK_REST}")
# `a.test/x` is an address too. `a.test` alone may be a file's name, as `notes.md` is.
_WRITTEN_LINK = re.compile(rf"(?<![\w@./-])({_LINK_START}|(?=[\w-]+\.[\w.-]+/)){_LINK_REST}")
_CLOSING = ".,;:!?)]}'*`\u2019\u201d\u00bb\u3002"
_JOINED_BEFORE = re.compile(r"(?<=[\w@.-])")
_INSIDE_MAILBOX = re.compile(r"(?<=\w[+'\u2019])")
_JOINED_AFTER = re.compile(r"[\w@-]|[./][^\W_]")


def _fold(text: str) -> str:
    # Only ASCII letters fold, so that look-alikes stay distinct.
    return text.encode(errors="surrogatepass").lower().decode(errors="surrogatepass")


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def plain(text: str) -> str:
    return _fold(_tidy(text))


def bare_name(name: str) -> str:
    """A tool's name without its case, accents and separators."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name))).lower() or name


def normal(sort: str, text: str) -> str:
    """The form in which values of this type are compared."""
    if sort == "password":
        return text
    if sort != "url":
        return plain(text)
    text = _tidy(text)
    if scheme := _SCHEME.match(text):
        text = text[scheme.end() :]
    host, rest = _split_host(text.removesuffix(".").removesuffix("/"))
    return _fold(host) + rest


def _split_host(url: str) -> tuple[str, str]:
    host = _HOST.match(url)
    assert host
    return host[0], url[host.end() :]


def links(text: str, *, by_user: bool = False) -> Iterator[str]:
    """The links in a text, without the punctuation that follows them."""
    for match in (_WRITTEN_LINK if by_user else _LINK).finditer(text):
        link = match[0].rstrip(_CLOSING)
        if link.count("(") > link.count(")") and match[0].startswith(")", len(link)):
            link += ")"
        if len(link) > len(match[1]):
            yield link


def stands_whole(value: str, text: str) -> bool:
    at = text.find(value) if value else -1
    while at >= 0:
        if not (
            _JOINED_BEFORE.match(text, at)
            or _JOINED_AFTER.match(text, at + len(value))
            or ("@" in value and _INSIDE_MAILBOX.match(text, at))
        ):
            return True
        at = text.find(value, at + 1)
    return False


def matcher(sort: str, patterns: Sequence[str]) -> Callable[[str], bool]:
    """Whether a value in its normal form matches one of the patterns."""
    options = re2.Options()
    options.dot_nl = True
    compiled = re2.compile("|".join(_regex(sort, each) for each in patterns), options)
    endings = ("", "/") if sort == "url" else ("",)
    return lambda value: any(compiled.fullmatch(value + ending) for ending in endings)


def _regex(sort: str, pattern: str) -> str:
    """A `*` stays within its part, or `*@a.test` would take `x@evil.test, y@a.test`."""

    def wild(text: str, star: str) -> str:
        return star.join(map(re2.escape, text.split("*")))

    pattern = normal(sort, pattern)
    if sort != "url" or pattern == "*":
        return wild(pattern, r"[^@,;<> ]*" if "@" in pattern else ".*")
    host, rest = _split_host(pattern)
    return wild(host, r"[^/?#\\@ ]*") + wild(rest, "[^ ]*")
