"""Reads what a gate function returned. Only a plain yes passes, and nothing is guessed."""

from __future__ import annotations

from typing import Any

from kyvvu_core.approvals.asking import Decision

HOW_TO_PASS = 'Return True, an approving Decision, "pass" or {"decision": "pass"} to pass, or False'


def gate_decision(answer: Any) -> str | None:
    """`pass` for a plain yes, `deny` for a plain no, and None for anything else."""
    if isinstance(answer, Decision):
        answer = answer.approved if isinstance(answer.approved, bool) else None
    elif isinstance(answer, dict) and answer.keys() == {"decision"}:
        answer = answer["decision"] if isinstance(answer["decision"], str) else None
    if isinstance(answer, bool):
        return "pass" if answer else "deny"
    if isinstance(answer, str) and (text := str.__str__(answer)) in ("pass", "deny"):
        return text
    return None
