"""`kv.acting_for`: each step has the user whose work it is, and never another's."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from decimal import Decimal
from pathlib import Path

import crew_support
import pytest
from chain_support import call, scripted
from crewai.flow import Flow, HumanFeedbackPending, human_feedback, listen, start
from crewai.flow.persistence import SQLiteFlowPersistence
from crewai.tools import tool as crewai_tool
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from support import client, kyvvu, write_yaml

from kyvvu_core import (
    Behavior,
    EvalContext,
    KyvvuBlockedError,
    KyvvuRunner,
    KyvvuValidationError,
    PolicyEngine,
)
from kyvvu_crewai import KyvvuCrewAIListener
from kyvvu_langchain import KyvvuLangChainHandler, ask_by_interrupt

ALICE = {"id": "alice", "role": "admin", "desk": "fourth-floor"}
BOB = {"id": 7, "role": "clerk"}
ADMINS_DELETE = {"name": "admins", "tool": "delete", "require": 'user.role == "admin"'}


def users(kv, name):
    """The user's id on record for each step of that name."""
    records = (each for each in kv.records if each["step_name"] == name)
    return [each["meta"].get("kyvvu.user", {}).get("id") for each in records]


def step(kv, name):
    return kv.step(step_name=name)(lambda: "done")


def test_a_policy_reads_the_user_around_a_task_or_inside_it():
    kv = client(ADMINS_DELETE)
    delete = step(kv, "delete")
    with kv.acting_for(ALICE), kv.task():
        delete()
        with kv.acting_for(BOB), pytest.raises(KyvvuBlockedError):
            kv.add_step("step.resource", "delete", verb="POST")
        with kv.acting_for(None), pytest.raises(KyvvuBlockedError, match="there is no user"):
            delete()
        delete()
    assert users(kv, "delete") == ["alice", 7, None, "alice"]
    assert users(kv, "task.start") == users(kv, "task.end") == ["alice"]


def test_the_user_is_a_copy_and_belongs_to_one_client():
    kv, other, user = client(ADMINS_DELETE), client(), dict(BOB)
    with kv.acting_for(user), kv.task(), other.task():
        user["role"] = "admin"
        step(other, "read")()
        with pytest.raises(KyvvuBlockedError):
            step(kv, "delete")()
    assert users(other, "read") == [None]


@pytest.mark.parametrize(
    ("user", "error"),
    [
        ("alice", "user must be a mapping, not str"),
        ({"id": ["a"]}, "user.id must be text or an integer, not list"),
        ({"id": "a", "limit": Decimal(5)}, "user.limit is not I-JSON"),
    ],
)
def test_a_bad_user_is_refused(user, error):
    with pytest.raises(KyvvuValidationError, match=error), client().acting_for(user):
        pass


def test_concurrent_turns_of_one_conversation_keep_their_own_users():
    kv = client()
    runner, together = KyvvuRunner(kv), threading.Barrier(3)

    def chat(user, name):
        with kv.acting_for(user), runner.turn("shared") as turn:
            together.wait(10)
            turn.tool(name, {}).run(lambda: None)
            step(kv, name)()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(chat, [ALICE, BOB, None], "abc"))
        pool.submit(lambda: runner.resume("shared").tool("c", {}).record()).result()
    assert [users(kv, name) for name in "abc"] == [["alice"] * 2, [7] * 2, [None] * 3]


def test_a_turn_keeps_its_user_in_a_worker_that_has_another_turns_context():
    kv = client()
    runner = KyvvuRunner(kv)
    with kv.acting_for(ALICE), runner.turn():
        worker = copy_context()
    turn = runner.turn().open()
    worker.run(turn.tool, "read", {}).admit()
    with kv.acting_for(BOB):
        turn.tool("read", {}).admit()
    turn.close()
    assert users(kv, "read") == [None, 7]


def test_only_the_id_is_stored_and_finds_the_users_tasks(store):
    kv = client(ADMINS_DELETE, log_location=store, log_payloads="full")
    with kv.task("hers"), kv.acting_for(ALICE):
        step(kv, "delete")()
    with kv.acting_for(BOB), kv.task("his"):
        kv.add_step("step.exec", properties={"user": {"id": "alice"}, "n": 1})

    def found(user):
        listed = kyvvu("log", "list", "--json", "--user", user, "--log-location", store)
        return [each["task_id"] for each in json.loads(listed.stdout)]

    assert [found(each) for each in ("alice", "7", "ali", "%")] == [["hers"], ["his"], [], []]
    exported = kyvvu("log", "export", "--log-location", store).stdout
    assert '"kyvvu.user":{"id":"alice"}' in exported
    assert "fourth-floor" not in exported + str(kv.records)


def test_another_worker_completes_a_call_for_its_user(store):
    remember = {"desk": [{"tool": "look", "value": "user.desk"}]}
    policy = {"name": "p", "tool": "go", "require": 'desk() == "fourth-floor"'}
    manifest = write_yaml("m.yaml", {"name": "m", "remember": remember, "policies": [policy]})
    one, two = (KyvvuRunner(client(policy_file=manifest, log_location=store)) for _ in range(2))
    with one.kyvvu.acting_for(ALICE):
        one.resume("chat").tool("look", {}, id="1").admit()
    with two.kyvvu.acting_for(BOB):
        two.resume("chat").complete("1", "ok")
    assert two.resume("chat").tool("go", {}).check().action == "allow"


def test_the_engine_and_a_test_file_take_a_user():
    engine = PolicyEngine()
    engine.load_policies([ADMINS_DELETE])
    delete = Behavior(agent_id="a", task_id="t", kind="step.exec", step_name="delete")
    contexts = [EvalContext(agent_id="a", user=user) for user in (ALICE, BOB, None)]
    assert [engine.evaluate(delete, each).action for each in contexts] == ["allow", *["block"] * 2]

    allowed, blocked = ({"step_name": "delete", "expect": each} for each in ("allow", "block"))
    paths = [
        {"name": "the file's user", "steps": [allowed, {**blocked, "user": BOB}]},
        {"name": "the path's user", "user": BOB, "steps": [blocked]},
    ]
    manifest = write_yaml("m.yaml", {"name": "m", "policies": [ADMINS_DELETE]})
    suite = {"manifests": [manifest], "user": ALICE, "paths": paths}
    Path("t.yaml").write_text(json.dumps(suite))
    assert (result := kyvvu("test", "t.yaml")).exit_code == 0, result.output


def config(kv, thread="t"):
    return {"callbacks": [KyvvuLangChainHandler(kv)], "configurable": {"thread_id": thread}}


def graph_of(work, saver=None, **options):
    builder = StateGraph(dict).add_node("work", lambda state: work() and {})
    return builder.add_edge(START, "work").compile(checkpointer=saver or InMemorySaver(), **options)


def test_langchain_hands_the_user_to_a_shared_pool_and_leaves_none_there():
    kv = client()
    read, governed = step(kv, "read"), config(kv)

    def work(_):
        pool.submit(read).result()
        with kv.acting_for(BOB):
            pool.submit(read).result()

    with ThreadPoolExecutor(1) as pool:
        with kv.acting_for(ALICE):
            RunnableLambda(work).invoke(1, governed)
        RunnableLambda(work).invoke(1, governed)
    assert users(kv, "read") == ["alice", 7, None, 7]


def test_concurrent_async_runs_in_one_task_keep_their_own_users():
    kv = client()
    governed = {"callbacks": [KyvvuLangChainHandler(kv)]}

    async def chat(user, name):
        work = tool(name, description="Works.")(lambda: step(kv, name)())
        with kv.acting_for(user):
            agent = create_agent(scripted(call(name), "Done."), [work])
            await agent.ainvoke({"messages": ["Go."]}, governed)

    async def all_three():
        async with kv.task():
            await asyncio.gather(*map(chat, [ALICE, BOB, None], "abc"))

    asyncio.run(all_three())
    assert [users(kv, name) for name in "abc"] == [["alice"] * 2, [7] * 2, [None] * 2]


def test_a_worker_that_a_run_left_behind_does_not_lend_its_user():
    kv, left = client(), []
    with kv.acting_for(ALICE):
        graph_of(lambda: left.append(copy_context())).invoke({}, config(kv, "hers"))
    graph = graph_of(step(kv, "read"))

    def for_bob():
        with kv.acting_for(BOB):
            graph.invoke({}, config(kv, "his"))

    left[0].run(graph.invoke, {}, config(kv, "nobody's"))
    left[0].run(for_bob)
    assert users(kv, "read") == [None, 7]


@pytest.mark.parametrize("user", [ALICE, None])
@pytest.mark.parametrize("pause", ["approver", "interrupt", "breakpoint", "middleware"])
def test_whoever_resumes_a_graph_elsewhere_does_not_become_its_user(pause, user):
    saver, asks = InMemorySaver(), {"name": "ask", "tool": "pay", "then": "ask"}
    model = scripted(call("pay"), "Done.")

    def worker():
        policies = [ADMINS_DELETE, *[asks] * (pause == "approver")]
        kv = client(*policies, approver=ask_by_interrupt, log_location="journal.db")

        def work():
            """Pays."""
            if pause == "interrupt":
                interrupt("Sure?")
            step(kv, "pay")()
            with suppress(KyvvuBlockedError):
                step(kv, "delete")()

        if pause == "middleware":
            review = [HumanInTheLoopMiddleware({"pay": True})]
            return kv, create_agent(
                model, [tool("pay")(work)], middleware=review, checkpointer=saver
            )
        return kv, graph_of(work, saver, interrupt_before=["work"] * (pause == "breakpoint"))

    kv, graph = worker()
    with kv.acting_for(user):
        graph.invoke({"messages": ["Go."]}, config(kv))
    kv, graph = worker()
    answer = {"decisions": [{"type": "approve"}]} if pause == "middleware" else True
    with kv.acting_for({"id": "dana", "role": "clerk" if user else "admin"}):
        graph.invoke(None if pause == "breakpoint" else Command(resume=answer), config(kv))
    assert users(kv, "delete") == [user and "alice"]
    assert ("delete", "success" if user else "blocked") in kv.records.outline()
    assert "dana" not in str(kv.records)
    assert not any(b"fourth-floor" in each.read_bytes() for each in Path().glob("journal.db*"))
    assert kyvvu("log", "verify", "--log-location", "journal.db").exit_code == 0


def test_a_resumed_turn_has_the_user_of_the_latest_turn_only():
    kv = client()
    graph = graph_of(lambda: interrupt("Sure?") and step(kv, "read")())
    for user in (ALICE, None, BOB):
        with kv.acting_for(user):
            graph.invoke({}, config(kv))
        graph.invoke(Command(resume=True), config(kv))
    assert users(kv, "read") == ["alice", None, 7]


def test_a_restored_user_of_whom_only_the_id_was_kept_gives_no_permission():
    saver = InMemorySaver()
    kv = client(log_location="journal.db")
    with kv.acting_for(ALICE):
        graph_of(lambda: interrupt("Sure?"), saver).invoke({}, config(kv))
    kv = client({**ADMINS_DELETE, "require": "!has(user.role)"}, log_location="journal.db")
    with pytest.raises(KyvvuBlockedError, match="no more of the user is known than the id"):
        graph_of(step(kv, "delete"), saver).invoke(Command(resume=True), config(kv))


@pytest.mark.parametrize("way", ["kickoff", "kickoff_async", "akickoff"])
def test_concurrent_crews_keep_their_own_users(way):
    kv = client()

    async def run(user, name):
        def work() -> str:
            """Works."""
            return step(kv, name)()

        model = crew_support.Model(crew_support.call(name), "Done.")
        crew = crew_support.crew(model, [crewai_tool(name)(work)], async_execution=True)
        with kv.acting_for(user):
            await (asyncio.to_thread(crew.kickoff) if way == "kickoff" else getattr(crew, way)())

    async def all_three():
        await asyncio.gather(*map(run, [ALICE, BOB, None], "abc"))

    with KyvvuCrewAIListener(kv):
        asyncio.run(all_three())
    assert [users(kv, name) for name in "abc"] == [["alice"] * 2, [7] * 2, [None] * 2]


@pytest.mark.parametrize("is_nested", [False, True])
def test_whoever_resumes_a_flow_does_not_become_its_user(is_nested):
    class Later:
        def request_feedback(self, context, flow):
            raise HumanFeedbackPending(context=context)

    class Review(Flow):
        @start()
        @human_feedback(message="Sure?", provider=Later(), llm=None)
        def draft(self):
            return step(kv, "read")()

        @listen(draft)
        def finish(self, feedback):
            step(kv, "delete")()
            with kv.acting_for(BOB):
                return step(kv, "read")()

    saved = SQLiteFlowPersistence("flows.db")
    kv = client(ADMINS_DELETE, log_location="journal.db")
    task_id = kv.start_task() if is_nested else None
    with KyvvuCrewAIListener(kv), kv.acting_for(ALICE):
        pending = Review(persistence=saved).kickoff()
    assert users(kv, "read") == ["alice"]
    kv = client(ADMINS_DELETE, log_location="journal.db")

    def resume():
        Review.from_pending(pending.context.flow_id, saved).resume("Yes.")

    class Desk(Flow):
        @start()
        def approve(self):
            resume()
            return step(kv, "read")()

    with KyvvuCrewAIListener(kv), kv.acting_for({"id": "dana"}):
        if is_nested:
            kv.resume_task(task_id)
            Desk().kickoff()
        else:
            resume()
    assert users(kv, "delete") == ["alice"]
    assert users(kv, "read") == ([7, "dana"] if is_nested else [7])
    assert ("dana" in str(kv.records)) == is_nested
