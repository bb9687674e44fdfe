"""`kyvvu stop`, `kv.stop` and `then: stop`, in memory and on a shared store."""

import asyncio
import gzip
import json
from pathlib import Path

import pytest
from journal_support import database, exported, log
from server_support import eventually
from stop_support import STOP_ON_WIPE, acts, block_of
from support import EXEC_NEEDS_GATE, ROOT, client, kyvvu, write_manifest

from kyvvu_core import (
    Behavior,
    EvalContext,
    KyvvuBlockedError,
    KyvvuValidationError,
    PolicyEngine,
    TaskStateError,
)
from kyvvu_core.journal import stops


@pytest.fixture
def no_delay(monkeypatch):
    monkeypatch.setattr(stops, "LOOK_EVERY_SECONDS", 0)


@pytest.fixture(params=["none", "journal.db"])
def location(request):
    return request.param


def operate(store, command, *options, code=0):
    result = kyvvu(command, "--agent", "tester", "--log-location", store, *options)
    assert result.exit_code == code, result.output
    return result


def turn_is_blocked(kv, key):
    try:
        with kv.runner.turn(key, "hello"):
            return False
    except KyvvuBlockedError:
        return True


def test_a_stop_reaches_a_running_agent_and_holds_until_it_is_resumed(store):
    kv, other, ran = client(log_location=store), client(log_location=store, agent_id="other"), []
    work = kv.step("step.exec")(lambda: ran.append(1))
    task = kv.start_task()
    work()
    said = operate(store, "stop", "--reason", "it loops", "--by", "dana").stdout
    assert said.startswith("Stopped: tester, by dana")
    assert "the agent was stopped by dana: it loops" in eventually(lambda: block_of(kv, task))
    with pytest.raises(KyvvuBlockedError) as raised:
        work()
    assert (ran, raised.value.approvable) == ([1], False)
    assert not block_of(other, other.start_task())
    restarted = client(log_location=store)
    assert block_of(restarted, restarted.start_task())
    assert "it loops" in operate(store, "stop", "--list").stdout

    assert "Resumed tester." in operate(store, "resume", "--by", "ann").stdout
    eventually(lambda: not block_of(kv, task))
    assert "no stop of tester" in operate(store, "resume").stdout
    assert acts(exported(store)) == [
        ("stop", {"by": "dana", "reason": "it loops"}),
        ("resume", {"by": "ann"}),
    ]
    [act] = {each["task_id"] for each in exported(store) if each["step_name"] == "resume"}
    assert "by: ann" in log(store, "show", act).stdout
    log(store, "verify")
    manifest = write_manifest(EXEC_NEEDS_GATE | {"severity": "low"})
    replayed = kyvvu("replay", "-m", manifest, "--log-location", store, "--json")
    assert json.loads(replayed.stdout)["flipped"] == 1  # The step that ran, and no act.


@pytest.mark.parametrize("name", ["chat-7", "framework:chat-7", "the task's id"])
def test_a_conversation_stays_stopped_in_new_turns_and_new_tasks(store, no_delay, name):
    kv, key = client(log_location=store), "framework:chat-7"
    with kv.runner.turn(key, "hello") as turn:
        name = turn.task.id if " " in name else name
    assert not operate(store, "stop", "--task", name).stderr
    assert turn_is_blocked(kv, key) and turn_is_blocked(client(log_location=store), key)
    assert not turn_is_blocked(kv, "framework:chat-8")
    kv.runner.end_conversation(key)
    assert turn_is_blocked(kv, key)
    assert "Still stopped: task" in operate(store, "resume").stdout
    assert turn_is_blocked(kv, key)
    operate(store, "resume", "--task", "chat-7")
    assert not turn_is_blocked(kv, key)


def test_a_conversation_inside_another_task_stops_that_task(location):
    kv = client(log_location=location)
    with kv.task() as task:
        assert not turn_is_blocked(kv, "framework:chat")
        kv.stop("chat")
        assert block_of(kv, task)
        assert kv.resume("chat") and not block_of(kv, task)


def test_python_stops_one_task_or_the_agent_and_each_is_resumed_by_itself(location, monkeypatch):
    monkeypatch.setenv("LOGNAME", "dana")
    kv = client(log_location=[location, "log.jsonl"])
    one, two = kv.start_task(), kv.start_task()
    kv.stop(one, reason="odd\0\ud800")
    assert "the task was stopped by dana: odd" in block_of(kv, one)
    assert not block_of(kv, two)
    kv.stop(by="ann")
    assert block_of(kv, two) and not kv.resume(two)
    assert kv.resume()
    assert block_of(kv, one) and not block_of(kv, two)
    assert kv.resume(one) and not block_of(kv, one)
    lines = map(json.loads, Path("log.jsonl").read_text().splitlines())
    assert [(name, said["by"], said.get("task_id")) for name, said in acts(lines)] == [
        ("stop", "dana", one),
        ("stop", "ann", None),
        ("resume", "dana", None),
        ("resume", "dana", one),
    ]
    with pytest.raises(TaskStateError, match="no task or conversation 'typo'"):
        kv.stop("typo")
    with pytest.raises(KyvvuValidationError):
        kv.stop("")


def test_a_policy_stops_its_task_and_no_other(location):
    kv = client(STOP_ON_WIPE, log_location=location)
    task, other = kv.start_task(), kv.start_task()
    assert "The task is now stopped" in block_of(kv, task, "wipe")
    assert "stopped by the policy 'No wiping'" in block_of(kv, task)
    assert not block_of(kv, other)
    assert kv.resume(task) and not block_of(kv, task)
    block_of(kv, task, "wipe")
    kv.end_task(task)
    block_of(kv, other, "wipe")
    remaining = kv.agent.journal.stops.look("tester").stops
    assert [stop.target.task_id for stop in remaining] == [other]


def test_a_policys_stop_of_a_coroutine_survives_a_restart(store):
    kv = client(STOP_ON_WIPE, log_location=store)

    @kv.step("step.exec")
    async def wipe():
        pytest.fail("it ran")

    async def run():
        async with kv.runner.turn("framework:chat"):
            await wipe()

    with pytest.raises(KyvvuBlockedError):
        asyncio.run(run())
    restarted = client(log_location=store)
    assert turn_is_blocked(restarted, "framework:chat")
    assert restarted.resume("chat") and not turn_is_blocked(restarted, "framework:chat")


def test_no_approval_clears_a_stop(location):
    asked = []
    stopping = {key: value for key, value in EXEC_NEEDS_GATE.items() if key != "severity"}
    kv = client(stopping | {"then": "stop"}, approver=asked.append, log_location=location)
    with kv.task(), pytest.raises(KyvvuBlockedError) as raised:
        kv.add_step("step.exec")
    assert (asked, raised.value.approvable, raised.value.result.gate_may_clear) == (
        [],
        False,
        False,
    )

    def stop_and_approve(request):
        kv.stop()
        return True

    kv = client(EXEC_NEEDS_GATE, approver=stop_and_approve, log_location=location)
    with kv.task(), pytest.raises(KyvvuBlockedError, match="the agent was stopped"):
        kv.step("step.exec")(lambda: pytest.fail("it ran"))()


def test_in_shadow_mode_a_policy_stops_nothing_and_an_operator_still_does():
    kv = client(STOP_ON_WIPE, mode="shadow")
    task = kv.start_task()
    assert not block_of(kv, task, "wipe") and not block_of(kv, task)
    kv.stop()
    assert block_of(kv, task)


def test_try_shows_the_steps_after_a_stop_and_offers_no_gate():
    steps = [{"step_name": name, "kind": "step.exec"} for name in ("wipe", "work")]
    Path("steps.yaml").write_text(json.dumps({"steps": steps}))
    said = kyvvu("try", "-m", write_manifest(STOP_ON_WIPE), "--steps", "steps.yaml").stdout
    assert "Because the task was stopped by the policy 'No wiping'." in said
    assert "approval gate" not in said


def test_a_stop_cuts_a_streamed_answer_short():
    kv, released = client(), []

    def pieces():
        yield "one "
        kv.stop()
        yield "two "

    with pytest.raises(KyvvuBlockedError), kv.runner.turn() as turn:
        for piece in turn.stream(pieces()):
            released.append(piece)
    assert released == ["one "]


def test_a_langgraph_thread_is_stopped_by_its_id_even_if_its_checkpoints_are_lost(no_delay):
    from chain_support import Desk, call, scripted
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver

    from kyvvu_langchain import KyvvuLangChainHandler

    desk, handler = Desk(), KyvvuLangChainHandler(client(log_location="journal.db"))
    config = {"callbacks": [handler], "configurable": {"thread_id": "order:7"}}

    def turn():
        model = scripted(call("pay", amount=1), "Done.")
        agent = create_agent(model, desk.tools, checkpointer=InMemorySaver())
        agent.invoke({"messages": [("user", "pay")]}, config)

    turn()
    operate("journal.db", "stop", "--task", "order:7")
    for _ in range(2):
        with pytest.raises(KyvvuBlockedError, match="stopped"):
            turn()
    assert desk.ran == ["pay 1"]
    operate("journal.db", "resume", "--task", "order:7")
    turn()
    assert desk.ran == ["pay 1"] * 2


def test_steps_share_one_look_at_the_store(monkeypatch):
    monkeypatch.setattr(stops, "LOOK_EVERY_SECONDS", 3600)
    kv, reads = client(log_location="journal.db"), []
    stored = kv.agent.journal.stops.database
    rows = stored.rows
    monkeypatch.setattr(stored, "rows", lambda *query: reads.append(query) or rows(*query))
    for _ in range(20):
        assert not block_of(kv, kv.start_task())
    assert sum("kyvvu_stop" in str(query) for query in reads) == 1
    assert not database("journal.db").rows(stored.has_table, "kyvvu_stops")


def test_a_mistake_stops_nothing_or_is_pointed_out():
    assert "no such file" in operate("journal.db", "stop", code=1).stderr
    kv = client(log_location="journal.db")
    with kv.task("over"):
        pass
    assert "no task or conversation 'x'" in operate("journal.db", "stop", "--task=x", code=1).stderr
    assert "has ended" in operate("journal.db", "stop", "--task", "over", code=1).stderr
    operate("journal.db", "stop", "--task", "", code=2)
    assert kyvvu("stop").exit_code == 2
    assert operate("journal.db", "stop", "--list", "--json").stdout.strip() == "[]"
    warned = kyvvu("stop", "--agent", "testre", "--log-location", "journal.db")
    assert "Nothing of testre is on record" in warned.stderr


def test_a_journal_of_the_last_release_can_be_stopped():
    packed = (ROOT / "tests" / "journal" / "version-1.db.gz").read_bytes()
    Path("old.db").write_bytes(gzip.decompress(packed))
    operate("old.db", "stop")
    kv = client(log_location="old.db")
    assert block_of(kv, kv.start_task())
    log("old.db", "verify")


def test_a_policys_stop_is_committed_with_its_record(store, monkeypatch):
    def die(*_):
        raise SystemExit

    kv = client(STOP_ON_WIPE, log_location=store)
    task = kv.start_task()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("kyvvu_core.engine.State.admit", die)  # It comes right after the commit.
        block_of(kv, task, "wipe")
    assert "stopped by the policy" in block_of(client(log_location=store), task)


def test_doctor_and_policy_status_say_what_is_stopped(monkeypatch):
    def doctor():
        checks = json.loads(kyvvu("doctor", "--json").stdout)["checks"]
        return next((each["status"], each["detail"]) for each in checks if each["name"] == "Stops")

    monkeypatch.setenv("KV_LOG_LOCATION", "journal.db")
    kv = client(log_location="journal.db")
    kv.stop(task := kv.start_task())
    assert kv.policy_status().stopped is None
    assert doctor() == ("warn", f"stopped: task {task} of tester")
    kv.stop(by="dana", reason="It loops")
    assert kv.policy_status().stopped == "the agent was stopped by dana: It loops"
    assert kv.resume() and kv.resume(task)
    assert doctor() == ("ok", "nothing is stopped")


@pytest.mark.parametrize("status", ["blocked", "success"])
def test_a_step_that_is_only_recorded_stops_its_task_too(status):
    def step(name, **more):
        return Behavior(agent_id="a", task_id="t", kind="step.exec", step_name=name, **more)

    engine, context = PolicyEngine(), EvalContext(agent_id="a")
    engine.load_policies([STOP_ON_WIPE])
    assert engine.evaluate(step("wipe"), context).action == "block"
    engine.record(step("wipe", output={"status": status}))
    assert [each.name for each in engine.evaluate(step("work"), context).violated] == ["stopped"]
