"""PostgreSQL as others have set it up."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from journal_support import exported, log
from server_support import eventually
from support import EXEC_NEEDS_GATE, client

from kyvvu_core import JournalError
from kyvvu_core.journal import postgres as postgres_module


def started(store):
    kv = client(EXEC_NEEDS_GATE, log_location=store)
    kv.start_task()
    return kv, kv.agent.journal.store.database


def test_a_strict_isolation_level_lets_many_create_the_tables_at_once(postgres):
    store = postgres.new_database(default_transaction_isolation="serializable")
    together = threading.Barrier(6)

    def start(kv):
        together.wait(60)
        kv.start_task()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(start, [client(EXEC_NEEDS_GATE, log_location=store) for _ in range(6)]))
    assert len(exported(store)) == 6


@pytest.mark.parametrize(("theirs", "ours"), [("off", "on"), ("remote_apply", "remote_apply")])
def test_a_commit_waits_for_the_disk(postgres, theirs, ours):
    _, database = started(postgres.new_database(synchronous_commit=theirs))
    assert database.rows("SHOW synchronous_commit") == [(ours,)]


def test_rounded_floats_do_not_look_like_damage(postgres):
    started(store := postgres.new_database(extra_float_digits=-3))
    log(store, "verify")


def test_a_database_with_no_encoding_gives_text_back(postgres):
    postgres.execute("CREATE DATABASE plain ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    started(store := postgres.url("plain"))
    log(store, "verify")


def test_behind_a_pooler_nothing_is_left_in_the_session(postgres, monkeypatch):
    monkeypatch.setattr(psycopg.ConnectionInfo, "backend_pid", 1)
    kv, database = started(postgres.new_database())
    for _ in range(10):
        kv.add_step("step.model")
    assert database.rows("SHOW lock_timeout") == [("10s",)]
    with database._open_pool().connection() as session:
        assert session.is_behind_pooler
        assert session.execute("SHOW lock_timeout").fetchall() == [("0",)]
        assert session.execute("SELECT * FROM pg_prepared_statements").fetchall() == []


def test_a_session_that_hangs_is_given_up_for_a_new_one(postgres):
    kv, database = started(store := postgres.new_database())
    with (pool := database._open_pool()).connection() as session:
        session.answer_seconds, backend = 0.2, session.info.backend_pid
    os.kill(backend, signal.SIGSTOP)
    try:
        kv.add_step("step.model")
    finally:
        os.kill(backend, signal.SIGCONT)
    assert pool.closed
    assert exported(store) == list(kv.records)


def test_a_server_that_became_a_standby_is_left(postgres):
    kv, database = started(postgres.new_database())
    database.rows("SELECT set_config('default_transaction_read_only', 'on', false)")
    with pytest.raises(JournalError, match="read-only"):
        kv.add_step("step.model")
    kv.add_step("step.model")


def test_a_writer_passes_over_a_standby(postgres, monkeypatch):
    monkeypatch.setattr(postgres_module, "RETRY_SECONDS", 0)
    with pytest.raises(JournalError, match="session is read-only"):
        started(postgres.new_database(default_transaction_read_only="on"))


def test_steps_queue_for_a_limited_number_of_connections(postgres):
    _, database = started(postgres.new_database())
    slow = "SELECT pg_backend_pid() FROM pg_sleep(0.05)"
    with ThreadPoolExecutor(24) as threads:
        backends = {rows[0] for rows in threads.map(database.rows, [slow] * 48)}
    assert 1 < len(backends) <= postgres_module.MAX_CONNECTIONS


def test_a_dropped_client_leaves_no_connection_and_no_thread(postgres):
    before = set(threading.enumerate())
    kv, database = started(postgres.new_database())
    with database._open_pool().connection() as session:
        assert set(threading.enumerate()) - before
    kv.end_task()
    del kv, database
    gc.collect()
    assert eventually(lambda: session.closed and set(threading.enumerate()) <= before)


def test_a_fork_leaves_its_parents_session_open_and_an_exit_handler_can_record(postgres):
    program = """if True:
        import atexit, gc, os, sys
        atexit.register(lambda: parent == os.getpid() and kv.end_task("t"))
        from kyvvu_core import Kyvvu
        parent, kv = os.getpid(), Kyvvu(agent_id="a", log_location=sys.argv[1])
        kv.start_task("t")
        pool = kv.agent.journal.store.database._pools[0] if os.fork() else None
        if pool:
            os.wait()
        kv.add_step("step.model")
        gc.collect()
        assert not (pool and pool.closed)"""
    command = [sys.executable, "-Wignore", "-c", program, store := postgres.new_database()]
    assert subprocess.run(command, capture_output=True, timeout=60).stderr == b""
    kinds = [each["kind"] for each in exported(store)]
    assert kinds == ["task.start", "step.model", "step.model", "task.end"]
