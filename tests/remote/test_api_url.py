import asyncio
import gc
import gzip
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from journal_support import change, database, exported, log
from postgres_server import free_port
from server_support import MEMORY_KEY, eventually, serving
from support import EXEC_NEEDS_GATE, kyvvu, policy, write_manifest

from kyvvu_core import Kyvvu, KyvvuBlockedError, KyvvuConfigError
from kyvvu_core.journal.audit import prune, verify_task
from kyvvu_core.journal.chain import BrokenChain
from kyvvu_core.journal.reading import JournalReader

NO_MODEL = policy("execution_max_steps", "one model call", kind="step.model", max_steps=1)
_clients = []


@pytest.fixture(autouse=True)
def _clients_end_with_their_test():
    yield
    while _clients:
        _clients.pop()._link._stop()


def connect(server, name, key=None, **settings):
    kv = Kyvvu(server.url, key or server.key(name), name, **settings)
    _clients.append(kv)
    with suppress(KyvvuBlockedError):
        kv.register_agent(name="Bot", metadata={"token": "SECRET"})
    return kv


def is_blocked(kv, kind):
    try:
        kv.add_step(kind)
    except KyvvuBlockedError:
        return True
    return False


def stored(store, agent_id):
    """Every record of the agent, with its hash and bytes."""
    return database(str(store)).rows(
        """SELECT task_id, position, hash, body FROM kyvvu_tasks JOIN kyvvu_records ON task = number
        WHERE agent_id = ? ORDER BY started, task_id, position""",
        agent_id,
    )


def test_the_servers_policies_decide_and_the_records_arrive_byte_for_byte(server, name):
    kv = connect(
        server, name, log_location="local.db", log_payloads="full", approver=lambda _: False
    )
    status = kv.policy_status()
    assert (status.load_state, status.source, status.policy_count) == ("enforcing", server.url, 10)
    with kv.task():
        with pytest.raises(KyvvuBlockedError, match=r"exec needs a gate \(manifest fleet\)"):
            kv.add_step("step.exec", input={"text": "é\0\u2028"})

        @kv.step("step.model")
        def outlasts_a_batch():
            for _ in range(30):
                kv.add_step("step.resource", verb="GET", input={"text": "x" * 50_000})
            assert kv.flush()

        outlasts_a_batch()
        with pytest.raises(KyvvuBlockedError):
            kv.add_step("task.idle", "!")
    assert kv.flush()
    assert stored(server.store, name) == stored("local.db", name) != []
    agents = server.caller("v", "viewer").get("/agents").text
    assert name in agents
    assert "SECRET" not in agents
    log(server.store, "verify")


def test_only_what_this_agent_began_with_this_server_travels(sqlite_server, name, caplog):
    server = sqlite_server
    before = Kyvvu(agent_id=name, policies=[EXEC_NEEDS_GATE])
    before.start_task("earlier")
    kv = connect(server, name)
    with kv.task("mine"), Kyvvu(agent_id=f"{name}-other").task():
        pass
    with before.task("beside", nested="fresh"), pytest.raises(KyvvuConfigError):
        kv.start_task("earlier")
    assert kv.flush()
    kv.resume_task("earlier")
    kv.end_task()
    assert not kv.flush()
    assert "began without this api_url" in caplog.text
    assert {row[0] for row in stored(server.store, name)} == {"mine"}
    assert stored(server.store, f"{name}-other") == []


def test_client_and_server_can_share_one_journal(server, name):
    kv = connect(server, name, log_location=server.store, memory_key=MEMORY_KEY)
    with kv.task():
        assert is_blocked(kv, "step.exec")
    assert kv.flush()
    assert len(exported(server.store, "--agent", name)) == 3


@pytest.mark.parametrize("location", ["none", "lines.jsonl"])
def test_with_no_store_records_wait_in_memory_until_they_arrive(sqlite_server, name, location):
    kv = connect(sqlite_server, name, log_location=location)
    for _ in range(2):
        with kv.task():
            assert kv.flush()
            assert is_blocked(kv, "step.exec")
        assert kv.flush()
    assert len(stored(sqlite_server.store, name)) == 6
    assert kv.agent.journal.store.database.rows("SELECT * FROM kyvvu_records") == []
    assert not list(Path().rglob("*.db"))


def script(server, name, key, body):
    head = f"import os, time; from kyvvu_core import *; kv = Kyvvu(agent_id={name!r})\n"
    settings = {"KV_API_URL": server.url, "KV_API_KEY": key, "KV_POLICY_TTL_SECONDS": "0.05"}
    command = [sys.executable, "-c", head + body]
    return subprocess.run(command, env={**os.environ, **settings}, timeout=120).returncode


def test_records_travel_at_exit_and_after_a_kill_at_the_next_start(sqlite_server, name):
    server, key = sqlite_server, sqlite_server.key(name)
    assert script(server, name, key, "kv.start_task('exits')") == 0
    assert len(stored(server.store, name)) == 1
    assert script(server, name, key, "kv.start_task('killed'); os.kill(os.getpid(), 9)") == -9
    connect(server, name, key)
    eventually(lambda: len(stored(server.store, name)) == 2)


@pytest.mark.parametrize("location", ["local.db", "none"])
def test_a_forked_child_sends_and_fetches(sqlite_server, name, location, monkeypatch):
    monkeypatch.setenv("KV_LOG_LOCATION", location)
    revoke = f"keys revoke {name} --log-location {sqlite_server.store}"
    body = f"""
if os.fork() == 0:
    kv.start_task("child")
    sent = kv.flush()
    os.system("{sys.executable} -m kyvvu_core {revoke}")
    for _ in range(3000):
        if kv.policy_load_state == "unavailable":
            os._exit(0 if sent else 1)
        time.sleep(0.02)
    os._exit(2)
os._exit(os.waitstatus_to_exitcode(os.wait()[1]))"""
    assert script(sqlite_server, name, sqlite_server.key(name), body) == 0
    assert len(stored(sqlite_server.store, name)) == 1


def test_outages_changes_and_a_revoked_key(tmp_path):
    manifest = tmp_path / write_manifest(EXEC_NEEDS_GATE)
    with serving(tmp_path / "server.db", "-m", manifest) as server:
        key, unused = server.key("bot"), server.key("new")
        kv, rest = connect(server, "bot", key, policy_ttl_seconds=0.05), server.caller("rest")
        kv.start_task()
        rest.run(call := rest.step(rest.start("t"), "step.model"))
        assert not is_blocked(kv, "step.model")
        write_manifest(EXEC_NEEDS_GATE, NO_MODEL)
        eventually(lambda: kv.policy_status().policy_count == 2)
        assert is_blocked(kv, "step.model")
        assert rest.run(call)["blocked"]
        good = manifest.read_text()
        manifest.write_text("policies: [")
        eventually(lambda: rest.get("/health").json()["stale"])
        assert connect(server, "late").policy_status().policy_count == 2
        manifest.write_text(good)

        server.kill()
        eventually(lambda: kv.policy_load_state == "stale_cache")
        assert is_blocked(kv, "step.exec")
        assert not is_blocked(kv, "step.unknown")
        assert not kv.flush()
        assert not kv.flush(0.3)
        assert connect(server, "bot", key).policy_load_state == "stale_cache"
        new = connect(server, "new", unused, policy_ttl_seconds=0.05)
        new.start_task()
        assert (new.policy_load_state, is_blocked(new, "step.unknown")) == ("unavailable", True)
        environment = {"KV_API_URL": server.url, "KV_API_KEY": key}
        checks = json.loads(kyvvu("doctor", "--json", env=environment).stdout)["checks"]
        statuses = {check["name"]: check["status"] for check in checks}
        assert (statuses["Server"], statuses["Policies"]) == ("fail", "warn")

        server.start()
        assert kv.flush(60)
        eventually(lambda: kv.policy_load_state == new.policy_load_state == "enforcing")
        assert not is_blocked(new, "step.unknown")
        assert "that of 'bot'" in kyvvu("doctor", env=environment).stdout

        server.keys.revoke("bot")
        eventually(lambda: kv.policy_load_state == "unavailable")
        assert is_blocked(kv, "step.unknown")
        assert not kv.flush()
        with pytest.raises(KyvvuConfigError, match="api_key was refused"):
            Kyvvu(server.url, key)
        server.kill()
        assert connect(server, "bot", key).policy_load_state == "unavailable"


def test_no_step_waits_for_a_server_that_has_gone_silent(sqlite_server, name, monkeypatch):
    kv = connect(sqlite_server, name, policy_ttl_seconds=0)
    callers, release = set(), threading.Event()

    def hang(*arguments, **options):
        callers.add(threading.current_thread())
        release.wait()
        return real(*arguments, **options)

    real = kv._link._connection.call
    monkeypatch.setattr(kv._link._connection, "call", hang)
    try:
        with kv.task():
            eventually(lambda: is_blocked(kv, "step.exec") and len(callers) == 2)
            assert not is_blocked(kv, "step.model")
        assert not kv.flush(0.1)
    finally:
        release.set()
    assert threading.current_thread() not in callers
    assert kv.flush()


def test_twenty_busy_clients_lose_and_double_nothing_when_the_server_is_killed(manifest, store):
    kinds = ["step.model", "step.exec", "step.model", "step.model", "step.model", "step.unknown"]
    with serving(store, "-m", manifest) as server:
        # Four agents, five clients each, on three local journals.
        places = [(f"bot-{n % 4}", f"local-{n % 3}.db") for n in range(20)]
        clients = [connect(server, a, log_location=b, policy_ttl_seconds=0.3) for a, b in places]
        stop, tasks = threading.Event(), []

        def work(kv):
            while not stop.wait(0.05):
                with kv.task():
                    tasks.append([is_blocked(kv, kind) for kind in kinds])

        def arrived():
            return database(store).rows("SELECT count(*) FROM kyvvu_records")[0][0]

        with ThreadPoolExecutor(20) as pool:
            working = [pool.submit(work, kv) for kv in clients]
            try:
                for _ in range(2):
                    eventually(lambda known=arrived(): arrived() > known + 100)  # noqa: B008
                    server.kill()
                    eventually(lambda done=len(tasks): len(tasks) > done + 100)  # noqa: B008
                    server.start()
            finally:
                stop.set()
        assert [each.result() for each in working] == [None] * 20
        assert all(kv.flush(60) for kv in clients)
    assert {tuple(verdicts) for verdicts in tasks} == {(False, True, False, False, True, False)}
    assert arrived() == len(tasks) * 8
    for agent in {agent for agent, _ in places}:
        local = [row for n in range(3) for row in stored(f"local-{n}.db", agent)]
        assert sorted(stored(store, agent)) == sorted(local)
    log(store, "verify")


def test_a_server_that_lost_the_tail_of_a_task_gets_it_again(sqlite_server, name):
    kv = connect(sqlite_server, name, log_location="local.db")
    with kv.task():
        is_blocked(kv, "step.model")
        assert kv.flush()
        whose = "(SELECT number FROM kyvvu_tasks WHERE agent_id = ?)"
        change(
            sqlite_server.store,
            f"DELETE FROM kyvvu_records WHERE position > 1 AND task = {whose}",
            name,
        )
    assert kv.flush()
    assert stored(sqlite_server.store, name) == stored("local.db", name)


def tables(store):
    """A backup of what uploads change."""
    names = ("kyvvu_tasks", "kyvvu_records", "kyvvu_uploads_taken", "kyvvu_agents")
    return {name: database(store).rows(f"SELECT * FROM {name}") for name in names}


def restore(store, backup):
    def write(execute):
        for name, rows in backup.items():
            execute(f"DELETE FROM {name}", ())
            numbered = "OVERRIDING SYSTEM VALUE" if "://" in store else ""
            for row in rows:
                execute(f"INSERT INTO {name} {numbered} VALUES ({', '.join('?' * len(row))})", row)

    database(store).run(write, atomic=True)


def test_what_a_restore_lost_is_sent_again(manifest, store, caplog):
    with serving(store, "-m", manifest) as server:
        empty = tables(store)
        one, two = (connect(server, "bot", log_location=f"{n}.db") for n in range(2))

        def work(kv, *task_ids):
            for task_id in task_ids:
                with kv.task(task_id):
                    is_blocked(kv, "step.exec")
                assert kv.flush()

        work(one, "before")
        backup = tables(store)
        work(one, "after")
        one.start_task("idle")
        assert one.flush()
        assert "lost records" not in caplog.text
        for earlier in (backup, empty):
            restore(store, earlier)
            # Another machine's uploads must not hide the loss.
            work(two, None, None, None)
            assert one.flush()
            assert sorted(stored(store, "bot")) == sorted(
                stored("0.db", "bot") + stored("1.db", "bot")
            )
        assert "lost records" in caplog.text
        assert len(tables(store)["kyvvu_agents"]) == 1
    log(store, "verify")


def test_a_replaced_server_gets_all_but_the_pruned_with_no_flush(manifest, tmp_path):
    with serving(tmp_path / "old.db", "-m", manifest) as server:
        kv = connect(server, "bot", log_location="local.db")
        for task_id in ("pruned", "kept"):
            with kv.task(task_id):
                pass
        assert kv.flush()
        kv._link._stop()
    reader = JournalReader(database("local.db"))
    assert prune(reader, reader.task("pruned", "bot"))
    with serving(tmp_path / "new.db", "-m", manifest, "--port", server.port) as server:
        connect(server, "bot", log_location="local.db")
        assert eventually(lambda: stored(server.store, "bot")) == stored("local.db", "bot")


def test_a_question_that_the_server_lost_is_asked_again(sqlite_server, name):
    server, person = sqlite_server, sqlite_server.caller("ann", "approver")
    kv = connect(server, name, approver="inbox", approval_timeout_seconds=60)

    def asked():
        return [each["id"] for each in person.pending() if each["agent_id"] == name]

    def lose_then_answer():
        change(server.store, "DELETE FROM kyvvu_approvals WHERE id = ?", *eventually(asked))
        person.answer(*eventually(asked))

    with kv.task(), ThreadPoolExecutor() as pool:
        pool.submit(lose_then_answer)
        assert not is_blocked(kv, "step.exec")


def test_two_machines_with_one_task_id_or_one_conversation(manifest, tmp_path, caplog):
    with serving(tmp_path / "server.db", "-m", manifest) as server:
        one, two = (connect(server, "bot", log_location=f"{n}.db") for n in range(2))
        for kv in (one, two):
            kv.runner.start_task(key="thread-1")
            assert kv.flush()
        for kv, arrives in ((one, True), (two, False)):
            with kv.task("order-1"), kv.task(nested="fresh"):
                pass
            assert kv.flush() is arrives
        assert "other records for a task of that id" in caplog.text
        assert len({row[0] for row in stored(server.store, "bot")}) == 5
        log(server.store, "verify")
        local = JournalReader(database("1.db"))
        assert prune(local, local.task("order-1", "bot"))
        assert two.flush()
        # The second stays sound once the first has ended, and once that is pruned.
        first = one.agent.tasks.find_keyed("thread-1")
        one.runner.end_task(first)
        assert one.flush()
        log(server.store, "verify")
        reader = JournalReader(database(server.store))
        assert prune(reader, reader.task(first.id, "bot"))
        log(server.store, "verify")


def test_a_key_taken_from_the_first_task_of_a_conversation_is_still_damage(manifest, tmp_path):
    with serving(tmp_path / "server.db", "-m", manifest) as server:
        for number, key in enumerate(("other", "thread-1", "thread-1")):
            kv = connect(server, "bot", log_location=f"{number}.db")
            kv.runner.start_task(f"t{number}", key=key)
            assert kv.flush()
        change(server.store, "UPDATE kyvvu_tasks SET open_key = NULL WHERE task_id = 't1'")
        reader = JournalReader(database(server.store))
        with pytest.raises(BrokenChain, match="does not match the task's row"):
            verify_task(reader, reader.task("t1", "bot"))


def test_a_request_leaves_the_inbox_when_its_task_ends(server, name):
    kv, bot = connect(server, name), server.caller(name)
    question = {"id": f"request-{name}", "agent_id": name, "task_id": "t", "kind": "step.exec"}
    question |= {"step_name": "run", "arguments": {}, "policies": []}

    def state():
        assert kv.flush()
        return bot.get(f"/approvals/{question['id']}").json()["state"]

    with kv.task("t"):
        bot.call("/approvals", question)
        assert state() == "pending"
    assert state() == "expired"


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_outbox_still_travels(manifest, tmp_path, version):
    packed = (Path(__file__).parents[1] / f"server/version-{version}.db.gz").read_bytes()
    Path("stored.db").write_bytes(gzip.decompress(packed))
    with serving(tmp_path / "server.db", "-m", manifest) as server:
        with closing(sqlite3.connect("stored.db", isolation_level=None)) as local:
            local.execute("UPDATE kyvvu_outbox SET server = ?", (server.url,))
        assert connect(server, "late", log_location="stored.db").flush()
        assert [row[0] for row in stored(server.store, "late")] == ["unsent"]


def test_the_inbox_approver(server, name):
    kv, person = connect(server, name, approver="inbox"), server.caller("ann", "approver")
    sent = []

    @kv.step("step.message", "POST")
    def send_email(to):
        sent.append(to)

    def answer(approved):
        [request] = eventually(lambda: [r for r in person.pending() if r["agent_id"] == name])
        person.answer(request["id"], approved, reason="checked")
        return request["question"]["policies"][0]["findings"][0]["value"]

    with kv.task("mail"), ThreadPoolExecutor() as pool:
        shown = pool.submit(answer, True)
        send_email("a@x.test")
        assert shown.result() == "a@x.test"
        pool.submit(answer, False)
        with pytest.raises(KyvvuBlockedError):
            send_email("a@x.test")
    assert sent == ["a@x.test"]
    assert kv.flush()
    answers = [
        (record["output"]["decision"], record["properties"]["approval"]["by"])
        for record in exported(server.store, "--agent", name)
        if record["step_name"] == "approval"
    ]
    assert answers == [("pass", "ann"), ("deny", "ann")]
    eventually(lambda: "<b>Ran</b>" in person.get(f"/task?agent={name}&id=mail").text)


def asked_by(person, name):
    """The id of the one request of that agent, once it waits."""
    [request] = eventually(lambda: [each for each in person.pending() if each["agent_id"] == name])
    return request["id"]


def test_a_cancelled_wait_is_withdrawn_at_once(server, name):
    kv, person = connect(server, name, approver="inbox"), server.caller("ann", "approver")

    @kv.step("step.exec")
    async def run():
        pytest.fail("It ran")

    async def main():
        with kv.task():
            running = asyncio.ensure_future(run())
            id = await asyncio.to_thread(asked_by, person, name)
            running.cancel()
            await asyncio.wait([running])
            assert person.get(f"/approvals/{id}?wait=3").json()["state"] == "withdrawn"
            person.answer(id, status=409)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (signal.SIGINT, "its agent cancelled the call"),
        (signal.SIGKILL, "its agent stopped waiting"),
    ],
)
def test_the_request_of_a_process_that_ends_is_withdrawn(sqlite_server, name, sent, reason):
    server, person = sqlite_server, sqlite_server.caller("ann", "approver")
    program = f"""
import signal; from kyvvu_core import Kyvvu
signal.signal(signal.SIGINT, signal.default_int_handler)
kv = Kyvvu({server.url!r}, {server.key(name)!r}, agent_id={name!r}, approver="inbox")
kv.register_agent(name="Bot"); kv.start_task("t"); kv.add_step("step.exec")"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as agent:
        id = asked_by(person, name)
        waits = "SELECT 1 FROM kyvvu_approvals WHERE id = ? AND gone_at > asked + 70"
        eventually(lambda: database(server.store).rows(waits, id))
        agent.send_signal(sent)
    found = person.get(f"/approvals/{id}?wait=15").json()
    assert (found["state"], found["reason"], found["outcome"]) == ("withdrawn", reason, "not_run")
    person.answer(id, status=409)
    assert reason in person.get(f"/task?agent={name}&id=t").text


def test_a_client_that_was_taken_for_dead_asks_again_and_one_with_no_key_stops(server, name):
    kv, person = connect(server, name, approver="inbox"), server.caller("ann", "approver")

    def withdraw_then_answer():
        withdrawing = "UPDATE kyvvu_approvals SET state = 'withdrawn', reason = ? WHERE id = ?"
        change(server.store, withdrawing, "its agent stopped waiting", asked_by(person, name))
        person.answer(asked_by(person, name))

    def revoke():
        id = asked_by(person, name)
        server.keys.revoke(name)
        return person.answer(id, status=409)["detail"]

    with kv.task(), ThreadPoolExecutor() as pool:
        pool.submit(withdraw_then_answer)
        assert not is_blocked(kv, "step.exec")
        refusal = pool.submit(revoke)
        assert is_blocked(kv, "step.exec")
        assert "withdrawn" in refusal.result()


def test_a_question_outlasts_a_restart_and_nobody_is_asked_unless_wanted(manifest, tmp_path):
    with serving(tmp_path / "server.db", "-m", manifest) as server, ThreadPoolExecutor() as pool:
        person = server.caller("ann", "approver")

        def run(**settings):
            kv = connect(server, "bot", **settings)
            with kv.task():
                return is_blocked(kv, "step.exec")

        assert run()
        assert "Earlier requests" not in person.get("/inbox").text
        assert run(approver="inbox", approval_timeout_seconds=0.1)
        eventually(lambda: not person.pending())
        waiting = pool.submit(run, approver="inbox", approval_timeout_seconds=60)
        [request] = eventually(person.pending)
        server.kill()
        server.start()
        server.caller("ann", "approver").answer(request["id"])
        assert waiting.result() is False


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"api_url": "http://kyvvu.test"}, "in clear"),
        ({"api_url": "http://127.0.0.1.kyvvu.test"}, "in clear"),
        ({"api_url": "http://127.0.0.1@kyvvu.test"}, "must look like"),
        ({"api_url": "localhost:8080"}, "must look like"),
        ({"api_url": "http://127.0.0.1:-1"}, "must look like"),
        ({"api_url": "http://127.0.0.1/?"}, "must look like"),
        ({"api_url": "http://a..test"}, "must look like"),
        ({"api_url": "http://xn--.test"}, "must look like"),
        ({"api_key": None}, "needs an api_key"),
        ({"api_key": "KvKey-a\nb"}, "needs an api_key"),
        ({"api_url": None}, "needs an api_url"),
        ({"api_url": None, "api_key": None, "approver": "inbox"}, "needs an api_url"),
        ({"agent_key": "another"}, "not 'another'"),
    ],
)
def test_a_bad_setting_fails_in_the_constructor(sqlite_server, name, settings, cause):
    with pytest.raises(KyvvuConfigError, match=cause):
        Kyvvu(**{"api_url": sqlite_server.url, "api_key": sqlite_server.key(name), **settings})


def test_a_proxy_in_the_environment_never_gets_the_key(sqlite_server, name, manifest, monkeypatch):
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    # The same manifest on both sides counts once.
    kv = connect(sqlite_server, name, policy_file=manifest, policies=[NO_MODEL])
    assert (kv.policy_load_state, kv.policy_status().policy_count) == ("enforcing", 11)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_https_needs_a_certificate_that_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes
        -keyout key.pem -out cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"""
    subprocess.run(command.split(), check=True, capture_output=True)
    options = ["--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"]
    with serving(tmp_path / "server.db", *options) as server:
        assert Kyvvu(server.url, server.key("bot")).policy_load_state == "unavailable"
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert Kyvvu(server.url, server.key("bot")).policy_load_state == "enforcing"


def test_a_dropped_client_sends_its_last_records_and_its_threads_end(sqlite_server, name):
    before = set(threading.enumerate())
    kv = Kyvvu(sqlite_server.url, sqlite_server.key(name), agent_id=name, policy_ttl_seconds=3600)
    threads = set(threading.enumerate()) - before
    with kv.task():
        pass
    del kv
    eventually(lambda: gc.collect() >= 0 and not any(thread.is_alive() for thread in threads))
    assert len(stored(sqlite_server.store, name)) == 2
