"""Tells where, in a growing text, the links begin that more text could still change."""

from __future__ import annotations

import re

from kyvvu_core.rules.links import LINK_START, MARKUP_TARGET, as_browsers_read, leaves_the_page

# No reading of a link in prose goes past ASCII white space.
_LINK_UP_TO_SPACE = re.compile(rf'["<\[]?{LINK_START}[^ \t\r\n]*')
_MAY_BEGIN_ONE = re.compile(
    r'(?i)(?:["<\[]?(?:h|ht|htt|https?|https?:/?|w{1,3})?|u|ur|url|\]|(?:\][(:]|=|url\()\s*)\Z'
)
_HALF_AN_ENTITY = re.compile(r"&#?\w*\Z")
_LONGEST_SCHEME = len(r"https\:")


def unfinished_links_start(text: str) -> int:
    """Before this index, each link is complete and no other can begin."""
    spans = [found.span() for found in _LINK_UP_TO_SPACE.finditer(text)]
    spans += [found.span() for found in _MAY_BEGIN_ONE.finditer(text)]
    for found in MARKUP_TARGET.finditer(text):
        target, end = found[found.lastindex or 0], found.end(found.lastindex or 0)
        if leaves_the_page(target) or (end == len(text) and _is_too_short_to_tell(target)):
            spans.append((found.start(), end))
    # A link that overlaps an unfinished one stays with it, so that none is cut in two.
    cut = len(text)
    for start, end in sorted(spans, key=lambda span: -span[1]):
        if end > cut or end == len(text):
            cut = min(cut, start)
    return cut


def _is_too_short_to_tell(target: str) -> bool:
    return len(as_browsers_read(_HALF_AN_ENTITY.sub("", target))) <= _LONGEST_SCHEME
