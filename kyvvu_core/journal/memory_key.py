"""The key that seals task memory: `KV_MEMORY_KEY`, or else a file that only its owner can read."""

from __future__ import annotations

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from kyvvu_core.loading.settings import home_folder
from kyvvu_core.vocabulary.errors import KyvvuConfigError

SHORTEST_KEY = 32
_FEWEST_DIFFERENT_CHARACTERS = 8


class MemoryKey:
    def __init__(self, text: object, source: str) -> None:
        """`source` names where the key came from. No error shows the key itself."""
        text = text.strip() if isinstance(text, str) else ""
        is_plain = text.isascii() and text.isprintable() and " " not in text
        if not is_plain or len(text) < SHORTEST_KEY or len({*text}) < _FEWEST_DIFFERENT_CHARACTERS:
            raise KyvvuConfigError(
                f"{source} must be random ASCII text of at least {SHORTEST_KEY} characters, "
                "with no spaces. Make one with `openssl rand -hex 32`."
            )
        self._secret = text.encode()
        self.fingerprint = self.derive(b"fingerprint").hex()

    def derive(self, purpose: bytes) -> bytes:
        """A key of 256 bits for one purpose, which tells nothing of the others."""
        return hmac.digest(self._secret, purpose, "sha256")


def key_file() -> Path:
    return home_folder() / "memory-key"


def load_key(setting: object) -> MemoryKey:
    """The key of the setting. With none, that of the file, which is made if need be."""
    if setting is not None:
        return MemoryKey(setting, "KV_MEMORY_KEY")
    try:
        if not (path := key_file()).exists():
            _create(path)
        if os.name == "posix" and path.stat().st_mode & 0o077:
            raise OSError(f"others have access to {path}, so run `chmod 600` on it")
        text = path.read_text(errors="replace")
    except (OSError, KyvvuConfigError) as error:
        raise KyvvuConfigError(
            f"KV_MEMORY_KEY is not set, and the file in its place cannot be used: {error}"
        ) from None
    return MemoryKey(text, f"KV_MEMORY_KEY is not set, so {path}")


def _create(path: Path) -> None:
    """The file appears whole, and of several processes that race, the first one's stays."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
