"""An async kickoff does not hold up the event loop while a person decides or SQLite is locked."""

import asyncio
import sqlite3
from contextlib import closing, nullcontext

import pytest
from crew_support import Model, agent, call, crew
from crewai.flow import Flow, start
from crewai.tools import tool
from support import policy

from kyvvu_core import KyvvuBlockedError

STEPS = {
    "inputs": {"target_kinds": ["step.message"], "target_verb": "GET"},
    "model": {"target_kinds": ["step.model"]},
    "tool": {"target_kinds": ["step.resource"]},
    "answer": {"target_kinds": ["step.message"], "target_verb": "POST"},
}


def paying_flow(model, tools, before_each=lambda: None):
    @tool
    async def pay(amount: int) -> None:
        """Pay."""
        tools.paid.append(amount)

    class Paying(Flow):
        @start()
        async def work(self):
            before_each()
            await model.llm.acall("Pay?")
            before_each()
            await pay.arun(amount=1)
            before_each()
            return "Paid."

    return Paying()


WAYS = {
    "crew": lambda model, tools: crew(model, tools).akickoff({"ask": "Pay."}),
    "agent": lambda model, tools: agent(model, tools).kickoff_async("Pay."),
    "flow": lambda model, tools: paying_flow(model, tools).kickoff_async({"ask": "Pay."}),
}


@pytest.mark.parametrize("approves", [True, False])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_the_loop_runs_on_while_a_person_decides(way, step, approves, govern, tools):
    model, asked = Model(call("pay", amount=1), "Paid."), []

    async def main():
        loop = asyncio.get_running_loop()

        def approver(request):
            asked.append(asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 1), loop).result(5))
            return approves

        govern(policy("step_requires_gate", **STEPS[step]), settings={"approver": approver})
        return await way(model, tools)

    with nullcontext() if approves else pytest.raises(KyvvuBlockedError):
        assert str(asyncio.run(main())) == "Paid."
    assert asked
    assert tools.paid == ([1] if approves or step == "answer" else [])
    assert bool(model.sent) == (approves or step in ("tool", "answer"))


def test_an_answer_that_a_person_refuses_reaches_no_callback_of_an_async_crew(govern):
    govern(policy("step_requires_gate", **STEPS["answer"]), settings={"approver": lambda _: False})
    seen, work = [], crew(Model("Done."))
    work.after_kickoff_callbacks.append(seen.append)
    with pytest.raises(KyvvuBlockedError):
        asyncio.run(work.akickoff())
    assert seen == []


def test_the_loop_runs_on_while_the_journal_is_locked(govern, tools):
    listener = govern(settings={"log_location": "journal.db"})
    with listener.kyvvu.task():
        pass  # This makes the file.

    async def main(other):
        def lock_until_the_loop_has_run():
            other.execute("BEGIN IMMEDIATE")
            asyncio.get_running_loop().call_later(0.05, other.execute, "ROLLBACK")

        flow = paying_flow(Model("Yes."), tools, lock_until_the_loop_has_run)
        lock_until_the_loop_has_run()
        return await listener.akickoff(flow)

    with closing(sqlite3.connect("journal.db", isolation_level=None)) as other:
        assert asyncio.run(main(other)) == "Paid."


def test_a_kickoff_that_is_cancelled_while_a_person_decides_ends_on_record(govern, tools):
    async def main():
        async def approver(request):
            running.cancel()
            await asyncio.sleep(30)

        needs_gate = policy("step_requires_gate", **STEPS["tool"])
        listener = govern(needs_gate, settings={"approver": approver})
        running = asyncio.ensure_future(listener.akickoff(paying_flow(Model("Yes."), tools)))
        await asyncio.wait([running])
        return listener

    outline = asyncio.run(main()).records.outline()
    assert (outline[-2], tools.paid) == (("pay", "blocked"), [])
