"""Where policies come from, and picking up a change while running."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kyvvu_core.errors import PolicyLoadError
from kyvvu_core.manifest import ManifestText, Policy, load_policies, manifest_path, read_manifest
from kyvvu_core.rules.base import Rule

logger = logging.getLogger("kyvvu")

SETTLE_SECONDS = 1.0
PolicyList = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class PolicyStatus:
    load_state: str
    policy_count: int
    policies_offered: int
    source: str
    stale_cause: str | None = None
    registration_blocked_by: tuple[str, ...] = ()

    @property
    def loaded(self) -> bool:
        return self.load_state != "unavailable"

    @property
    def stale(self) -> bool:
        return self.load_state == "stale_cache"


class PolicySource:
    """Manifest files, and a list of policies or a function that fetches one.

    A bad file or list raises here. A function that fails never does: it may be an outage.
    """

    def __init__(
        self,
        files: Sequence[str | os.PathLike[str]],
        listed: PolicyList | Callable[[], PolicyList],
        rule_types: Mapping[str, type[Rule]],
    ) -> None:
        self._files = [(os.fspath(source), manifest_path(source)) for source in files]
        self._fetch = listed if callable(listed) else None
        self._rule_types = rule_types
        self._texts = self._unsettled = self._read_files()
        self._unsettled_since = 0.0
        self._listed: Any = () if callable(listed) else listed
        self._seen: object = None
        self.failure: str | None = None
        self.policies: list[Policy] | None = load_policies(self._texts, self._listed, rule_types)
        self.is_settling = False
        if self._fetch:
            self.policies = None
            self.reload()
        else:
            self._listed = [each.written for each in self.policies if each.manifest_name is None]
            self._seen = (self._texts, None)

    def describe(self) -> str:
        return ", ".join([source for source, _ in self._files] or ["policies"])

    def reload(self) -> bool:
        """Look again, and say whether `policies` changed. A failure keeps the last good set."""
        self.is_settling = False
        try:
            texts = self._read_files()
            if texts != self._texts and not self._has_settled(texts):
                self.is_settling = True
                return False
            listed = self._fetch() if self._fetch else self._listed
        except Exception as error:
            self._seen = None
            return self._failed(error)
        seen = (texts, repr(listed) if self._fetch else None)
        if seen == self._seen:
            return False
        self._texts, self._seen = texts, seen
        try:
            self.policies = load_policies(texts, listed, self._rule_types)
        except Exception as error:
            return self._failed(error)
        self.failure = None
        return True

    def _failed(self, error: Exception) -> bool:
        cause = str(error) if isinstance(error, PolicyLoadError) else repr(error)
        if cause != self.failure:
            effect = (
                "every step is blocked" if self.policies is None else "the last good set enforces"
            )
            logger.warning("kyvvu: policies could not be loaded, so %s. %s", effect, cause)
        self.failure = cause
        return False

    def _read_files(self) -> list[ManifestText]:
        return [read_manifest(source, path) for source, path in self._files]

    def _has_settled(self, texts: list[ManifestText]) -> bool:
        """Half a file can be valid, so a change counts only once it has stood still."""
        if texts != self._unsettled:
            self._unsettled, self._unsettled_since = texts, time.monotonic()
        stats = [path.stat() for _, path in self._files]
        untouched_for = time.time() - max(max(stat.st_mtime, stat.st_ctime) for stat in stats)
        return max(untouched_for, time.monotonic() - self._unsettled_since) >= SETTLE_SECONDS
