"""The host that an address leads to, read from its text alone. No name is ever resolved."""

from __future__ import annotations

import re
import stringprep
import unicodedata
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Annotated, Any, NamedTuple
from urllib.parse import unquote

from pydantic import AfterValidator

from kyvvu_core.parsers.base import Explained, Parser
from kyvvu_core.vocabulary.step import Context
from kyvvu_core.vocabulary.validation import StrictModel

_AUTHORITY = re.compile(r"(?:([A-Za-z][A-Za-z0-9+.-]*)://)?([^/?#]*)(//)?")
_HOST_AND_PORT = re.compile(
    r"(?:[^@\\\s\x00-\x1f\x7f-\x9f]*@)?"
    r"(\[[0-9A-Fa-f:.]+\](?!:\Z)|[^@\\\s:\[\]]+)(?::([0-9]*))?"
)
_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21}
_PLAIN_NAME = re.compile(r"[A-Za-z0-9.-]+")
_BAD_LABEL = re.compile(r"\.[.-]|-\.")
_NAME = re.compile(r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*")
_NUMBER = re.compile(r"0x[0-9a-f]*|[0-9]+")
_OCTAL = re.compile(r"(?:[0-9]+\.)*0[0-9]")
_LONGEST_HOST = 1024
# The two standards for international names spell these differently, or only one drops them.
_SPELLED_TWO_WAYS = re.compile(
    "[\xdf\u03c2\u1e9e\u200c\u200d\u115f\u1160\u17b4\u17b5\u206a-\u206f]"
)
# IPv6 addresses that a gateway turns into the IPv4 address at their end.
_CARRY_IPV4 = [ip_network(each) for each in ("::/96", "::ffff:0:0:0/96", "64:ff9b::/96")]


class _Written(NamedTuple):
    scheme: str
    host: str
    port: str | None


def _split(address: str) -> _Written | None:
    parts = _AUTHORITY.match(address)
    assert parts
    scheme, authority, slashes = (parts[1] or "").lower(), parts[2], parts[3]
    found = _HOST_AND_PORT.fullmatch(authority)
    if not found or scheme in ("file", "data", "javascript") or (slashes and found[2] == ""):
        return None
    return _Written(scheme, found[1], found[2])


def up_to_path(address: str) -> str:
    """The part of an address that its host depends on."""
    parts = _AUTHORITY.match(address)
    assert parts
    return parts[0]


def host_of(address: str) -> str | None:
    """The host of a URL or a bare host name, as it is written. None unless that is plain ASCII."""
    if not (written := _split(address)):
        return None
    if written.host.startswith("["):
        return written.host.lower() if _ipv6(written.host) else None
    host = written.host.lower().removesuffix(".")
    is_plain = _PLAIN_NAME.fullmatch(written.host) and not _BAD_LABEL.search(f".{host}.")
    return host if is_plain else None


def connected_host(address: str) -> str | None:
    """The host in its one usual spelling. None wherever clients could disagree on it."""
    written = _split(address)
    if not written or len(written.host) > _LONGEST_HOST:
        return None
    if (
        not written.scheme
        and written.port is not None
        and written.host.lower() in (*_PORTS, "file")
    ):
        return None  # A browser takes `http:/a.test` for `http://a.test`.
    if written.host.startswith("["):
        if not (found := _ipv6(written.host)):
            return None
        return str(found.ipv4_mapped) if found.ipv4_mapped else f"[{found}]"
    name = _in_ascii(unquote(written.host)).removesuffix(".")
    if not _NAME.fullmatch(name):
        return None
    return _ipv4(name) if _NUMBER.fullmatch(name.rpartition(".")[2]) else name


def _ipv6(bracketed: str) -> IPv6Address | None:
    try:
        return IPv6Address(bracketed[1:-1])
    except ValueError:
        return None


def _in_ascii(name: str) -> str:
    """Empty if it has no certain spelling."""
    if name.isascii():
        return name.lower()
    folded = unicodedata.normalize("NFKC", name).lower()
    # Python knows the characters of Unicode 3.2. A browser may drop or replace a later one.
    if not _SPELLED_TWO_WAYS.search(name + folded) and not any(map(stringprep.in_table_a1, folded)):
        with suppress(UnicodeError):
            return folded.encode("idna").decode()
    return ""


def _ipv4(name: str) -> str | None:
    """As the C library reads it: up to four numbers, of which the last fills what is left."""
    parts = name.split(".")
    if len(parts) > 4 or not all(map(_NUMBER.fullmatch, parts)):
        return None
    try:
        *first, last = (
            int(each, 16 if "x" in each else 8 if each[0] == "0" else 10) for each in parts
        )
        return str(IPv4Address(bytes(first) + last.to_bytes(4 - len(first), "big")))
    except (ValueError, OverflowError):
        return None


class UrlTable(StrictModel):
    """`url.yaml` says what each key means."""

    private_domains: list[str] = []
    private_networks: list[Annotated[str, AfterValidator(lambda text: str(ip_network(text)))]] = []


class UrlParser(Parser):
    """`url(text)`. Of an address that clients could disagree on, no field is known."""

    fields = ("host", "domains", "private", "scheme", "port")
    table_model = UrlTable
    examples = ("https://elsewhere.test/", "http://localhost/")

    def __init__(self, table: UrlTable) -> None:
        self._domains = {connected_host(each.lstrip("*.")) for each in table.private_domains}
        self._networks = [ip_network(each) for each in table.private_networks]

    def parse(self, context: Context, *arguments: Any) -> Any:
        address = arguments[0].strip()
        written, host = _split(address), connected_host(address)
        if not written or not host or len(written.port or "") > 5 or int(written.port or 0) > 65535:
            return Explained({}, "the address has no host that all clients would agree on")
        try:
            domains, is_private = [host], self._is_private(ip_address(host.strip("[]")))
            # Some clients read `010.0.0.1` as decimal.
            is_private |= bool(_OCTAL.match(_in_ascii(unquote(written.host))))
        except ValueError:
            labels = host.split(".")
            domains = [".".join(labels[at:]) for at in range(len(labels))]
            # A name with no dot is looked up in the local network.
            is_private = len(labels) == 1 or not self._domains.isdisjoint(domains)
        answer = {"host": host, "domains": domains, "private": is_private, "scheme": written.scheme}
        port = int(written.port) if written.port else _PORTS.get(written.scheme)
        return answer if port is None else answer | {"port": port}

    def _is_private(self, address: IPv4Address | IPv6Address) -> bool:
        if isinstance(address, IPv6Address) and any(address in each for each in _CARRY_IPV4):
            address = IPv4Address(address.packed[-4:])
        return not address.is_global or any(address in each for each in self._networks)
