"""A fork goes on in its parent's task, since the model knows all that the parent did.

Only the fork's transcript names the parent, and that is written after the first prompt has been
accepted. So that prompt is judged in the likely parent's task, and again if that was the wrong one.
"""

from collections.abc import Callable
from pathlib import Path

from kyvvu_claude import transcript
from kyvvu_claude.tools import Event
from kyvvu_core import KyvvuError, KyvvuRunner, Turn


class Forks:
    def __init__(self, runner: KyvvuRunner, judge_prompt: Callable[[Turn, Event], None]) -> None:
        self._runner, self._judge_prompt = runner, judge_prompt
        self._likely_parents: dict[str, Path | None] = {}
        self._first_prompts: dict[str, tuple[str, Event]] = {}
        """By fork: the id of the task that it was judged in, and its event."""

    def start(self, event: Event) -> None:
        session = event["session_id"]
        self._runner.resume(f"fork:{session}")  # A mark that outlives this process.
        self._likely_parents[session] = transcript.likely_parent(event)

    def turn(self, event: Event) -> tuple[Turn, Event]:
        """The turn of a session that has no task yet, and the event as it should be judged."""
        runner, session = self._runner, event["session_id"]
        is_fork = runner.has_conversation(f"fork:{session}")
        is_prompt = event["hook_event_name"] == "UserPromptSubmit"
        wait = 5.0 if is_fork and not is_prompt else 0.0
        if parent := transcript.parent_session(Path(event["transcript_path"]), session, wait):
            self._join(session, parent)
        elif is_prompt and (likely := self._likely_parents.get(session)):
            turn = runner.resume(likely.stem)
            self._first_prompts[session] = turn.task.id, event
            return turn, event | {"transcript_path": str(likely)}
        elif is_fork:
            raise KyvvuError("This fork's parent is not known. Fork the conversation again.")
        return runner.resume(session), event

    def _join(self, session: str, parent: str) -> None:
        task = self._runner.resume(parent).task
        self._runner.turn(session).open(task)
        self._runner.end_conversation(f"fork:{session}")
        self._likely_parents.pop(session, None)
        judged_in, prompt = self._first_prompts.pop(session, (task.id, {}))
        if judged_in != task.id:
            self._judge_prompt(self._runner.resume(session), prompt)
