"""A tool call, from the hook before it to the one after. All that they share is in the journal."""

import json
import re
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from kyvvu_claude.client import refusal, specific
from kyvvu_claude.working_files import is_working_file
from kyvvu_core import Approval, Call, Decision, KyvvuBlockedError, Turn

Event = dict[str, Any]
_USER = "Claude Code's prompt"
_MODES_THAT_NEVER_ASK = ("bypassPermissions", "dontAsk")


@dataclass
class ToolCalls:
    name: str
    """The key of our notes in a step's `meta`. Other hooks may share the task."""
    can_prompt: bool

    def admit(self, turn: Turn, event: Event) -> Event:
        """No hook comes between a yes and the action, so a call is admitted before it is asked."""
        # What the model schedules comes back later as a prompt.
        turn.remember_answer(event["tool_input"].get("prompt"))
        call = self._call(turn, event)
        verdict = call.check()
        earlier = self._running(turn, event)  # It was deferred, or this process was killed.
        is_stopped = any(each.rule_type == "refusal" for each in verdict.blocking)
        if earlier and not is_stopped and self._is_unchanged(earlier, event):
            return _question(self._notes(earlier)["asked"])
        can_prompt = self.can_prompt and event.get("permission_mode") not in _MODES_THAT_NEVER_ASK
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
        if not call or not self._is_unchanged(call, event):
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
            if (notes := self._notes(call)) and notes["agent"] == _agent(event):
                if notes["asked"]:
                    turn.record_decision(call.step.step_name, Decision(False, _USER))
                call.fail("Claude Code refused it, or was interrupted")

    def _call(self, turn: Turn, event: Event, asked: list[str] | None = None) -> Call:
        """An MCP tool has the name that its server gave it, as in other frameworks."""
        name = full_name = event["tool_name"]
        if server := (event.get("mcp_server") or {}).get("name"):
            name = name.removeprefix(f"mcp__{re.sub(r'[^A-Za-z0-9_-]', '_', server)}__")
        digests = {"id": _digest(event), "input": _digest(event, "tool_input")}
        properties: Event = {"mcp": {"server": server}} if server else {"cwd": event["cwd"]}
        if is_working_file(event):
            properties["target"] = {"working_file": True}
        call = turn.tool(
            name,
            event["tool_input"],
            event={"tool": full_name, "server": server},
            properties=properties,
            private=(("properties", "cwd"),),
            meta={self.name: {**digests, "agent": _agent(event), "asked": asked}},
        )
        call.protect_own_files()
        return call

    def _running(self, turn: Turn, event: Event) -> Call | None:
        calls = {self._notes(call).get("id"): call for call in turn.running_calls()}
        return calls.get(_digest(event))

    def _is_unchanged(self, call: Call, event: Event) -> bool:
        return bool(self._notes(call)["input"] == _digest(event, "tool_input"))

    def _notes(self, call: Call) -> Any:
        return (call.step.meta or {}).get(self.name, {})


def _agent(event: Event) -> str:
    """Sub-agents and forks share a task, and each has calls of its own running."""
    return str(event.get("agent_id") or event["session_id"])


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
