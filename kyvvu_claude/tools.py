"""A tool call, from the hook before it to the one after. All that they share is in the journal."""

import json
import re
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from kyvvu_claude.client import refusal, specific
from kyvvu_core import Approval, Call, Decision, KyvvuBlockedError, Turn

Event = dict[str, Any]
_USER = "Claude Code's prompt"


@dataclass
class ToolCalls:
    name: str
    """The key of our notes in a step's `meta`. Other hooks may share the task."""
    can_prompt: bool

    def admit(self, turn: Turn, event: Event) -> Event:
        """No hook comes between a yes and the action, so a call is admitted before it is asked."""
        # What the model schedules comes back later as a prompt.
        turn.remember_answer(event["tool_input"].get("prompt"))
        earlier = self._running(turn, event)  # It was deferred, or this process was killed.
        if earlier and self._notes(earlier)["input"] == _digest(event, "tool_input"):
            return _question(self._notes(earlier)["asked"])
        call = self._call(turn, event)
        verdict = call.check()
        can_prompt = self.can_prompt and event.get("permission_mode") != "bypassPermissions"
        if not (can_prompt and verdict.approvable) or any(p.approvers for p in verdict.blocking):
            call.admit()
            return {}
        asked = [policy.name for policy in verdict.blocking]
        self._call(turn, event, asked).admit(Approval(_USER, policies=frozenset(asked)))
        return _question(asked)

    def end(self, turn: Turn, event: Event) -> Event:
        """The tool has run. If that was not as we judged it, it is judged now."""
        call = self._running(turn, event)
        if call and self._notes(call)["asked"]:
            turn.record_decision(call.step.step_name, Decision(True, _USER))
        if not call or self._notes(call)["input"] != _digest(event, "tool_input"):
            if call:
                call.fail("Its arguments changed")
            try:
                (call := self._call(turn, event)).admit()
            except KyvvuBlockedError as block:
                stop = refusal("PostToolUse", f"The call was changed after it was judged. {block}")
                masked = _masked(event.get("tool_response"))
                return stop | specific(event["hook_event_name"], updatedToolOutput=masked)
        if "error" in event:
            call.fail(event["error"], result=event["error"])  # The model reads it all the same.
        else:
            call.complete(event["tool_response"])
        return {}

    def end_unrun(self, turn: Turn, event: Event) -> None:
        """This agent has moved on, so its open calls never ran. Only that shows a person's no."""
        for call in turn.running_calls():
            if (notes := self._notes(call)) and notes["agent"] == event.get("agent_id"):
                if notes["asked"]:
                    turn.record_decision(call.step.step_name, Decision(False, _USER))
                call.fail("Claude Code refused it, or was interrupted")

    def _call(self, turn: Turn, event: Event, asked: list[str] | None = None) -> Call:
        """An MCP tool has the name that its server gave it, as in other frameworks."""
        name = full_name = event["tool_name"]
        if server := (event.get("mcp_server") or {}).get("name"):
            name = name.removeprefix(f"mcp__{re.sub(r'[^A-Za-z0-9_-]', '_', server)}__")
        digests = {"id": _digest(event), "input": _digest(event, "tool_input")}
        call = turn.tool(
            name,
            event["tool_input"],
            event={"tool": full_name, "server": server},
            properties={"mcp": {"server": server}} if server else {"cwd": event["cwd"]},
            private=(("properties", "cwd"),),
            meta={self.name: {**digests, "agent": event.get("agent_id"), "asked": asked}},
        )
        call.protect_own_files()
        return call

    def _running(self, turn: Turn, event: Event) -> Call | None:
        calls = {self._notes(call).get("id"): call for call in turn.running_calls()}
        return calls.get(_digest(event))

    def _notes(self, call: Call) -> Any:
        return (call.step.meta or {}).get(self.name, {})


def _question(policies: list[str] | None) -> Event:
    if not policies:
        return {}
    reason = f"Kyvvu needs your approval: {'; '.join(policies)}"
    return specific("PreToolUse", permissionDecision="ask", permissionDecisionReason=reason)


def _digest(event: Event, *keys: str) -> str:
    """It is salted with the call's id, which is not stored, so it gives no argument away."""
    parts = [event[key] for key in ("tool_use_id", *keys)]
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _masked(value: Any) -> Any:
    """The result without its texts. Claude Code ignores a replacement of another shape."""
    if isinstance(value, dict):
        return {key: each if key == "type" else _masked(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_masked(each) for each in value]
    return "[withheld]" if isinstance(value, str) else value
