"""An approver that asks at the terminal."""

from __future__ import annotations

import getpass
import os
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

if sys.platform == "win32":
    import msvcrt

    def _discard_input() -> None:
        while msvcrt.kbhit():
            msvcrt.getwch()

    def _wait_for_input() -> bool:
        time.sleep(_CHECK_SECONDS)
        return msvcrt.kbhit()

else:
    import select
    import termios

    def _discard_input() -> None:
        termios.tcflush(sys.stdin, termios.TCIFLUSH)

    def _wait_for_input() -> bool:
        return bool(select.select([sys.stdin], [], [], _CHECK_SECONDS)[0])


def ask_at_terminal(request: ApprovalRequest) -> Decision | None:
    """Show the whole call, and take only `y` or `yes` for a yes. With no terminal, no answer."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    with _one_question_at_a_time:
        if request.is_withdrawn:
            return None
        # What was typed before the question, or for an earlier one, is no answer to it.
        _discard_input()
        print("\n".join(_question(request)), end=" ", file=sys.stderr, flush=True)
        request.on_withdrawal(lambda: print("(withdrawn: the call will not run)", file=sys.stderr))
        while not _wait_for_input():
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
