"""A block that a person could clear asks one."""

import asyncio
import contextlib
import os
import pty
import subprocess
import sys
import threading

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
    ours, theirs = pty.openpty()
    os.write(ours, b"y\n")  # Typed ahead, so it answers nothing.
    command = [sys.executable, "-c", AT_A_TERMINAL]
    with subprocess.Popen(
        command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, text=True
    ) as child:
        os.close(theirs)
        shown = b""
        while b"[y/N]" not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, typed)
        assert child.stdout.read() == output
    os.close(ours)
    assert b'command = "ls\\u001b[2K"' in shown
    assert b"Code execution requires a preceding gate" in shown


def test_a_no_stands_even_if_the_call_would_pass_by_then(till):
    kv = till(lambda request: bool(kv.gate("another matter", decision="pass")))
    assert not kv.pay(9000)
    asked, _, answered, _ = (each["properties"].get("approval") for each in kv.records[1:])
    assert asked["request"] == answered["request"]
