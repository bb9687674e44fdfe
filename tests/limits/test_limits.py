"""`limit`, in each store."""

import asyncio
import gc
import gzip
import sqlite3
import tempfile
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from decimal import Decimal
from pathlib import Path

import pytest
from expressions_support import block, shop
from journal_support import database, exported, log
from server_support import serving
from support import ROOT, client, kyvvu, write_manifest, write_yaml

from kyvvu_core import Call, Decision, KyvvuBlockedError, PolicyLoadError, Step
from kyvvu_core.journal.ledger import Claimant
from kyvvu_core.vocabulary.capture import captured
from kyvvu_core.vocabulary.claims import Claim, Terms

NOON = datetime(2030, 1, 1, 12, tzinfo=timezone.utc).timestamp()


def limited(name="limited", tool="refund", then=None, **limit):
    return {"name": name, "tool": tool, "limit": limit, "then": then}


def refund(kv, at=None, task=None, **arguments):
    """The block that a refund meets, or None. It has a task of its own, unless one is given."""
    lifecycle = kv.runner.lifecycle
    start = Step("task.start", None, "task.start", {}, None, time.time())
    step = Step("step.resource", "POST", "refund", {}, captured(arguments), at or time.time())
    try:
        Call(lifecycle, task or lifecycle.start_task(start), step).run(lambda: None)
    except KyvvuBlockedError as error:
        return error
    return None


def ran(kv, *calls):
    return [refund(kv, **each) is None for each in calls]


def amounts(kv, *values):
    return ran(kv, *({"amount": each} for each in values))


def test_each_value_has_a_count_across_tasks(anywhere):
    kv = client(limited(max=1, per="input.id"), log_location=anywhere)
    values = ["7", 7, 7.5, True, None, [7], {"a": 1, "b": [2]}, "", 2**60, 2**60 + 1]
    assert all(ran(kv, *({"id": each} for each in values)))
    again = [*values, 7.0, {"b": [2.0], "a": 1}]
    assert not any(ran(kv, *({"id": each} for each in again)))
    assert "limit of 1 call for each input.id, and waiting will not" in str(refund(kv, id=7))
    assert "input.id failed, because there is no 'id'" in str(refund(kv))


def test_amounts_add_up_exactly(anywhere):
    kv = client(limited(max=0.6, sum="input.amount"), log_location=anywhere)
    assert amounts(kv, 0.1, "0.2", 0.31, Decimal("0.3"), 1e-300, 0) == [1, 1, 0, 1, 0, 1]
    assert "there will never be room" in str(refund(kv, amount=1))


@pytest.mark.parametrize(
    "amount", [-1, "-1", "1e2", "$5", "1,000", " 5", "\u0665", "", None, True, [1], float("nan")]
)
def test_an_unreadable_amount_violates_and_no_approval_clears_it(amount):
    kv = client(limited(max=500, sum="input.amount", then="ask"))
    stopped = refund(kv, amount=amount)
    assert "input.amount failed" in str(stopped) and not stopped.approvable
    assert amounts(kv, 500) == [True]


def test_the_window_slides_and_a_block_says_when_there_is_room(anywhere):
    kv = client(limited(max=100, sum="input.amount", window="1h"), log_location=anywhere)
    for minute, amount in [(0, 10), (10, 30), (10, 20), (20, 40)]:
        assert not refund(kv, NOON + 60 * minute, amount=amount)
    for amount, moment in [(10, "13:00:00"), (11, "13:10:00"), (61, "13:20:00")]:
        stopped = refund(kv, NOON + 1800, amount=amount)
        assert f"there will be room again at 2030-01-01T{moment}Z" in str(stopped)
    assert refund(kv, NOON + 3599.9, amount=10)
    assert refund(kv, NOON + 3600, amount=11)
    assert not refund(kv, NOON + 3600, amount=10)


def test_a_clock_that_jumps_frees_no_more_than_the_jump(anywhere):
    kv = client(limited(max=2, window="1h"), log_location=anywhere)
    assert ran(kv, {"at": NOON}, {"at": NOON - 86_400}, {"at": NOON - 86_400}) == [1, 1, 0]
    assert "room again at 2030-01-01T13:00:00Z" in str(refund(kv, NOON - 86_400))
    assert ran(kv, {"at": NOON + 3599}, {"at": NOON + 3600}) == [False, True]


def test_claims_are_made_all_or_none(anywhere):
    kv = client(
        limited("calls", max=2),
        limited("total", max=100, sum="input.amount"),
        {"name": "never 13", "tool": "refund", "when": "input.amount == 13"},
        log_location=anywhere,
    )
    assert amounts(kv, 101, 13, 60, 41, 40, 0) == [0, 0, 1, 0, 1, 0]


def test_a_call_that_fails_or_is_warned_counts():
    kv = shop("""
        policies:
          - {name: warns, tool: refund, limit: {max: 0}, then: warn}
          - {name: blocks, tool: refund, when: input.real, limit: {max: 2}}
        """)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with pytest.raises(ZeroDivisionError):
            kv.runner.turn().open().tool("refund", {"real": True}).run(lambda real: 1 / 0)
        assert not block(kv, "refund", real=False)
        assert not block(kv, "refund", real=True)
    assert len(warned) == 3
    assert [each.name for each in block(kv, "refund", real=True).result.blocking] == ["blocks"]


def test_an_approved_call_counts_and_is_judged_again(anywhere):
    def approver(request):
        if request.call.input["amount"] == 60:  # Another task takes the room meanwhile.
            assert not refund(kv, amount=20)
        return Decision(True, "manager")

    kv = client(
        limited("ask", max=50, sum="input.amount", then="ask"),
        limited("hard", max=100, sum="input.amount"),
        log_location=anywhere,
        approver=approver,
    )
    assert amounts(kv, 25, 60, 55, 1) == [True, False, True, False]


def test_scopes(store):
    policies = [limited(scope, max=1, scope=scope) for scope in ("task", "agent", "all")]
    one, two = (client(*policies, log_location=store, agent_id=name) for name in "ab")
    task = one.agent.tasks.find(one.start_task())
    assert not refund(one, task=task)
    for stopped, names in [
        (refund(one, task=task), ["agent", "all", "task"]),
        (refund(one), ["agent", "all"]),
        (refund(two), ["all"]),
    ]:
        assert [each.name for each in stopped.result.violated] == names
    one.end_task()
    counts = one.agent.journal.store.ledger.counts(time.time())
    assert sorted(each.terms.policy for each in counts) == ["agent", "all"]


def test_a_count_belongs_to_its_names_or_id(store):
    def runs(**changes):
        return not refund(client({**limited(max=1), **changes}, log_location=store))

    assert runs() and not runs()
    assert runs(limit={"max": 2}) and not runs(limit={"max": 2, "window": "1d"})
    assert runs(name="renamed")
    assert runs(id=5) and not runs(id=5, name="renamed again")


def test_sum_after_counts_what_the_outcome_shows(anywhere):
    text = "policies: [{name: cost, tool: search, limit: {max: 10, sum_after: result.cost}}]"
    kv = shop(text, log_location=anywhere)
    with pytest.raises(ZeroDivisionError):
        kv.runner.turn().open().tool("search", {}).run(lambda: 1 / 0)
    assert [block(kv, "search", {"cost": cost}) is None for cost in (9, 5, 0)] == [1, 1, 0]


def test_an_outcome_with_no_readable_amount_uses_all(caplog):
    kv = shop("policies: [{name: cost, tool: search, limit: {max: 10, sum_after: result.cost}}]")
    assert not block(kv, "search", {"cost": "a lot"})
    assert block(kv, "search", {"cost": 0})
    assert "'cost' counts as used up: result.cost failed" in caplog.text


def test_another_process_adds_what_the_outcome_shows(store):
    policy = limited(max=10, sum_after="result * input.price", per="input.id")
    one, two = (client(policy, log_location=store) for _ in range(2))
    one.runner.turn(key="chat").open().tool("refund", {"id": 1, "price": 3}, id="c").admit()
    two.runner.resume("chat").complete("c", 4)
    assert refund(one, id=1).result.violated[0].compared.value == 12


def test_parallel_calls_never_pass_it(anywhere):
    kv = client(limited(max=5000, sum="input.amount"), log_location=anywhere)
    together = threading.Barrier(8)

    def one_refund(_):
        together.wait(30)
        return refund(kv, amount=1900) is None

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(one_refund, range(8))) == 2


def test_the_record_has_the_totals_and_no_key(tmp_path):
    stores = [str(tmp_path / name) for name in ("one.db", "two.db")]
    for store in stores:
        kv = client(limited(max=9, sum="input.amount", per="input.id"), log_location=store)
        assert ran(kv, *[{"id": "order-4711", "amount": 4}] * 3) == [True, True, False]
    seen = [each["meta"].get("kyvvu.limits") for each in exported(store)]
    assert sorted(each[0]["used"] for each in seen if each) == ["0", "4", "8"]
    assert not any(b"4711" in file.read_bytes() for file in tmp_path.glob("*.db*"))
    one, two = (database(store).rows("SELECT id FROM kyvvu_counts") for store in stores)
    assert one != two


def test_claims_outlive_pruning(store):
    kv = client(limited(max=1, window="1d"), log_location=store)
    assert not refund(kv, task=kv.agent.tasks.find(kv.start_task()))
    kv.end_task()
    log(store, "prune", "--older-than", "2999-01-01")
    assert exported(store) == [] and refund(kv)


def test_expired_claims_are_removed(store):
    kv = client(limited(max=9, per="input.id", window="1m"), log_location=store)
    for second, key in [(0, 1), (0, 2), (1, 3), (50, 3), (100, 3)]:
        assert not refund(kv, NOON + second, id=key)
    sizes = "SELECT (SELECT count(*) FROM kyvvu_counts), count(*) FROM kyvvu_claims"
    assert database(store).rows(sizes) == [(1, 2)]


def test_counts_that_memory_has_no_room_for_go_to_a_temporary_file(monkeypatch, tmp_path):
    monkeypatch.setattr("kyvvu_core.journal.memory_ledger.COUNTS_IN_MEMORY", 3)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    kv = client(limited(max=2, per="input.id", window="1m"))
    for second, runs in [(0, True), (30, True), (59, False), (60, True), (61, False), (200, True)]:
        keys = range(8) if second % 2 else range(7, -1, -1)
        assert ran(kv, *({"id": key, "at": NOON + second} for key in keys)) == [runs] * 8
    [file] = tmp_path.glob("kyvvu-*/counts.db")
    assert database(str(file)).rows("SELECT count(*) FROM kyvvu_counts") == [(5,)]
    del kv
    gc.collect()
    assert not file.parent.exists()


def test_a_released_journal_gains_a_ledger_and_its_open_task_goes_on():
    Path("old.db").write_bytes(
        gzip.decompress((ROOT / "tests/journal/version-1.db.gz").read_bytes())
    )
    for runs in (True, False):
        kv = client(limited(max=1), log_location="old.db")
        assert ran(kv, {"task": kv.agent.tasks.find_keyed("chat")}) == [runs]
    log("old.db", "verify")
    assert database("old.db").rows("SELECT version FROM kyvvu_schema") == [(1,)]


def test_a_claim_that_comes_twice_is_added_once_and_can_be_found_and_freed(store):
    ledger, by = client(log_location=store).agent.journal.store.ledger, Claimant("a", "t", NOON)
    terms = Terms("name", "policy", None, "agent", Decimal(5), 60)
    claims = [Claim(terms, key, Decimal(2)) for key in ('"x"', '"y"')]
    ledger.read(claims, by)
    for _ in range(2):
        ledger.add(claims, by, "claim")
    [count] = ledger.counts(NOON, "policy", '"x"')
    assert (count.terms, count.used, count.frees_at) == (terms, 2, NOON + 60)
    ledger.free(count.id)
    assert [each.id for each in ledger.counts(NOON)] == [claims[1].count]


def test_a_path_spans_tasks_and_its_timestamps_move_the_window():
    manifest = write_manifest(limited(max=1, window="1d"), limited("own", max=1, scope="task"))
    new_task = [{"step_name": "e", "kind": "task.end"}, {"step_name": "s", "kind": "task.start"}]

    def refund_at(moment, *violates):
        return {"step_name": "refund", "timestamp": moment, "violates": list(violates)}

    steps = [
        refund_at("2020-01-01T09:00:00Z"),
        refund_at("2020-01-01T09:00:00Z", "limited", "own"),
        *new_task,
        refund_at("2020-01-02T08:59:59Z", "limited"),
        refund_at("2020-01-02T09:00:00Z"),
    ]
    paths = [{"name": name, "steps": steps} for name in ("first", "counted afresh")]
    result = kyvvu("test", write_yaml("t.yaml", {"paths": paths}), "-m", manifest)
    assert result.exit_code == 0, result.output
    tried = kyvvu("try", "-m", manifest, "--steps", write_yaml("s.yaml", {"steps": steps}))
    assert "room again at 2020-01-02T09:00:00Z" in " ".join(tried.output.split())


@pytest.mark.parametrize(
    "damage",
    [
        "DROP TABLE kyvvu_claims",
        "CREATE TRIGGER t BEFORE UPDATE ON kyvvu_counts BEGIN SELECT raise(FAIL, 'no'); END",
    ],
)
def test_with_no_ledger_only_a_step_with_a_blocking_limit_is_stopped(damage):
    policies = [limited(max=9), limited("warns", "note", "warn", max=9)]
    policies.append({**limited("watches", "other", max=9), "mode": "shadow"})
    kv = client(*policies, log_location="journal.db")
    kv.start_task()
    assert not block(kv, "refund")
    with sqlite3.connect("journal.db") as connection:
        connection.execute(damage)
    assert "the ledger cannot be reached" in str(block(kv, "refund"))
    assert not block(kv, "other")
    with pytest.warns(match="warns"):
        assert not block(kv, "note")


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        ({"limit": {}}, "missing required key 'max'"),
        ({"limit": {"max": -1}}, "max"),
        ({"limit": {"max": True}}, "max"),
        ({"limit": {"max": float("nan")}}, "max"),
        ({"limit": {"max": 1, "window": "1 day"}}, "as in 90s"),
        ({"limit": {"max": 1, "window": 60}}, "as in 90s"),
        ({"limit": {"max": 1, "window": "0s"}}, "as in 90s"),
        ({"limit": {"max": 1, "windows": "1d"}}, "Did you mean 'window'"),
        ({"limit": {"max": 1, "scope": "user"}}, "scope"),
        ({"limit": {"max": 1, "per": "inptu.id"}}, "Did you mean 'input'"),
        ({"limit": {"max": 1, "sum": "result.cost"}}, "'result' is not known here"),
        ({"limit": {"max": 1, "sum": "1", "sum_after": "1"}}, "not both"),
        ({"limit": {"max": 1}, "require": "true"}, "only one of"),
        ({"limit": {"max": 1}, "enforcement_point": "agent_registration"}, "is for steps"),
        ({"limit": {"max": 1}, "id": 1}, "another limit has this id"),
    ],
)
def test_mistakes_are_refused_at_load(policy, said):
    with pytest.raises(PolicyLoadError) as caught:
        client({**limited(max=1), "id": 1}, {"name": "wrong", **policy})
    assert said in str(caught.value)


def test_limits_work_beside_the_other_short_forms(anywhere):
    text = """
        tools:
          get_order: {verb: GET}
        remember:
          order: [{tool: [get_order, cancel_order], key: result.order_id}]
        policies:
          - {name: manager, tool: refund, when: input.amount > 200, then: ask, approvers: managers}
          - {name: total, tool: refund, require: input.amount <= order(input.order_id).total}
          - {name: once, tool: refund, limit: {max: 1, per: input.order_id}}
          - {name: customer, tool: refund, limit: {max: 3, per: user.id, window: 1d}}
          - {name: daily, tool: refund, limit: {max: 5000, sum: input.amount, window: 1d}}
          - name: loop
            kind: step.resource
            limit: {max: 3, per: "[step.name, input]", scope: task}
            then: stop
        """
    kv = shop(text, log_location=anywhere)

    def violated(order_id, amount):
        assert not block(kv, "get_order", {"order_id": order_id, "total": 300}, id=order_id)
        stopped = block(kv, "refund", order_id=order_id, amount=amount)
        return [each.name for each in stopped.result.violated] if stopped else []

    with kv.acting_for({"id": "ann"}):
        assert violated("a", 301) == ["manager", "total"]
        assert [violated(each, 20) for each in "aabcd"] == [[], ["once"], [], [], ["customer"]]
        assert "loop" in str(block(kv, "get_order", id="a"))
        assert "stopped" in str(block(kv, "get_order", id="new"))


def test_coroutines_never_pass_it(anywhere):
    kv = client(limited(max=5), log_location=anywhere)

    @kv.step(step_name="refund")
    async def refund_later():
        await asyncio.sleep(0)

    async def many():
        with kv.task():
            return await asyncio.gather(
                *(refund_later() for _ in range(20)), return_exceptions=True
            )

    assert Counter(map(type, asyncio.run(many()))) == {type(None): 5, KyvvuBlockedError: 15}


def test_sum_after_counts_a_models_tokens():
    kv = shop(
        "policies: [{name: t, kind: step.model, "
        "limit: {max: 100, sum_after: properties.usage.total_tokens}}]"
    )
    ask = kv.step("step.model")(lambda: {"usage": {"total_tokens": 60}})
    ask(), ask()
    with pytest.raises(KyvvuBlockedError) as blocked:
        ask()
    assert blocked.value.result.violated[0].compared.value == 120


def test_a_server_holds_it_for_rest_agents_across_a_kill():
    manifest = Path(write_manifest(limited(max=1, per="input.id"))).absolute()
    with serving(str(Path("journal.db").absolute()), "--manifest", manifest) as server:
        caller = server.caller("rest")

        def is_blocked(task_id, order_id):
            caller.start(task_id)
            step = caller.step(
                task_id, "step.resource", "refund", verb="POST", input={"id": order_id}
            )
            return caller.run(step)["blocked"]

        assert not is_blocked("first", 1)
        server.kill()
        server.start()
        assert is_blocked("second", 1) and not is_blocked("third", 2)


@pytest.mark.parametrize("longer", ["1d", None])
def test_a_window_that_is_lengthened_keeps_the_claims_that_it_held(anywhere, longer):
    def policies(window):
        return [limited(max=1, per="input.id", window=window), limited("other", "mail", max=9)]

    current = policies("1m")
    kv = client(policies=lambda: current, log_location=anywhere)
    assert not refund(kv, NOON, id=1)
    current = policies(longer)
    kv.agent.refresh(wait=True)
    assert not refund(kv, NOON + 3600, id=2)  # This removes what has expired.
    assert refund(kv, NOON + 3601, id=1)
    assert not refund(kv, NOON + 86_500, id=3)
    assert bool(refund(kv, NOON + 86_501, id=1)) == (longer is None)


def test_a_step_that_outlives_its_task_still_counts_what_it_used(anywhere):
    kv = client(limited(max=10, sum_after="result"), log_location=anywhere)
    with kv.task():
        call = kv.runner.turn().open().tool("refund", {})
        call.admit()
        kv.end_task(call.task.id)
    assert not call.complete(12) and not call.complete(12)
    assert refund(kv).result.violated[0].compared.value == 12


def test_a_loop_guard_takes_binary_arguments():
    kv = client(limited(max=1, per="[step.name, input]"))
    files = [b"\0a", b"\0b", {"\0": "\\u0000"}]
    assert ran(kv, *({"file": each} for each in files * 2)) == [True] * 3 + [False] * 3
    # What `when` reads is never respelled.
    kv = client(limited(max=1, per="input") | {"when": "input.file == 'a'"})
    assert "NUL" in str(refund(kv, file="a\0"))
