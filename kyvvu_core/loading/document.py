"""YAML read into JSON values, with the line of each, within stated limits.

The values are built from libyaml's events, so depth and alias growth are checked as the
file is read, and plain scalars such as `NO`, `12:30` and `0123` stay text.
"""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from kyvvu_core.vocabulary.errors import LoadError
from kyvvu_core.vocabulary.validation import Place, Problem
from kyvvu_core.vocabulary.values import lookup, place_text, printable, shorten

MAX_BYTES = 4 * 2**20
MAX_NODES = 200_000
MAX_EXPANDED_TEXT = 16 * 2**20
MAX_NESTING = 400

_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys(("", "~", "null", "Null", "NULL"), None),
}
_NUMBER = re.compile(
    r"(?P<integer>-?(?:0|[1-9][0-9]{0,99}))"
    r"|-?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+][0-9]+)?"
)
_ESCAPED_PAIR = re.compile(rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")
_FALSE_QUOTES = re.compile(r"[\u2018\u201c\u201e].*[\u2019\u201c\u201d]|r(['\"]).*\1")
_EXPRESSION = re.compile(rb"\b(?:when|require|each):|&&|\|\||[:-] +!")
# YAML's bare `!` is no such tag here: `! (a in b)` would lose its negation.
_TEXT_TAG = "tag:yaml.org,2002:str"
_PLAIN_TAGS = {None, *(f"tag:yaml.org,2002:{tag}" for tag in "map seq int float bool null".split())}


@dataclass
class Document:
    """Parsed input. `source` is the file's name as the user gave it."""

    data: Any
    source: str = ""
    lines: dict[tuple[int, str | int], int] = field(default_factory=dict)
    content: bytes = b""

    def line(self, place: Place) -> int:
        """The line of `place`, or of the nearest enclosing place that exists."""
        line, value = 1, self.data
        for part in place:
            if (id(value), part) not in self.lines:
                break
            line, value = self.lines[id(value), part], value[part]
        return line

    def report(self, problem: Problem, items: str = "", label: str = "") -> str:
        """The problem with its file and line.

        One inside an item of the top-level list `items` is introduced as `items[2] (its label)`.
        """
        place, text, within = problem
        if len(place) > 1 and place[0] == items:
            item = place_text(place[:2])
            text = re.sub(
                rf" in {re.escape(item)}(?=\.(?: |$))|{re.escape(item)}(?:\.|: | )", "", text
            )
            name = lookup(self.data[items][place[1]], (label,))
            text = f"{item}{'' if name is None else f' ({shorten(str(name), 120)})'}: {text}"
        if not self.source:
            return printable(text + (f" [at character {within[1] + 1}]" if within else ""))
        where = self._line_and_column(place, *within) if within else self.line(place)
        return printable(f"{text} [{self.source}:{where}]")

    def _line_and_column(self, place: Place, text: str, index: int) -> str:
        """Of a character in a text, which YAML may have folded, indented, quoted and escaped."""
        lines = self.content.decode("utf-8-sig", errors="replace").splitlines(keepends=True)
        first = self.line(place)
        written = "".join(lines[first - 1 :])
        opening = re.split(r"[\n'\"\\]", text.strip())[0][:12]
        at = max(
            written.find(opening, written.find(f"{place[-1]}:", 0, len(lines[first - 1])) + 1), 0
        )
        for character in "".join(text[: index + 1].split()):
            at = max(written.find(character, at) + 1, at)
        before = written[: at - (index < len(text))].split("\n")
        return f"{first + len(before) - 1}:{len(before[-1]) + 1}"


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """At most one byte more than the limit, so that an endless file is refused too."""
    with open(path, "rb") as file:
        return file.read(MAX_BYTES + 1)


def load(path: str | os.PathLike[str], summary: str) -> Document:
    """Raises `LoadError` with this `summary` if the file cannot be read or parsed."""
    try:
        return parse(read_bytes(path), os.fspath(path))
    except OSError as error:
        raise LoadError(summary, [f"cannot read the file: {error.strerror}. [{path}]"]) from None
    except LoadError as error:
        raise LoadError(summary, error.errors) from None


def parse(content: bytes, source: str) -> Document:
    """Raises `LoadError` with one problem, which names the file, the line and the cause."""
    if content.startswith((b"{", b"[")):
        # JSON escapes an emoji as two halves, which YAML refuses.
        content = _ESCAPED_PAIR.sub(_unescaped_pair, content)
    builder = _Builder(content)
    try:
        if len(content) > MAX_BYTES:
            raise _Refused(f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB")
        return Document(builder.document(), source, builder.lines, content)
    except _Refused as error:
        cause, line = str(error), builder.line
    except yaml.reader.ReaderError as error:
        cause = f"the YAML is not readable text ({error.reason}); save it as UTF-8"
        line = content.count(b"\n", 0, error.position) + 1
    except yaml.MarkedYAMLError as error:
        cause = f"broken YAML: {error.problem} {error.context or ''}".rstrip()
        line = error.problem_mark.line + 1 if error.problem_mark else builder.line
        cause += _likely_cause(content.splitlines(), line)
    raise LoadError(f"Cannot read {source}", [printable(f"{cause}. [{source}:{line}]")])


def _likely_cause(lines: list[bytes], line: int) -> str:
    """What the eye misses, or what came along with a paste."""
    written = b"".join(lines[line - 1 : line])
    if b"\t" in written:
        return "; indent with spaces, not tabs"
    if written.lstrip().startswith(b"```"):
        return "; remove the Markdown fence"
    # The parser often notices one a line late.
    if "\N{NO-BREAK SPACE}".encode() in b"".join(lines[max(line - 2, 0) : line]):
        return "; replace the no-break spaces here or on the line above with plain ones"
    if _EXPRESSION.search(written):
        return "; if this is an expression, quote the value"
    return ""


def _unescaped_pair(escape: re.Match[bytes]) -> bytes:
    return escape[0] if len(escape[0]) == 2 else json.loads(b'"%b"' % escape[0]).encode()


class _Refused(Exception):
    pass


class _Builder:
    def __init__(self, content: bytes) -> None:
        self.next_event: Any = yaml.CBaseLoader(content).get_event
        self.lines: dict[tuple[int, str | int], int] = {}
        self.anchors: dict[str, tuple[Any, int, int, int]] = {}
        self.line = 1
        self.nodes = self.text = self.deepest = 0

    def document(self) -> Any:
        self.next_event()
        data = None
        while type(self.next_event()) is yaml.DocumentStartEvent:
            value = self.node(self.next_event(), 0)
            if data is not None and value is not None:
                raise _Refused("the file holds more than one YAML document")
            data = value if data is None else data
            self.next_event()
        return data

    def node(self, event: Any, depth: int) -> Any:
        self.line = event.start_mark.line + 1
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self.alias(event.anchor, depth)
        nodes, text, deepest = self.nodes, self.text, self.deepest
        self.deepest = depth
        self.grow(1, len(event.value) if kind is yaml.ScalarEvent else 0)
        if event.tag not in _PLAIN_TAGS and event.tag != _TEXT_TAG:
            raise _Refused(f"the YAML tag {shorten(event.tag)} is not supported; quote the value")
        if kind is yaml.ScalarEvent:
            value = _scalar(event)
        elif kind is yaml.MappingStartEvent:
            value = self.mapping(depth + 1)
        else:
            value = self.sequence(depth + 1)
        if event.anchor:
            grown = (self.nodes - nodes, self.text - text, self.deepest - depth)
            self.anchors[event.anchor] = (value, *grown)
        if deepest > self.deepest:
            self.deepest = deepest
        return value

    def alias(self, anchor: str, depth: int) -> Any:
        if anchor not in self.anchors:
            raise _Refused(f"the YAML alias *{shorten(anchor)} is undefined, or holds itself")
        value, nodes, text, height = self.anchors[anchor]
        self.deepest = max(self.deepest, depth + height)
        self.grow(nodes, text)
        return value

    def grow(self, nodes: int, text: int) -> None:
        self.nodes += nodes
        self.text += text
        if self.nodes > MAX_NODES or self.text > MAX_EXPANDED_TEXT:
            raise _Refused(
                f"the YAML is too large: with aliases expanded, the limits are {MAX_NODES:,} "
                f"values and {MAX_EXPANDED_TEXT // 2**20} MiB of text"
            )
        if self.deepest > MAX_NESTING:
            raise _Refused(f"the YAML is nested deeper than the limit of {MAX_NESTING} levels")

    def sequence(self, depth: int) -> list[Any]:
        items: list[Any] = []
        while type(event := self.next_event()) is not yaml.SequenceEndEvent:
            self.lines[id(items), len(items)] = event.start_mark.line + 1
            items.append(self.node(event, depth))
        return items

    def mapping(self, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        merges = False
        while type(event := self.next_event()) is not yaml.MappingEndEvent:
            self.line = event.start_mark.line + 1
            if type(event) is not yaml.ScalarEvent:
                raise _Refused("a YAML key must be text; quote a value that begins with '{'")
            key = event.value
            if key in members:
                raise _Refused(f"the key {shorten(repr(key))} is given twice")
            merges = merges or (key == "<<" and not event.style)  # Quoted, it is a key like any.
            self.grow(1, len(key))
            self.lines[id(members), key] = self.line
            members[key] = self.node(self.next_event(), depth)
        if merges:
            merged = members.pop("<<")
            del self.lines[id(members), "<<"]
            # Kept alive, since `lines` is keyed by the ids of what it holds.
            self.anchors[f"<< {id(merged)}"] = (merged, 0, 0, 0)
            for base in merged if isinstance(merged, list) else [merged]:
                if not isinstance(base, dict):
                    raise _Refused("the YAML merge key '<<' takes mappings only")
                members.update({key: base[key] for key in base if key not in members})
        return members


def _scalar(event: Any) -> Any:
    text = event.value
    if event.tag == _TEXT_TAG or (event.style and event.tag is None):
        return text
    if text in _WORDS:
        return _WORDS[text]
    if number := _NUMBER.fullmatch(text):
        return int(text) if number["integer"] else float(text)
    if _FALSE_QUOTES.fullmatch(text):
        raise _Refused(f"the quotes in {shorten(text)} would be part of the value; write '...'")
    return text
