"""An approver that asks at the terminal."""

from __future__ import annotations

import getpass
import os
import select
import sys
import time

from kyvvu_core.approvals.asking import ApprovalRequest, Decision
from kyvvu_core.process import Lock
from kyvvu_core.vocabulary.approval import members_text
from kyvvu_core.vocabulary.values import printable

_CHECK_SECONDS = 0.05
_PAUSE_SECONDS = 2.0
"""After a withdrawal. A `y` that was meant for that question must not answer the next one."""
_one_question_at_a_time = Lock()


def ask_at_terminal(request: ApprovalRequest) -> Decision | None:
    """Show the whole call, and take only `y` or `yes` for a yes. With no terminal, no answer."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    with _one_question_at_a_time:
        if request.is_withdrawn:
            return None
        if os.name == "posix":
            import termios

            # What was typed before the question, or for an earlier one, is no answer to it.
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
        print("\n".join(_question(request)), end=" ", file=sys.stderr, flush=True)
        request.on_withdrawal(lambda: print("(withdrawn: the call will not run)", file=sys.stderr))
        while os.name == "posix" and not select.select([sys.stdin], [], [], _CHECK_SECONDS)[0]:
            if request.is_withdrawn:
                time.sleep(_PAUSE_SECONDS)
                return None
        typed = os.read(sys.stdin.fileno(), 1024).strip().lower()
    return Decision(typed in (b"y", b"yes"), f"{getpass.getuser()} at the terminal")


def _question(request: ApprovalRequest) -> list[str]:
    lines = ["", *request.as_lines()]
    if members := members_text(policy.approvers for policy in request.policies):
        lines.append(f"Only {printable(members)} can approve it, and a yes here names no group.")
    return [*lines, "Approve this one call? [y/N]"]
