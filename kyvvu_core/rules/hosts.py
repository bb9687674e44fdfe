"""The rule on which hosts a step may reach."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv6Address
from typing import Any

from kyvvu_core.rules.base import Compared, TargetedRule
from kyvvu_core.rules.conditions import BatchedTest, Condition
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import shorten

HOST_PATH = ("properties", "target", "host")

_AUTHORITY = re.compile(r"(?:([A-Za-z][A-Za-z0-9+.-]*)://)?([^/?#]*)(//)?")
_HOST = re.compile(
    r"(?:[^@\\\s\x00-\x1f\x7f-\x9f]*@)?"
    r"(?:(\[[0-9A-Fa-f:.]+\])(?::[0-9]+)?|([A-Za-z0-9.-]+)(?::[0-9]*)?)"
)
_BAD_LABEL = re.compile(r"\.[.-]|-\.")


def host_of(address: str) -> str | None:
    """The host of a URL or a bare host name. None wherever clients could disagree on it."""
    parts = _AUTHORITY.match(address)
    assert parts
    parse = _remembered_host if parts.end() < 300 else _host
    return parse(*parts.groups())


def _host(scheme: str | None, authority: str, slashes: str | None) -> str | None:
    if scheme and scheme.lower() in ("file", "data", "javascript"):
        return None
    found = _HOST.fullmatch(authority)
    if not found or (slashes and authority.endswith(":")):
        return None
    if found[1]:
        try:
            IPv6Address(found[1][1:-1])
        except ValueError:
            return None
        return found[1].lower()
    host = found[2].lower().removesuffix(".")
    return None if _BAD_LABEL.search(f".{host}.") else host


_remembered_host = lru_cache(maxsize=1024)(_host)


def _host_in(value: Any) -> str | None:
    return host_of(value.strip()) if isinstance(value, str) else None


@dataclass(frozen=True)
class HostAllowed(BatchedTest):
    domains: tuple[str, ...]

    @classmethod
    def together(cls, tests: Sequence[tuple[HostAllowed, int]]) -> Callable[[Any], int]:
        allowing: dict[str, int] = {}
        for test, bit in tests:
            for domain in test.domains:
                is_address = domain.startswith("[") or not domain.strip("0123456789.")
                for entry in (domain,) if is_address else (domain, f".{domain}"):
                    allowing[entry] = allowing.get(entry, 0) | bit
        longest = max(map(len, allowing), default=0)

        @lru_cache(maxsize=1024)
        def allowed_by(host: str) -> int:
            bits = allowing.get(host, 0)
            dot = host.find(".", -longest)
            while dot >= 0:
                bits |= allowing.get(host[dot:], 0)
                dot = host.find(".", dot + 1)
            return bits

        def answer(value: Any) -> int:
            host = host_of(value.strip()) if isinstance(value, str) else None
            return 0 if host is None else allowed_by(host[-longest - 1 :])

        return answer


class DomainAllowlist(TargetedRule):
    """A target passes if `properties.target.host` is an allowed domain, or below one.

    The value is a host or a URL. It violates if it is absent, not ASCII, a `file`, `data` or
    `javascript` URL, or has a backslash, white space or a second `@` before its path. An IP
    address matches only itself. Entries take no wildcard: `a.test` already covers `x.a.test`, and
    `*.a.test` matches nothing. With an empty list, every target violates.
    """

    rule_type = "domain_allowlist"
    allowed_domains: list[str]

    def requirement(self) -> Condition:
        hosts = {host for entry in self.allowed_domains if (host := host_of(entry))}
        return HostAllowed(HOST_PATH, tuple(sorted(hosts)))

    def explain(self) -> str:
        return f"the host is within {shorten(repr(self.allowed_domains), 200)}"

    def compared(self, step: Step) -> Compared:
        value = step.value(HOST_PATH)
        host = _host_in(value)
        return Compared("host", host) if host else Compared(".".join(HOST_PATH), value)
