"""Keys and browser sessions. Both are long random texts, so one SHA-256 is hash enough."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

import orjson

from kyvvu_core.journal.database import Database
from kyvvu_core.loading.settings import home_folder
from kyvvu_core.vocabulary.approval import checked_groups
from kyvvu_core.vocabulary.behavior import TextEnum, repaired_text
from kyvvu_core.vocabulary.errors import KyvvuConfigError
from kyvvu_core.vocabulary.validation import did_you_mean

logger = logging.getLogger("kyvvu")

SESSION_SECONDS = 12 * 3600
_REVOKE = "UPDATE kyvvu_api_keys SET revoked = ? WHERE id = ?"
_NOT_NOTED = "revoked keys cannot be noted on disk, so a restored backup would bring them back"
_SELECT = """SELECT k.id, k.name, k.role, k.agent_id, k.created, k.revoked, a.digest, k.member_of
    FROM kyvvu_api_keys k LEFT JOIN kyvvu_agents a ON a.agent_id = k.agent_id"""


class Role(TextEnum):
    agent = "agent"
    viewer = "viewer"
    approver = "approver"


class Key(NamedTuple):
    id: str
    name: str
    role: str
    agent_id: str | None
    created: float
    revoked: float | None
    registration: str | None
    """The digest of its agent's registration, which another server process may have changed."""
    groups_json: str

    @property
    def groups(self) -> list[str]:
        """Those that an approver belongs to."""
        return list(orjson.loads(self.groups_json))


def _hash(secret: str) -> str:
    return sha256(secret.encode(errors="replace")).hexdigest()


def _check_name(what: str, name: str) -> None:
    if not 0 < len(name) <= 255 or not name.isprintable() or name != name.strip():
        raise KyvvuConfigError(
            f"{what} must be 1-255 printable characters, with no space at either end"
        )


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._has_warned = False

    def create(self, name: str, role: Role, groups: Sequence[str] = ()) -> str:
        """Make a key, and give its secret, which is stored nowhere."""
        _check_name("A key's name", name)
        for group in (groups := checked_groups(groups)):
            _check_name("A group's name", group)
        if groups and role != Role.approver:
            raise KyvvuConfigError("Only an approver's key has groups")
        key_id = secrets.token_hex(4)
        secret = f"KvKey-{key_id}{secrets.token_hex(24)}"
        agent_id = repaired_text("agent_id", name) if role == Role.agent else None
        self._database.change(
            "INSERT INTO kyvvu_api_keys VALUES (?, ?, ?, ?, ?, ?, NULL, ?)",
            *(key_id, name, role.value, agent_id, _hash(secret), time.time()),
            orjson.dumps(groups).decode(),
        )
        return secret

    def all(self) -> list[Key]:
        return list(map(Key._make, self._database.rows(f"{_SELECT} ORDER BY k.created")))

    def agent_ids(self) -> list[str]:
        return sorted({key.agent_id for key in self.all() if key.agent_id})

    def revoke(self, which: str) -> list[Key]:
        """Revoke the key with that id, or every key of that name."""
        active = [key for key in self.all() if key.revoked is None]
        if which.startswith("KvKey-"):
            which = which.removeprefix("KvKey-")[:8]
        found = [key for key in active if key.id == which]
        if not (found := found or [key for key in active if key.name == which]):
            hint = did_you_mean(which, [key.name for key in active])
            raise KyvvuConfigError(f"No active key has the name or id {which!r}.{hint}")
        for key in found:
            self._database.change(_REVOKE, time.time(), key.id)
        self.keep_revoked()
        return found

    def keep_revoked(self) -> None:
        """Note revoked keys outside the database, and revoke again any that a restore revived."""
        keys = self._database.rows("SELECT id, hash, revoked FROM kyvvu_api_keys")
        try:
            folder = home_folder() / "revoked-keys"
            noted = {path.name for path in folder.glob("*")}
            for key_id, hash, revoked in keys:
                if revoked is None and hash in noted:
                    self._database.change(_REVOKE, time.time(), key_id)
            for hash in {hash for _, hash, revoked in keys if revoked} - noted:
                home_folder().mkdir(mode=0o700, exist_ok=True)
                folder.mkdir(exist_ok=True)
                (folder / hash).touch()
        except (OSError, RuntimeError, KyvvuConfigError) as error:
            if not self._has_warned:
                logger.warning("kyvvu: %s. %s", _NOT_NOTED, error)
            self._has_warned = True

    def find(self, secret: str) -> Key | None:
        return self._active("k.hash = ?", _hash(secret))

    def sign_in(self, key: Key) -> str:
        """Open a session, and give its token. The browser keeps this, and not the key."""
        token, now = secrets.token_urlsafe(32), time.time()
        self._database.change("DELETE FROM kyvvu_sessions WHERE expires < ?", now)
        opening = "INSERT INTO kyvvu_sessions VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        self._database.change(opening, _hash(token), key.id, now + SESSION_SECONDS)
        return token

    def sign_out(self, token: str) -> None:
        self._database.change("DELETE FROM kyvvu_sessions WHERE hash = ?", _hash(token))

    def find_session(self, token: str) -> Key | None:
        test = "k.id = (SELECT key_id FROM kyvvu_sessions WHERE hash = ? AND expires > ?)"
        return self._active(test, _hash(token), time.time())

    def _active(self, test: str, *values: object) -> Key | None:
        rows = self._database.rows(f"{_SELECT} WHERE k.revoked IS NULL AND {test}", *values)
        return Key(*rows[0]) if rows else None
