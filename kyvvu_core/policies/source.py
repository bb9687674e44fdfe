"""Where policies come from, and picking up a change while running."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kyvvu_core.policies.manifest import (
    ManifestText,
    PolicySet,
    load_policies,
    manifest_path,
    read_manifest,
)
from kyvvu_core.rules.base import Rule
from kyvvu_core.vocabulary.errors import KyvvuConfigError, PolicyLoadError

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


class Fetched(NamedTuple):
    """What is known of a server's manifests."""

    url: str
    manifests: tuple[ManifestText, ...] | None
    """None if the agent may not run: nothing was ever fetched, or its key was refused."""
    failure: str | None = None


class PolicySource:
    """Manifest files, a list of policies or a function that fetches one, and a server's manifests.

    A bad file or list raises here. A function that fails never does: it may be an outage.
    `served` must answer at once.
    """

    def __init__(
        self,
        files: Sequence[str | os.PathLike[str]],
        listed: PolicyList | Callable[[], PolicyList],
        rule_types: Mapping[str, type[Rule]],
        served: Callable[[], Fetched] | None = None,
    ) -> None:
        self._served = served
        self._files = [(os.fspath(source), manifest_path(source)) for source in files]
        self._fetch = listed if callable(listed) else None
        self._rule_types = rule_types
        self._texts = self._unsettled = self._read_files()
        self._unsettled_since = 0.0
        self._listed: Any = () if callable(listed) else listed
        self._seen: object = None
        self.failure: str | None = None
        self._tool_names: Sequence[str] = ()
        self.policies: PolicySet | None = load_policies(self._texts, self._listed, rule_types)
        self.manifests = self._texts
        """Those that `policies` came from."""
        self._load_error: Exception | None = None
        self.is_settling = False
        if not self._fetch:
            self._listed = [each.written for each in self.policies if each.manifest_name is None]
        if self._fetch or served:
            self.policies = None
            self.reload()
        else:
            self._seen = (self._texts, None)

    def describe(self) -> str:
        sources = [self._served().url] if self._served else []
        return ", ".join([*sources, *(source for source, _ in self._files)] or ["policies"])

    def reload(self) -> bool:
        """Look again, and say whether `policies` changed. A failure keeps the last good set."""
        self.is_settling = False
        served = self._served() if self._served else Fetched("", ())
        if served.manifests is None:
            had_policies, self.policies, self._seen = self.policies is not None, None, None
            self._failed(served.failure)
            return had_policies
        try:
            texts = self._read_files()
            if texts != self._texts and not self._has_settled(texts):
                self.is_settling = True
                return False
            listed = self._fetch() if self._fetch else self._listed
        except Exception as error:
            self._seen = None
            return self._failed(error)
        own = [text.content for text in texts]
        manifests = [*texts, *(each for each in served.manifests if each.content not in own)]
        seen = (manifests, repr(listed) if self._fetch else None)
        changed = False
        if seen != self._seen:
            self._texts, self._seen, self._load_error = texts, seen, None
            try:
                loaded = load_policies(manifests, listed, self._rule_types)
                loaded.tools.check_names(self._tool_names)
                self.policies, self.manifests, changed = loaded, manifests, True
            except Exception as error:
                self._load_error = error
        self._failed(self._load_error or served.failure)
        return changed

    def use_tool_names(self, names: Sequence[str]) -> None:
        """The agent's own tools, which these policies and later ones must be able to tell apart."""
        if self.policies is not None:
            self.policies.tools.check_names(names)
        self._tool_names = names

    def forget_seen(self) -> None:
        """The next `reload` loads everything again."""
        self._seen = None

    def _failed(self, error: Exception | str | None) -> bool:
        is_sentence = isinstance(error, (str, PolicyLoadError, KyvvuConfigError))
        cause = None if error is None else str(error) if is_sentence else repr(error)
        if cause and cause != self.failure:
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
