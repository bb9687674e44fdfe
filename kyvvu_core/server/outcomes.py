"""Finds out whether an approved call then ran, from the records that its task gets afterwards."""

from __future__ import annotations

from contextlib import suppress

from kyvvu_core.journal.chain import LENGTH, BrokenChain, Chain
from kyvvu_core.journal.database import Database
from kyvvu_core.vocabulary.approval import REQUEST_ID_IN_META

START_FOLLOWING = f"""outcome = 'unknown', records_read = coalesce((SELECT {LENGTH}
    FROM kyvvu_tasks t
    WHERE t.agent_id = kyvvu_approvals.agent_id AND t.task_id = kyvvu_approvals.task_id), 0)"""
"""What is set when an agent gets its answer. The call can only be among later records."""
_WITH_NEW_RECORDS = f"""SELECT id, outcome, records_read, seq, agent_id, task_id, number
    FROM kyvvu_approvals JOIN kyvvu_tasks t USING (agent_id, task_id)
    WHERE state = 'approved' AND outcome IN ('unknown', 'started') AND records_read < {LENGTH}"""
# Another server process may have read further meanwhile.
_STORE = """UPDATE kyvvu_approvals SET outcome = ?, records_read = ?, seq = ?
    WHERE id = ? AND records_read < ?"""


def follow_approved_calls(database: Database) -> None:
    for id, outcome, read, seq, agent_id, task_id, number in database.rows(_WITH_NEW_RECORDS):
        chain = Chain(database, agent_id, task_id, number)
        with suppress(BrokenChain):  # The task's page reports it.
            for head, entry, _ in chain.entries(chain.head_at(read)):
                read = head.length
                if "kind" in entry and entry.get("meta", {}).get(REQUEST_ID_IN_META) == id:
                    outcome, seq = "started", entry["seq"]
                if entry["seq"] == seq and entry.get("outcome"):
                    if entry.get("action") == "block":
                        outcome = "blocked"
                    else:
                        status = entry["outcome"]["output"].get("status")
                        outcome = "failed" if status in ("failed", "error") else "ran"
                    break
        database.change(_STORE, outcome, read, seq, id, read)
