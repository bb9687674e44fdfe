"""A worker that Alice's run started on first use never puts Bob's job in her task."""

import asyncio
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from multiprocessing.pool import ThreadPool

import pytest
from chain_support import NO_WRITE_AFTER_PII, call, scripted
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver

from kyvvu_core import KyvvuBlockedError, KyvvuConfigError, KyvvuError

STARTS = {
    "thread": lambda serve: threading.Thread(target=serve).start(),
    "job": lambda serve: ThreadPoolExecutor(1).submit(serve),
    "copied context": lambda serve: threading.Thread(
        target=copy_context().run, args=[serve]
    ).start(),
}


class Worker:
    def __init__(self):
        self.jobs = queue.SimpleQueue()

    def serve(self):
        for job, outcome in iter(self.jobs.get, None):
            try:
                outcome.set_result(job())
            except Exception as error:
                outcome.set_exception(error)

    def do(self, job):
        self.jobs.put((job, outcome := Future()))
        return outcome.result(30)


def in_a_run(g, work):
    RunnableLambda(lambda _: work()).invoke("", g.config("alice"))


def in_blocks(g, work):
    with g.handler.turn("alice"), g.handler.governing():
        work()


@contextmanager
def alices_worker(g, start=STARTS["thread"], has_ended=False, around=in_a_run):
    worker, is_started, may_end = Worker(), threading.Event(), threading.Event()
    work = lambda: [start(worker.serve), is_started.set(), may_end.wait(30)]  # noqa: E731
    (alice := threading.Thread(target=around, args=[g, work])).start()
    is_started.wait(30)
    if has_ended:
        may_end.set()
        alice.join()
    try:
        yield worker
    finally:
        may_end.set()
        alice.join()
        worker.jobs.put(None)


def in_bobs_turn(g, work):
    with g.handler.turn("bob"):
        work()


def task_of(g, name):
    return {each["task_id"] for each in g.named(name)}


@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_handler_and_a_thread_id_win(govern, desk, start, has_ended):
    g, model = govern(NO_WRITE_AFTER_PII), scripted("hello")

    def bob(_):
        desk.read_crm.invoke({})
        worker.do(lambda: model.invoke("hi", g.config("bob")))
        worker.do(lambda: desk.send_email.invoke({}, g.config("bob")))

    with alices_worker(g, start, has_ended) as worker, pytest.raises(KyvvuBlockedError):
        RunnableLambda(bob).invoke("", g.config("bob"))
    assert desk.ran == ["read_crm"]
    assert task_of(g, "read_crm") == task_of(g, "ScriptedModel") == task_of(g, "send_email")


@pytest.mark.parametrize("around", [in_a_run, in_blocks])
@pytest.mark.parametrize("has_ended", [False, True])
def test_a_whole_conversation_may_run_in_the_worker(govern, desk, has_ended, around):
    g, model = govern(NO_WRITE_AFTER_PII), scripted(call("read_crm"), "ok", call("send_email"))
    bot = create_agent(model, desk.tools, checkpointer=InMemorySaver())
    turn = lambda: bot.invoke({"messages": ["hi"]}, g.config("bob"))  # noqa: E731
    with alices_worker(g, has_ended=has_ended, around=around) as worker:
        if not has_ended:  # It could as well be a sub-agent of Alice's.
            with pytest.raises(KyvvuConfigError, match=r"handler\.turn"):
                worker.do(turn)
        worker.do(turn if has_ended else lambda: in_bobs_turn(g, turn))
        assert desk.send_email.invoke({}, g.config("alice")) == "sent"
    with pytest.raises(KyvvuBlockedError):
        turn()


@pytest.mark.parametrize("around", [in_a_run, in_blocks])
@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize("how", ["tool", "pool", "decorated"])
def test_a_job_that_could_be_anyones_is_refused(govern, desk, how, has_ended, around):
    g = govern(NO_WRITE_AFTER_PII)
    job = {
        "tool": lambda: desk.send_email.invoke({}),
        "pool": lambda: ThreadPoolExecutor().submit(desk.send_email.invoke, {}).result(),
        "decorated": g.kv.step("step.resource", "POST")(desk.send_email.func),
    }[how]
    with alices_worker(g, has_ended=has_ended, around=around) as worker, pytest.raises(KyvvuError):
        (desk.read_crm | (lambda _: worker.do(job))).invoke({}, g.config("bob"))
    assert (desk.ran, g.named("send_email")) == (["read_crm"], [])


def test_a_handler_alone_does_not_say_whose_job_it_is(govern, desk):
    g = govern()
    job = lambda: desk.send_email.invoke({}, g.config())  # noqa: E731
    with alices_worker(g) as worker, pytest.raises(KyvvuConfigError, match="thread_id"):
        RunnableLambda(lambda _: worker.do(job)).invoke("", g.config("bob"))
    assert not desk.ran


def test_a_job_that_is_given_its_nodes_config_joins_that_run(govern, desk):
    g = govern(NO_WRITE_AFTER_PII)
    send = RunnableLambda(lambda _, config: worker.do(lambda: desk.send_email.invoke({}, config)))
    with alices_worker(g) as worker, pytest.raises(KyvvuBlockedError):
        (desk.read_crm | send).invoke({}, g.config())


def test_an_executors_jobs_stay_with_their_runs_however_many_are_under_way(govern, desk):
    g, together = govern(NO_WRITE_AFTER_PII), threading.Barrier(2)

    def work(reads):
        together.wait(30)
        tools = [desk.read_crm] * reads + [desk.send_email]
        return [pool.submit(each.invoke, {}).result() for each in tools]

    with ThreadPoolExecutor(1) as pool:
        block, sent = RunnableLambda(work).batch([1, 0], g.config(), return_exceptions=True)
    assert (type(block), sent) == (KyvvuBlockedError, ["sent"])


def test_an_asyncio_worker_serves_a_later_conversation_in_its_own_task(govern, desk):
    g, model = govern(NO_WRITE_AFTER_PII), scripted(call("send_email"), "done")
    bot = create_agent(model, desk.tools, checkpointer=InMemorySaver())

    async def main():
        has_job, workers = asyncio.Event(), []

        async def serve():
            await has_job.wait()
            await bot.ainvoke({"messages": ["hi"]}, g.config("bob"))

        async def alice(_):
            workers.append(asyncio.create_task(serve()))

        await (desk.read_crm | RunnableLambda(alice)).ainvoke({}, g.config("alice"))
        has_job.set()
        await workers[0]

    asyncio.run(main())
    assert task_of(g, "read_crm").isdisjoint(task_of(g, "send_email"))
    assert desk.ran == ["read_crm", "send_email"]


def test_a_sub_agent_with_a_new_thread_still_shares_its_callers_history(govern, desk):
    g = govern(NO_WRITE_AFTER_PII)
    send = RunnableLambda(lambda _: desk.send_email.invoke({}, g.config("helper")))
    with pytest.raises(KyvvuBlockedError):
        (desk.read_crm | send).invoke({}, g.config("alice"))


@pytest.mark.parametrize("thread", ["alice", 0])
def test_a_runs_own_thread_id_keeps_a_call_in_that_run(govern, desk, thread):
    g, worker = govern(NO_WRITE_AFTER_PII), Worker()

    def send(_):
        STARTS["thread"](worker.serve)
        return worker.do(lambda: desk.send_email.invoke({}, g.config(thread)))

    with g.kv.task(), pytest.raises(KyvvuBlockedError):
        (desk.read_crm | send).invoke({}, g.config(thread))
    worker.jobs.put(None)


def settle(outcome, job):
    try:
        outcome.set_result(job())
    except Exception as error:
        outcome.set_exception(error)


def in_one_thread(job):
    threading.Thread(target=settle, args=[outcome := Future(), job]).start()
    return outcome.result(30)


def in_joined_loops(job):
    outcomes, together = [Future(), Future()], threading.Barrier(2)

    def work(own):
        for outcome in own:
            settle(outcome, job)
        together.wait(30)

    threads = [threading.Thread(target=work, args=[[each]]) for each in outcomes]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    return [each.result() for each in outcomes][-1]


def in_own_pool(job):
    with ThreadPool(2) as pool:
        return pool.map(lambda _: job(), "ab")[0]


OWN_THREADS = [
    in_one_thread,
    in_joined_loops,
    in_own_pool,
    lambda job: in_one_thread(lambda: in_one_thread(job)),
]


@pytest.mark.parametrize("in_thread", OWN_THREADS)
def test_a_runs_own_threads_stay_with_it_however_many_are_under_way(govern, desk, in_thread):
    g, together = govern(NO_WRITE_AFTER_PII), threading.Barrier(2)

    def work(reads):
        together.wait(30)
        try:
            if reads:
                desk.read_crm.invoke({})
            return in_thread(lambda: desk.send_email.invoke({}))
        finally:
            together.wait(30)

    block, sent = RunnableLambda(work).batch([1, 0], g.config(), return_exceptions=True)
    assert (type(block), sent, g.task_count()) == (KyvvuBlockedError, "sent", 2)


@pytest.mark.parametrize("around", [in_a_run, in_blocks])
@pytest.mark.parametrize("in_thread", OWN_THREADS)
def test_a_sub_agent_in_a_thread_shares_its_callers_history(govern, desk, in_thread, around):
    g = govern(NO_WRITE_AFTER_PII)
    send = lambda: desk.send_email.invoke({}, g.config("helper"))  # noqa: E731
    with pytest.raises(KyvvuBlockedError):
        around(g, lambda: [desk.read_crm.invoke({}), in_thread(send)])
    assert desk.ran == ["read_crm"]


POOL_JOBS = {
    "apply": lambda pool, job: pool.apply(func=job),
    "starmap": lambda pool, job: pool.starmap(job, [()]),
    "imap": lambda pool, job: list(pool.imap(lambda _: job(), "a")),
    "its items": lambda pool, job: list(pool.imap_unordered(str, (job() for _ in "a"))),
    "callback": lambda pool, job: [
        pool.apply_async(Future, callback=lambda outcome: settle(outcome, job)).get().result()
    ],
}


@pytest.mark.parametrize("hand_over", POOL_JOBS.values(), ids=POOL_JOBS)
def test_a_thread_pool_that_was_made_earlier_judges_each_job(govern, desk, hand_over):
    send = lambda: desk.send_email.invoke({})  # noqa: E731
    with ThreadPool(1) as pool, pytest.raises(KyvvuBlockedError):
        work = desk.read_crm | (lambda _: hand_over(pool, send))
        work.invoke({}, govern(NO_WRITE_AFTER_PII).config())
    assert desk.ran == ["read_crm"]
