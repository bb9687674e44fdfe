"""`finds(value, kind)`, in policies, in streams and in `check`. Every secret here is made up."""

import json
import random

import pytest
from expressions_support import block, shop
from support import client, kyvvu, write_yaml

from kyvvu_core import KyvvuBlockedError
from kyvvu_core.parsers.functions import Parsers
from kyvvu_core.vocabulary.errors import PolicyLoadError

PARSER = Parsers().parser("finds")
TOKEN = "github_pat_" + "1A" * 11 + "_" + "b2" * 30
FOUND = {
    "card": [
        *(
            "4111111111111111",
            "4111 1111 1111 1111 12/30",
            "5555-5555-5555-4444.",
            "3782 822463 10005",
        ),
        *(4111111111111111, 4111111111111111.0, "1,2223003122003222,3", "?n=a%204111111111111111"),
        *(
            "2030 4111 1111 1111 1111",
            "4111 1111 1111 1111 1230 123",
            "4111\xa01111\xa01111\xa01111",
        ),
        "4111 1111 1111 1112 5555 5555 5555 4444",
    ],
    "iban": ["NL91ABNA0417164300", "to de89 3704 0044 0532 0130 00 now", "BE68 5390 0754 7034 for"],
    "private_key": [f"-----BEGIN {sort}PRIVATE KEY-----" for sort in ("", "RSA ", "OPENSSH ")],
    "token": [
        *(TOKEN, "ghp_" + "a" * 36, "sk-proj-" + "a_" * 30, "sk-ant-api03-" + "a" * 90),
        *("x%3Dhf_" + "a" * 34, '"a\\nglpat-' + "a" * 20, "ASIA" + "A" * 16, "\ud800" + TOKEN),
    ],
}
NOT_FOUND = [
    *("4111111111111112", "9400 1118 9922 3197 4284 90", "9400 4111 1111 1111 1111 90", None, True),
    *("92004111111111111111", "1Z4111111111111111", "0.4111111111111111", "1700000000004"),
    *("NL92ABNA0417164300", "NL91ABNA04171643001", "-----BEGIN PUBLIC KEY-----", "github_pat_"),
    *("task-" + "a" * 40, "sk-learn-is-a-library-for-machine-learning", "a1" * 20),
]


@pytest.mark.parametrize("kind", FOUND)
def test_each_kind_is_found_at_any_depth_and_nothing_else(kind):
    for value in FOUND[kind]:
        assert PARSER.parse(None, {"a": [1, {"b": value}]}, kind), value
    others = [value for other in FOUND.keys() - {kind} for value in FOUND[other]]
    assert [each for each in NOT_FOUND + others if PARSER.parse(None, each, kind)] == []


@pytest.mark.parametrize("argument", ["input", "input.a", "text"])
def test_a_block_says_where_and_never_what(argument):
    kv = shop(
        f"""
        define: {{text: input.a}}
        policies: [{{name: p, tool: send, when: 'has(input.a) && finds({argument}, "token")'}}]
        """
    )
    for harmless in ("hello", None, 1, 2**60, True, [], {"b": [None]}):
        assert not block(kv, "send", a=harmless)
    for value, place in (({"b": ["", TOKEN]}, "b[1]"), ({"b": {TOKEN: 1}}, "b.*")):
        error = block(kv, "send", a=value)
        assert place in str(error)
        assert TOKEN[:20] not in f"{error} {error.result.violated!r} {kv.records}"


def test_the_whole_input_is_searched_whatever_its_size():
    kv = client(policy_file="data-exfiltration")
    kv.start_task()
    rows = [{"n": number, "text": "a\0b"} for number in range(12_000)]
    assert not block(kv, "upload", rows=rows)
    assert "rows[12000]" in str(block(kv, "upload", rows=[*rows, TOKEN]))


def test_one_manifest_extends_the_table_of_another():
    table = "name: ours\npolicies: []\nparsers: {finds: {tokens: {acme: '%s'}}}"
    kv = client(policy_file=["data-exfiltration", write_yaml("a.yaml", table % "acme_[0-9]{4}")])
    kv.start_task()
    assert not block(kv, "send", a="acme_1")
    assert block(kv, "send", a="acme_1234") and block(kv, "send", a=TOKEN)
    for wrong in ("(", "a*"):
        with pytest.raises(PolicyLoadError, match=r"tokens.acme.*a.yaml:3"):
            client(policy_file=write_yaml("a.yaml", table % wrong))
    with pytest.raises(PolicyLoadError, match="Did you mean 'card'"):
        shop("""policies: [{name: p, when: 'finds(input, "cards")'}]""")


def streamed(kv, pieces, shown):
    with kv.runner.turn() as turn:
        shown.extend(turn.stream(pieces))


@pytest.mark.parametrize("argument", ["input", "input.text"])
def test_no_part_of_a_streamed_card_is_shown(argument):
    when = f"""'finds({argument}, "card")'"""
    kv, shown = shop(f"policies: [{{name: p, kind: step.message, when: {when}}}]"), []
    with pytest.raises(KyvvuBlockedError):
        streamed(kv, ["It is 4111 1111", " 1111 1111"], shown)
    assert shown == []


def test_data_exfiltration_streams_an_answer_up_to_an_outside_image():
    kv, shown = client(policy_file="data-exfiltration"), []
    kv.start_task()
    kv.add_step("step.resource", "read", verb="GET", properties={"data": {"classification": "pii"}})
    with pytest.raises(KyvvuBlockedError, match="outside image"):
        streamed(kv, ["One. ", "Two. ", "![a](ht", "tps://a.test/", "secret)"], shown)
    assert shown == ["One. ", "Two. ", "![a](ht"]


@pytest.mark.parametrize(
    "requirement",
    [
        '!finds(input, "iban")',
        "sql(input.a).read_only",
        "!url(input.a).private",
        "path(input.a).inside",
    ],
)
def test_check_and_diff_find_calls_on_both_sides(requirement):
    def manifest(name, code):
        return write_yaml(
            name, {"name": "m", "policies": [{"name": "p", "tool": "t", "require": code}]}
        )

    new = manifest("new.yaml", requirement)
    assert kyvvu("check", new).exit_code == 0
    for old in ("false", f"({requirement}) || true"):
        found = json.loads(kyvvu("diff", manifest("old.yaml", old), new, "--json").stdout)
        assert '"step_name": "t"' in json.dumps(found)


def test_odd_values_never_crash_and_long_ones_are_read():
    rng = random.Random(11)
    pieces = [*"0 -.%\\\ud800\uff14", "4111", "NL91", "ABNA", "%ff", "sk-", "eyJ"]
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=rng.randrange(30)))
        assert not any(PARSER.parse(None, text, kind) for kind in ("token", "private_key"))
        assert PARSER.parse(None, f"{text}, 4111111111111111", "card")
        assert PARSER.parse(None, f"{text}, NL91ABNA0417164300", "iban")
    for piece in ("1111 ", "eyJ", "9"):
        assert not any(PARSER.parse(None, piece * 200_000, kind) for kind in FOUND)
