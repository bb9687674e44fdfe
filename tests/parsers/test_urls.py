"""`url(text)`, and `domain_allowlist` as a deny list. Nothing here connects or resolves a name."""

import random
import socket

import pytest
from expressions_support import block, shop

from kyvvu_core import KyvvuBlockedError
from kyvvu_core.parsers.base import Explained
from kyvvu_core.parsers.functions import Parsers

PARSER = Parsers().parser("url")
UNREADABLE = [
    *("https://good.test\\@bad.test", "https://bad.test\\.good.test", "http:\\\\bad.test"),
    *("http:/bad.test", "http:bad.test", "http:2130706433", "//bad.test", "https:///bad.test"),
    *("https://a@b@bad.test", "https://bad.te\tst", "https://bad.test%00", "https://bad..test"),
    *(
        "https://fa\xdf.test",
        "https://b\u2064ad.test",
        "http://[fe80::1%25eth0]",
        "http://08.0.0.1",
    ),
    *("file:///etc/passwd", "http://1.2.3.4.5", "http://4294967296", "view-source:http://bad.test"),
]


def url(text):
    found = PARSER.parse(None, text)
    return found.answer if isinstance(found, Explained) else found


@pytest.mark.parametrize(
    ("host", "spellings"),
    [
        ("127.0.0.1", "2130706433 0x7f000001 0177.0.0.1 127.1 0X7f.0.1. [::ffff:7f00:1] %31%327.1"),
        ("bad.test", "BAD.test. u:p@bad.test:8080 %62ad.test \uff42ad\u3002test b\xadad.test"),
        ("xn--bcher-kva.test", "B\xfccher.test xn--bcher-kva.test"),
        ("[2001:db8::1]", "[2001:DB8:0:0:0:0:0:1]:443"),
    ],
)
def test_a_host_has_one_spelling(host, spellings):
    for each in spellings.split():
        assert url(f" https://{each}/a?u=https://good.test#@good.test")["host"] == host, each


def test_numbers_are_read_as_the_c_library_does():
    rng, read = random.Random(3), 0
    for _ in range(3000):
        numbers = [
            rng.randrange(2 ** rng.choice((7, 8, 9, 17, 33))) for _ in range(rng.randint(1, 4))
        ]
        host = ".".join(rng.choice(("{}", "0{:o}", "0x{:x}")).format(each) for each in numbers)
        try:
            expected, read = socket.inet_ntoa(socket.inet_aton(host)), read + 1
        except OSError:
            expected = None
        assert url(f"http://{host}/").get("host") == expected, host
    assert read > 500


def test_private():
    private = """localhost a.localhost db printer.local a.internal 10.0.0.1 172.16.0.1 192.168.1.1 0
        169.254.1.1 100.64.0.1 224.0.0.1 [::1] [::] [fd00::1] [fe80::1] [::ffff:10.0.0.1] [::a00:1]
        [64:ff9b::a00:1] [2002:a00:1::] 10.0.0.1.nip.io 010.0.0.1"""
    public = "example.com localhost.example.com 93.184.216.34 172.32.0.1 [2606:4700::1] a.test"
    assert [each for each in private.split() if not url(f"http://{each}")["private"]] == []
    assert [each for each in public.split() if url(f"http://{each}")["private"]] == []


def test_the_fields():
    assert url("HTTPS://www.a.test/x") == {
        "host": "www.a.test",
        "domains": ["www.a.test", "a.test", "test"],
        "private": False,
        "scheme": "https",
        "port": 443,
    }


@pytest.mark.parametrize("denial", ['url(input.u).host != "bad.test"', "!url(input.u).private"])
def test_an_unreadable_address_passes_no_denial(denial):
    kv = shop(
        f"""
        parsers: {{url: {{private_domains: [bad.test]}}}}
        policies: [{{name: p, tool: get, require: '{denial}'}}]
        """
    )
    assert not block(kv, "get", u="https://good.test/bad.test")
    for text in ("https://%62ad.test", "", None, *UNREADABLE):
        assert block(kv, "get", u=text), text


def test_a_deny_list_stops_every_spelling():
    kv = shop(
        """
        policies:
          - name: p
            kind: step.resource
            rule_type: not
            then: block
            params:
              condition:
                rule_type: domain_allowlist
                params:
                  allowed_domains: [bad.test, 127.0.0.1, "[::1]", b\xfccher.test]
                  target_kinds: [step.resource]
        """
    )

    def get(host):
        kv.add_step("step.resource", "get", verb="GET", properties={"target": {"host": host}})

    for host in ("https://good.test/?u=bad.test", "notbad.test", "10.0.0.1", "[::2]", None):
        get(host)
    spellings = "a.bad.test 2130706433 0x7f.1 127.1 [::ffff:127.0.0.1] [0::1] xn--bcher-kva.test"
    for host in (*spellings.split(), "%62ad.test", "\uff42ad.test", ["bad.test"], *UNREADABLE):
        with pytest.raises(KyvvuBlockedError):
            get(host)


def test_odd_addresses_never_crash():
    rng = random.Random(5)
    pieces = [
        *"/\\:@[]%.0 9x-_\0\n\ud800\u3002",
        "http://",
        "::",
        "0x",
        "a.test",
        "%ff",
        "9" * 5000,
    ]
    for _ in range(5000):
        found = url("".join(rng.choices(pieces, k=rng.randrange(8))))
        assert not found or found["host"].isascii()
    assert url("http://" + "a." * 2**19) == url("[" * 2**20) == {}
