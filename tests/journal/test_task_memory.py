"""Task memory in a database: shared by workers, sealed, and erased with its task."""

import gzip
import json
import os
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import postgres_server
import pytest
from expressions_support import block
from journal_support import change, database, exported, log
from server_support import eventually, serving
from support import client, kyvvu, write_yaml

from kyvvu_core import JournalError, KyvvuConfigError
from kyvvu_core.journal import sealed_memory, sql
from kyvvu_core.journal.memory_key import load_key
from kyvvu_core.vocabulary.step import Outcome

SHOP = """
name: shop
remember:
  order:
    - {tool: get_order, key: result.id}
  quote:
    - {tool: get_quote, key: input.amount}
policies:
  - {name: within, tool: refund, require: input.amount <= order(input.id).total}
  - {name: unseen, tool: create, require: order(input.id) == null}
  - {name: quoted, tool: buy, require: quote(input.amount) != null}
"""
ORDER = {"id": "A7", "total": 50, "street": "Marzipan Lane"}
KEY, OTHER_KEY = secrets.token_hex(32), secrets.token_urlsafe(32)


@pytest.fixture(autouse=True)
def _manifest(_own_home_and_folder):
    write_yaml("shop.yaml", SHOP)


def worker(store, **settings):
    return client(policy_file="shop.yaml", log_location=store, **settings)


def looked_up(store, task="t", **settings):
    kv = worker(store, **settings)
    kv.start_task(task)
    assert not block(kv, "get_order", ORDER)
    return kv


def resumed(store, task="t", **settings):
    kv = worker(store, **settings)
    kv.resume_task(task)
    return kv


def refund(kv, amount=50):
    return block(kv, "refund", id="A7", amount=amount)


def rows(store):
    return database(store).rows("SELECT task, position, sealed FROM kyvvu_memory ORDER BY 1, 2")


def key_file():
    return Path.home() / ".kyvvu" / "memory-key"


def everything_in(store):
    """The bytes of every table, and of every file that the test has made."""
    stored = database(store)
    listing = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    tables = [name for (name,) in stored.rows(listing)] if stored.is_remote else []
    found = [repr(stored.rows(f"SELECT * FROM {name}")).encode() for name in tables]
    return b"".join(found + [path.read_bytes() for path in Path().rglob("*") if path.is_file()])


def in_another_process(store, code):
    start = "import sys; from kyvvu_core import Kyvvu\n"
    start += "kv = Kyvvu(agent_id='tester', policy_file='shop.yaml', log_location=sys.argv[1])\n"
    subprocess.run([sys.executable, "-c", start + code, store], check=True, timeout=120)


def test_another_process_looks_up_and_admits_and_this_one_completes_and_refunds(store):
    in_another_process(
        store,
        f"""from decimal import Decimal
kv.start_task("t")
turn = kv.runner.turn().open()
turn.tool("get_order", {{}}).run(lambda: {ORDER})
turn.tool("get_quote", {{"amount": Decimal("7.10")}}).admit()
""",
    )
    kv = resumed(store)
    assert not refund(kv) and refund(kv, 51)
    task = kv.agent.tasks.find("t")
    [running] = task.in_flight.values()
    assert task.complete(running, Outcome({"status": "success", "result": "fine"}))
    for each in (kv, resumed(store)):
        assert not block(each, "buy", amount=Decimal("7.10"))
        assert block(each, "buy", amount="7.10")


def test_workers_that_hold_the_task_learn_each_others_lookups(store):
    first = looked_up(store)
    second = resumed(store)
    block(first, "get_order", {**ORDER, "total": 20})
    assert refund(second) and not refund(second, 20)


def test_no_file_table_or_record_holds_the_text(store):
    kv = looked_up(f"{store},sink.jsonl")
    error = refund(resumed(store), 51)
    assert len(rows(store)) == 1
    assert b"Marzipan" not in everything_in(store)
    assert "Marzipan" not in repr([error, kv.records, exported(store)])
    assert log(store, "verify")


def test_only_the_change_is_stored(store):
    kv = looked_up(store)
    block(kv, "other", ORDER)
    block(kv, "get_quote", "x", amount="9" * 5000)
    *_, admission, outcome = sizes = [len(sealed) for _, _, sealed in rows(store)]
    assert len(sizes) == 3 and admission < 5200 and outcome < 5200


def test_reading_a_task_back_takes_no_query_for_each_step(monkeypatch):
    kv = looked_up("j.db")
    for number in range(50):
        block(kv, "get_order", {"id": number})
    other, queries = worker("j.db"), []
    stored = other.agent.journal.store.database
    run = stored.run
    monkeypatch.setattr(stored, "run", lambda *given: queries.append(given) or run(*given))
    other.resume_task("t")
    assert len(queries) < 6 and not refund(other)


def test_a_write_that_is_tried_again_after_a_lost_reply_is_stored_once(store, monkeypatch):
    kv = worker(store)
    stored = kv.agent.journal.store.database
    attempt = stored.attempt
    monkeypatch.setattr(stored, "attempt", lambda *given: [attempt(*given), attempt(*given)][1])
    kv.start_task("t")
    block(kv, "get_order", ORDER)
    assert len(rows(store)) == 1 and not refund(resumed(store))


def test_a_record_is_not_stored_without_its_memory(store):
    kv = looked_up(store)
    change(store, "DROP TABLE kyvvu_memory")
    before = exported(store)
    with pytest.raises(JournalError):
        kv.add_step("step.resource", "get_order", verb="GET", output={"result": ORDER})
    assert exported(store) == before


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("DELETE FROM kyvvu_memory", "its memory is missing from the journal"),
        ("UPDATE kyvvu_memory SET sealed = substr(sealed, 1, 3)", "its memory was changed"),
        (
            "UPDATE kyvvu_memory SET sealed = (SELECT sealed FROM kyvvu_memory WHERE task = 2)",
            "its memory was changed",
        ),
        (
            "UPDATE kyvvu_memory SET sealed = (SELECT sealed FROM kyvvu_memory WHERE position = 5)",
            "its memory was changed",
        ),
    ],
    ids=["removed", "cut", "another task's", "another step's"],
)
def test_memory_that_cannot_be_opened_is_unknown_and_the_block_says_why(store, damage, cause):
    block(looked_up(store), "get_order", {"id": "B8"})
    looked_up(store, "other")
    change(store, damage)
    kv = resumed(store)
    assert cause in str(refund(kv)) and cause in str(block(kv, "create", id="C9"))


def test_past_the_limit_nothing_more_is_stored_or_known(monkeypatch):
    for module in (sql, sealed_memory):
        monkeypatch.setattr(module, "MAX_TASK_MEMORY", 2**20)
    block(looked_up("j.db"), "get_order", {"id": "B8", "notes": "x" * 2**20})
    assert len(rows("j.db")) == 1
    assert "past its limit of 1 MiB" in str(block(resumed("j.db"), "create", id="B8"))


def test_ending_or_pruning_a_task_erases_its_memory_and_takes_no_key(store):
    own, *_ = [looked_up(store, task, memory_key=KEY) for task in ("own", "ended", "pruned")]
    own.end_task()
    assert len(rows(store)) == 2
    keyless = client(log_location=store)
    keyless.resume_task("ended")
    keyless.end_task()
    assert [task for task, _, _ in rows(store)] == [3]
    log(store, "prune", "--older-than", "0s", "--include-open")
    assert not rows(store) and not key_file().exists()


def test_another_key_fails_at_load_and_a_reset_starts_again(store, monkeypatch):
    looked_up(store, memory_key=KEY)
    for settings in ({}, {"memory_key": OTHER_KEY}):
        with pytest.raises(KyvvuConfigError, match=r"same KV_MEMORY_KEY.*reset-memory"):
            worker(store, **settings)
    monkeypatch.setenv("KV_MEMORY_KEY", f"{KEY}\n")
    assert not refund(resumed(store))

    assert json.loads(log(store, "reset-memory", "--json").stdout) == {"tasks": 1}
    kv = resumed(store, memory_key=OTHER_KEY)
    assert "missing from the journal" in str(refund(kv))
    block(kv, "get_order", ORDER)
    assert not refund(resumed(store, memory_key=OTHER_KEY))


@pytest.mark.parametrize("key", ["hunter2", "z" * 64, "correct horse battery staple and more", 7])
def test_a_weak_key_is_refused_only_where_one_is_needed(key):
    client(log_location="j.db", memory_key=key).start_task()
    looked_up("none", memory_key=key)
    with pytest.raises(KyvvuConfigError, match=r"KV_MEMORY_KEY must be.*openssl rand") as error:
        worker("j.db", memory_key=key)
    assert str(key) not in str(error.value)


def test_the_key_file_is_made_once_and_is_its_owners_alone():
    with ThreadPoolExecutor(16) as pool:
        assert len({key.fingerprint for key in pool.map(load_key, [None] * 16)}) == 1
    assert os.listdir(key_file().parent) == ["memory-key"]
    assert key_file().stat().st_mode & 0o777 == 0o600
    key_file().chmod(0o644)
    with pytest.raises(KyvvuConfigError, match="chmod 600"):
        worker("j.db")


@pytest.mark.parametrize("key", [KEY, OTHER_KEY], ids=["same", "other"])
def test_a_reload_that_first_needs_memory_checks_the_key_before_any_step(key):
    looked_up("j.db", memory_key=KEY)
    policies = []
    kv = client(policies=lambda: list(policies), log_location="j.db", memory_key=key)
    kv.resume_task("t")
    policies.append({"name": "asked", "tool": "send", "require": "said(input.to)"})
    kv.agent.refresh()
    if key == KEY:
        assert not block(kv, "other")
    else:
        with pytest.raises(JournalError, match="same KV_MEMORY_KEY"):
            block(kv, "other")
    kv.end_task()
    assert not rows("j.db")


def test_a_database_that_is_down_at_load_has_its_key_checked_when_it_is_back(postgres, monkeypatch):
    monkeypatch.setattr("kyvvu_core.journal.postgres.RETRY_SECONDS", 0)
    with postgres_server.running() as server:
        looked_up(url := server.new_database(), memory_key=KEY)
        server.stop()
        right, wrong = worker(url, memory_key=KEY), worker(url, memory_key=OTHER_KEY)
        with pytest.raises(JournalError, match="Cannot use the journal"):
            right.start_task()
        server.start()
        right.resume_task("t")
        assert not refund(right)
        with pytest.raises(JournalError, match="same KV_MEMORY_KEY"):
            wrong.start_task()


def test_doctor_checks_the_key_and_makes_nothing():
    def diagnosis(**settings):
        result = kyvvu("doctor", "--json", env={"KV_LOG_LOCATION": "j.db", **settings})
        [found] = [c for c in json.loads(result.stdout)["checks"] if c["name"] == "Task memory"]
        return f"{found['status']}: {found['detail']}"

    shop = {"KV_POLICY_FILE": "shop.yaml"}
    assert diagnosis() == "info: the policies need none"
    assert diagnosis(**shop) == f"ok: sealed with {key_file()}"
    assert not key_file().exists() and not Path("j.db").exists()
    looked_up("j.db", memory_key=KEY)
    assert diagnosis(**shop, KV_MEMORY_KEY=KEY) == "ok: sealed with KV_MEMORY_KEY"
    assert diagnosis(**shop).startswith("fail: The policies need task memory")


@pytest.mark.parametrize("location", ["none", "j.db"])
def test_the_record_says_what_was_not_remembered(location):
    kv = looked_up(location)
    block(kv, "get_order", {"street": "Marzipan Lane"})
    *_, fine, failed = kv.records if location == "none" else exported(location)
    assert "kyvvu.not_remembered" not in fine["meta"]
    assert "there is no 'id'" in failed["meta"]["kyvvu.not_remembered"]["order"]
    assert "Marzipan" not in repr(failed)
    if location != "none":
        assert "order was not remembered" in log(location, "show", "t").stdout


def test_a_released_journal_gets_memory_and_its_open_task_goes_on():
    released = Path(__file__).with_name("version-1.db.gz").read_bytes()
    Path("old.db").write_bytes(gzip.decompress(released))
    log("old.db", "reset-memory")
    kv = worker("old.db")
    kv.resume_task(task := kv.agent.tasks.find_keyed("chat").id)
    block(kv, "get_order", ORDER)
    assert not refund(resumed("old.db", task))
    log("old.db", "verify")


def test_a_server_keeps_rest_tasks_memory_and_a_client_keeps_its_own(store):
    manifest = Path("shop.yaml").absolute()
    with serving(store, "--manifest", manifest, KV_MEMORY_KEY=KEY) as server:
        caller = server.caller("rest")

        def tool(name, **input):
            return caller.step("t", "step.resource", name, verb="POST", input=input)

        caller.start("t")
        caller.run(tool("get_order"), ORDER)
        server.kill()
        server.start()
        assert not caller.run(tool("refund", id="A7", amount=50))["blocked"]
        assert len(rows(store)) == 1
        caller.record(caller.step("t", "task.end"))
        assert not rows(store)

        remote = {"api_url": server.url, "api_key": server.key("tester")}
        for task, local in (("stored", "local.db"), ("unstored", "none")):
            kv = looked_up(local, task, **remote)
            assert not refund(kv) and kv.flush(30)
            eventually(lambda task=task: exported(store, task))
        assert len(rows("local.db")) == 1 and not rows(store)
        assert b"Marzipan" not in everything_in(store)

    result = kyvvu("serve", "--manifest", manifest, "--log-location", store, "--port", 0)
    assert result.exit_code and "KV_MEMORY_KEY" in result.output
