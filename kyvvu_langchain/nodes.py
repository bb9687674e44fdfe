"""One attempt at a node or a `@task`, which starts over from its first line when it is resumed."""

from __future__ import annotations

from typing import Any, NoReturn

from kyvvu_langchain.langgraph_api import GraphInterrupt, interrupt


class Node:
    """Invariant: it never has both an action that would be repeated and an approver's pause."""

    def __init__(self, place: str, outer: Node | None) -> None:
        self.place = place
        """Its namespace in the checkpoints, which is the same at each attempt."""
        self._around: list[Node] = [outer, *outer._around] if outer else []
        self.actions: dict[object, str] = {}
        """The names of its writes and approved calls, by their runs if they have them."""
        self.update: Any = []
        """What it has written to the state of a streamed graph."""
        self.pause: GraphInterrupt | None = None
        self.answers_taken = 0
        """LangGraph hands out resume values by position. This many were for the approver."""

    def add_write(self, run: object, name: str, is_saved: bool) -> None:
        """A write beside a call that has paused the node pauses too, or it would run twice."""
        if self.pause:
            raise self.pause
        # A graph that is not saved with the one around it runs again with its caller.
        for node in (self,) if is_saved else (self, *self._around):
            node.actions[run] = name

    def repeated_by_pausing(self, run: Any) -> str | None:
        """An action that would run again. The tools around `run` only pause with it."""
        actions = {k: name for node in (self, *self._around) for k, name in node.actions.items()}
        while run:
            actions.pop(run, None)
            run = run.parent
        return next(iter(actions.values()), None)

    def skip_answers(self, position: int) -> None:
        """Or the node's own `interrupt` would take an approval for its answer."""
        while self.answers_taken < position:
            self.answers_taken += 1
            interrupt(None)

    def ask(self, question: dict[str, Any], call: str) -> NoReturn:
        """Pause, at the first position that has no resume value yet."""
        try:
            while True:
                interrupt({**question, "id": f"{call}-{self.answers_taken + 1}"})
                self.answers_taken += 1
        except GraphInterrupt as pause:
            for node in (self, *self._around):
                node.pause = pause
            raise
