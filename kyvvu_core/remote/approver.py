"""An approver that asks in the server's inbox."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from kyvvu_core.approvals.asking import ApprovalRequest, Decision
from kyvvu_core.remote.connection import Connection, Refused, Unreachable


def ask_in_inbox(connection: Connection, request: ApprovalRequest) -> Decision:
    """Wait for a person's answer. The question outlasts a restart or restore of the server."""
    path, is_posted = f"/approvals/{request.id}", False

    def withdraw() -> None:
        # After a time-out it expires by itself. If this fails, the server sees that nobody waits.
        if request.seconds_left:
            with suppress(Unreachable, Refused):
                connection.call(f"{path}/withdraw", {}, seconds=2)

    while (left := request.seconds_left) > 0 and not request.is_withdrawn:
        try:
            if not is_posted:
                question = {**request.as_json(), "timeout_seconds": left}
                if connection.call("/approvals", question)["state"] == "withdrawn":
                    return Decision(False, "nobody", "the request was withdrawn")
                is_posted = True
                # No daemon, so that it is sent although Ctrl-C is ending the process.
                request.on_withdrawal(threading.Thread(target=withdraw, daemon=False).start)
            answer = connection.call(f"{path}?wait={min(left, 20):.3f}")
        except Unreachable:
            is_posted = False
            time.sleep(0.5)
            continue
        except Refused as error:
            return Decision(False, "nobody", str(error))
        if answer["state"] == "expired":
            break
        if answer["state"] == "withdrawn":
            # The server may have taken this process for dead, as when its machine slept.
            is_posted = False
        elif answer["state"] != "pending":
            is_approved = answer["state"] == "approved"
            return Decision(is_approved, answer["by"], answer["reason"], answer.get("groups", ()))
    return Decision(False, "nobody", "nobody answered in the inbox in time")
