"""A conversation that is sent again costs less, and is judged exactly as if it were new."""

import copy
import gc
import itertools
import json
import random
import re
import sys
from contextlib import nullcontext, suppress

import numpy
import pytest
from chain_support import scripted
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, ToolMessage
from pydantic import BaseModel
from support import client, deny_text

from kyvvu_core import KyvvuBlockedError, KyvvuRunner, text_of
from kyvvu_core.events import texts
from kyvvu_core.integration.user_text import RecentAnswers
from kyvvu_core.policies import source
from kyvvu_core.vocabulary import capture as capturing
from kyvvu_core.vocabulary import resent
from kyvvu_core.vocabulary.capture import LONG_LIST as BATCH
from kyvvu_core.vocabulary.capture import capture
from kyvvu_core.vocabulary.resent import Resent, ResentCapture
from kyvvu_langchain import KyvvuLangChainHandler

PATTERNS = [r"drop\s+table", r"\b1\.0\b", r"(?m)^key$", "NaN"]
ESCAPE = re.compile(r"(?<!\\)\\+([nrtf]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})")
ODD_VALUES = [
    *(
        "drop",
        "table",
        "",
        r"a\nkey",
        r"a\\\nkey",
        "NaN",
        '{"note": "caf\\u00e9"}',
        "é\ufdd0",
        "\ud800",
    ),
    *("data:text/plain;base64,ZHJvcCB0YWJsZQ==", b"\0" * 8, ("drop", "table"), {"table"}),
    *(1, 1.0, True, None, float("nan"), 2**60, numpy.int64(0), numpy.float64(0)),
]


class Message(BaseModel, extra="allow"):
    role: str
    content: object


def plain_text(value):
    """The text of a model call, one message at a time and with nothing remembered."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capturing, "LONG_LIST", 10**9)
        patch.setattr(texts, "LONG_LIST", 10**9)
        text = texts.whole_text(capture(value)[0])
    lines = filter(ESCAPE.search, text.split("\n"))
    return text + "".join("\n" + ESCAPE.sub(texts._character, line) for line in lines)


def remembered(task):
    return [batch for versions in task.resent.batches.values() for batch in versions]


def new_message(rng, sort):
    said = rng.choice(["hello", r"one\ttwo", "où"]) + str(rng.randrange(99))
    return said if sort is str else sort(role="user", content={"first": said, "last": [2]})


def change(rng, messages, sort):
    """What applications do to a history between turns."""
    at, what = rng.randrange(len(messages)), rng.randrange(8)
    if what == 0:
        del messages[: rng.choice([1, BATCH])]
    elif what == 1:
        messages[:at] = [new_message(rng, sort)]
    elif what == 2:
        messages[:] = copy.deepcopy(messages)
    elif sort is str:
        messages[at : at + 2] = rng.choice([["drop", "table"], [rng.choice(ODD_VALUES)]])
    else:
        content = messages[at]["content"] if sort is dict else messages[at].content
        if what == 3:
            content["first"] = content.pop("first")
        elif what == 4 and sort is Message:
            messages[at].added = rng.choice(ODD_VALUES)
        else:
            content["last"][0] = rng.choice(ODD_VALUES)
    while len(messages) < 2 * BATCH + 1:
        messages.append(new_message(rng, sort))


@pytest.mark.parametrize("sort", [str, dict, Message])
def test_verdicts_are_those_of_the_whole_text(sort, monkeypatch, tmp_path):
    """The manifest changes between turns, as the messages do."""
    monkeypatch.setattr(source, "SETTLE_SECONDS", 0)
    rng, verdicts, file = random.Random(sort.__name__), set(), tmp_path / "m.yaml"

    def deny(pattern):
        file.write_text(json.dumps({"name": "m", "policies": [deny_text("input.text", pattern)]}))

    deny(PATTERNS[0])
    kv = client(policy_file=str(file), policy_ttl_seconds=0)
    ask = kv.step("step.model")(lambda messages: "Fine.")
    for _ in range(4):
        messages = [new_message(rng, sort) for _ in range(100)]
        with KyvvuRunner(kv).turn() as turn:
            for _ in range(25):
                change(rng, messages, sort)
                messages.append(new_message(rng, sort))
                sent, pattern = ["Be brief.", messages], rng.choice(PATTERNS)
                deny(pattern)
                call, text = turn.model("m", sent, {"history": messages}), plain_text(sent)
                expected, size = capture({"history": messages, "text": text})
                assert (repr(call.step.input), call.step.input_size) == (repr(expected), size)
                assert turn.texts_of(messages) == [text_of([each]) for each in messages]
                is_denied = bool(re.search(pattern, text, re.ASCII))
                assert (call.check().action == "block") == is_denied
                with pytest.raises(KyvvuBlockedError) if is_denied else nullcontext():
                    ask(sent)
                verdicts.add(is_denied)
            assert remembered(turn.task)
    assert verdicts == {True, False}


def test_no_value_is_taken_for_another():
    messages, memory = [{"content": ["hello"]} for _ in range(BATCH)], Resent()
    cells = numpy.array([None], dtype=object)
    cells[0] = ["hello"]
    values = [*ODD_VALUES, {"a": "x", "b": "y"}, {"b": "y", "a": "x"}, messages, cells]
    for pair in itertools.product(values, repeat=2):
        for value in pair:
            messages[3]["content"][0] = value
            cells[0][0] += "!"
            assert repr(capture(messages, ResentCapture(memory))) == repr(capture(messages))


def test_the_limits_hold_for_what_is_remembered(monkeypatch):
    monkeypatch.setattr(capturing, "MAX_VALUES", 1000)
    batch, nested = [["a", "b"] for _ in range(BATCH)], ["a"]
    for _ in range(60):
        nested = [nested, nested]
    with KyvvuRunner(client()).turn() as turn:
        assert not turn.model("m", batch * 2).step.refusal
        for messages in (batch * 20, [nested, *batch], turn.texts_of([nested, *batch])):
            assert turn.model("m", messages).step.refusal.name == "input_too_large"


def test_what_a_hook_does_to_one_step_does_not_reach_the_next():
    messages, memory = [{"content": "drop table"} for _ in range(BATCH)], Resent()
    for _ in range(4):
        copied, _ = capture(messages, ResentCapture(memory))
        assert copied == messages
        copied[0]["content"] = "harmless"


def test_memory_is_bounded_across_tasks(monkeypatch):
    monkeypatch.setattr(resent, "MAX_REMEMBERED", 500_000)
    runner = KyvvuRunner(client())
    turns = [runner.turn().open() for _ in range(20)]
    for number, turn in enumerate(turns):
        turn.text_of([f"{each} " * 300 * (30 if number == 19 else 1) for each in range(200)])
    kept = [sum(len(str(batch.copy)) for batch in remembered(turn.task)) for turn in turns]
    assert 0 < sum(kept) < 500_000
    assert kept[18] and not kept[0] and not kept[19]


@pytest.mark.parametrize("fails", [False, True])
def test_no_message_outlives_its_task(fails):
    said = " ".join(["a private remark"] * 500)
    holders = sys.getrefcount(said)
    with suppress(ValueError), KyvvuRunner(client()).turn() as turn:
        turn.incoming([said]).record()
        turn.model("m", [{"content": said}] * BATCH).run(lambda messages: "Fine.")
        assert remembered(turn.task) and turn.task.resent.last_search
        if fails:
            raise ValueError
    turn.text_of([said] * BATCH)
    task = turn.task
    del turn
    gc.collect()
    assert not task.is_open and sys.getrefcount(said) == holders


def test_earlier_answers_are_cut_out_of_a_growing_text():
    memory = Resent()
    rng, recent, answers, parts = random.Random(1), RecentAnswers(), [], []
    for number in range(300):
        if number % 40 == 0:
            recent, answers, parts = RecentAnswers(), [], ["opening words" * 400]
        words = [f"@{rng.randrange(3)}" for _ in range(rng.randrange(2, 5))]
        answer = "\n".join(rng.choices(["@0", "@1", "@2"], k=rng.randrange(2, 7)))
        # No two have one length, so the order of the cuts is settled.
        if rng.random() < 0.2 and len(answer) not in map(len, answers):
            answers.append(answer)
            recent.add(answer)
        parts[rng.choice([len(parts), len(parts), 1]) :] = words
        expected = "\n".join(parts)
        for answer in sorted(answers, key=len, reverse=True):
            expected = expected.replace(answer, "\n")
        assert recent.user_text(parts, memory) == expected


def test_langchain_works_only_on_new_messages_and_sees_an_edit_of_an_old_one(monkeypatch):
    kv = client(deny_text("input.text", r"drop\s+table"))
    config = {"callbacks": [KyvvuLangChainHandler(kv)], "configurable": {"thread_id": "t"}}
    history = []
    for number in range(200):
        asked = [{"name": "look", "args": {"order": number}, "id": "c"}]
        history += HumanMessage(f"order {number}"), AIMessage("", tool_calls=asked)
        history += ToolMessage('{"a": "b\\nc"}', tool_call_id="c"), ChatMessage("ok", role="ai")
    model = scripted(*["Fine."] * 9)
    for _ in range(3):
        history.append(model.invoke(history, config))

    copies, copy_value = [], capturing.Capture.copy
    with monkeypatch.context() as patch:
        patch.setattr(capturing.Capture, "copy", lambda *a: copies.append(1) or copy_value(*a))
        model.invoke(history, config)
    assert len(copies) < len(history) / 2

    history[1].tool_calls[0]["args"]["order"] = "drop"
    model.invoke(history, config)
    history[2].content = "table"
    with pytest.raises(KyvvuBlockedError):
        model.invoke(history, config)
