"""The approver that asks in the server's inbox."""

from __future__ import annotations

import time

from kyvvu_core.asking import ApprovalRequest, Decision
from kyvvu_core.remote.connection import Connection, Refused, Unreachable

_POLL_SECONDS = 20.0
_RETRY_SECONDS = 0.5


def ask_in_inbox(connection: Connection, request: ApprovalRequest) -> Decision:
    """Wait for a person's answer. The question outlasts a restart of the server."""
    question, is_posted = request.as_json(), False
    while (left := request.seconds_left) > 0:
        try:
            if not is_posted:
                connection.call("/approvals", {**question, "timeout_seconds": left})
                is_posted = True
            wait = min(left, _POLL_SECONDS)
            answer = connection.call(f"/approvals/{request.id}?wait={wait:.3f}", seconds=wait + 10)
        except Unreachable:
            time.sleep(_RETRY_SECONDS)
            continue
        except Refused as error:
            return Decision(False, "nobody", str(error))
        if answer["state"] == "expired":
            break
        if answer["state"] != "pending":
            return Decision(answer["state"] == "approved", answer["by"], answer["reason"])
    return Decision(False, "nobody", "nobody answered in the inbox in time")
