"""Whose work each paused piece of a task is, so that it goes on for the same user."""

from __future__ import annotations

from hashlib import sha256

from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.user import USER_SLOT, with_kept_user
from kyvvu_core.vocabulary.values import JsonObject

_USER_OF = "kyvvu.user_of"


class UserNotes:
    """The latest note on record for each piece of work, which a `key` names."""

    def __init__(self) -> None:
        self._latest: dict[str, Step] = {}

    def user_of(self, key: str) -> tuple[JsonObject | None, bool]:
        """The user, and whether no more is known of them than the id."""
        note = self._latest.get(_digest(key))
        return (note.user, note.lacks_user) if note else (None, False)

    def news(self, key: str, note: Step, policies_read_user: bool) -> Step | None:
        """`note`, made to say that the work is now its user's. None if that is on record."""
        is_needed = note.user is not None and not note.lacks_user and policies_read_user
        kept = {USER_SLOT: note.user} if is_needed else {}
        earlier = self._latest.get(_digest(key))
        is_same = (note.user, note.lacks_user) == self.user_of(key)
        if is_same and (not kept or (earlier and earlier.kept)):
            return None
        return note._replace(meta={_USER_OF: _digest(key)}, kept=kept)

    def take(self, note: Step) -> None:
        """Learn from a note that is on record."""
        if note.meta and _USER_OF in note.meta:
            self._latest[note.meta[_USER_OF]] = with_kept_user(note)


def _digest(key: str) -> str:
    """A key may hold personal data, such as an address that serves as a thread's id."""
    return sha256(key.encode(errors="surrogatepass")).hexdigest()
