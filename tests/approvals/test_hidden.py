"""Ordinary text is shown as it reads, and only what would deceive is spelled out."""

# ruff: noqa: RUF001 (other scripts are the subject)

import pytest
from support import client

from kyvvu_core import KyvvuBlockedError
from kyvvu_core.approvals.hidden import escape_hidden, reads_right_to_left

SCOTLAND = "🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"


@pytest.mark.parametrize(
    "text",
    [
        "1\u202f250,00\u00a0€",
        "می\u200cخواهم",
        "PDF\u200cها",
        "क्\u200dष",
        "שלום C++\u200e, מה נשמע?\u200f",
        "👩\u200d💻 ❤\ufe0f\u200d🔥 1\ufe0f\u20e3",
        SCOTLAND,
        "山田\u3000葛\U000e0100",
        "Привет, Dana: IT-отдел, 5 μm",
        "Zoë Nguyễn",
        r"a\nПривет",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert escape_hidden(text, with_look_alikes=True) == text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("a\u202efdp.exe", r"a\u202efdp.exe"),
        ("a\u2067b\u2069", r"a\u2067b\u2069"),
        ("ad\u200dmin\u200b", r"ad\u200dmin\u200b"),
        ("1\u200c00", r"1\u200c00"),
        ("12\u200f 34", r"12\u200f 34"),
        ("می\u200c\u200cخ", "می\\u200c\\u200cخ"),
        ("hi\U000e0041", r"hi\U000e0041"),
        (f"{SCOTLAND}\U000e0041", f"{SCOTLAND}\\U000e0041"),
        ("a\ufe0f😀\ufe00\ufe01", "a\\ufe0f😀\ufe00\\ufe01"),
        ("\u3164\u2800\xad", r"\u3164\u2800\xad"),
        ("a\rb\x1b\u2028\ud800", r"a\rb\x1b\u2028\ud800"),
        ("p\u0430ypal g\u03bfogle", r"p\u0430ypal g\u03bfogle"),
        ("Cбер", "\\u0043бер"),  # The C is Latin.
    ],
)
def test_what_would_deceive_is_spelled_out(text, shown):
    assert escape_hidden(text, with_look_alikes=True) == shown


def test_a_line_reads_as_its_first_word_or_most_of_its_words_do():
    lines = ["שלום John Smith", "Dana ביקשה החזר", "100 ريال", "Send it to דנה", "100 €"]
    assert list(map(reads_right_to_left, lines)) == [True, True, True, False, False]


def test_the_lines_of_a_request_keep_data_and_escapes_apart():
    asked = []
    kv = client({"name": "asks", "tool": "send", "then": "ask"}, approver=asked.append)
    send = kv.step(step_name="send")(lambda price, real, written, number, hebrew: None)
    with kv.task(), pytest.raises(KyvvuBlockedError):
        send("1\u00a0250", "\u202e", "\\u202e", 100, "שלח אל Dana")
    assert asked[0].as_lines()[1:6] == [
        '  price = "1\u00a0250"',
        r'  real = "\u202e"',
        r'  written = "\\u202e"',
        "  number = 100",
        '  hebrew = \u2067"שלח אל Dana"\u2069',
    ]
