"""The server's tables, which lie beside the journal's in the same database."""

from __future__ import annotations

from kyvvu_core.journal import Locations
from kyvvu_core.journal.database import Database
from kyvvu_core.vocabulary.errors import KyvvuConfigError

_FIRST = (
    """CREATE TABLE kyvvu_api_keys (
        id TEXT PRIMARY KEY,
        name TEXT NOT NULL,
        role TEXT NOT NULL,
        agent_id TEXT,
        hash TEXT NOT NULL UNIQUE,
        created DOUBLE PRECISION NOT NULL,
        revoked DOUBLE PRECISION)""",
    """CREATE TABLE kyvvu_sessions (
        hash TEXT PRIMARY KEY,
        key_id TEXT NOT NULL,
        expires DOUBLE PRECISION NOT NULL)""",
    """CREATE TABLE kyvvu_agents (
        agent_id TEXT PRIMARY KEY,
        digest TEXT NOT NULL,
        registered DOUBLE PRECISION NOT NULL,
        action TEXT NOT NULL,
        registration {bytes} NOT NULL)""",
    # The tasks for which /end_task was called.
    "CREATE TABLE kyvvu_released (task BIGINT PRIMARY KEY){clustered}",
    # `question` holds the arguments, and is erased by the answer. `fingerprint` names the call
    # of a REST client, and is erased when the answer is used.
    """CREATE TABLE kyvvu_approvals (
        id TEXT PRIMARY KEY,
        agent_id TEXT NOT NULL,
        task_id TEXT NOT NULL,
        step_name TEXT NOT NULL,
        asked DOUBLE PRECISION NOT NULL,
        expires DOUBLE PRECISION NOT NULL,
        state TEXT NOT NULL,
        answered_by TEXT,
        reason TEXT,
        fingerprint TEXT,
        question {bytes})""",
    "CREATE INDEX kyvvu_pending ON kyvvu_approvals (agent_id, expires) WHERE state = 'pending'",
    "CREATE INDEX kyvvu_unused ON kyvvu_approvals (expires) WHERE fingerprint IS NOT NULL",
    "CREATE INDEX kyvvu_asked ON kyvvu_approvals (asked)",
    # Decisions by the hour. The rows with no policy count each decision once.
    """CREATE TABLE kyvvu_tally (
        hour BIGINT NOT NULL,
        agent_id TEXT NOT NULL,
        policy TEXT NOT NULL,
        action TEXT NOT NULL,
        count BIGINT NOT NULL,
        PRIMARY KEY (hour, agent_id, policy, action)){clustered}""",
    """CREATE TABLE kyvvu_tallied (
        task BIGINT PRIMARY KEY,
        position BIGINT NOT NULL,
        steps BIGINT NOT NULL,
        done INTEGER NOT NULL){clustered}""",
    "CREATE INDEX kyvvu_untallied ON kyvvu_tallied (task) WHERE done = 0",
)
_SECOND = (
    # The last context that a REST client gave for each task.
    "CREATE TABLE kyvvu_contexts (task BIGINT PRIMARY KEY, context TEXT NOT NULL)",
    # A client that was told of a higher count knows that the database has gone back in time.
    """CREATE TABLE kyvvu_uploads_taken (
        agent_id TEXT NOT NULL,
        sender TEXT NOT NULL,
        uploads BIGINT NOT NULL,
        PRIMARY KEY (agent_id, sender))""",
)
_THIRD = (
    # A request is withdrawn when its agent's key is revoked, or the agent is not back by `gone_at`.
    "ALTER TABLE kyvvu_approvals ADD COLUMN key_id TEXT",
    "ALTER TABLE kyvvu_approvals ADD COLUMN gone_at DOUBLE PRECISION",
    # What came of the call, how far its task has been read for that, and which step it became.
    "ALTER TABLE kyvvu_approvals ADD COLUMN outcome TEXT",
    "ALTER TABLE kyvvu_approvals ADD COLUMN records_read BIGINT",
    "ALTER TABLE kyvvu_approvals ADD COLUMN seq BIGINT",
    """UPDATE kyvvu_approvals SET outcome = 'unknown'
        WHERE state = 'approved' AND fingerprint IS NULL""",
    """CREATE INDEX kyvvu_followed ON kyvvu_approvals (id)
        WHERE state = 'approved' AND outcome IN ('unknown', 'started')""",
    "CREATE INDEX kyvvu_of_task ON kyvvu_approvals (agent_id, task_id, asked)",
    # When a request was answered or closed. The inbox lists them in that order.
    "ALTER TABLE kyvvu_approvals ADD COLUMN settled DOUBLE PRECISION",
    "UPDATE kyvvu_approvals SET settled = asked WHERE state <> 'pending'",
    "CREATE INDEX kyvvu_settled ON kyvvu_approvals ((coalesce(settled, expires)))",
    # An approver's groups, and those of whoever answered a request, as JSON lists.
    "ALTER TABLE kyvvu_api_keys ADD COLUMN member_of TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE kyvvu_approvals ADD COLUMN member_of TEXT NOT NULL DEFAULT '[]'",
    # The index that tasks are searched by. Its rows with no policy count each decision once.
    """CREATE TABLE kyvvu_task_effects (
        task BIGINT NOT NULL,
        policy TEXT NOT NULL,
        action TEXT NOT NULL,
        hour BIGINT NOT NULL,
        count BIGINT NOT NULL,
        first_at DOUBLE PRECISION NOT NULL,
        last_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (task, policy, action, hour)){clustered}""",
    """CREATE TABLE kyvvu_task_users (
        task BIGINT NOT NULL,
        digest TEXT NOT NULL,
        PRIMARY KEY (task, digest)){clustered}""",
    # Older records are read again for that index. Up to `counted_before`, the tally has them.
    "ALTER TABLE kyvvu_tallied ADD COLUMN counted_before BIGINT NOT NULL DEFAULT 0",
    "UPDATE kyvvu_tallied SET counted_before = position, position = 0, steps = 0, done = 0",
)
VERSIONS = (_FIRST, _SECOND, _THIRD)


def open_database(locations: Locations, full_sync: bool = False) -> Database:
    if locations.store is None:
        raise KyvvuConfigError(
            "The server keeps its keys in the journal, so log_location must name a store: "
            "a .db path or a postgresql:// URL"
        )
    database = locations.database(create=True, full_sync=full_sync)
    database.ensure_tables("server", VERSIONS)
    return database
