"""Decides when two spellings are the same target, for `argument_provenance`."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence

import re2

from kyvvu_core.rules.patterns import pattern_search

_SCHEME = re.compile(r"(?ai)\Ahttps?://")
_HOST = re.compile(r"\A[^/?#\\]*")
_RUN_OF_MARKS = re.compile(r"([^\w\0-\x7f]{64})")
_SLASH = r"[/\\]|%2f|%5c"
# `normalized` has taken the last dot of a closing `..`.
_GOES_UP = re.compile(rf"(?i)[^?#]*?(?:{_SLASH})(?:\.|%2e)(?:\Z|(?:\.|%2e)(?:{_SLASH}|[?#;]|\Z))")
_JOINED_BEFORE = re.compile(r"(?<=[\w@.-])")
_INSIDE_MAILBOX = re.compile(r"(?<=\w[+'\u2019])")
_JOINED_AFTER = re.compile(r"[\w@-]|[./][^\W_]")

# What a `*` stands for. It stays within its part, or `*@a.test` would take `x@b.test, y@a.test`.
_IN_HOST = r"[\w.-]*"
_IN_PATH = r"[^\x00- ]*"
_IN_MAILBOX = r'[^\x00- @,;:<>()"\\%!?]*'


def _lower_ascii(text: str) -> str:
    # Only ASCII letters fold, so that look-alikes stay distinct.
    return text.encode(errors="surrogatepass").lower().decode(errors="surrogatepass")


def _tidy(text: str) -> str:
    if not text.isascii():
        # NFC sorts a run of accents in quadratic time, so it gets a long one in parts.
        text = "".join(unicodedata.normalize("NFC", part) for part in _RUN_OF_MARKS.split(text))
    return " ".join(text.split())


def folded(text: str) -> str:
    """The text in Unicode NFC, with ASCII letters in lower case and single spaces."""
    return _lower_ascii(_tidy(text))


def bare_name(name: str) -> str:
    """A tool's name without its case, accents and separators."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name))).lower() or name


def normalized(value_type: str, text: str) -> str:
    """The form in which values of this type are compared."""
    if value_type == "password":
        return text
    if value_type != "url":
        return folded(text)
    host, rest = _split_host(_SCHEME.sub("", _tidy(text)).removesuffix(".").removesuffix("/"))
    return _lower_ascii(host) + rest


def _split_host(url: str) -> tuple[str, str]:
    host = _HOST.findall(url)[0]
    return host, url[len(host) :]


def stands_whole(value: str, text: str) -> bool:
    """Whether `value` is in `text`, and not as a part of a longer word or address."""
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
        # Trying every overlap of a long value that repeats itself would take quadratic time.
        at = text.find(value, at + 1 + len(value) // 64)
    return False


def _is_part_of_a_letter(char: str) -> bool:
    """An accent or a vowel sign, but not the selector that follows an emoji."""
    return unicodedata.category(char).startswith("M") and char != "\ufe0f"


def matcher(value_type: str, patterns: Sequence[str]) -> Callable[[str], object]:
    """Whether a value in its normalized form matches one of the patterns."""
    search = pattern_search(tuple(rf"\A{_regex(value_type, each)}\z" for each in patterns))
    if value_type != "url" or "*" in patterns:
        return search
    # `a.test/docs/../x` is not under `a.test/docs/*`.
    return lambda url: (search(url) or search(url + "/")) and not _GOES_UP.match(url)


def _regex(value_type: str, pattern: str) -> str:
    def wild(text: str, star: str) -> str:
        return star.join(map(re2.escape, text.split("*")))

    pattern = normalized(value_type, pattern)
    if value_type != "url" or pattern == "*":
        return wild(pattern, _IN_MAILBOX if "@" in pattern else ".*")
    host, rest = _split_host(pattern)
    return wild(host, _IN_HOST) + wild(rest, _IN_PATH)
