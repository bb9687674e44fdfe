"""Judges each message of the agent's while it is being shown, piece by piece."""

from threading import Condition

from kyvvu_claude.client import specific
from kyvvu_claude.tools import Event
from kyvvu_core import Draft, Turn


class Display:
    def __init__(self) -> None:
        self._drafts: dict[tuple[str, int], Draft | None] = {}
        """By message, and the index of its next piece. A blocked message has None."""
        self._changed = Condition()

    def show(self, turn: Turn, event: Event) -> Event:
        message, index = place = event["message_id"], event["index"]
        with self._changed:  # A piece's hook can overtake that of the piece before.
            self._changed.wait_for(lambda: index == 0 or place in self._drafts, timeout=2)
            draft = self._drafts.pop(place, Draft(turn.outgoing))
        shown, passed = "", None
        try:
            if draft:
                shown, passed = draft.add(event["delta"]), draft
                if event["final"]:
                    turn.answer(draft.text)
                    shown += draft.rest
        finally:
            with self._changed:
                if not event["final"]:
                    self._drafts[message, index + 1] = passed
                self._changed.notify_all()
        return {} if shown == event["delta"] else specific("MessageDisplay", displayContent=shown)
