"""Applies `argument_provenance` to a growing text: to its links, and to the secrets in it."""

from __future__ import annotations

import re
from collections.abc import Collection

from kyvvu_core.rules.origins import Origins
from kyvvu_core.rules.provenance import HasOrigins, Sink
from kyvvu_core.rules.spelling import folded, normalized
from kyvvu_core.streams.links import unfinished_links_start

LONGEST_LINK = 8192
"""Past this length an unfinished link is not read again with each piece, which is quadratic."""
_SPACES = re.compile(r"\s+")
_FIRST_LABEL = re.compile(r"\A[\w-]*")
_LONGEST_DECOMPOSITION = 4
"""How many characters can fold into one."""


class OriginStream:
    """One sink's view of a text that stands in each of the `fields` of a step's input."""

    has_failed = False
    """Whether a finished link has no origin, or a secret is in the text."""
    unfinished_length = 0
    """How much of the text's end cannot be judged yet."""

    def __init__(self, origins: HasOrigins, sink: Sink, fields: Collection[str]) -> None:
        self._origins, self._sink = origins, sink
        self._checks_links = not {".", *fields}.isdisjoint(sink.links_in)
        self._is_one_target = not sink.args.keys().isdisjoint(fields)
        self._unfinished: list[str] = []
        self._length_when_read = 0
        self._tail = ""

    def add(self, piece: str, memory: Origins) -> None:
        if memory.secrets.longest:
            self._find_secrets(piece, memory)
        if self._checks_links or self._is_one_target:
            self._unfinished.append(piece)
            self.unfinished_length += len(piece)
        is_worth_reading = (
            not self.is_too_long or self.unfinished_length > 2 * self._length_when_read
        )
        if self._unfinished and is_worth_reading and not self._is_one_target:
            self._judge_finished_links(memory)

    @property
    def is_too_long(self) -> bool:
        return self._length_when_read > LONGEST_LINK

    def may_show_unfinished(self, memory: Origins) -> bool:
        """Whether the unfinished end tells a reader no more than a link with an origin would."""
        if self.is_too_long or self._is_one_target:
            return False
        text = "".join(self._unfinished)
        starts = map(text.find, self._origins.links_without_origin(memory, self._sink, text))
        start = min(starts, default=None)
        return start is None or self._begins_a_permitted_link(text[start:], memory)

    def forget_failure(self) -> None:
        self.has_failed, self._tail = False, ""

    def _find_secrets(self, piece: str, memory: Origins) -> None:
        text = _SPACES.sub(" ", self._tail + piece)
        self.has_failed |= bool(memory.secrets.reader_of_one_in(folded(text)))
        self._tail = text[-memory.secrets.longest * _LONGEST_DECOMPOSITION :]

    def _judge_finished_links(self, memory: Origins) -> None:
        text = "".join(self._unfinished)
        cut = unfinished_links_start(text)
        self.has_failed |= any(self._origins.links_without_origin(memory, self._sink, text[:cut]))
        self._unfinished = [text[cut:]]
        self.unfinished_length = self._length_when_read = len(text) - cut

    def _begins_a_permitted_link(self, text: str, memory: Origins) -> bool:
        if text.lower() in ("http:/", "https:/"):
            return True
        # With one more letter, it keeps the closing `/` or `.` that a whole link would lose.
        begun = normalized("url", text + "x")[:-1]
        known = set(memory.user.links)
        if self._sink.trusts_sources(memory):
            known |= memory.sources.by_type.get("url", set())
        if any(link.startswith(begun) for link in known):
            return True
        for pattern in self._origins.rule.allow.get("url", ()):
            # Until the host is whole, its `*` is one label. A second could name another host.
            pattern = normalized("url", pattern)
            rest = _FIRST_LABEL.sub("", begun) if pattern.startswith("*") else begun
            if pattern.lstrip("*").partition("*")[0].startswith(rest):
                return True
        return False
