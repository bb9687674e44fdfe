"""Policies see each argument whole."""

import collections
import dataclasses
import datetime
import enum
import types
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath

import numpy
import pydantic
import pytest
from support import client, deny_text, policy

from kyvvu_core import KyvvuBlockedError, captured
from kyvvu_core.vocabulary.capture import CIRCULAR, MAX_DEPTH, MAX_SIZE, MAX_VALUES

BAD = "rm -rf /"


@dataclasses.dataclass
class Job:
    command: str = dataclasses.field(repr=False)


class Order(pydantic.BaseModel):
    note: str = pydantic.Field(exclude=True, repr=False)


class Plain:
    def __init__(self, command):
        self.command = command


class Table:
    """Like a data frame: it shows a summary, and gives its cells to NumPy."""

    def __init__(self, cells):
        self.cells = cells

    def __array__(self):
        return numpy.array(self.cells, dtype=object)

    def __repr__(self):
        return f"[{len(self.cells)} rows]"


class Unprintable:
    def __repr__(self):
        raise RuntimeError


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


def doubled(times):
    value = ["x"]
    for _ in range(times):
        value = [value, value]
    return value


@pytest.fixture
def governed():
    kv, ran = client(deny_text("input.value", r"rm\s+-rf")), []

    @kv.step("step.exec")
    def run(value):
        ran.append(value)

    with kv.task():
        yield kv, run, ran


@pytest.mark.parametrize(
    "hide",
    [
        lambda text: "x" * 3_000_000 + text,
        lambda text: "é\ud800" * 1000 + text,
        lambda text: ["x"] * 50_000 + [text],
        lambda text: nested(text, MAX_DEPTH - 2),
        lambda text: b"\xff" + text.encode(),
        lambda text: bytearray(text.encode()),
        lambda text: text.split(),
        lambda text: Job(text),
        lambda text: Order(note=text),
        lambda text: Plain(text),
        lambda text: types.SimpleNamespace(command=text.split()),
        lambda text: {1: text, "1": "fine"},
        lambda text: {"1": text, 1: "fine"},
        lambda text: {chr(0xD800): text, chr(0xD801): "fine", "\ufffd": "fine"},
        lambda text: {text: 1},
        lambda text: {text, 1},
        lambda text: collections.deque([text]),
        lambda text: numpy.array(["x"] * 20_000 + [text] + ["x"] * 20_000),
        lambda text: Table(["x"] * 100 + [text] + ["x"] * 100),
        lambda text: PurePosixPath(text + "x"),
        lambda text: ValueError("x" * 5000 + text),
    ],
)
def test_forbidden_text_is_found_wherever_it_is(governed, hide):
    _, run, ran = governed
    with pytest.raises(KyvvuBlockedError, match="not"):
        run(hide(BAD))
    assert not ran
    run(harmless := hide("ls -l /"))
    assert ran[0] is harmless


def test_odd_values_neither_fail_nor_change_a_call(governed):
    _, run, ran = governed
    loop, numbers = [], iter([1, 2])
    loop.append(loop)
    for value in (loop, Unprintable(), numbers, 10**5000, Job):
        run(value)
    assert len(ran) == 5
    assert list(numbers) == [1, 2]
    assert captured(loop) == [CIRCULAR]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested("x", 100_000),
        lambda: "x" * (MAX_SIZE + 1),
        lambda: [0] * (MAX_VALUES + 1),
        lambda: range(10**30),
        lambda: ["x" * 2**20] * 100,
        lambda: doubled(60),
        lambda: numpy.broadcast_to("x", 10**12),
        lambda: [b"x" * 10**7] * 2000,
    ],
)
def test_what_is_past_the_limits_is_blocked_and_recorded(governed, make):
    kv, run, ran = governed
    with pytest.raises(KyvvuBlockedError, match=r"input_too_large.*limit") as block:
        run(make())
    assert not ran
    assert not block.value.approvable
    assert kv.records.outline()[-1] == ("run", "blocked")


def test_a_result_past_the_limits_is_returned_and_counts_against_the_agent():
    taint = {"taint_kind": "step.model", "taint_output_filter": {"result.secret": True}}
    kv = client(policy("tainted_path_block", target_kinds=["step.exec"], **taint))
    ask = kv.step("step.model", step_name="ask")(lambda depth: nested(1, depth))
    with kv.task():
        ask(3)
        kv.add_step("step.exec")
        assert isinstance(ask(MAX_DEPTH + 1), list)
        with pytest.raises(KyvvuBlockedError, match="'ask'"):
            kv.add_step("step.exec")


def test_values_become_json():
    colour = enum.Enum("Colour", {"red": "r"})
    values = [(1,), {3, 10}, colour.red, datetime.date(2026, 1, 5), Decimal("1.10"), 2**53]
    values += [float("nan"), float("-inf"), "\uffff😀", {None: 1}]
    assert captured(values) == [
        [1],
        [3, 10],
        "r",
        "2026-01-05",
        "1.10",
        str(2**53),
        "NaN",
        "-Infinity",
        "\ufffd😀",
        {"None": 1},
    ]


def test_numbers_from_other_libraries_stay_numbers_and_an_image_is_not_refused():
    values = [numpy.int64(5), numpy.float32(1.5), numpy.True_, Fraction(1, 4), numpy.eye(1)]
    assert repr(captured(values)) == "[5, 1.5, True, 0.25, [[1.0]]]"
    assert captured(numpy.datetime64("2026-01-05T10:00", "ns")).startswith("2026-01-05T10:00")
    assert "array(" in captured(numpy.zeros((2160, 3840, 3), "uint8"))


def test_a_url_is_its_text_and_only_the_outer_plain_object_is_opened():
    assert captured(pydantic.HttpUrl("https://a.test/x")) == "https://a.test/x"
    inner = Plain(1)
    assert captured(Plain([inner])) == {"command": [repr(inner)]}
