"""Turns each hook event into steps of its conversation's task, and a verdict into its answer."""

import re
from collections.abc import Callable
from os.path import expanduser, isfile
from pathlib import Path
from typing import Any

from kyvvu_claude import transcript
from kyvvu_claude.client import refusal
from kyvvu_claude.display import Display
from kyvvu_claude.forks import Forks
from kyvvu_claude.tools import Event, ToolCalls
from kyvvu_core import Kyvvu, KyvvuBlockedError, KyvvuRunner, Turn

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
        self.forks = Forks(self, self._prompt)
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
        name, session = event["hook_event_name"], event["session_id"]
        try:
            if name == "SessionStart":
                if event["source"] == "fork":
                    self.forks.start(event)
                notice = self.kyvvu.agent.status().shadow_notice
                return {"systemMessage": f"Kyvvu: {notice}"} if notice else {}
            if self.has_conversation(session) or self.current_task():
                turn = self.turn(session).open()
            else:
                turn, event = self.forks.turn(event)
            return self._handlers[name](turn, event) or {}
        except KyvvuBlockedError as block:
            return refusal(name, str(block))
        except Exception as error:
            return refusal(name, f"Kyvvu could not judge this. {type(error).__name__}: {error}")

    def _prompt(self, turn: Turn, event: Event) -> None:
        prompt = event["prompt"]
        if not _NOT_FROM_THE_USER.match(prompt):
            self._tools.end_unrun(turn, event)
            turn.receive("" if transcript.is_scheduled(prompt, event) else prompt)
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
        unanswered, usage = transcript.since_last_reply(event)
        call = turn.model(event.get("model", "claude"), [*unanswered, new])
        call.admit()
        call.complete(usage=usage)

    def _stop(self, turn: Turn, event: Event) -> None:
        self._tools.end_unrun(turn, event)
        turn.lapse_gates("turn_end")
