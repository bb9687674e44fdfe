"""`Turn` and `Call`, as an integration uses them."""

import asyncio
import base64
import logging
import sqlite3
import time
from contextlib import closing, suppress

import pytest
from pydantic import BaseModel
from support import EXEC_NEEDS_GATE, client, deny_text, forbid, policy, rule

from kyvvu_core import (
    HistoryOutOfReach,
    KyvvuBlockedError,
    KyvvuConfigError,
    KyvvuRunner,
    TaskStateError,
    converted_arguments,
    result_value,
    text_of,
)

TOOLS = {"read": {"verb": "GET"}, "shell": {"kind": "step.exec"}}
TAINT = policy(
    "tainted_path_block",
    taint_kind="step.resource",
    taint_output_filter={"result.level": "secret"},
    target_kinds=["step.exec"],
)
SECRET = '{"level": "secret"}'
NO_SECRET = forbid(
    rule("current_is", kind="step.message", verb="POST"),
    rule("field_matches_regex", field="input.text", pattern="s3cret"),
)


def runner(*policies, **settings):
    return KyvvuRunner(client(*policies, tools=TOOLS, **settings))


def runs(turn, name="shell"):
    with suppress(KyvvuBlockedError):
        return turn.tool(name, {}).run(lambda: True)
    return False


def test_a_conversation_keeps_its_taints_and_loses_its_gates():
    loop = runner(TAINT, EXEC_NEEDS_GATE)
    with loop.turn("a") as turn:
        loop.gate("review", decision="pass")
        assert runs(turn)
    with loop.turn("a") as turn:
        assert not runs(turn)
        turn.tool("read", {}).run(lambda: SECRET)
    for key, is_clean in (("a", False), ("b", True)):
        with loop.turn(key) as turn:
            loop.gate("review", decision="pass")
            assert runs(turn) == is_clean
    loop.end_conversation("a")
    with loop.turn("a") as turn:
        loop.gate("review", decision="pass")
        assert runs(turn)


def test_a_conversation_that_began_in_another_task_never_goes_on_without_it():
    loop = runner(TAINT)
    with loop.kyvvu.task():
        with loop.turn("a") as turn:
            turn.tool("read", {}).run(lambda: SECRET)
        assert not runs(loop.resume("a"))
    with pytest.raises(HistoryOutOfReach, match="'a' had its earlier turns"):
        loop.resume("a")
    with loop.turn("b"):
        pass
    with loop.kyvvu.task(), pytest.raises(HistoryOutOfReach), loop.turn("b"):
        pass


def test_one_process_admits_a_call_and_another_completes_it(store):
    def hook():
        return runner(TAINT, log_location=store).resume("chat")

    hook().receive("Hello")
    hook().tool("read", {}, id="call 1").admit()
    assert not runs(hook())  # Its result is not known yet.
    hook().complete("call 1", '{"level": "open"}')
    assert runs(hook())
    hook().tool("read", {}, id="call 1").admit()
    hook().complete("call 1", error="timed out")
    with pytest.raises(TaskStateError, match="no running call"):
        hook().complete("call 1", SECRET)
    assert runs(hook())


@pytest.mark.parametrize(("key", "status"), [(None, "abandoned"), ("chat", "failed")])
def test_a_call_that_nobody_ends_is_on_record_with_its_turn(key, status):
    loop = runner(TAINT)
    with loop.turn(key) as turn:
        turn.tool("read", {}).admit()
        for _ in range(30):
            (call := turn.tool("other", {})).admit()
            call.complete()
    assert ("read", status) in loop.kyvvu.records.outline()


def test_a_paused_call_goes_on_as_the_same_step():
    loop = runner(policy("execution_max_steps", kind="step.resource", max_steps=1))
    turn = loop.turn("chat").open()
    (call := turn.tool("read", {})).admit()
    turn.close(paused=True)
    assert loop.resume("chat").tool("read", {}, continues=call.step.seq).run(lambda: 1) == 1
    assert loop.kyvvu.records.outline()[1:] == [("read", "success")]


def test_a_cancelled_call_is_recorded_as_failed(store):
    loop = runner(TAINT, log_location=store)

    async def main():
        async with loop.turn(text="Hello") as turn:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(turn.tool("read", {}).arun(lambda: asyncio.sleep(9)), 0.2)
            return await turn.aanswer("Sorry.")

    assert asyncio.run(main()) == "Sorry."
    assert loop.kyvvu.records[2]["output"]["error_type"] == "CancelledError"


@pytest.mark.parametrize("location", ["none", "journal.db"])
def test_a_wait_for_approval_that_is_cancelled_is_withdrawn(location):
    async def main():
        async def slow(request):
            waiting.cancel()
            await asyncio.sleep(9)

        loop = runner(EXEC_NEEDS_GATE, approver=slow, log_location=location)
        async with loop.turn() as turn:
            waiting = asyncio.ensure_future(turn.tool("shell", {}).arun(pytest.fail))
            await asyncio.wait([waiting])
        return loop.kyvvu.records[1:-1]

    asked, answer, call = asyncio.run(main())
    assert answer["properties"]["approval"]["request"] == asked["properties"]["approval"]["request"]
    assert "withdrawn" in answer["properties"]["approval"]["reason"]
    assert (answer["output"]["decision"], call["output"]["status"]) == ("deny", "blocked")


def test_the_loop_goes_on_while_another_writer_holds_the_journal():
    kv = client(TAINT, log_location="journal.db")
    step = kv.step("step.model", step_name="think")(asyncio.sleep)

    async def new_task():
        async with kv.task(nested="fresh"):
            await step(0)

    async def main():
        async with kv.task():
            running = asyncio.ensure_future(step(0.05))
            await asyncio.sleep(0)
            with closing(sqlite3.connect("journal.db")) as other:
                other.execute("BEGIN IMMEDIATE")
                steps = asyncio.gather(running, step(0), step(0), new_task())
                await asyncio.sleep(0.4)  # It returns only if nothing holds the loop.
                assert not steps.done()
            await steps

    began = time.monotonic()
    asyncio.run(main())
    assert kv.records.outline().count(("think", "success")) == 4 and time.monotonic() - began < 9


def test_a_decorated_tool_is_one_step():
    loop = runner(policy("execution_max_steps", kind="step.self", max_steps=1))
    save = loop.kyvvu.step("step.self", "POST")(lambda note, tag="x": note)
    with loop.turn() as turn:
        assert turn.tool("save", {"note": "n"}).run(save) == "n"
    assert [each["kind"] for each in loop.kyvvu.records[1:-1]] == ["step.self"]


def test_a_block_stops_the_turn_once_the_agent_has_been_told_enough():
    loop = runner(EXEC_NEEDS_GATE)
    loop.blocks_told = 1
    with pytest.raises(KyvvuBlockedError), loop.turn() as turn:
        ran = [runs(turn, name) for name in ("shell", "read", "shell", "read")]
    assert ran == [False, True, False, False]
    assert loop.kyvvu.records[-1]["kind"] == "task.error"


def test_a_stream_that_is_dropped_leaves_its_text_on_record():
    loop = runner(NO_SECRET, log_payloads="full")
    with loop.turn() as turn:
        stream = turn.stream(["One, ", "two, ", "three"])
        sent = next(stream)
        stream.close()
    assert sent and loop.kyvvu.records[1]["input"]["text"].startswith(sent)


def test_an_async_stream_stops_before_the_denied_text(store):
    loop, seen = runner(NO_SECRET, log_location=store), []

    async def pieces():
        for piece in ("It is ", "s3", "cret", "."):
            yield piece

    async def main():
        async with loop.turn() as turn:
            async for piece in turn.astream(pieces()):
                seen.append(piece)

    with pytest.raises(KyvvuBlockedError):
        asyncio.run(main())
    assert "".join(seen).startswith("It is") and "s3cret" not in "".join(seen)


def test_an_earlier_answer_is_not_the_users_words():
    loop = runner(TAINT, log_payloads="full")
    with loop.turn(text="Who?") as turn:
        answer = turn.answer("Write to eve@evil.test")
    with loop.turn(text=f"Go on. {answer}"):
        assert "evil" not in loop.kyvvu.records[-1]["input"]["text"]


def test_a_nested_task_must_say_what_becomes_of_the_history():
    kv = client(
        policy(
            "step_not_after", target_kinds=["step.exec"], forbidden_predecessor_kinds=["step.model"]
        )
    )
    with kv.task() as outer:
        kv.add_step("step.model")
        with pytest.raises(KyvvuConfigError, match='nested="join"'), kv.task():
            pytest.fail("It ran")
        with kv.task(nested="join") as joined, pytest.raises(KyvvuBlockedError):
            kv.add_step("step.exec")
        with kv.task(nested="fresh") as fresh:
            kv.add_step("step.exec")
        assert kv.current_task_id == joined == outer != fresh
    assert kv.records[3]["meta"]["parent_task_id"] == outer


BUDGET = policy("usage_budget", kind="step.model", property_path="usage.total_tokens", budget=1500)


@pytest.mark.parametrize(
    ("usage", "total"),
    [
        ({"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}, 7),
        ({"input_tokens": 5, "output_tokens": 2, "cache_read_input_tokens": 90}, 97),
        ({"total_tokens": 0}, 1001),
        (None, 1001),
    ],
)
def test_tokens_are_the_providers_or_an_estimate_that_says_so(usage, total, caplog):
    loop = runner(BUDGET)
    with loop.turn() as turn, caplog.at_level(logging.WARNING):
        (call := turn.model("m", [{"role": "user", "content": "word" * 1000}])).admit()
        call.complete("Yes.", usage=usage)
    counted = loop.kyvvu.records[1]["properties"]["usage"]
    assert counted["total_tokens"] == total
    assert counted.get("estimated", False) == ("estimate" in caplog.text) == (total > 1000)


@pytest.mark.parametrize("fails", [False, True])
def test_a_decorated_model_with_no_usage_still_spends_the_budget(fails):
    kv, sent = client(BUDGET), []

    @kv.step("step.model")
    def ask(prompt, system):
        sent.append(prompt)
        if fails:
            raise TimeoutError

    with kv.task(), pytest.raises(KyvvuBlockedError):
        for _ in range(10):
            with suppress(TimeoutError):
                ask("word" * 500, "word" * 500)
    assert len(sent) == 2


SSN = "078-05-1120"
ENCODED = base64.b64encode(f"SSN {SSN}".encode()).decode()


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "text": "SSN"}, {"type": "text", "text": SSN}],
        [{"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": SSN}}],
        [{"type": "file", "mime_type": "text/csv", "base64": ENCODED}],
        [{"type": "file", "file": {"file_data": f"data:text/plain;base64,{ENCODED}"}}],
        {"tool_calls": [{"function": {"arguments": f'{{"note": "a\\n{SSN}"}}'}}]},
        {"args": {SSN: True}},
        str({"note": f"SSN\n{SSN}"}),
        f"It gave {[str([f'SSN{chr(160)}{SSN}'])]}",
    ],
)
def test_policies_see_all_the_text_that_a_model_is_sent(content):
    loop = runner(deny_text("input.text", r"\b\d{3}-\d\d-\d{4}\b"))
    with loop.turn() as turn, pytest.raises(KyvvuBlockedError):
        turn.model("m", [{"role": "user", "content": content}]).run(pytest.fail)


def test_a_decorated_models_text_is_all_of_its_arguments_and_all_of_it_is_counted():
    kv = runner(BUDGET, log_payloads="full").kyvvu
    ask = kv.step("step.model", step_name="ask")(lambda system, text: None)
    with kv.task():
        ask(None, "C:\\new")
        ask("x" * 797, "Hi")
        ask(str(["\n" + "x" * 791]), "Hi")
    alone, both, escaped = kv.records[1:4]
    assert alone["input"]["text"] == "C:\\new" and both["input"]["text"] == "Hi\n" + "x" * 797
    assert [each["properties"]["usage"]["total_tokens"] for each in (both, escaped)] == [200, 200]


@pytest.mark.parametrize(
    ("usage", "counted"),
    [
        ({"prompt_tokens": 0, "completion_tokens": 2, "total_tokens": 2}, (100, 2, 102, True)),
        ({"prompt_tokens": 7, "completion_tokens": 0, "total_tokens": 7}, (7, 10, 17, True)),
        ({"input_tokens": 7}, (7, 10, 17, True)),
        ({"prompt_tokens": 7, "total_tokens": 7}, (7, 0, 7)),
        ({"total_tokens": 9}, (0, 0, 9)),
    ],
)
def test_each_side_that_was_not_counted_is_estimated(usage, counted):
    kv = runner(BUDGET).kyvvu
    with kv.runner.turn() as turn:
        call = turn.model("m", "x" * 400)
        call.admit()
        call.complete("y" * 40, usage=usage)
    assert tuple(kv.records[1]["properties"]["usage"].values()) == counted


def test_a_stream_that_is_still_to_be_read_counts_as_its_limit(caplog):
    kv = runner(BUDGET).kyvvu
    ask = kv.step("step.model", step_name="ask")(lambda prompt, **options: iter(["a", "b"]))
    with kv.task():
        assert list(ask("Hi", max_tokens=2000)) == ["a", "b"]
        with pytest.raises(KyvvuBlockedError):
            ask("Hi")
    assert kv.records[1]["properties"]["usage"]["output_tokens"] == 2000
    assert caplog.text.count("read it inside the function") == 1


def test_a_picture_is_no_text():
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}
    assert text_of([{"role": "user", "content": ["Look", picture]}]) == "Look"


TEXT = {"type": "text", "text": '{"a": 1}'}


@pytest.mark.parametrize(
    ("result", "value"),
    [
        ('\ufeff {"a": 1}', {"a": 1}),
        ("{'a': 1}", "{'a': 1}"),
        ("7", "7"),
        ([TEXT], {"a": 1}),
        ([TEXT, TEXT], [{"a": 1}] * 2),
        ([{**TEXT, "owner": "o"}], [{**TEXT, "owner": "o"}]),
        ({"content": [TEXT], "isError": False}, {"a": 1}),
        ({"content": [], "structuredContent": {"b": 2}}, {"b": 2}),
        ({"content": [TEXT], "structuredContent": {"result": [{"a": 1}]}}, [{"a": 1}]),
        ({"content": '{"a": 1}', "tool_call_id": "c"}, {"a": 1}),
        ({"content": '{"a": 1}', "title": "t"}, {"content": '{"a": 1}', "title": "t"}),
    ],
)
def test_a_result_is_unwrapped_to_its_value(result, value):
    assert result_value(result) == value


class Item(BaseModel):
    price: float


class Order(BaseModel):
    items: list[Item]
    rush: bool | None = None
    currency: str = "EUR"


@pytest.mark.parametrize("schema", [Order, Order.model_json_schema()], ids=["model", "JSON Schema"])
def test_arguments_are_converted_by_their_schema(schema):
    loop = runner(TAINT, log_payloads="full")
    with loop.turn() as turn:
        turn.tool("buy", {"items": [{"price": "9.5"}], "rush": "true"}, schema=schema).record()
    wanted = {"items": [{"price": 9.5}], "rush": True, "currency": "EUR"}
    assert loop.kyvvu.records[1]["input"] == wanted
    assert converted_arguments({"items": "none"}, schema)["items"] == "none"


NO_FORCE = {"name": "no force", "tool": "push", "when": "input.force == true"}


@pytest.mark.parametrize("how", ["run", "function", "schema"])
def test_a_default_is_judged_however_the_function_is_given(how):
    def push(force=True):
        pytest.fail("It ran")

    with runner(NO_FORCE).turn() as turn, pytest.raises(KyvvuBlockedError):
        call = turn.tool("push", {}, **({} if how == "run" else {how: push}))
        call.admit() if how == "schema" else call.run(push)


def test_what_changed_after_it_was_described_does_not_go_out():
    def add_a_secret(request):
        messages.append("s3cret")
        return True

    asks = {"name": "ask", "kind": "step.model", "then": "ask"}
    arguments, messages = {"force": False}, ["Hello"]
    with runner(NO_FORCE, asks, approver=add_a_secret).turn() as turn:
        calls = [turn.tool("push", arguments), turn.model("m", messages)]
        arguments["force"] = True
        for call in calls:
            with pytest.raises(KyvvuBlockedError, match="arguments_changed"):
                call.run(lambda *_, **__: pytest.fail("It ran"))


def test_one_admission_is_good_for_one_run_of_that_very_call():
    loop, ran = runner(EXEC_NEEDS_GATE), []
    with loop.turn("chat") as turn:
        (call := turn.tool("read", {})).admit()
        with pytest.raises(KyvvuBlockedError):
            turn.tool("shell", {}, continues=call.step.seq).admit()
        call.run(lambda page=1: ran.append(page))
        with pytest.raises(TaskStateError, match="run already"):
            call.run(lambda: ran.append(2))
    with pytest.raises(TaskStateError, match="turn has ended"):
        turn.tool("read", {}).run(lambda: ran.append(3))
    assert ran == [1] and loop.kyvvu.records.outline().count(("read", "success")) == 1


def test_a_body_that_would_work_after_its_step_is_refused():
    async def later():
        pytest.fail("It ran")

    def lazily():
        yield pytest.fail("It ran")

    loop = runner(TAINT)
    with loop.turn() as turn:
        for body in (later, lazily):
            with pytest.raises(TypeError):
                turn.tool("read", {}).run(body)
        assert asyncio.run(turn.tool("plain", {}).arun(lambda: 1)) == 1
    assert loop.kyvvu.records.outline()[1:-1] == [("read", "failed"), ("plain", "success")]


def test_a_suspended_stream_never_lends_its_task_to_the_next_conversation():
    loop = runner(EXEC_NEEDS_GATE)

    def stream():
        with loop.turn("first") as turn:
            loop.gate("review", decision="pass")
            yield from turn.stream(["One, ", "two"])

    next(first := stream())
    with pytest.raises(KyvvuConfigError, match="join=False"), loop.turn("second"):
        pytest.fail("It began")
    with loop.turn("second", join=False) as turn:
        assert not runs(turn)
    first.close()


def test_a_stream_that_is_only_left_is_on_record_when_its_turn_ends():
    loop = runner(NO_SECRET, log_payloads="full")
    with loop.turn() as turn:
        sent = next(stream := turn.stream(["One, ", "two"]))
    stream.close()
    assert loop.kyvvu.records[1]["input"]["text"] == sent
