"""Our own parsers on arbitrary text: a clear answer or a clear refusal, and no other error."""

import contextlib
import json
import posixpath
import urllib.parse
from pathlib import Path

import httpx
import urllib3
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from random_cases import random_policy
from support import client, policy

from kyvvu_core import BehaviorTemplate, KyvvuBlockedError, PolicyLoadError, TemplateError, captured
from kyvvu_core.document import parse
from kyvvu_core.errors import LoadError
from kyvvu_core.journal.privacy import without_payloads
from kyvvu_core.manifest import ManifestText, load_policies
from kyvvu_core.rules.hosts import host_of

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


@many
@given(
    made_of("u", "/", ":", "@", "?", "#", "1", most=4),
    made_of("/", ":", "1", "@", "?", " ", most=3),
)
def test_no_password_is_logged_however_it_is_spelled(user, inside):
    url = f"{'https:' * (len(user) % 2)}//{user}:s3{inside}cr3t@a.test/p?k=cr3t"
    assert "cr3t" not in json.dumps(without_payloads({"target": {"host": url}, "link": url}, []))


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
