"""The server's manifests and stops: fetched, and cached for the next outage."""

from __future__ import annotations

import logging
import os
import tempfile
from base64 import b64decode
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import orjson

from kyvvu_core.journal.stops import InForce, Stop
from kyvvu_core.loading.settings import home_folder
from kyvvu_core.policies.manifest import ManifestText
from kyvvu_core.policies.source import Fetched
from kyvvu_core.process import Lock
from kyvvu_core.remote.connection import Connection, Refused
from kyvvu_core.vocabulary.errors import KyvvuError

logger = logging.getLogger("kyvvu")


class PolicyFeed:
    """Holds the `latest` manifests, and the agent's `stops`. Only `fetch` waits for the network."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        name = sha256(f"{connection.url} {connection.key}".encode()).hexdigest()[:32]
        self._cache_name = f"{name}.json"
        self._version = ""
        self.agent_key: str | None = None
        """Whose key it is."""
        self.key_refused = False
        self.stops = InForce()
        self._fetching = Lock()
        self.latest = Fetched(connection.url, None)
        with suppress(KyvvuError, OSError, ValueError, TypeError, KeyError):
            self._take(orjson.loads(self._cache.read_bytes()))
        self.latest = self.latest._replace(failure=f"{connection.url} has not answered in time")

    @property
    def _cache(self) -> Path:
        """Raises if there is no home folder."""
        return home_folder() / "policies" / self._cache_name

    def fetch(self) -> None:
        with self._fetching:  # Or a slow reply could replace a later one.
            self._fetch()

    def _fetch(self) -> None:
        url = self._connection.url
        try:
            answer = self._connection.call(f"/policies?have={self._version}", seconds=10)
            if self._version and answer["version"] == self._version:
                self.latest = self.latest._replace(failure=None)
            else:
                self._take(answer)
                self._save(answer)
            self.key_refused = False
        except Exception as error:
            is_explained = isinstance(error, KyvvuError)
            cause = str(error) if is_explained else f"{url} did not answer with policies: {error!r}"
            if isinstance(error, Refused) and error.status in (401, 403):
                # Not an outage: the agent has lost its right to run, after a restart too.
                self.latest = Fetched(url, None, cause, is_key_refused=True)
                self._version, self.key_refused = "", True
                with suppress(KyvvuError, OSError):
                    self._cache.unlink()
            self.latest = self.latest._replace(failure=cause)

    def _take(self, answer: Any) -> None:
        manifests = tuple(
            ManifestText(str(each["source"]), b64decode(each["base64"], validate=True))
            for each in answer["manifests"]
        )
        # A cache or a server from before the stop switch has none.
        self.stops = InForce(map(Stop.from_json, answer.get("stops") or ()), answer["version"])
        self._version, self.agent_key = bytes.fromhex(answer["version"]).hex(), answer["agent_key"]
        self.latest = Fetched(self._connection.url, manifests)

    def _save(self, answer: Any) -> None:
        try:
            for folder in (home_folder(), self._cache.parent):
                folder.mkdir(mode=0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._cache.parent, delete=False) as file:
                file.write(orjson.dumps(answer))
            os.replace(file.name, self._cache)
        except (KyvvuError, OSError) as error:
            logger.warning("kyvvu: the server's policies could not be cached. %s", error)
