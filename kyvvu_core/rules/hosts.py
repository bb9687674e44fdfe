"""The rule on which hosts a step may reach."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kyvvu_core.parsers.urls import connected_host, host_of, up_to_path
from kyvvu_core.rules.base import Compared, TargetedRule
from kyvvu_core.rules.conditions import BatchedTest, Condition
from kyvvu_core.vocabulary.step import Step
from kyvvu_core.vocabulary.values import shorten

HOST_PATH = ("properties", "target", "host")
_LONGEST_REMEMBERED = 300


def _denied_host(address: str) -> str | None:
    """None for a host that is written in any but the usual way, apart from an IPv6 address."""
    written, host = host_of(address), connected_host(address)
    return host if written and (written == host or written.startswith("[")) else None


@dataclass(frozen=True)
class HostAllowed(BatchedTest):
    """Where the list denies, it also holds for a host that is there and cannot be read."""

    domains: tuple[str, ...]
    knows_polarity = True

    @classmethod
    def together(cls, tests: Sequence[tuple[HostAllowed, int]]) -> Callable[[Any], int]:
        covering: dict[str, int] = {}
        for test, bit in tests:
            for written in test.domains:
                domain = (test.negated and connected_host(written)) or written
                is_address = domain.startswith("[") or not domain.strip("0123456789.")
                for entry in (domain,) if is_address else (domain, f".{domain}"):
                    covering[entry] = covering.get(entry, 0) | bit
        longest = max(map(len, covering), default=0)
        denying = sum(bit for test, bit in tests if test.negated)

        def listed(host: str) -> int:
            bits = covering.get(host, 0)
            dot = host.find(".", -longest)
            while dot >= 0:
                bits |= covering.get(host[dot:], 0)
                dot = host.find(".", dot + 1)
            return bits

        def answer_for(start: str) -> int:
            bits = listed(host) & ~denying if (host := host_of(start)) else 0
            if denying:
                bits |= listed(host) & denying if (host := _denied_host(start)) else denying
            return bits

        remembered = lru_cache(maxsize=1024)(answer_for)

        def answer(value: Any) -> int:
            if value is None or value == "":
                return 0
            if not isinstance(value, str):
                return denying
            start = up_to_path(value.strip())
            return (remembered if len(start) < _LONGEST_REMEMBERED else answer_for)(start)

        return answer


class DomainAllowlist(TargetedRule):
    """A target passes if `properties.target.host` is an allowed domain, or below one.

    The value is a host or a URL. It violates if it is absent, not ASCII, a `file`, `data` or
    `javascript` URL, or has a backslash, white space or a second `@` before its path. An IP
    address matches only itself. Entries take no wildcard: `a.test` already covers `x.a.test`, and
    `*.a.test` matches nothing. With an empty list, every target violates.

    Under a `not` the list denies. A host that is there but unreadable violates then too, as does
    an IPv4 address in decimal, hex or octal. An expression's `url()` reads more spellings.
    """

    rule_type = "domain_allowlist"
    allowed_domains: list[str]

    def requirement(self) -> Condition:
        entries = (host_of(each) or connected_host(each) for each in self.allowed_domains)
        hosts = set(filter(None, entries))
        return HostAllowed(HOST_PATH, tuple(sorted(hosts)))

    def explain(self) -> str:
        return f"the host is within {shorten(repr(self.allowed_domains), 200)}"

    def compared(self, step: Step) -> Compared:
        value = step.value(HOST_PATH)
        host = host_of(value.strip()) if isinstance(value, str) else None
        return Compared("host", host) if host else Compared(".".join(HOST_PATH), value)
