"""What `argument_provenance` remembers of one task.

Each store is indexed, so that a look-up does not slow down as the task goes on, and has a cap of
its own, so that a flood of results cannot crowd out the user's words.
"""

from __future__ import annotations

import re

from kyvvu_core.rules.conditions import Finding
from kyvvu_core.rules.links import written_links
from kyvvu_core.rules.spelling import folded, normalized, stands_whole
from kyvvu_core.vocabulary.step import StepRef

MAX_REMEMBERED = 16 * 2**20
"""For each store: its characters, and `_ENTRY` for each thing that it indexes."""
NOT_IN_FULL = "no longer known in full"
_ENTRY = 64
_WORD = re.compile(r"\w+")
_FEW_SECRETS = 32
_HEAD, _START = 4, 64


class _Store:
    size = 0

    def has_room(self, characters: int, entries: int = 1) -> bool:
        size = self.size + characters + entries * _ENTRY
        if size <= MAX_REMEMBERED:
            self.size = size
        return size <= MAX_REMEMBERED


class UserText(_Store):
    """What the user wrote. `lost` says why some of it is missing, if it is."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        """Each message as written, and folded."""
        self.by_word: dict[str, list[str]] = {}
        self.links: set[str] = set()
        self.lost = ""

    def add(self, text: str) -> None:
        if text in self.texts:
            return
        folded_text = folded(text)
        words = set(_WORD.findall(folded_text))
        urls = {normalized("url", link) for link in written_links(text)}
        if not self.has_room(2 * len(text), 1 + len(words) + len(urls)):
            self.lost = "there is more of it than the limit"
            return
        self.texts[text] = folded_text
        self.links |= urls
        for word in words:
            self.by_word.setdefault(word, []).append(text)

    def has(self, value_type: str, value: str) -> bool:
        if value_type == "url":
            return value in self.links
        # A value that stands whole in a message has all its words there: search by the rarest.
        exact = value_type == "password"
        words = _WORD.findall(folded(value) if exact else value)
        found = [self.by_word.get(word, ()) for word in words]
        return any(
            stands_whole(value, text if exact else self.texts[text])
            for text in (reversed(min(found, key=len)) if found else self.texts)
        )


class SourceValues(_Store):
    """What was read at the `sources` paths."""

    def __init__(self) -> None:
        self.by_type: dict[str, set[str]] = {}
        self.lost: dict[str, str] = {}
        """The types of which a value may be missing, and why."""
        self.echoed: set[tuple[str, str]] = set()
        """The types and values that a source gave back only because it was asked about them."""

    def has(self, value_type: str, value: str) -> bool:
        return value in self.by_type.get(value_type, ())

    def add(self, value_type: str, value: str) -> None:
        if self.has(value_type, value):
            return
        if self.has_room(len(value)):
            self.by_type.setdefault(value_type, set()).add(value)
        else:
            self.lost[value_type] = NOT_IN_FULL


class Secrets(_Store):
    """What was read at the `secrets` paths, and by which step."""

    def __init__(self) -> None:
        self.read_by: dict[str, StepRef] = {}
        self.by_start: dict[str, list[str]] = {}
        self.start_lengths: dict[int, dict[str, set[int]]] = {}
        """By the length and the text of a secret's first few characters."""
        self.longest = 0
        self.lost: Finding | None = None
        """Why a secret may be missing."""

    def lose(self, reader: StepRef, why: str = "that is no longer known") -> None:
        self.lost = self.lost or Finding(f"it may contain a secret {why}", cause=reader)

    def add(self, secret: str, step: StepRef) -> None:
        if not secret or secret in self.read_by:
            return
        if not self.has_room(len(secret), 4):
            return self.lose(step)
        self.longest = max(self.longest, len(secret))
        head, start = secret[:_HEAD], secret[:_START]
        self.read_by[secret] = step
        self.by_start.setdefault(start, []).append(secret)
        self.start_lengths.setdefault(len(head), {}).setdefault(head, set()).add(len(start))

    def reader_of_one_in(self, text: str) -> StepRef | None:
        if len(self.read_by) <= _FEW_SECRETS:
            return next((step for secret, step in self.read_by.items() if secret in text), None)
        for width, heads in self.start_lengths.items():
            for at in [at for at in range(len(text)) if text[at : at + width] in heads]:
                for length in heads[text[at : at + width]]:
                    for secret in self.by_start.get(text[at : at + length], ()):
                        if text.startswith(secret, at):
                            return self.read_by[secret]
        return None


class Origins:
    """The state of one `argument_provenance` rule in one task."""

    def __init__(self) -> None:
        self.user = UserText()
        self.sources = SourceValues()
        self.secrets = Secrets()
        self.exposed_by: StepRef | None = None
        self.reading: dict[str, set[int]] = {}
        """The steps in flight whose results matter, by name."""
