"""Work that a kickoff hands to another thread is part of it, and stops waiting when it does."""

import asyncio
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
from crew_support import NO_PAYING, TOOLS_NEED_GATE, Model, call, crew, flow_of
from support import LateApprover, policy

from kyvvu_core import KyvvuBlockedError, KyvvuConfigError

NO_MODEL_AFTER_READ = policy(
    "tainted_path_block", taint_kind="step.resource", target_kinds=["step.model"]
)


def settle(outcome, job):
    try:
        outcome.set_result(job())
    except Exception as error:
        outcome.set_exception(error)


def in_executor(job):
    with ThreadPoolExecutor() as pool:
        return pool.submit(job).result()


def in_thread_pool(job):
    with ThreadPool(1) as pool:
        return pool.apply(job)


def in_thread(job):
    threading.Thread(target=settle, args=[outcome := Future(), job]).start()
    return outcome.result(30)


WAYS = [in_executor, in_thread_pool, in_thread]


@pytest.mark.parametrize("way", WAYS)
def test_a_model_call_in_a_thread_is_judged_on_the_kickoffs_history(govern, way):
    listener, model = govern(NO_MODEL_AFTER_READ), Model("Yes.")

    def work():
        way(lambda: model.llm.call("Before"))
        listener.kyvvu.add_step("step.resource", "crm", verb="GET")
        way(lambda: model.llm.call("After"))

    with pytest.raises(KyvvuBlockedError):
        listener.kickoff(flow_of(work))
    assert (len(model.sent), len(listener.kinds("task.start"))) == (1, 1)


@pytest.mark.parametrize("way", WAYS)
def test_a_crew_in_a_thread_is_part_of_the_kickoff(govern, tools, way):
    listener, work = govern(NO_PAYING), crew(Model(call("pay", amount=1), "Paid."), tools)
    with pytest.raises(KyvvuBlockedError):
        listener.kickoff(flow_of(lambda: way(work.kickoff)))
    assert (tools.paid, len(listener.kinds("task.start"))) == ([], 1)


def test_a_worker_that_may_serve_anyone_is_refused_until_its_starter_has_ended(govern):
    listener, model, jobs = govern(), Model("Yes."), queue.SimpleQueue()

    def serve():
        for outcome in iter(jobs.get, None):
            settle(outcome, lambda: model.llm.call("Hi"))

    def ask():
        jobs.put(outcome := Future())
        return outcome.result(30)

    with pytest.raises(KyvvuConfigError, match="worker"):
        listener.kickoff(flow_of(threading.Thread(target=serve, daemon=True).start, ask))
    assert (ask(), len(model.sent), len(listener.kinds("task.start"))) == ("Yes.", 1, 2)
    jobs.put(None)


@pytest.mark.parametrize("method", ["kickoff_async", "akickoff"])
@pytest.mark.parametrize("subject", ["crew", "flow"])
def test_a_cancelled_kickoffs_waiting_call_is_withdrawn(govern, tools, subject, method):
    approver = LateApprover()
    listener = govern(TOOLS_NEED_GATE, settings={"plugins": [approver]})
    work = crew(Model(call("pay", amount=1), "Paid."), tools)
    work = work if subject == "crew" else flow_of(work.kickoff)

    async def main():
        running = asyncio.ensure_future(getattr(work, method)())
        await asyncio.to_thread(approver.was_asked.wait, 30)
        running.cancel()
        await asyncio.wait([running], timeout=10)
        await asyncio.to_thread(approver.say_yes)

    asyncio.run(main())
    assert (approver.was_withdrawn, tools.paid) == (True, [])
    assert [each["output"]["status"] for each in listener.named("pay")] == ["blocked"]
