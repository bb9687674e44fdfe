"""gevent patches the process after the client was made, as `gunicorn --preload` has it."""

import subprocess
import sys
from textwrap import dedent

import pytest
from journal_support import exported
from server_support import eventually, serving
from support import EXEC_NEEDS_GATE, policy, write_manifest

FORK = "if os.fork(): sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))"
PATCH = "from gevent import monkey; monkey.patch_all()"
ORDERS = {"patch": [PATCH], "fork, patch": [FORK, PATCH], "patch, fork": [PATCH, FORK]}


def start(before, order, after, *arguments):
    head = "import os, signal, sys, time; from kyvvu_core import Kyvvu, KyvvuBlockedError"
    lines = [head, dedent(before), *ORDERS[order], "signal.alarm(50); import gevent", dedent(after)]
    command = [sys.executable, "-Wignore", "-c", "\n".join(lines), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("order", ORDERS)
def test_greenlets_share_a_task_that_began_before_the_patch(store, order):
    write_manifest(policy("execution_max_steps", kind="step.model", max_steps=5))
    before = """
        kv = Kyvvu(agent_id="a", policy_file="manifest.yaml", log_location=[sys.argv[1], "a.jsonl"])
        kv.start_task("t")"""
    after = """
        # Every write lets the other greenlets run, as a wait for a busy database does.
        database = kv.agent.journal.store.database
        database.run = lambda *arguments, run=database.run: time.sleep(0.001) or run(*arguments)

        def request():
            with kv.runner.turn("chat"):
                pass
            try:
                kv.add_step("step.model", task_id="t")
            except KyvvuBlockedError:
                return 0
            return 1

        print(sum(each.get() for each in [gevent.spawn(request) for _ in range(12)]))
        time.sleep(0.25)  # The files are synced meanwhile."""
    assert start(before, order, after, store).communicate(timeout=60) == ("5\n", "")
    assert [each["kind"] for each in exported(store)].count("task.start") == 2


def test_greenlets_go_on_while_one_waits_for_the_inbox(tmp_path):
    before = """
        kv = Kyvvu(sys.argv[1], sys.argv[2], agent_id="bot", approver="inbox")
        kv.start_task("t")"""
    after = """
        waiting = gevent.spawn(kv.add_step, "step.exec", task_id="t")
        time.sleep(0.3)
        kv.add_step("step.model", task_id="t")
        print(kv.flush(20), flush=True)
        waiting.get()"""
    manifest = write_manifest(EXEC_NEEDS_GATE, file=tmp_path / "m.yaml")
    with serving(tmp_path / "server.db", "-m", manifest) as server:
        reviewer = server.caller("ann", "approver")
        worker = start(before, "fork, patch", after, server.url, server.key("bot"))
        assert worker.stdout.readline() == "True\n"
        reviewer.answer(eventually(reviewer.pending)[0]["id"])
        assert (*worker.communicate(timeout=60), worker.returncode) == ("", "", 0)
