"""A block that a person could clear asks one."""

import asyncio
import contextlib
import os
import pickle
import pty
import signal
import subprocess
import sys
import threading
import time

import pytest
from support import client, policy

from kyvvu_core import Decision, KyvvuBlockedError, ask_at_terminal

PAYMENTS = {"target_kinds": ["step.resource"], "target_verb": "POST"}
NEEDS_PERSON = policy(
    "step_requires_dedicated_predecessor", "needs a person", required_kind="step.gate", **PAYMENTS
)
BUDGET = policy("usage_budget", kind="step.resource", property_path="cost", budget=1000)
TAINT = policy("tainted_path_block", taint_kind="step.model", **PAYMENTS)


@pytest.fixture(params=["plain step", "async step", "async step on PostgreSQL"])
def till(request):
    """Makes a client whose `pay(x)` says whether the body ran."""

    def make(approver, *policies, **settings):
        if "PostgreSQL" in request.param:
            settings["log_location"] = request.getfixturevalue("postgres").new_database()
        kv, paid = client(NEEDS_PERSON, *policies, approver=approver, **settings), []
        step = kv.step("step.resource", "POST", step_name="pay", properties={"cost": 600})
        pay = step(lambda order: paid.append(order))

        @step
        async def pay_async(order):
            paid.append(order)

        def attempt(order):
            before = len(paid)
            with contextlib.suppress(KyvvuBlockedError):
                pay(order) if request.param == "plain step" else asyncio.run(pay_async(order))
            return len(paid) > before

        kv.start_task()
        kv.pay = attempt
        return kv

    return make


@pytest.mark.parametrize("is_async", [False, True])
def test_a_yes_clears_that_call_once_and_is_on_record(till, is_async):
    asked = []

    def approver(request):
        asked.append(request)
        return Decision(len(asked) == 1, by="finance", reason="invoice 7")

    async def async_approver(request):
        return approver(request)

    kv = till(async_approver if is_async else approver)
    kv.gate("earlier", decision="pass")
    assert [kv.pay("first"), kv.pay("s3cr3t"), kv.pay("s3cr3t")] == [True, True, False]
    request = asked[0]
    assert (request.step_name, request.arguments) == ("pay", {"order": "s3cr3t"})
    assert (request.policies[0].name, request.earlier_steps) == ("needs a person", [(3, "pay")])
    assert kv.records.outline()[3:] == [
        *[("approval_request", "pending"), ("approval", None), ("pay", "success")],
        *[("approval_request", "pending"), ("approval", None), ("pay", "blocked")],
    ]
    assert kv.records[4]["properties"]["approval"]["by"] == "finance"
    assert "s3cr3t" not in repr(kv.records)


def test_a_waiting_call_reserves_nothing_and_nobody_is_asked_in_vain(till):
    asked = []
    kv = till(lambda request: asked.append(request) or True, BUDGET)
    assert [kv.pay(1), kv.pay(2)] == [True, False]
    assert len(asked) == 1


async def never(request):
    await asyncio.sleep(60)


@pytest.mark.parametrize(
    "approver",
    [
        lambda request: False,
        lambda request: None,
        lambda request: "no",
        lambda request: Decision("no"),
        lambda request: 1 / 0,
        lambda request: not threading.Event().wait(2),
        never,
        ask_at_terminal,
    ],
)
def test_anything_but_a_yes_leaves_the_block_standing(till, approver):
    kv = till(approver, approval_timeout_seconds=0.1)
    assert not kv.pay(1)
    assert kv.records[-2]["output"]["decision"] == "deny"
    assert kv.records.outline()[-1] == ("pay", "blocked")


def test_the_call_is_judged_again_since_other_steps_go_on_meanwhile(till):
    kv = till(lambda request: kv.add_step("step.model") or True, TAINT)
    assert not kv.pay(1)
    assert kv.records[-1]["meta"]["kyvvu.eval"]["policies"][-1]["rule_type"] == "tainted_path_block"


def test_arguments_that_changed_while_it_waited_are_not_approved(till):
    order = {"amount": 1}

    def approver(request):
        order["amount"] = request.arguments["order"]["amount"] = 9000
        return True

    assert not till(approver).pay(order)


def test_an_approvers_own_step_asks_nobody(till):
    inner = []
    kv = till(lambda request: inner.append(kv.pay("from the approver")) or True)
    assert kv.pay(1)
    assert inner == [False]


def test_the_first_answer_of_several_wins(till):
    class Second:
        async def ask(self, request):
            return True

    assert till(lambda request: None, plugins=[Second()]).pay(1)
    assert not till(lambda request: False, plugins=[Second()]).pay(1)


def test_calls_that_wait_hold_up_neither_the_loop_nor_each_other():
    async def main():
        waiting, all_asked = [], asyncio.Event()

        async def approver(request):
            waiting.append(request)
            if len(waiting) == 50:
                all_asked.set()
            await all_asked.wait()
            return request.arguments["number"] == 7

        kv = client(NEEDS_PERSON, approver=approver, approval_timeout_seconds=30)

        @kv.step("step.resource", "POST")
        async def pay(number):
            return number

        with kv.task():
            return await asyncio.gather(*map(pay, range(50)), return_exceptions=True)

    assert [each for each in asyncio.run(main()) if isinstance(each, int)] == [7]


@contextlib.contextmanager
def at_a_terminal(program):
    ours, theirs = pty.openpty()
    os.write(ours, b"y\n")  # Typed ahead, so it answers nothing.
    command = [sys.executable, "-c", program]
    with subprocess.Popen(
        command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, text=True
    ) as child:
        os.close(theirs)
        try:
            yield child, ours
        finally:
            os.close(ours)


def read_until(terminal, text):
    shown = b""
    while text not in shown:
        shown += os.read(terminal, 4096)
    return shown


AT_A_TERMINAL = """
from kyvvu_core import Kyvvu, ask_at_terminal
kv = Kyvvu(agent_id="ops", declared_tools=["run"], approver=ask_at_terminal, log_location="none")
with kv.task():
    kv.step("step.exec", step_name="run")(lambda command: print("ran"))("ls\\x1b[2K")
"""


@pytest.mark.parametrize(
    ("typed", "output"), [(b"y\n", "ran\n"), (b"\n", ""), (b"yesterday\n", "")]
)
def test_the_terminal_shows_the_call_as_text_and_takes_only_a_yes(typed, output):
    with at_a_terminal(AT_A_TERMINAL) as (child, terminal):
        shown = read_until(terminal, b"[y/N]")
        os.write(terminal, typed)
        assert child.stdout.read() == output
    assert b'command = "ls\\u001b[2K"' in shown
    assert b"Code execution requires a preceding gate" in shown


def test_a_no_stands_even_if_the_call_would_pass_by_then(till):
    kv = till(lambda request: bool(kv.gate("another matter", decision="pass")))
    assert not kv.pay(9000)
    asked, _, answered, _ = (each["properties"].get("approval") for each in kv.records[1:])
    assert asked["request"] == answered["request"]


class TestWithdrawal:
    """The approver learns that nobody waits any more, and no later one is asked."""

    @pytest.fixture(params=["plain approver", "async approver"])
    def person(self, request):
        class Person:
            asked, stopped, later = threading.Event(), threading.Event(), []

            def plain(self, request):
                request.on_withdrawal(self.stopped.set)
                self.asked.set()
                self.stopped.wait(60)

            async def asynchronous(self, request):
                self.asked.set()
                try:
                    await asyncio.sleep(60)
                finally:
                    self.stopped.set()

            def ask(self, request):
                self.later.append(request)
                return True

        person, before = Person(), set(threading.enumerate())
        person.approver = person.plain if "plain" in request.param else person.asynchronous
        yield person
        assert person.stopped.wait(10)
        for thread in set(threading.enumerate()) - before:
            thread.join(10)
            assert not thread.is_alive()
        assert person.later == []

    @pytest.fixture
    def kv(self, person, caplog):
        kv = client(NEEDS_PERSON, approver=person.approver, plugins=[person])
        kv.start_task()
        yield kv
        assert caplog.get_records("call") == []

    def test_when_the_call_is_cancelled(self, kv, person):
        @kv.step("step.resource", "POST")
        async def pay():
            pytest.fail("It ran")

        async def main():
            paying = asyncio.ensure_future(pay())
            await asyncio.to_thread(person.asked.wait, 10)
            paying.cancel()
            # While the loop still runs, since its end would cancel an async approver anyway.
            assert await asyncio.to_thread(person.stopped.wait, 10)
            assert paying.cancelled()

        asyncio.run(main())

    def test_at_ctrl_c(self, kv, person):
        def interrupt():
            person.asked.wait(10)
            time.sleep(0.3)  # Python sleeps through a signal that comes just as it starts to wait.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            kv.add_step("step.resource", verb="POST")

    def test_at_the_time_out(self, person):
        settings = {"approver": person.approver, "approval_timeout_seconds": 0.2}
        kv = client(NEEDS_PERSON, plugins=[person], **settings)
        with kv.task(), pytest.raises(KyvvuBlockedError):
            kv.add_step("step.resource", verb="POST")


TWO_AT_A_TERMINAL = """
import asyncio, contextlib
from kyvvu_core import Kyvvu, ask_at_terminal
kv = Kyvvu(agent_id="ops", declared_tools=["run"], approver=ask_at_terminal, log_location="none")

@kv.step("step.exec")
async def run(command):
    print("ran", command)

async def main():
    with kv.task(), contextlib.suppress(Exception):
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(run("first"), 0.3)
        await run("second")

asyncio.run(main())
"""


def test_a_yes_typed_too_late_for_a_withdrawn_question_does_not_answer_the_next():
    with at_a_terminal(TWO_AT_A_TERMINAL) as (child, terminal):
        assert b"first" in read_until(terminal, b"(withdrawn")
        time.sleep(0.3)
        os.write(terminal, b"y\n")
        assert b"second" in read_until(terminal, b"[y/N]")
        os.write(terminal, b"n\n")
        assert child.stdout.read() == ""


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (Decision(False, "dana", "Wrong\naccount\x1b"), r"Denied by dana: Wrong account\x1b"),
        (Decision(False, "dana"), "Denied by dana"),
        (None, "Nobody approved it: no approver answered"),
    ],
)
def test_the_error_gives_the_denial_and_its_reason(answer, told):
    kv = client(NEEDS_PERSON, approver=lambda request: answer)
    with kv.task(), pytest.raises(KyvvuBlockedError) as caught:
        kv.add_step("step.resource", verb="POST")
    for block in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert str(block).endswith(f". {told}.") and "needs a person" in str(block)
        assert "clear it" not in str(block)
        assert block.result.denial == told
