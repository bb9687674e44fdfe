"""A call that is made in a plain thread, or given other callbacks, is judged in its run's task."""

import asyncio
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from multiprocessing.pool import ThreadPool

import pytest
from chain_support import NO_WRITE_AFTER_PII, WRITES_NEED_GATE
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph

from kyvvu_core import KyvvuBlockedError, TaskClosedError
from kyvvu_core.process import jobs


def started(function):
    outcome = Future()

    def work():
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work).start()
    return outcome


def in_pool(function):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function).result()


def in_thread_pool(function):
    with ThreadPool(1) as pool:
        return pool.apply(function)


def when_done(function):
    go, outcome = threading.Event(), Future()

    def callback(_):
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    with ThreadPoolExecutor() as pool:
        pool.submit(go.wait).add_done_callback(callback)
        go.set()
    return outcome.result()


async def in_loops_pool(function):
    return await asyncio.get_running_loop().run_in_executor(None, function)


WAYS = {
    "thread": lambda tool: started(lambda: tool.invoke({})).result(),
    "pool": lambda tool: in_pool(lambda: tool.invoke({})),
    "ThreadPool": lambda tool: in_thread_pool(lambda: tool.invoke({})),
    "pool in a thread": lambda tool: started(lambda: in_pool(lambda: tool.run({}))).result(),
    "loop's pool": lambda tool: asyncio.run(in_loops_pool(lambda: tool.invoke({}))),
    "loop in a pool": lambda tool: in_pool(lambda: asyncio.run(tool.ainvoke({}))),
    "done callback": lambda tool: when_done(lambda: tool.invoke({})),
    "other callbacks": lambda tool: tool.invoke({}, {"callbacks": []}),
    "run": lambda tool: tool.run({}),
}
PLACES = {
    "function": RunnableLambda,
    "tool": lambda work: tool("errand", description="Works.")(lambda: work(None)),
    "node": lambda work: StateGraph(dict).add_node("n", work).add_edge(START, "n").compile(),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_the_call_is_judged_on_its_runs_history(govern, desk, way, place):
    g = govern(NO_WRITE_AFTER_PII)
    work = place(
        lambda _: [way(each) for each in (desk.send_email, desk.read_crm, desk.send_email)]
    )
    with pytest.raises(KyvvuBlockedError):
        work.invoke({}, g.config())
    assert (desk.ran, g.task_count()) == (["send_email", "read_crm"], 1)
    assert (way(desk.send_email), len(g.named("send_email"))) == ("sent", 2)


def test_a_pool_is_judged_however_the_graph_is_run(govern, desk, run):
    graph = PLACES["node"](lambda _: [WAYS["pool"](desk.read_crm), WAYS["pool"](desk.send_email)])
    with pytest.raises(KyvvuBlockedError):
        run(graph, {}, govern(NO_WRITE_AFTER_PII).config())
    assert desk.ran == ["read_crm"]


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_governing_reaches_threads_with_its_task(govern, desk, way):
    g = govern(NO_WRITE_AFTER_PII)
    with g.kv.task(), g.handler.governing():
        way(desk.read_crm)
        with pytest.raises(KyvvuBlockedError):
            way(desk.send_email)
    assert desk.ran == ["read_crm"]


@pytest.mark.parametrize("strict", range(3))
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_each_client_of_the_run_judges_the_call(govern, desk, way, strict):
    clients = [govern(*[NO_WRITE_AFTER_PII] * (at == strict), agent_id=f"a{at}") for at in range(3)]
    work = RunnableLambda(lambda _: [way(desk.read_crm), way(desk.send_email)])
    with pytest.raises(KyvvuBlockedError):
        work.invoke({}, {"callbacks": [each.handler for each in clients]})
    assert desk.ran == ["read_crm"]
    assert [each.statuses("read_crm") for each in clients] == [["success"]] * 3


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_one_clients_governing_does_not_replace_anothers(govern, desk, way):
    strict, lenient = govern(WRITES_NEED_GATE), govern(agent_id="lenient")
    with pytest.raises(KyvvuBlockedError), strict.handler.governing(), lenient.handler.governing():
        way(desk.send_email)
    assert not desk.ran


def test_a_tracer_that_wrapped_start_first_still_runs_the_thread(govern, monkeypatch):
    g = govern()
    start = threading.Thread.start.__wrapped__

    def as_sentry_does(thread):
        function = getattr(thread.run, "__func__", thread.run)
        thread.run = lambda: function(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", jobs.wrap_start(as_sentry_does))
    work = RunnableLambda(lambda _: started(g.kv.get_current_task_id).result(10))
    assert work.invoke("", g.config()) == g.records[0]["task_id"]


def test_a_tracer_that_wrapped_submit_first_sees_the_callers_context(govern, monkeypatch):
    config, span = govern().config(), ContextVar("span", default=None)
    submit = ThreadPoolExecutor.submit.__wrapped__
    traced = jobs.wrap_submit(lambda pool, *_: submit(pool, str, span.get()))
    monkeypatch.setattr(ThreadPoolExecutor, "submit", traced)
    work = RunnableLambda(lambda _: [span.set("open"), in_pool(str)][1])
    assert work.invoke("", config) == "open"


def test_a_finished_thread_is_freed_at_once(govern):
    def work(_):
        (thread := threading.Thread()).start()
        thread.join()
        watched = weakref.ref(thread)
        del thread
        return watched() is None

    assert RunnableLambda(work).invoke("", govern().config())


def test_a_shared_pools_worker_belongs_to_no_run(govern, desk):
    g = govern(NO_WRITE_AFTER_PII)
    with ThreadPoolExecutor(1) as pool:
        pooled = RunnableLambda(lambda each: pool.submit(each.invoke, {}).result())
        pooled.invoke(desk.read_crm, g.config())
        pooled.invoke(desk.send_email, g.config())
        pool.submit(desk.pay.invoke, {"amount": 1}).result()
    assert (desk.ran, g.task_count()) == (["read_crm", "send_email", "pay 1"], 2)


def test_a_thread_gets_none_of_the_applications_context(govern):
    own = ContextVar("own", default="unset")
    work = RunnableLambda(lambda _: [own.set("set"), in_pool(own.get)][1])
    assert work.invoke("", govern().config()) == "unset"


def test_a_decorated_function_in_a_thread_joins_the_run(govern, desk):
    g = govern(NO_WRITE_AFTER_PII)
    send = g.kv.step("step.resource", "POST")(desk.send_email.func)
    with pytest.raises(KyvvuBlockedError):
        (desk.read_crm | (lambda _: in_pool(send))).invoke({}, g.config())
    assert desk.ran == ["read_crm"]


def after_a_read(g, desk, call, thread=None):
    """Makes the call in a thread that a run started, once that run has ended."""
    ended, late = threading.Event(), []
    start = RunnableLambda(lambda _: late.append(started(lambda: ended.wait(30) and call())))
    (desk.read_crm | start).invoke({}, g.config(thread))
    ended.set()
    return late[0].result()


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("thread", [None, "t"])
def test_a_thread_that_outlives_its_run_sheds_no_history(govern, desk, place, thread):
    send = place(lambda _: desk.send_email.invoke({}))
    with pytest.raises(TaskClosedError):
        after_a_read(govern(NO_WRITE_AFTER_PII), desk, lambda: send.invoke({}), thread)
    assert "send_email" not in desk.ran


@pytest.mark.parametrize(("thread", "error"), [(None, TaskClosedError), ("t", KyvvuBlockedError)])
def test_a_job_that_outlives_its_run_sheds_no_history(govern, desk, thread, error):
    g, ended, late = govern(NO_WRITE_AFTER_PII), threading.Event(), []
    job = lambda: ended.wait(30) and desk.send_email.invoke({})  # noqa: E731
    with ThreadPoolExecutor() as pool:
        (desk.read_crm | (lambda _: late.append(pool.submit(job)))).invoke({}, g.config(thread))
        ended.set()
    assert isinstance(late[0].exception(), error)


def test_such_a_thread_may_start_a_run_of_its_own(govern, desk):
    g = govern(NO_WRITE_AFTER_PII)
    send = RunnableLambda(lambda _: desk.send_email.run({}))
    assert after_a_read(g, desk, lambda: send.invoke("", g.config())) == "sent"
    assert (g.statuses("send_email"), g.task_count()) == (["success"], 2)


def test_such_a_thread_may_govern_work_of_its_own(govern, desk):
    g = govern(NO_WRITE_AFTER_PII)

    def job():
        with g.handler.governing():
            return desk.send_email.invoke({})

    assert (after_a_read(g, desk, job), g.task_count()) == ("sent", 2)


@pytest.mark.parametrize(("thread", "is_blocked"), [("tainted", True), ("clean", False)])
@pytest.mark.parametrize("starter", ["tainted", "clean"])
def test_a_worker_that_a_turn_started_judges_other_threads_on_their_own_history(
    govern, desk, starter, thread, is_blocked
):
    g, ended = govern(NO_WRITE_AFTER_PII), threading.Event()
    desk.read_crm.invoke({}, g.config("tainted"))
    job = lambda: ended.wait(30) and desk.send_email.invoke({}, g.config(thread))  # noqa: E731
    late = []
    with g.handler.turn(starter):
        RunnableLambda(lambda _: late.append(started(job))).invoke("", g.config(starter))
    ended.set()
    assert isinstance(late[0].exception(), KyvvuBlockedError) == is_blocked
    assert ("send_email" in desk.ran) != is_blocked
