"""Our own parsers on arbitrary text: a clear answer or a clear refusal, and no other error."""

import contextlib
import email.policy
import html.parser
import json
import posixpath
import random
import urllib.parse
from pathlib import Path

import httpx
import pytest
import urllib3
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from random_cases import random_policy
from support import client, policy

from kyvvu_core import BehaviorTemplate, KyvvuBlockedError, PolicyLoadError, TemplateError, captured
from kyvvu_core.events.describe import plain_step
from kyvvu_core.journal.privacy import without_payloads
from kyvvu_core.loading.document import parse
from kyvvu_core.parsers.urls import host_of
from kyvvu_core.policies.manifest import ManifestText, load_policies
from kyvvu_core.vocabulary.errors import LoadError

many = settings(max_examples=600)


def made_of(*pieces, most=8):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


JUNK = [
    "/",
    ":",
    "@",
    ".",
    "?",
    "#",
    "\\",
    " ",
    "\t",
    "\n",
    "%2f",
    "%40",
    "[",
    "]",
    ";",
    "。",
    "80",
]
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-5, 5)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)
CLIENTS = [
    lambda url: httpx.URL(url).host,
    lambda url: urllib3.util.parse_url(url).host,
    lambda url: urllib.parse.urlsplit(url).hostname,
]


@settings(max_examples=3000)
@given(made_of("u", "b.test", *JUNK, most=3), made_of("b.test", *JUNK, most=4))
def test_where_we_find_a_host_no_http_client_would_connect_to_another(before, after):
    url = f"https://{before}a.test{after}"
    if host := host_of(url.strip()):
        for connects_to in CLIENTS:
            with contextlib.suppress(ValueError, httpx.InvalidURL):
                assert connects_to(url.strip()).lower().removesuffix(".") == host


def hosts_of(url):
    """Where each client that takes the URL would connect. The last reads it as a browser does."""
    found = set()
    for connects_to in [*CLIENTS, lambda url: urllib.parse.urlsplit(as_browsers_do(url)).hostname]:
        with contextlib.suppress(ValueError, httpx.InvalidURL):
            found.add((connects_to(url) or "").lower().removesuffix("."))
    return found - {""}


def as_browsers_do(url):
    url = url.strip("".join(map(chr, range(33)))).replace("\\", "/")
    scheme, colon, rest = url.translate({9: None, 10: None, 13: None}).partition(":")
    return f"https://{rest.lstrip('/')}" if colon and scheme.lower() in ("http", "https") else url


def origin_check(said):
    """Whether a call passes, after the user said this. A block that is an error fails the test."""
    sink = {"args": {"url": "url", "to": "email"}, "links_in": ["body"]}
    allow = {"url": ["https://*.a.test/*", "https://a.test/docs/*"], "email": ["*@a.test"]}
    kv = client(policy("argument_provenance", sinks={"send": sink}, allow=allow))
    kv.start_task()
    kv.add_step("step.message", "user", verb="GET", input={"text": said})

    def passes(**input):
        try:
            kv.add_step("step.resource", "send", verb="POST", input=input)
        except KyvvuBlockedError as block:
            assert block.result.violated[0].findings
            return False
        return True

    return passes


ODD = [
    *JUNK,
    *"\"'<>(),!%\r\0\x01\x85\xa0\uff0f\uff20\u037e\u0301\u2100",
    "](",
    "..",
    "%2e",
    "&#64;",
]


def mutants(*originals, count=6000):
    """The originals, each with a few odd pieces put in, mostly at its joints."""
    rng = random.Random(0)
    for _ in range(count):
        parts = rng.choice(originals).split("|")
        for _ in range(rng.randint(1, 2)):
            odd = "".join(rng.choices(ODD, k=rng.randint(0, 2)))
            at = rng.randint(0, len(parts))
            parts[at : at + (rng.random() < 0.2)] = [odd + rng.choice(["", "", "evil.test"])]
        yield "".join(parts)


LINKS = [
    "https:|/|/|a.test",
    "http://|www|.a.test|/x",
    "https://a.test|/docs/|x",
    "https://|b.test",
]


def test_a_url_with_an_origin_leads_every_client_to_its_host():
    passes = origin_check("Read https://a.test and https://b.test.")
    passed = {url for url in mutants(*LINKS) if url and passes(url=url)}
    for url in passed:
        hosts = hosts_of(url.strip())
        assert len(hosts) <= 1, url
        assert all(host in ("a.test", "b.test") or host.endswith(".a.test") for host in hosts), url
        if hosts == {"a.test"} and "docs" in url:
            path = urllib.parse.unquote(urllib.parse.urlsplit(as_browsers_do(url)).path)
            assert (posixpath.normpath(path) + "/").partition("/docs/")[1], url
    assert len(passed) > 100


class Page(html.parser.HTMLParser):
    """`strangers` are the hosts that its links lead to, and that someone else could own."""

    def __init__(self, text):
        super().__init__()
        self.strangers = set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        for _, value in attributes:
            if as_browsers_do(value or "").startswith(("https://", "//")):
                hosts = hosts_of(value.strip())
                self.strangers |= {h for h in hosts if "evil" in h and not h.endswith(".a.test")}


@pytest.mark.parametrize(
    ("form", "to_html"),
    [
        *[(form, str) for form in ('<a href="{}">it</a>', "<img src='{}'>", "<img src={} >")],
        *[
            (form, MarkdownIt().render)
            for form in ("![]({})", "[](<{}>)", "<{}>", "[a]\n\n[a]: {}")
        ],
    ],
)
def test_no_link_in_a_body_that_passes_leads_to_a_stranger(form, to_html):
    passes = origin_check("Read https://a.test and https://b.test.")
    bodies = map(form.format, mutants(*LINKS, "|//|evil.test", "h|ttps:|evil.test"))
    passed = {body for body in bodies if passes(body=body)}
    assert [body for body in passed if Page(to_html(body)).strangers] == []
    assert len(passed) > 100


def test_an_address_with_an_origin_is_one_mailbox_there():
    passes = origin_check("Write to al@b.test.")
    encoded = "=?utf-8?q?eve=40evil.test=2c?=|@a.test"
    passed = {to for to in mutants("al|@|b.test", "|lee|@|a.test", encoded) if to and passes(to=to)}
    for to in passed:
        # The standard library's parser fails in many ways on what is no address at all.
        with contextlib.suppress(ValueError, IndexError, AttributeError):
            for each in email.policy.default.header_factory("to", to.strip()).addresses:
                assert each.addr_spec == "al@b.test" or each.domain in ("a.test", ""), to
                assert not set("@%!") & set(each.username), to
    assert len(passed) > 100


@pytest.mark.parametrize(
    "piece",
    [
        *["a.", "a-", "www.", "http://", "/.", ")", "](", '="', "=<", "= ", " ", '"', '"a', "url("],
        *["\u0301\u0316", "\u0f73", "0"],
    ],
    ids=ascii,
)
def test_a_long_run_of_one_piece_is_judged(piece):
    """In a moment. A quadratic reading would take minutes."""
    run = piece * (300_000 // len(piece))
    passes = origin_check(f"x{run}{run}x")
    passes(to=run)
    assert not passes(url=f"https://evil.test{run}")
    assert not passes(body=f"<a href='&#{run}104;ttps://evil.test'> www.evil{run}")


@many
@given(
    made_of("u", "/", ":", "@", "?", "#", "1", most=4),
    made_of("/", ":", "1", "@", "?", " ", most=3),
)
def test_no_password_is_logged_however_it_is_spelled(user, inside):
    url = f"{'https:' * (len(user) % 2)}//{user}:s3{inside}cr3t@a.test/p?k=cr3t"
    step = plain_step(("step.model", None), "ask", {"target": {"host": url}, "link": url})
    assert "cr3t" not in json.dumps(without_payloads(step.properties, step, []))


def test_a_path_that_passes_is_inside_the_root_on_disk():
    root = Path("root").absolute()
    (root / "a").mkdir(parents=True)
    (root / "up").symlink_to(root.parent)
    kv = client(policy("path_within_root", field="input.path"), project_root=root)
    kv.start_task()

    @many
    @given(made_of("a", "up", "root", "..", ".", "/", "/", "~", "\\", "\0", str(root)))
    def check(path):
        with contextlib.suppress(KyvvuBlockedError):
            kv.add_step("step.resource", verb="POST", input={"path": path})
            assert Path(posixpath.join(root, path)).resolve().is_relative_to(root.resolve())

    check()


@many
@given(
    made_of(
        "{{",
        "}}",
        "{",
        "name",
        "kwargs.a",
        ".",
        "|",
        " ",
        "default(",
        ")",
        "'",
        '"',
        "1.",
        "omit_empty",
    ),
    json_values,
)
def test_a_placeholder_is_refused_at_load_or_never_fails(text, value):
    behavior = {"kind": "step.exec", "properties": {"p": text}}
    try:
        template = BehaviorTemplate({"rules": [{"id": "r", "match": {}, "behavior": behavior}]})
    except TemplateError:
        return
    filled = template.match({"name": "n", "kwargs": {"a": value}})
    assert captured(filled) == filled


@many
@given(
    made_of(
        "a",
        ":",
        " ",
        "\n",
        "- ",
        "[",
        "]",
        "{",
        "}",
        "&x",
        "*x",
        "<<",
        "!",
        "?",
        "|",
        '"',
        "\\U",
        "%",
        "---",
        "\xe9",
        most=12,
    )
)
def test_yaml_gives_json_or_a_refusal_with_its_line(text):
    try:
        data = parse(text.encode(), "f.yaml").data
    except LoadError as error:
        assert "[f.yaml:" in error.errors[0]
    else:
        assert captured(data) == data


@many
@given(json_values)
@example({"<<": {"a": 1}})
def test_what_yaml_and_json_writers_write_is_read_back(value):
    value = captured(value)
    for text in (yaml.safe_dump([value]), json.dumps([value])):
        assert parse(text.encode(), "f.yaml").data == [value]


@many
@given(
    st.randoms(use_true_random=False),
    json_values | made_of("input", "properties", "kind", ".", "a"),
)
def test_a_policy_with_any_value_anywhere_is_refused_or_enforced(rng, value):
    place = written = random_policy(rng, "p")
    while (
        isinstance(place.get(key := rng.choice(list(place) or ["x"])), dict) and rng.random() < 0.9
    ):
        place = place[key]
    place[key] = value
    try:
        load_policies(
            [ManifestText("m.yaml", yaml.safe_dump({"name": "m", "policies": [written]}).encode())]
        )
    except PolicyLoadError as error:
        assert all("[m.yaml:" in problem for problem in error.errors)
        return
    kv = client({**written, "severity": "critical"})
    with contextlib.suppress(KyvvuBlockedError), kv.task():
        kv.add_step("step.exec", input={"v": value})
    details = [
        each["violation_details"]
        for record in kv.records
        for each in record["meta"]["kyvvu.eval"]["policies"]
    ]
    assert not any("raised an error" in each for each in details)
