"""Which user a piece of work is for."""

from __future__ import annotations

from dataclasses import dataclass

from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import JsonObject


@dataclass(eq=False, slots=True)
class UserScope:
    """A `kv.acting_for` block or a turn, and its user.

    A worker may still have the context of the turn that started it while it serves another. So a
    turn does not take whichever scope is current, but only one that was entered inside it.
    """

    user: JsonObject | None = None
    outer: UserScope | None = None
    lacks_user: bool = False
    """Whether the user came back from the journal, with only an id."""
    is_block: bool = False

    @classmethod
    def inside(cls, outer: UserScope | None) -> UserScope:
        """A scope that begins with the user of `outer`."""
        return cls(outer.user, outer, outer.lacks_user) if outer else cls()

    def or_inner(self, current: UserScope | None) -> UserScope:
        """`current` if it was entered inside this scope, and otherwise this one."""
        around = current
        while around and around is not self:
            around = around.outer
        return current if current and around else self

    def fill(self, step: Step) -> Step:
        """The step, done for this user."""
        if self.user is None:
            return step
        return step._replace(user=self.user, lacks_user=self.lacks_user)
