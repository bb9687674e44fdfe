"""`kyvvu report --html`: one file that loads nothing and runs no script.

It is built as a tree of elements, so whatever users wrote is escaped.
"""

import time
from collections import Counter, defaultdict
from datetime import datetime
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from kyvvu_core.analysis.summary import SHADOW_EFFECTS
from kyvvu_core.cli.report_sections import Cell, Section, cell_text, scope_text, sections
from kyvvu_core.cli.terminal import time_text
from kyvvu_core.journal.record import timestamp
from kyvvu_core.version import __version__
from kyvvu_core.vocabulary.values import JsonObject, printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_SERIES = {"blocked": "Blocked", "warned": "Warned", "shadow": "Would have, in shadow mode"}
_MOST_BARS = 48
_HOURS_IN_A_BAR = (1, 3, 6, 12, 24, 48, 7 * 24)
_WIDTH, _HEIGHT, _MARGIN = 860, 170, 56


def page(report: JsonObject) -> str:
    style = Element("style")
    style.text = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY}),
        _tag("title", "Kyvvu policy report"),
        style,
    )
    is_intact = report["chain"]["ok"]
    verdict = "The chain verifies" if is_intact else "The chain does NOT verify"
    made = f"Made by Kyvvu {__version__} on {time_text(timestamp(time.time()))} UTC"
    body = _tag(
        "body",
        _tag("p", verdict, look="seal intact" if is_intact else "seal blocked"),
        _tag("h1", "Policy report"),
        _tag("p", scope_text(report), look="soft"),
        _figures(report),
        *([_chart(report["hours"])] if report["hours"] else []),
        *map(_section, sections(report)),
        _tag("footer", made, look="soft"),
    )
    # In ASCII, which a pipe of any encoding leaves as it is.
    html = tostring(_tag("html", head, body, lang="en"), method="html").decode()
    return f"<!doctype html>\n{html}\n"


def _tag(tag: str, /, *content: Element | str, look: str = "", **attributes: object) -> Element:
    """An element with either text or children. `look` is its class."""
    element = Element(tag, {key: str(value) for key, value in attributes.items()})
    if look:
        element.set("class", look)
    element.extend([each for each in content if isinstance(each, Element)])
    element.text = "".join(printable(each) for each in content if isinstance(each, str))
    return element


def _figures(report: JsonObject) -> Element:
    counts = report["counts"]
    figures = [
        ("Tasks", report["tasks"], ""),
        ("Steps judged", report["steps"], ""),
        ("Blocked", counts["blocked"], "blocked"),
        ("Asked", report["approvals"]["asked"], ""),
        ("Warned", counts["warned"], "warned"),
        ("Would have", sum(counts[key] for key in SHADOW_EFFECTS), "shadow"),
    ]
    cards = (
        _tag("div", _tag("small", name), _tag("b", f"{count:,}", look=look))
        for name, count, look in figures
    )
    return _tag("div", *cards, look="figures")


def _section(section: Section) -> Element:
    element = _tag("section", _tag("h2", section.title))
    element.extend([_tag("p", sentence) for sentence in section.sentences])
    if section.rows:
        looks = ["count" * (at >= section.text_columns) for at in range(len(section.columns))]
        named = zip(section.columns, looks, strict=True)
        heading = _tag("tr", *(_tag("th", name, look=look) for name, look in named))
        table = _tag("table", _tag("thead", heading))
        for (first, *others), notes in section.rows:
            lines = (_tag("small", note) for note in notes)
            cells = map(_cell, others, looks[1:])
            table.append(_tag("tr", _tag("td", _tag("b", str(first)), *lines), *cells))
        element.append(table)
    return element


def _cell(cell: Cell, look: str) -> Element:
    return _tag("td", cell_text(cell), look=look if cell else f"{look} soft")


def _chart(hours: list[JsonObject]) -> Element:
    """Stacked bars of the violations. Allowed steps would dwarf them, so they are left out."""
    first, length, bars = _bars(hours)
    count = max(bars) + 1
    peak = max(2, *(sum(bar[key] for key in _SERIES) for bar in bars.values()))
    peak += peak % 2  # So that the middle line has a whole number.
    room = (_WIDTH - _MARGIN) / max(count, 8)
    svg = _tag("svg", viewBox=f"0 -10 {_WIDTH} {_HEIGHT + 36}", role="img")
    svg.append(_tag("title", "Steps with a violation, over time"))
    for level in (0, peak // 2, peak):
        y = _HEIGHT * (1 - level / peak)
        svg.append(_tag("line", x1=_MARGIN, x2=_WIDTH, y1=y, y2=y))
        svg.append(_tag("text", f"{level:,}", look="level", x=_MARGIN - 8, y=y + 4))
    for index in range(count):
        x, y = _MARGIN + index * room, float(_HEIGHT)
        begins = time_text(timestamp((first + index * length) * 3600))
        for key in filter(bars[index].get, _SERIES):
            height = max(bars[index][key] / peak * _HEIGHT, 1.5)
            y -= height
            hint = _tag("title", f"{begins} UTC. {_SERIES[key]}: {bars[index][key]:,}")
            box = {"x": x + room * 0.1, "y": y, "width": room * 0.8, "height": height}
            svg.append(_tag("rect", hint, look=key, **{k: f"{v:.1f}" for k, v in box.items()}))
        if index % (count // 8 + 1) == 0 and x < _WIDTH - 70:
            svg.append(
                _tag("text", begins[:10] if length >= 24 else begins[5:], x=x, y=_HEIGHT + 20)
            )
    span = f"{length // 24} d" if length >= 24 else f"{length} h"
    keys = (_tag("span", name, look=key) for key, name in _SERIES.items())
    legend = _tag("p", *keys, _tag("small", f"One bar is {span}. Times are UTC."), look="legend")
    return _tag("section", _tag("h2", "Steps with a violation"), svg, legend)


def _bars(hours: list[JsonObject]) -> tuple[int, int, dict[int, Counter[str]]]:
    """The first bar's hour, the hours in a bar, and each bar's counts."""
    numbered = {
        int(datetime.fromisoformat(each["hour"][:-1] + "+00:00").timestamp() // 3600): each
        for each in hours
    }
    needed = (max(numbered) - min(numbered)) // _MOST_BARS + 1
    length = next((each for each in _HOURS_IN_A_BAR if each >= needed), needed)
    first = min(numbered) - min(numbered) % min(length, 24)
    bars: dict[int, Counter[str]] = defaultdict(Counter)
    for hour, counts in numbered.items():
        bar = bars[(hour - first) // length]
        bar.update({key: counts.get(key, 0) for key in ("blocked", "warned")})
        bar["shadow"] += sum(counts.get(key, 0) for key in SHADOW_EFFECTS)
    return first, length, bars
