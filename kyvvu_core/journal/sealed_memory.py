"""Task memory in a database: a sealed row beside each record whose event kept something.

The rows are outside the chain, so they can be erased. The record itself says only how many bytes
its task has kept so far, under `memory`. That tells a row that is lost from one that never was.
"""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any

import orjson

from kyvvu_core.journal.chain import Chain
from kyvvu_core.journal.database import Database, Execute
from kyvvu_core.journal.memory_key import MemoryKey, load_key
from kyvvu_core.vocabulary.conversions import NumberText
from kyvvu_core.vocabulary.errors import JournalError, KyvvuConfigError
from kyvvu_core.vocabulary.step import UNOPENED
from kyvvu_core.vocabulary.values import JsonObject

MAX_TASK_MEMORY = 256 * 2**20
_NONCE_BYTES = 12
_NUMBER_MARK = "\uffff"
"""Begins a stored `NumberText`. No captured text holds this noncharacter."""
_VERSIONS = [
    [
        """CREATE TABLE kyvvu_memory (
            task BIGINT NOT NULL,
            position BIGINT NOT NULL,
            sealed {bytes} NOT NULL,
            PRIMARY KEY (task, position))""",
        "CREATE TABLE kyvvu_memory_key (id INTEGER PRIMARY KEY, fingerprint TEXT NOT NULL)",
    ]
]
_FINGERPRINT = "SELECT fingerprint FROM kyvvu_memory_key"
_CLAIM = "INSERT INTO kyvvu_memory_key VALUES (1, ?) ON CONFLICT DO NOTHING"
_ROWS_FROM = """SELECT position, sealed FROM kyvvu_memory WHERE task = ? AND position >= ?
    ORDER BY position LIMIT 500"""


class SealedMemory:
    """The memory of one store's tasks. No key is touched, and no table made, until it is used."""

    def __init__(self, database: Database, key_setting: object) -> None:
        self._database, self._key_setting = database, key_setting
        self._key: MemoryKey | None = None

    def key(self) -> MemoryKey:
        """The store's key. The first to be used becomes that, and any other is a config error."""
        if self._key is None:
            key = load_key(self._key_setting)
            self._database.ensure_tables("memory", _VERSIONS)
            if not stored_fingerprint(self._database):
                self._database.change(_CLAIM, key.fingerprint)
            check_key(self._database, key)
            self._key = key
        return self._key

    def require_key(self) -> None:
        """For a step: without the store's key it cannot be put on record, so it does not run."""
        try:
            self.key()
        except KyvvuConfigError as error:
            raise JournalError(str(error)) from None


class TaskMemory:
    """Seals and opens the rows of one task."""

    def __init__(self, store: SealedMemory, chain: Chain) -> None:
        self._store, self._chain = store, chain
        self._read_ahead: dict[int, bytes] = {}

    @cached_property
    def _cipher(self) -> Any:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        # A key for each task, since one key is safe for only so many random nonces.
        return AESGCM(self._store.key().derive(b"task " + self._chain.origin.hash))

    def _place(self, position: int) -> bytes:
        """The associated data: a row that is moved to another task or position does not open."""
        return self._chain.origin.hash + position.to_bytes(8, "big")

    def seal(self, kept: JsonObject, position: int) -> bytes:
        try:
            text = orjson.dumps(kept, _marked_number, orjson.OPT_PASSTHROUGH_SUBCLASS)
        except TypeError:
            raise JournalError("A rule keeps a value that is not JSON") from None
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + bytes(self._cipher.encrypt(nonce, text, self._place(position)))

    def open(self, position: int, size_so_far: int) -> JsonObject:
        """What the record at `position` kept, or else the slot that says why that is unknown."""
        from cryptography.exceptions import InvalidTag

        if size_so_far > MAX_TASK_MEMORY:
            return {UNOPENED: f"the task's memory is past its limit of {MAX_TASK_MEMORY >> 20} MiB"}
        try:
            cipher = self._cipher
        except KyvvuConfigError:
            return {UNOPENED: "this process does not have the journal's KV_MEMORY_KEY"}
        if position not in self._read_ahead:
            rows = self._chain.database.rows(_ROWS_FROM, self._chain.number, position)
            self._read_ahead = dict(rows)
        if (sealed := self._read_ahead.pop(position, None)) is None:
            return {UNOPENED: "its memory is missing from the journal"}
        try:
            nonce, rest = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
            text = cipher.decrypt(nonce, rest, self._place(position))
        except (InvalidTag, ValueError, TypeError):
            return {UNOPENED: "its memory was changed, or sealed with another KV_MEMORY_KEY"}
        kept: JsonObject = orjson.loads(text)
        return _with_numbers(kept) if _NUMBER_MARK.encode() in text else kept


def _marked_number(value: object) -> str:
    if isinstance(value, NumberText):
        return _NUMBER_MARK + value
    raise TypeError


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    is_number = isinstance(value, str) and value.startswith(_NUMBER_MARK)
    return NumberText(value[1:]) if is_number else value


def insert_row(sealed: bytes, position: int, execute: Execute, task: int) -> None:
    execute("INSERT INTO kyvvu_memory VALUES (?, ?, ?)", (task, position, sealed))


def erase_task(database: Database, execute: Execute, task: int) -> None:
    """Part of the transaction that ends or prunes the task. It takes no key."""
    if list(execute(database.has_table, ("kyvvu_memory",))):
        execute("DELETE FROM kyvvu_memory WHERE task = ?", (task,))


def erase_all(database: Database) -> int:
    """Erase all memory and the key's fingerprint. Says how many open tasks had some."""

    def erase(execute: Execute) -> int:
        [(tasks,)] = execute("SELECT count(DISTINCT task) FROM kyvvu_memory", ())
        execute("DELETE FROM kyvvu_memory", ())
        execute("DELETE FROM kyvvu_memory_key", ())
        return int(tasks)

    return database.run(erase, atomic=True) if stored_fingerprint(database) else 0


def stored_fingerprint(database: Database) -> str | None:
    has_table = database.rows(database.has_table, "kyvvu_memory_key")
    rows = database.rows(_FINGERPRINT) if has_table else []
    return rows[0][0] if rows else None


def check_key(database: Database, key: MemoryKey | None) -> None:
    """Raises if the store has a key, and this is not it."""
    if stored_fingerprint(database) not in (None, key and key.fingerprint):
        raise KyvvuConfigError(
            f"The policies need task memory, and the journal at {database.shown} seals it with a "
            "key that this process does not have. Give all its workers the same KV_MEMORY_KEY. "
            "One that was started without it has its key in ~/.kyvvu/memory-key. "
            "If the key is lost, run `kyvvu log reset-memory`."
        )
