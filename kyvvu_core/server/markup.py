"""Turns an agent's text and values into HTML that reads as they do, and cannot mislead."""

from __future__ import annotations

import json
import re
from itertools import groupby, islice
from typing import Any

from markupsafe import Markup, escape

from kyvvu_core.approvals.hidden import reads_right_to_left, split_hidden
from kyvvu_core.server.models import Question
from kyvvu_core.vocabulary.values import nested_values

_LONG_CHARACTERS = 240
_LONG_LINES = 6
_PREVIEW_CHARACTERS = 80
_LINE_BREAK = re.compile(r"\r?\n")
_NAME_IN_PATH = re.compile(r"""(?<=\.)[\w-]+|(?<=\[["'])[^"']+""")
_MARK = Markup('<mark title="A hidden or look-alike character">{}</mark>')
_FOLD = Markup(
    '<details class="fold"><summary><span class="preview">{}</span>'
    '<span class="size">{}{}</span></summary><div class="whole" tabindex="0">{}</div></details>'
)


def text_html(text: object) -> Markup:
    """One line, in its own direction. What would deceive is a `mark`, which no text can imitate."""
    line = str(text)
    if line.isascii() and line.isprintable():
        return escape(line)
    pieces = (
        _codes(piece) if is_hidden and piece.strip("\t") else piece
        for piece, is_hidden in split_hidden(line)
    )
    direction = "rtl" if reads_right_to_left(line) else "ltr"
    return Markup(f'<bdi dir="{direction}">{"".join(map(escape, pieces))}</bdi>')


def value_html(value: Any) -> Markup:
    """A JSON value. A long one is folded, and its fold says whether it holds a mark."""
    whole = _whole(value)
    if not _is_long(value):
        return whole
    if isinstance(value, (dict, list)):
        start = ", ".join(islice(value, _LONG_LINES)) if isinstance(value, dict) else ""
        size = f"{len(value):,} {'item' if len(value) == 1 else 'items'}"
    else:
        start, size = value, f"{len(value):,} characters"
    preview = start and text_html(" ".join(start[:_PREVIEW_CHARACTERS].split()) + "…")
    warning = Markup(" <mark>has hidden characters</mark>") if "<mark" in whole else ""
    return _FOLD.format(preview, size, warning, whole)


def ordered_arguments(question: Question) -> list[tuple[str, Any, bool]]:
    """Each name and value, and whether a policy names it. Those come first, and long ones last."""
    said = [policy.details or "" for policy in question.policies]
    for finding in (each for policy in question.policies for each in policy.findings):
        said += [finding.reason, *(f".{each.field or ''}" for each in (finding, *finding.values))]
    named = {name for text in said for name in _NAME_IN_PATH.findall(text)}
    arguments = [(name, value, name in named) for name, value in question.arguments.items()]
    return sorted(arguments, key=lambda each: (not each[2], _is_long(each[1])))


def _codes(hidden: str) -> Markup:
    runs = ((f"U+{ord(char):04X}", len(list(run))) for char, run in groupby(hidden))
    return _MARK.format(" ".join(code if n == 1 else f"{code}*{n}" for code, n in runs))


def _is_long(value: Any) -> bool:
    parts = list(islice(nested_values(value), _LONG_LINES + 2))
    texts = ["".join(part) if isinstance(part, dict) else part for part in parts]
    text = "".join(each for each in texts if isinstance(each, str))
    return len(text) > _LONG_CHARACTERS or len(parts) + text.count("\n") > _LONG_LINES + 1


def _whole(value: Any) -> Markup:
    if isinstance(value, str):
        return _string(value)
    if not (value and isinstance(value, (dict, list))):
        return Markup(f'<span class="literal">{json.dumps(value)}</span>')
    # Members are elements and not punctuation, so that a text cannot pose as several.
    rows = []
    for name, each in value.items() if isinstance(value, dict) else enumerate(value):
        label = f"{text_html(name)}:" if isinstance(name, str) else "-"
        shown = value_html(each) if isinstance(each, str) else _whole(each)
        rows.append(f'<div class="member"><span class="name">{label}</span> {shown}</div>')
    return Markup("".join(rows))


def _string(text: str) -> Markup:
    """It is in quotes if it could be taken for another kind of value, or has space at an end."""
    is_plain = text[:1].isalpha() and text == text.rstrip()
    shown = text if is_plain and text not in ("true", "false", "null") else f'"{text}"'
    lines = map(text_html, _LINE_BREAK.split(shown))
    return Markup(f'<span class="string">{"<br>".join(lines)}</span>')
