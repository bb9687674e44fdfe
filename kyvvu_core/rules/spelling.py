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
_INNER_LINK = re.compile(r"(?ai)(?=https?://|(?<!://)www\.)")
# `a.test/x` is an address too. `a.test` alone may be a file's name, as `notes.md` is.
_WRITTEN_LINK = re.compile(
    rf"((?ai:https?://)|(?<![\w@./-])(?:(?ai:www\.)|(?=[\w-]+\.[\w.-]+/))){_LINK_REST}"
)
# Where a writer leaves no space after a link: in a list, and at East Asian punctuation.
_TIGHT_BREAK = re.compile(rf"[,;](?={_LINK_START})|[\u3001\u3002\uff01\uff09\uff0c\uff1b\uff1f]")
_GOES_UP = re.compile(r"\A[^?#]*?[/\\](?:\.|%2e){2}(?:[/\\?#;]|%2f|%5c|\Z)", re.I)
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


def links(text: str) -> Iterator[str]:
    """The links in a text, without the punctuation that follows them."""
    return _found(_LINK, text)


def written_links(text: str) -> set[str]:
    """The links that a person may have meant."""
    readings = {text, _TIGHT_BREAK.sub(" ", text)}
    return {link for reading in readings for link in _found(_WRITTEN_LINK, reading)}


def inner_links(link: str) -> Iterator[str]:
    """Those that begin inside a link, which a reader's program may show apart."""
    for part in _INNER_LINK.split(link)[2:]:
        yield from links(part)


def _found(pattern: re.Pattern[str], text: str) -> Iterator[str]:
    for match in pattern.finditer(text):
        link = match[0].rstrip(_CLOSING)
        if link.count("(") > link.count(")") and match[0].startswith(")", len(link)):
            link += ")"
        if len(link) > len(match[1]):
            yield link


def stands_whole(value: str, text: str) -> bool:
    at = text.find(value) if value else -1
    while at >= 0:
        end = at + len(value)
        if not (
            _JOINED_BEFORE.match(text, at)
            or _JOINED_AFTER.match(text, end)
            or ("@" in value and _INSIDE_MAILBOX.match(text, at))
            or any(map(_is_part_of_a_letter, text[at - 1 : at] + text[end : end + 1]))
        ):
            return True
        at = text.find(value, at + 1)
    return False


def _is_part_of_a_letter(char: str) -> bool:
    """An accent or a vowel sign, but not the selector that follows an emoji."""
    return unicodedata.category(char).startswith("M") and char != "\ufe0f"


def matcher(sort: str, patterns: Sequence[str]) -> Callable[[str], bool]:
    """Whether a value in its normal form matches one of the patterns."""
    options = re2.Options()
    options.dot_nl = True
    compiled = re2.compile("|".join(_regex(sort, each) for each in patterns), options)
    if sort != "url" or "*" in patterns:
        return lambda value: bool(compiled.fullmatch(value))
    # `a.test/docs/../x` is not under `a.test/docs/*`.
    return lambda url: (
        bool(compiled.fullmatch(url) or compiled.fullmatch(url + "/")) and not _goes_up(url)
    )


def _goes_up(url: str) -> bool:
    # `normal` has taken the last dot of a closing `..`.
    return bool(_GOES_UP.match(url) or _GOES_UP.match(url + "."))


def _regex(sort: str, pattern: str) -> str:
    """A `*` stays within its part, or `*@a.test` would take `x@evil.test, y@a.test`."""

    def wild(text: str, star: str) -> str:
        return star.join(map(re2.escape, text.split("*")))

    pattern = normal(sort, pattern)
    if sort != "url" or pattern == "*":
        return wild(pattern, r"[^@,;<> ]*" if "@" in pattern else ".*")
    host, rest = _split_host(pattern)
    return wild(host, r"[\pL\pM\pN._-]*") + wild(rest, "[^ ]*")
