import json
import os
import stat
from pathlib import Path

import pytest
from support import EXEC_NEEDS_GATE, client, deny_text

from kyvvu_core import JournalError, KyvvuBlockedError

SECRET = "s3cr3t"


def lines(path="log.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def leak_everywhere(kv, **options):
    def body(command=None, url=None, recipient=None):
        if recipient:
            raise ValueError(SECRET)
        return SECRET

    with pytest.raises(ValueError), kv.task():
        kv.step("step.resource", "GET", **options)(body)(
            url=f"https://u:{SECRET}@a.test/p?k={SECRET}"
        )
        with pytest.raises(KyvvuBlockedError):
            kv.step("step.exec", **options)(body)(command=SECRET)
        kv.step("step.message", "POST", **options)(body)(recipient=SECRET)


def test_by_default_no_payload_reaches_a_sink_or_a_plugin(capsys):
    kv = client(EXEC_NEEDS_GATE, deny_text("input.command", "."), log_location="log.jsonl, stdout")
    leak_everywhere(kv)
    printed = capsys.readouterr().out
    assert lines() == list(kv.records) == [json.loads(line) for line in printed.splitlines()]
    assert SECRET not in printed
    assert lines()[1]["properties"]["target"]["host"] == "https://a.test"
    assert lines()[1]["meta"]["kyvvu.size"]["output"] == len(SECRET) + 1
    assert stat.S_IMODE(os.stat("log.jsonl").st_mode) == 0o600


@pytest.mark.parametrize(
    ("address", "kept"),
    [
        (f"https://hooks.a.test:8443/services/{SECRET}", "https://hooks.a.test:8443"),
        (f"postgres://bob:{SECRET}/x@a.test/db", ""),
        (f"postgres://bob:1/{SECRET}@a.test/db", ""),
        (f"bob:{SECRET}@a.test?k={SECRET}", "a.test"),
        (f"data:text/plain,{SECRET}", ""),
        ("[::1]:80", "[::1]:80"),
    ],
)
def test_of_an_address_only_its_origin_is_kept(address, kept):
    kv = client(EXEC_NEEDS_GATE)
    properties = {
        "target": {"host": address},
        "links": [f"see db://bob:{SECRET}@x@a.test/d?{SECRET}"],
    }
    with kv.task():
        kv.add_step("step.model", properties=properties, output={"status": f"it is {SECRET}"})
    assert kv.records[1]["properties"] == {"target": {"host": kept}, "links": ["see db://a.test/d"]}
    assert SECRET not in json.dumps(kv.records)


def test_full_payloads_are_logged_unless_the_step_opts_out():
    kv = client(EXEC_NEEDS_GATE, log_payloads="full")
    leak_everywhere(kv)
    assert (kv.records[1]["output"]["result"], kv.records[2]["input"]["command"]) == (
        SECRET,
        SECRET,
    )
    kv.records.clear()
    leak_everywhere(kv, capture_input=False, capture_output=False)
    assert SECRET not in json.dumps(kv.records[:-1])


def test_a_line_is_written_at_once_with_its_verdict():
    kv = client(EXEC_NEEDS_GATE, log_location=Path("logs/log.jsonl"), agent_version="2")
    kv.start_task("t1")
    with pytest.raises(KyvvuBlockedError):
        kv.add_step("step.exec", "run", meta={"trace": 1})
    start, blocked = lines("logs/log.jsonl")
    assert start["aag_version"] == "0.7.0"
    assert start["properties"]["agent"] == {
        "risk_classification": "minimal",
        "environment": "production",
        "version": "2",
    }
    assert not {"action_id", "verb", "input", "output"} & set(start)
    assert (blocked["seq"], blocked["action_id"], blocked["meta"]["trace"]) == (2, "t1:2", 1)
    assert blocked["timestamp"].endswith("Z")
    verdict = blocked["meta"]["kyvvu.eval"]
    assert (verdict["action"], verdict["policies"][0]["name"]) == ("block", "exec needs a gate")


def test_while_a_record_cannot_be_written_no_step_runs_and_none_is_lost(mocker):
    kv, ran = client(EXEC_NEEDS_GATE, log_location="log.jsonl"), []
    think = kv.step("step.model", step_name="think")(lambda n: ran.append(n) or n)
    kv.start_task()
    full_disk = mocker.patch("os.write", side_effect=OSError(28, "No space left on device"))
    assert think(1) == 1
    with pytest.raises(JournalError, match=r"log_location 'log\.jsonl'.*No space left"):
        think(2)
    assert not kv.flush()
    mocker.stop(full_disk)
    think(3)
    assert ran == [1, 3]
    assert kv.flush()
    assert [line["seq"] for line in lines()] == [1, 2, 3]


def test_the_tools_are_on_record_at_the_start_and_when_they_change():
    kv = client(EXEC_NEEDS_GATE, declared_tools=["a"])
    with kv.task():
        kv.add_step("step.model")
        kv.set_declared_tools([])
        kv.add_step("step.model")
    assert [each["meta"].get("kyvvu.context") for each in kv.records] == [
        {"declared_tools": ["a"]},
        None,
        {},
        None,
    ]


def test_a_torn_line_does_not_spoil_the_next():
    Path("log.jsonl").write_text('{"half')
    client(EXEC_NEEDS_GATE, log_location="log.jsonl").start_task()
    assert json.loads(Path("log.jsonl").read_text().splitlines()[1])["kind"] == "task.start"
