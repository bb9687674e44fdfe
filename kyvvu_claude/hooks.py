"""Turns each hook event into steps of its conversation's task, and a verdict into its answer."""

import re
from collections.abc import Callable
from os.path import expanduser, isfile
from pathlib import Path
from typing import Any

from kyvvu_claude import transcript
from kyvvu_claude.client import refusal
from kyvvu_claude.display import Display
from kyvvu_claude.tools import Event, ToolCalls
from kyvvu_core import Kyvvu, KyvvuBlockedError, KyvvuError, KyvvuRunner, Turn

EVENTS = (
    "SessionStart UserPromptSubmit PreToolUse PostToolUse PostToolUseFailure PostToolBatch "
    "PreCompact MessageDisplay Stop"
).split()
NO_INLINE_SHELL = "disableSkillShellExecution"
"""Without this setting, a skill or slash command runs shell commands that no hook sees."""
_NOT_FROM_THE_USER = re.compile(r"\s*<(task-notification|channel|[\w-]+-message)\b")
_MENTION = re.compile(r'(?<![\w@])@(?:"([^"#]+)|([^\s#]+)\b)')


class Hooks(KyvvuRunner):
    """`name` tells these hooks from others of ours. With `can_prompt`, `ask` reaches the user."""

    template_name = "claude"
    template_package = "kyvvu_claude.templates"
    framework = "claude-code"

    def __init__(self, kv: Kyvvu, name: str, can_prompt: bool = True) -> None:
        super().__init__(kv)
        self._tools = ToolCalls(name, can_prompt)
        self._fork_prompts: dict[str, Event] = {}
        self._handlers: dict[str, Callable[[Turn, Event], Event | None]] = {
            "UserPromptSubmit": self._prompt,
            "PreToolUse": self._tools.admit,
            "PostToolUse": self._tools.end,
            "PostToolUseFailure": self._tools.end,
            "PostToolBatch": self._batch,
            "PreCompact": self._model_call,
            "MessageDisplay": Display().show,
            "Stop": self._stop,
        }

    def answer(self, event: Event) -> Event:
        """With no objection it is empty, since `allow` would skip the user's own permissions."""
        name = event["hook_event_name"]
        try:
            if name == "SessionStart":
                if event["source"] == "fork":
                    self.resume(f"fork:{event['session_id']}")
                notice = self.kyvvu.agent.status().shadow_notice
                return {"systemMessage": f"Kyvvu: {notice}"} if notice else {}
            return self._handlers[name](self._turn(event), event) or {}
        except KyvvuBlockedError as block:
            return refusal(name, str(block))
        except Exception as error:
            return refusal(name, f"Kyvvu could not judge this. {type(error).__name__}: {error}")

    def _turn(self, event: Event) -> Turn:
        """A fork goes on in its parent's task, since the model knows all that the parent did.

        Only its transcript names the parent, and that may not exist before the first prompt has
        been accepted. Until then the fork has a task of its own.
        """
        session = event["session_id"]
        if self.has_conversation(session) or self.current_task():
            return self.turn(session).open()
        is_fork = event.get("source") == "fork" or self.has_conversation(f"fork:{session}")
        is_prompt = event["hook_event_name"] == "UserPromptSubmit"
        wait = 5.0 if is_fork and not is_prompt else 0.0
        if parent := transcript.parent_session(Path(event["transcript_path"]), session, wait):
            self.turn(session).open(self.resume(parent).task)
            self.end_conversation(f"fork:{session}")
            if prompt := self._fork_prompts.pop(session, None):
                self._prompt(self.resume(session), prompt)
        elif is_fork and is_prompt:
            self._fork_prompts[session] = event
            return self.resume(f"fork:{session}")
        elif is_fork:
            raise KyvvuError("This fork's transcript names no parent. Start a new conversation.")
        return self.resume(session)

    def _prompt(self, turn: Turn, event: Event) -> None:
        prompt = event["prompt"]
        if not _NOT_FROM_THE_USER.match(prompt):
            self._tools.end_unrun(turn, event)
            turn.receive(prompt)
        sent = [prompt]
        for quoted, bare in _MENTION.findall(prompt):
            path = Path(event["cwd"], expanduser(quoted or bare))
            if isfile(path):  # Claude Code attaches it, with no tool event.
                call = turn.tool("Read", {"file_path": str(path)}, event={"tool": "Read"})
                sent.append(call.run(lambda file_path: Path(file_path).read_text(errors="replace")))
        self._model_call(turn, event, sent)

    def _batch(self, turn: Turn, event: Event) -> None:
        self._tools.end_unrun(turn, event)
        self._model_call(turn, event, [each.get("tool_response") for each in event["tool_calls"]])

    def _model_call(self, turn: Turn, event: Event, new: Any = None) -> None:
        """No hook has the request, so this judges what the model has not seen yet.

        That includes a result that was blocked before, since it stays in the conversation.
        """
        unanswered, usage = transcript.since_last_reply(Path(event["transcript_path"]))
        call = turn.model(event.get("model", "claude"), [*unanswered, new])
        call.admit()
        call.complete(usage=usage)

    def _stop(self, turn: Turn, event: Event) -> None:
        self._tools.end_unrun(turn, event)
        turn.lapse_gates("turn_end")
