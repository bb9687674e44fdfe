"""Where policies come from, and picking up a change while running."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kyvvu_core.policies.manifest import (
    ManifestText,
    Policy,
    PolicySet,
    load_policies,
    manifest_path,
    read_manifest,
)
from kyvvu_core.rules.base import Rule
from kyvvu_core.vocabulary.errors import KyvvuConfigError, PolicyLoadError
from kyvvu_core.vocabulary.values import shorten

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
    mode: str = "enforce"
    """`shadow` if the whole client is in shadow mode, or every policy that applies is."""
    shadow_policies: tuple[str, ...] = ()
    """The names of those that only record what they would do. `policy_count` includes them."""
    held_back_tools: tuple[str, ...] = ()
    """Classified by a manifest in shadow mode, to no effect while other policies enforce."""
    stopped: str | None = None
    """From `kv.policy_status()`, while the whole agent is stopped: by whom, and why."""

    @classmethod
    def of(
        cls, offered: PolicySet, applying: Sequence[Policy], source: str, failure: str | None = None
    ) -> PolicyStatus:
        in_shadow = tuple(policy.name for policy in applying if policy.mode == "shadow")
        mode = "shadow" if in_shadow and len(in_shadow) == len(applying) else offered.mode
        if not applying:
            state = "none_configured"
        elif failure:
            state = "stale_cache"
        else:
            state = "shadow" if mode == "shadow" else "enforcing"
        held_back = tuple(offered.tools.held_back)
        return cls(
            state, len(applying), len(offered), source, failure, (), mode, in_shadow, held_back
        )

    @property
    def shadow_notice(self) -> str | None:
        """What to tell people while anything is in shadow mode."""
        if self.mode == "shadow":
            return "shadow mode is on, so no policy is enforced. Violations are only recorded."
        if not self.shadow_policies:
            return None
        names = shorten("; ".join(self.shadow_policies), 300)
        text = (
            f"shadow mode is on for {len(self.shadow_policies)} of {self.policy_count} policies, "
            f"whose violations are only recorded: {names}."
        )
        if tools := shorten(", ".join(self.held_back_tools), 200):
            text += f" Their `tools` ({tools}) are not applied, since other policies enforce."
        return text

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
    is_key_refused: bool = False


class PolicySource:
    """Manifest files, a list of policies or a function that fetches one, and a server's manifests.

    A bad file or list raises here. A function that fails never does: it may be an outage.
    `served` must answer at once. `mode` is that of the whole client.
    """

    def __init__(
        self,
        files: Sequence[str | os.PathLike[str]],
        listed: PolicyList | Callable[[], PolicyList],
        rule_types: Mapping[str, type[Rule]],
        served: Callable[[], Fetched] | None = None,
        mode: str = "enforce",
    ) -> None:
        self._served, self.mode = served, mode
        self._files = [(os.fspath(source), manifest_path(source)) for source in files]
        self._fetch = listed if callable(listed) else None
        self._rule_types = rule_types
        self._texts = self._unsettled = self._read_files()
        self._unsettled_since = 0.0
        self._listed: Any = () if callable(listed) else listed
        self._seen: object = None
        self.failure: str | None = None
        self._tool_names: Sequence[str] = ()
        self.policies: PolicySet | None = self._load(self._texts, self._listed)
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

    @property
    def paths(self) -> list[Path]:
        """Those of the manifest files."""
        return [path for _, path in self._files]

    def describe(self) -> str:
        sources = [self._served().url] if self._served else []
        return ", ".join([*sources, *(source for source, _ in self._files)] or ["policies"])

    @property
    def is_key_refused(self) -> bool:
        return bool(self._served and self._served().is_key_refused)

    def status(self, applies: Callable[[Policy], bool]) -> PolicyStatus:
        """Of the policies that `applies` accepts."""
        if self.policies is None:
            return PolicyStatus("unavailable", 0, 0, self.describe(), self.failure, mode=self.mode)
        applying = list(filter(applies, self.policies))
        return PolicyStatus.of(self.policies, applying, self.describe(), self.failure)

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
                loaded = self._load(manifests, listed)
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

    def _load(self, manifests: list[ManifestText], listed: PolicyList) -> PolicySet:
        return load_policies(manifests, listed, self._rule_types).in_mode(self.mode)

    def _failed(self, error: Exception | str | None) -> bool:
        is_sentence = isinstance(error, (str, PolicyLoadError, KyvvuConfigError))
        cause = None if error is None else str(error) if is_sentence else repr(error)
        if cause and cause != self.failure:
            if self.policies is not None:
                effect = "the last good set enforces"
            elif self.mode == "shadow" and not self.is_key_refused:
                effect = "every step would be blocked, but for shadow mode"
            else:
                effect = "every step is blocked"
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
