"""Finding tasks, and the findings within one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta, timezone
from itertools import islice
from typing import Any, NamedTuple

from kyvvu_core.journal.chain import LENGTH
from kyvvu_core.journal.conversations import tasks_of_conversation
from kyvvu_core.journal.database import Database
from kyvvu_core.journal.operator import ACT_PREFIX
from kyvvu_core.journal.reading import JournalReader, StoredTask
from kyvvu_core.server.actions import WARNED_TOO, WHOLE_STEP, WOULD, parsed, violations
from kyvvu_core.server.task_index import user_digest
from kyvvu_core.vocabulary.errors import KyvvuValidationError
from kyvvu_core.vocabulary.values import JsonObject, lookup

_IS_ACT = f"""(substr(t.task_id, 1, {len(ACT_PREFIX)}) = '{ACT_PREFIX}'
    AND t.ended_by IS NOT NULL AND {LENGTH} = 1)"""
"""An operator's act has one record. So no agent hides its steps by its choice of a task id."""
_EFFECTS = "SELECT 1 FROM kyvvu_task_effects WHERE task = t.number"
_NO_FINDING = """NOT EXISTS (SELECT 1 FROM kyvvu_records
    WHERE task = t.number AND action IS NOT NULL AND action <> 'allow')"""
_STATES = {
    "open": "t.ended_by IS NULL",
    "ended": "t.ended_by <> 'task.error'",
    "failed": "t.ended_by = 'task.error'",
}
_ACTIONS: dict[str, Sequence[str]] = {
    "block": ["block"],
    "warn": ["warn", WARNED_TOO],
    "some_allowed": ["allow"],
    "shadow": WOULD,
    **{would: [would] for would in WOULD},
}
_MOST_OF_CONVERSATION = 500
_BATCH = 100
_FINDINGS = f"""SELECT at, position, body FROM kyvvu_records
    WHERE task = ? AND action = ? AND (at, position) > (?, ?)
    ORDER BY at, position LIMIT {_BATCH}"""
_ACTS = f"""SELECT number, agent_id, task_id, body FROM kyvvu_tasks t
    JOIN kyvvu_records ON task = number AND position = 1 WHERE {_IS_ACT}"""


class Search(NamedTuple):
    """Empty text asks nothing. The verdict, policy and times must all hold for one step."""

    agent: str = ""
    id: str = ""
    """The beginning of a task's id."""
    user: str = ""
    state: str = ""
    verdict: str = ""
    policy: str = ""
    since: float | None = None
    before: float | None = None
    among: Sequence[str] = ()
    """Whole ids of tasks."""

    def tests(self) -> Iterator[tuple[str, Sequence[Any]]]:
        """Conditions on the task `t`, each with its values."""
        yield f"t.pruned_head IS NULL AND NOT {_IS_ACT}", ()
        if self.agent:
            yield "t.agent_id = ?", [self.agent]
        if self.id:
            yield f"substr(t.task_id, 1, {len(self.id)}) = ?", [self.id]
        if self.among:
            yield f"t.task_id IN ({', '.join('?' * len(self.among))})", self.among
        if self.state:
            yield _STATES[self.state], ()
        if self.user:
            has_user = "SELECT 1 FROM kyvvu_task_users WHERE task = t.number AND digest = ?"
            yield f"EXISTS ({has_user})", [user_digest(self.user)]
        if self.verdict == "allow":
            yield _NO_FINDING, ()
        if of_step := list(self._step_tests()):
            test, values = _all_of(of_step)
            yield f"EXISTS ({_EFFECTS} AND {test})", values

    def _step_tests(self) -> Iterator[tuple[str, Sequence[Any]]]:
        actions = _ACTIONS.get(self.verdict)
        if self.policy or (actions and actions[0] not in WOULD):
            yield "policy = ?", [self.policy or WHOLE_STEP]
        if actions:
            yield f"action IN ({', '.join('?' * len(actions))})", actions
        if self.since is not None:
            yield "last_at >= ?", [self.since]
        if self.before is not None:
            yield "first_at < ?", [self.before]


def _all_of(tests: list[tuple[str, Sequence[Any]]]) -> tuple[str, list[Any]]:
    return " AND ".join(test for test, _ in tests), [each for _, given in tests for each in given]


def moment(field: str, text: str, ends_range: bool = False) -> float | None:
    """A time from a form, in UTC unless it names a zone. A range ends after its last day."""
    if not text:
        return None
    try:
        at = datetime.fromisoformat(text.replace("Z", "+00:00"))
        at += timedelta(days=ends_range and len(text) == len("2030-01-31"))
        return at.replace(tzinfo=at.tzinfo or timezone.utc).timestamp()
    except (ValueError, OverflowError):
        raise KyvvuValidationError(f"`{field}` must be a time such as 2030-01-31T09:00") from None


def find_tasks(reader: JournalReader, search: Search, after: int, most: int) -> list[StoredTask]:
    """The newest first, from below the number `after` if that is not 0.

    An id that begins no task's is taken for a conversation's, which is slower to find.
    """
    test, values = _all_of([*search.tests(), ("t.number < ?", [after or 2**63 - 1])])
    found = f"SELECT task_id, agent_id FROM kyvvu_tasks t WHERE {test} ORDER BY number DESC"
    names = reader.database.rows(f"{found} LIMIT {most}", *values)
    if search.id and not names:
        parts = tasks_of_conversation(reader.database, search.agent or None, search.id)
        if ids := [part.task_id for part in islice(parts, _MOST_OF_CONVERSATION)]:
            return find_tasks(reader, search._replace(id="", among=ids), after, most)
    return [with_all_warnings(reader.database, reader.task(*each)) for each in names]


def with_all_warnings(database: Database, task: StoredTask) -> StoredTask:
    """The journal's own count leaves out the warnings on blocked steps."""
    if not task.blocked:
        return task
    found = "SELECT sum(count) FROM kyvvu_task_effects WHERE task = ? AND policy = ? AND action = ?"
    [(more,)] = database.rows(found, task.number, WHOLE_STEP, WARNED_TOO)
    return task._replace(warned=task.warned + int(more or 0))


def policies_of(database: Database, task: StoredTask) -> list[tuple[str, Counter[str]]]:
    """How often each policy did what in a task. Those that blocked come first."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    found = """SELECT policy, action, sum(count) FROM kyvvu_task_effects
        WHERE task = ? AND policy <> '' GROUP BY 1, 2"""
    for policy, action, count in database.rows(found, task.number):
        if action in ("block", "warn", *WOULD):
            counts[policy][action] = int(count)
    return sorted(counts.items(), key=lambda each: (-each[1]["block"], -each[1]["warn"], each[0]))


def findings(
    database: Database, task: StoredTask, policy: str = ""
) -> Iterator[tuple[int, JsonObject]]:
    """The entries with a violation, and their positions: blocks, warnings, then shadow mode's."""
    for action in ("block", "warn", "allow"):
        last = (-1.0, 0)
        while rows := database.rows(_FINDINGS, task.number, action, *last):
            last = rows[-1][:2]
            for at, position, body in rows:
                entry = parsed(body)
                if any(policy in ("", name) for name, _ in violations(entry)):
                    yield position, {**entry, "at": at, "action": action}


class StoredAct(NamedTuple):
    """A stop, a resume, or the reset of a count."""

    number: int
    agent_id: str
    id: str
    name: str
    at: float
    said: JsonObject


def acts(
    database: Database, most: int, agent_id: str = "", after: int = 0, about: str = ""
) -> list[StoredAct]:
    """The newest first. With `about`, those on the task of that id, or the act of that id."""
    whose = [agent_id] if agent_id else []
    found = f"{_ACTS}{' AND agent_id = ?' * len(whose)} AND number < ? ORDER BY number DESC"

    def wanted() -> Iterator[StoredAct]:
        for number, agent, id, body in database.stream(found, *whose, after=after or 2**63 - 1):
            entry = parsed(body)
            said = lookup(entry, ("properties", "operator"))
            if isinstance(said, dict) and about in ("", id, said.get("task_id")):
                yield StoredAct(number, agent, id, entry["name"], entry["at"], said)

    return list(islice(wanted(), most))
